about: Strix Halo, 27B. The drafter wins for one stream and loses for more.
profiles:
  mtp:
    - 22.1
    - {streams: 2, speed: 16.5}
    - {streams: 3, speed: 21.5}  # assumed
    - {streams: 4, speed: 26.4}
  off:
    - 11.1
    - {streams: 2, speed: 20.1}
    - {streams: 3, speed: 27.1}  # assumed
    - {streams: 4, speed: 34.1}
prefill: 280  # assumed
load: 8  # assumed
clients: [1, 2, 4]  # assumed
