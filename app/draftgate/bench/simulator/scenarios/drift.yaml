about: As cliff, until a neighbour takes memory and the drafter collapses everywhere.
profiles:
  dspark:
    decode:
      - 71
      - {above: 4096, speed: 20}
      - {from_request: 250, speed: 10}  # assumed
  off: 41
prefill: 700  # assumed
load: 8  # assumed
