about: RTX 5060 Ti, ternary 27B. The drafter wins under 4096 tokens and loses above.
profiles:
  dspark:
    decode:
      - 71
      - {above: 4096, speed: 20}
  off: 41
prefill: 700  # assumed
load: 8  # assumed
