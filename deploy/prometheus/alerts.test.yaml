# promtool test rules deploy/prometheus/alerts.test.yaml
# Each case has a series that must raise its alert beside look-alikes that must not.
rule_files: [alerts.yaml]
evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="draftgate", instance="box"}', values: 1 1 0x10}
      - {series: 'up{job="draftgate", instance="restarted"}', values: 1 1 1 1 0 1x10}
      - {series: 'up{job="other", instance="box"}', values: 0x10}
    alert_rule_test:
      - {alertname: DraftgateDown, eval_time: 3m}
      - alertname: DraftgateDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job: draftgate, instance: box}
            exp_annotations:
              summary: The gateway at box is down, or refuses Prometheus's key.

  - interval: 1m
    input_series:
      - {series: 'draftgate_backend_failed{model="m", backend="broken"}', values: 0 1x5 0x5}
      - {series: 'draftgate_backend_failed{model="m", backend="hiccup"}', values: 0 0 0 1 0x8}
      - {series: 'draftgate_backend_failed{model="m", backend="unloaded"}', values: 0x12}
      - {series: 'draftgate_backend_up{model="m", backend="unloaded"}', values: 0x12}
    alert_rule_test:
      - alertname: DraftgateBackendDown
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, model: m, backend: broken}
            exp_annotations:
              summary: broken of m has failed. The status page has its error.
      - {alertname: DraftgateBackendDown, eval_time: 8m}

  - interval: 1m
    input_series:
      - {series: 'draftgate_backend_degraded{model="m", backend="on-cpu"}', values: 0 1x5 0x5}
      - {series: 'draftgate_backend_degraded{model="m", backend="back-soon"}', values: 0 0 0 1 0x8}
    alert_rule_test:
      - alertname: DraftgateBackendDegraded
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: warning, model: m, backend: on-cpu}
            exp_annotations:
              summary: on-cpu of m lacks a device or memory. The status page says which.
      - {alertname: DraftgateBackendDegraded, eval_time: 8m}

  - interval: 1m
    input_series:
      - {series: 'draftgate_backend_restarts_total{model="m", backend="loop"}', values: 0x15 1 2 3x30}
      - {series: 'draftgate_backend_restarts_total{model="m", backend="twice"}', values: 0x15 1 2x30}
      - {series: 'draftgate_backend_restarts_total{model="m", backend="once-bad"}', values: 9x45}
    alert_rule_test:
      - alertname: DraftgateCrashLoop
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, model: m, backend: loop}
            exp_annotations: {summary: loop of m keeps crashing.}
      - {alertname: DraftgateCrashLoop, eval_time: 40m}

  - interval: 1m
    input_series:
      # Twice off's speed up to 4096 tokens, and half of it above.
      - {series: 'draftgate_compared_decode_seconds_total{model="m", profile="cliff", context="4096"}', values: 0+40x40}
      - {series: 'draftgate_baseline_decode_seconds_total{model="m", profile="cliff", context="4096"}', values: 0+80x40}
      - {series: 'draftgate_compared_decode_seconds_total{model="m", profile="cliff", context="8192"}', values: 0+10x40}
      - {series: 'draftgate_baseline_decode_seconds_total{model="m", profile="cliff", context="8192"}', values: 0+5x40}
      - {series: 'draftgate_compared_decode_seconds_total{model="m", profile="tried", context="512"}', values: 0x20 10x20}
      - {series: 'draftgate_baseline_decode_seconds_total{model="m", profile="tried", context="512"}', values: 0x20 1x20}
      - {series: 'draftgate_compared_decode_seconds_total{model="m", profile="idle", context="512"}', values: 0x40}
      - {series: 'draftgate_baseline_decode_seconds_total{model="m", profile="idle", context="512"}', values: 0x40}
    alert_rule_test:
      - alertname: DraftgateDrafterCollapsed
        eval_time: 35m
        exp_alerts:
          - exp_labels: {severity: warning, model: m, profile: cliff, context: "8192"}
            exp_annotations:
              summary: cliff of m runs at 50% of off's speed at up to 8192 tokens, and is still in use there.

  - interval: 1m
    input_series:
      - {series: 'draftgate_switches_total{model="m", kind="swap", cause="route"}', values: 0x20 0+1x4 4x10}
      - {series: 'draftgate_switches_total{model="m", kind="swap", cause="rescue"}', values: 0x20 0+1x3 3x10}
      - {series: 'draftgate_switches_total{model="calm", kind="swap", cause="route"}', values: 0x20 2x15}
      - {series: 'draftgate_switches_total{model="calm", kind="handoff", cause="route"}', values: 0+9x35}
    alert_rule_test:
      - alertname: DraftgateSwapThrash
        eval_time: 32m
        exp_alerts:
          - exp_labels: {severity: warning, model: m}
            exp_annotations:
              summary: m keeps swapping processes. Free memory or disable a profile.

  - interval: 1m
    input_series:
      - {series: 'draftgate_requests_waiting{model="m"}', values: 0+1x20}
      - {series: 'draftgate_requests_waiting{model="steady"}', values: 8x20}
      - {series: 'draftgate_requests_waiting{model="draining"}', values: 40-1x20}
      - {series: 'draftgate_requests_waiting{model="burst"}', values: 0x12 30 20 10 0x5}
    alert_rule_test:
      - alertname: DraftgateQueueGrowing
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, model: m}
            exp_annotations:
              summary: Requests for m arrive faster than they are served.
