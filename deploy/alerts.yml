# Prometheus alert rules. The server's job must be called ratelimitly-server.
groups:
  - name: ratelimitly-gateway
    rules:
      - alert: RateLimitlyNoDecisions
        expr: sum by (job, instance, cause) (rate(ratelimitly_failures_total[3m])) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Requests get no decision ({{ $labels.cause }}), so the fail policy rules. Run ratelimitly doctor.

      - alert: RateLimitlyBreakerOpen
        expr: ratelimitly_breaker_open > 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: A worker has stopped waiting for silent servers.

      - alert: RateLimitlyUnusableRequests
        expr: sum by (job, instance, scope) (rate(ratelimitly_requests_total{outcome="invalid"}[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Scope {{ $labels.scope }} renders unusable values. The error log names the zone.

      - alert: RateLimitlyManyRefusals
        expr: >
          sum by (job, scope) (rate(ratelimitly_requests_total{outcome=~"limited|local_limited"}[3m])) > 1
          > sum by (job, scope) (rate(ratelimitly_requests_total[3m])) / 10
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Scope {{ $labels.scope }} limits over a tenth of its requests. Run ratelimitly top.

      - alert: RateLimitlyShedding
        expr: sum by (job, instance, scope) (rate(ratelimitly_requests_total{outcome="shed"}[3m])) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Scope {{ $labels.scope }} sheds load, because its backend is slow.

  - name: ratelimitly-server
    rules:
      - alert: RateLimitlyServerDown
        expr: up{job="ratelimitly-server"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The server does not answer its scrapes.

      - alert: RateLimitlyStoreAway
        expr: ratelimitly_server_store_up == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The server's store takes no writes, so it decides nothing. Its log says why.

      - alert: RateLimitlyServerDropping
        expr: rate(ratelimitly_server_drops_total{reason!~"malformed|late|store"}[3m]) > 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: A gateway has the wrong {{ $labels.reason }}. The server's log has its address.

      - alert: RateLimitlyServerBehind
        expr: rate(ratelimitly_server_drops_total{reason="late"}[3m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: The server reads requests after their gateways have given up. Look at its processor time.

      - alert: RateLimitlyServerFull
        expr: increase(ratelimitly_server_evictions_total[5m]) > 0
        labels: { severity: warning }
        annotations:
          summary: The table of buckets is full, so the least used are being forgotten.

      - alert: RateLimitlyServerRefusingQuotas
        expr: increase(ratelimitly_server_quotas_refused_total[5m]) > 0
        labels: { severity: critical }
        annotations:
          summary: There is no room for another quota, so new customers are refused.

      - alert: RateLimitlyServerFilling
        expr: ratelimitly_server_held{kind!~"replies|operations"} / ratelimitly_server_bound > 0.8
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: The server holds over 80% of the number of {{ $labels.kind }} from which it may refuse new ones.

      - alert: RateLimitlyServerCannotSave
        expr: increase(ratelimitly_server_save_failures_total[3m]) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Saves fail, so a restart would lose counts. Look at the disk.

      - alert: RateLimitlyServerStaleKeys
        expr: ratelimitly_server_keys_stale == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: A key file is bad. The old keys stand, but the server could not start again.
