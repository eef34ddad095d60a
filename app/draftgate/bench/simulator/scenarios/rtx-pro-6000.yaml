about: RTX PRO 6000, 27B with an MTP head, on Python. Long drafts and a low p-min gain.
typed: n3
profiles:
  off: 45.7
head:
  # Lengths and p-mins that are not listed here are filled in.
  lengths: {2: 101.8, 3: 121.3, 4: 129.6, 5: 141.5}
  p_min: {0: 1, 0.3: 1.12}  # at length 5
  prefill: 2770  # assumed
prefill: 3000  # assumed
overhead: 0.2  # from a trace of an RTX 5090, as is the next
slowing: 42%
load: 8  # assumed
processes: 1
slots: 1
handoff: false
workloads: [workday, workday-thinking]
