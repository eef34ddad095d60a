global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files:
  - alerts.yaml

scrape_configs:
  - job_name: draftgate
    authorization:
      # The gateway's container writes this as it starts, and Prometheus reads it at each scrape.
      credentials_file: /secrets/scrape-key
    static_configs:
      - targets: ["draftgate:8080"]
