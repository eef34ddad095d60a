about: RTX 3060, ternary 27B. The drafter is fifteen times slower everywhere.
profiles:
  dspark: 1.74
  off: 26.3
prefill: 400  # assumed
load: 8  # assumed
