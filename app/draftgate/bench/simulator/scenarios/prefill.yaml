about: Strix Halo, 35B MoE. The drafter decodes faster, yet loses more than that in prefill.
profiles:
  mtp: {decode: 56.1, prefill: 812}
  off: 48.2
prefill: 972
load: 8  # assumed
workloads:
  long-prompts: {prompt: 15000, answer: 256}
