about: The drafter is four times slower than off, and off was never timed.
# All of it is assumed.
profiles:
  drafter: 10.25
  off: 41
probe: false
prefill: 700
processes: 1
