# No GPU: docker compose -f compose.yaml -f compose.cpu.yaml up
services:
  draftgate:
    image: draftgate:cpu
    build:
      args:
        LLAMA_IMAGE: ${LLAMA_IMAGE:-ghcr.io/ggml-org/llama.cpp:server}
    deploy: !reset null
