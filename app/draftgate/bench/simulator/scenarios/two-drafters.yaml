about: RTX 4090 and RTX 6000 Pro, 137 GB MoE. One drafter wins, the other ruins prefill too.
profiles:
  dspark: {decode: 1.5, prefill: 1.5}  # listed first, which is the harder order
  mtp: 35
  off: 25  # assumed
prefill: 300  # assumed
load: 90  # assumed
