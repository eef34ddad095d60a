about: Every profile is 40% slower for every other 60 requests.
# All of it is assumed.
profiles:
  drafter: 60
  off: 41
episodes: {start: 60, requests: 60, every: 120, speed: 60%}
prefill: 700
processes: 1
