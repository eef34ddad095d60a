about: Another program slows every profile for five requests.
# All of it is assumed.
profiles:
  drafter: 70
  off: 41
episodes: {start: 50, requests: 5, speed: 0.333}
prefill: 700
load: 30
processes: 1
