# The gateway on an NVIDIA GPU, with Prometheus and Grafana. Settings go in .env: see .env.example.
name: draftgate

x-service: &service
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  logging:
    driver: local # rotates, which Docker's default does not

services:
  draftgate:
    <<: *service
    build:
      context: .
      args:
        LLAMA_IMAGE: ${LLAMA_IMAGE:-ghcr.io/ggml-org/llama.cpp:server-cuda13}
    image: draftgate:cuda
    pull_policy: never # it is built here, and is on no registry
    environment:
      MODEL: ${MODEL:-}
      MODEL_ARGS: ${MODEL_ARGS:-}
      CONFIG_FILE: ${CONFIG_FILE:-}
      DRAFTGATE_API_KEYS: ${DRAFTGATE_API_KEYS:-}
      HF_TOKEN: ${HF_TOKEN:-}
      # Passed on only where set: an empty CUDA_VISIBLE_DEVICES would hide every GPU.
      CUDA_VISIBLE_DEVICES:
      DRAFTGATE_API_KEY_FILE:
      DRAFTGATE_ALLOW_ANONYMOUS:
      DRAFTGATE_ALLOWED_HOSTS:
      DRAFTGATE_CORS_ORIGINS:
      DRAFTGATE_MEMORY:
      DRAFTGATE_MODELS_MAX:
      DRAFTGATE_ROUTER:
      DRAFTGATE_AUTOLOAD:
      DRAFTGATE_RESCUE:
      DRAFTGATE_HANDOFF:
      DRAFTGATE_EXPLORE:
      DRAFTGATE_PROBE:
      DRAFTGATE_SEARCH:
      DRAFTGATE_IDLE_AFTER:
      DRAFTGATE_MAX_BODY_SIZE:
      DRAFTGATE_MAX_QUEUE:
      DRAFTGATE_UPLOAD_TIMEOUT:
      DRAFTGATE_HEARTBEAT:
      DRAFTGATE_TOOL_CALL_HOLD:
      DRAFTGATE_LOAD_TIMEOUT:
      DRAFTGATE_STALL_TIMEOUT:
      DRAFTGATE_PREFILL_TIMEOUT:
      DRAFTGATE_DRAIN_TIMEOUT:
      DRAFTGATE_SLOT_FILES_SIZE:
      # The container sets these itself, and says so if .env has them.
      LEFT_OUT: >-
        ${DRAFTGATE_LISTEN:+DRAFTGATE_LISTEN} ${DRAFTGATE_STATE_DIR:+DRAFTGATE_STATE_DIR}
        ${DRAFTGATE_LLAMA_SERVER:+DRAFTGATE_LLAMA_SERVER}
    ports:
      - ${GATEWAY_BIND:-127.0.0.1}:${GATEWAY_PORT:-8080}:8080
    volumes:
      - ${MODELS_DIR:-./models}:/models:ro
      - state:/state
      - cache:/cache
      - secrets:/secrets
    # Longer than drain_timeout, so that running answers can finish.
    stop_grace_period: 60s
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: all
              capabilities: [gpu]

  prometheus:
    <<: *service
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --storage.tsdb.retention.time=30d
    # The gateway's group, which may read the key to scrape with.
    group_add: ["10001"]
    depends_on: [draftgate]
    ports:
      # Prometheus has no login, so it stays on loopback.
      - 127.0.0.1:${PROMETHEUS_PORT:-9090}:9090
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - secrets:/secrets:ro
      - prometheus:/prometheus

  grafana:
    <<: *service
    image: grafana/grafana:12.3.1
    entrypoint: [/bin/sh, /etc/grafana/draftgate/start.sh, /run.sh]
    environment:
      GRAFANA_BIND: ${GRAFANA_BIND:-127.0.0.1}
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:-}
      GF_PATHS_PROVISIONING: /etc/grafana/draftgate/provisioning
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/draftgate/dashboards/draftgate.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
    depends_on: [prometheus]
    ports:
      - ${GRAFANA_BIND:-127.0.0.1}:${GRAFANA_PORT:-3000}:3000
    volumes:
      - ./deploy/grafana:/etc/grafana/draftgate:ro
      - grafana:/var/lib/grafana

volumes:
  state:
  cache:
  secrets:
  prometheus:
  grafana:
