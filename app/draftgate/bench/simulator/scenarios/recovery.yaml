about: As drift, but the other way. The drafter starts collapsed and recovers.
profiles:
  dspark:
    decode:
      - 10  # assumed
      - {from_request: 250, speed: 71}  # the moment is assumed
      - {from_request: 250, above: 4096, speed: 20}
  off: 41
prefill: 700  # assumed
load: 8  # assumed
