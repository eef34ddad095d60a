about: RTX 5090, 30B. The drafter wins on a first turn and loses on follow-ups.
profiles:
  dflash:
    decode:
      - 168
      - {turn: follow-up, speed: 55}  # assumed
  off: 75
prefill: 3500
load: 8  # assumed
