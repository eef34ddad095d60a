about: RTX 5090, 27B with an MTP head, on mixed content.
typed: n3
profiles:
  off: 74.8
head:
  # Lengths and p-mins that are not listed here are filled in.
  lengths: {1: 115.7, 2: 144.4, 3: 156.0, 4: 162.1, 5: 159.7, 6: 153.2}
  accepted: {1: 0.889, 2: 0.790, 3: 0.725, 4: 0.647, 5: 0.591, 6: 0.537}
  prefill: 2770  # from a trace of another RTX 5090
prefill: 3000  # assumed
overhead: 0.2  # from a trace of an RTX 5090, as is the next
slowing: 42%
load: 8  # assumed
processes: 1
slots: 1
handoff: false
workloads: [workday, workday-thinking]
