about: The drafter decodes faster, reads at half the speed, and answers are short.
# All of it is assumed.
profiles:
  drafter: {decode: 65, prefill: 450}
  off: 41
prefill: 900
workloads:
  short-answers: {agents: 50%, answer: 80}
processes: 1
