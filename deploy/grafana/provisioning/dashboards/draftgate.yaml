apiVersion: 1
providers:
  - name: draftgate
    type: file
    allowUiUpdates: true
    options:
      path: /etc/grafana/draftgate/dashboards
