about: Another RTX 5090, 27B with an MTP head. Prose wants a shorter draft than Python.
typed: n3
profiles:
  off: [61.3, {content: code, speed: 61.6}]
head:
  # Lengths and p-mins that are not listed here are filled in.
  lengths: {1: 98.1, 2: 130.1, 3: 150.8, 4: 162.6, 5: 158.0, 6: 160.1}
  prose: {1: 86.2, 2: 99.0, 3: 97.3, 4: 95.3, 5: 86.3, 6: 78.5}
  p_min: {0: 130, 0.3: 131, 0.5: 112, 0.7: 96, 0.85: 96}  # at length 4
  prefill: 2770  # from a trace of another RTX 5090
prefill: 3000  # assumed
overhead: 0.2  # from a trace of an RTX 5090, as is the next
slowing: 42%
load: 8  # assumed
processes: 1
slots: 1
handoff: false
workloads: [workday, workday-thinking]
