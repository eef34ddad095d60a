groups:
  - name: draftgate
    rules:
      - alert: DraftgateDown
        expr: up{job="draftgate"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: The gateway at {{ $labels.instance }} is down, or refuses Prometheus's key.

      # Not backend_up == 0: a backend that was unloaded to make room is down by choice.
      - alert: DraftgateBackendDown
        expr: draftgate_backend_failed == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.backend }} of {{ $labels.model }} has failed. The status page has its error."

      - alert: DraftgateBackendDegraded
        expr: draftgate_backend_degraded == 1
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.backend }} of {{ $labels.model }} lacks a device or memory. The status page says which."

      - alert: DraftgateCrashLoop
        expr: increase(draftgate_backend_restarts_total[15m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.backend }} of {{ $labels.model }} keeps crashing."

      # Judged by time, since a drafter can collapse at high acceptance. The floor of 30 seconds
      # keeps the gateway's short trials of a known loser from raising it.
      - alert: DraftgateDrafterCollapsed
        expr: >-
          increase(draftgate_baseline_decode_seconds_total[30m])
          / (increase(draftgate_compared_decode_seconds_total[30m]) > 30) < 0.6
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ $labels.profile }} of {{ $labels.model }} runs at {{ $value | humanizePercentage }}
            of off's speed at up to {{ $labels.context }} tokens, and is still in use there.

      - alert: DraftgateSwapThrash
        expr: sum without (kind, cause) (increase(draftgate_switches_total{kind="swap"}[30m])) >= 6
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.model }} keeps swapping processes. Free memory or disable a profile."

      - alert: DraftgateQueueGrowing
        expr: draftgate_requests_waiting >= 5 and deriv(draftgate_requests_waiting[10m]) > 0.001
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: Requests for {{ $labels.model }} arrive faster than they are served.
