about: For eight requests, the drafter does 20 tok/s in place of 70.
# All of it is assumed.
profiles:
  drafter: 70
  off: 41
episodes: {start: 50, requests: 8, speed: 0.286, profile: drafter}
prefill: 700
load: 15
processes: 1
