about: DGX Spark, 70B. A 1B draft model wins on chat, and by far more on code.
profiles:
  draft-1b:
    decode:
      - 7.5
      - {content: code, speed: 18}
  off: 4.5  # assumed
prefill: 300  # assumed
load: 60  # assumed
