about: The drafter loses, but the one probe of off saw 20 tok/s.
# All of it is assumed.
profiles:
  drafter: 28
  off: 41
probe_speed: 0.488
prefill: 700
processes: 1
