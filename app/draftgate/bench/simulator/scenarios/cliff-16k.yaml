about: As cliff, but at 16,000 tokens.
profiles:
  dspark:
    decode:
      - 71
      - {above: 16000, speed: 20}  # the depth is assumed
  off: 41
prefill: 700  # assumed
load: 8  # assumed
