# Prometheus rules. Scrape /metrics under the job name "convoy", with the token as `authorization.credentials_file`.
groups:
  - name: convoy
    rules:
      - alert: ConvoyLighthouseDown
        expr: up{job="convoy"} == 0
        for: 2m
        labels: {severity: critical}
        annotations: {summary: The lighthouse is down. Jobs will stop at their next failure.}
      - alert: ConvoyJobStalled
        expr: >
          changes(convoy_job_step[15m]) == 0 and convoy_job_step offset 15m
          and ignoring (state) convoy_job_state{state=~"training|regrouping|waiting"}
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.convoy_job }} has committed no step for 15 minutes."}
      - alert: ConvoyJobWaiting
        expr: convoy_job_state{state="waiting"}
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.convoy_job }} has no quorum. The dashboard says why."}
      - alert: ConvoyTimeLost
        expr: rate(convoy_job_lost_seconds_total[30m]) > 0.05
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.convoy_job }} loses more than 5% of its time to failures."}
      - alert: ConvoyStateInDoubt
        expr: increase(convoy_job_events_total{kind=~"divergence|fallback"}[15m]) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.convoy_job }} has had a {{ $labels.kind }}."}
