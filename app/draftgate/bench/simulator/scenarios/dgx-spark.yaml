about: DGX Spark, a large MoE with an MTP head, on mixed content. Short drafts win.
typed: n3
profiles:
  off: 18.7
head:
  # Lengths and p-mins that are not listed here are filled in.
  lengths: {1: 24.8, 2: 27.8, 3: 26.2, 4: 25.9, 5: 24.0}
  accepted: {1: 0.766, 2: 0.640, 3: 0.500, 4: 0.455, 5: 0.376}
  prefill: 740  # assumed
prefill: 800  # assumed
overhead: 0.2  # from a trace of an RTX 5090, as is the next
slowing: 42%
load: 8  # assumed
processes: 1
slots: 1
handoff: false
workloads: [workday, workday-thinking]
