about: RTX 3090, 27B. One drafter is best on prose and another on code.
profiles:
  mtp-2: [61.7, {content: code, speed: 79.8}]
  dflash-4: [51.1, {content: code, speed: 90.1}]
  dflash-7: [36.9, {content: code, speed: 79.7}]
  draft-0.8b: [24.2, {content: code, speed: 43.4}]
  off: 41.5
prefill: 1200  # assumed
load: 8  # assumed
