about: As cliff, but at 32,768 tokens.
profiles:
  dspark:
    decode:
      - 71
      - {above: 32768, speed: 20}  # the depth is assumed
  off: 41
prefill: 700  # assumed
load: 8  # assumed
