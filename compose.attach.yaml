# In front of a server that already runs in Docker, such as vLLM. Loads nothing and takes no GPU:
#   docker compose -f compose.yaml -f compose.attach.yaml up
# One attached server gains monitoring, not speed: there is no other profile to choose.
services:
  draftgate:
    image: draftgate:cpu
    build:
      args:
        LLAMA_IMAGE: ${LLAMA_IMAGE:-ghcr.io/ggml-org/llama.cpp:server}
    environment:
      ATTACH_URL: ${ATTACH_URL:?set it in .env to the server's address, such as http://vllm:8000}
      ATTACH_MODEL: ${ATTACH_MODEL:?set it in .env to the name that the server gives its model}
      ATTACH_API_KEY: ${ATTACH_API_KEY:-}
    networks: [default, attached]
    deploy: !reset null

networks:
  attached:
    external: true
    name: ${ATTACH_NETWORK:?set it in .env to the server's network; docker network ls lists them}
