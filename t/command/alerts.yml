# For `promtool test rules`. Every fault begins at 10m and is over at 30m.
rule_files: [../../deploy/alerts.yml]

tests:
  - name: a healthy fleet raises nothing, even while it limits, idles and gets junk
    interval: 1m
    input_series:
      - { series: 'ratelimitly_failures_total{cause="timeout"}', values: 0x10 3x30 }
      - { series: 'ratelimitly_breaker_open', values: 0x40 }
      - { series: 'ratelimitly_requests_total{scope="api",outcome="limited"}', values: 0+50x40 }
      - { series: 'ratelimitly_requests_total{scope="busy",outcome="limited"}', values: 0+500x40 }
      - { series: 'ratelimitly_requests_total{scope="busy",outcome="allowed"}', values: 0+5000x40 }
      - { series: 'up{job="ratelimitly-server"}', values: 1x40 }
      - { series: 'up{job="other"}', values: 0x40 }
      - { series: 'ratelimitly_server_drops_total{reason="malformed"}', values: 0+50x40 }
      - { series: 'ratelimitly_server_decisions_total{outcome="limited"}', values: 0+50x40 }
      - { series: 'ratelimitly_server_held{kind="buckets"}', values: 80x40 }
      - { series: 'ratelimitly_server_bound{kind="buckets"}', values: 100x40 }
      - { series: 'ratelimitly_server_held{kind="replies"}', values: 100x40 }
      - { series: 'ratelimitly_server_bound{kind="replies"}', values: 100x40 }
      - { series: 'ratelimitly_server_save_failures_total', values: 0x10 1x30 }
      - { series: 'ratelimitly_server_save_age_seconds', values: 0+60x40 }
      - { series: 'ratelimitly_server_keys_stale', values: 0x40 }
      - { series: 'ratelimitly_server_store_up', values: 1x40 }
    promql_expr_test:
      - { expr: 'max_over_time(ALERTS{alertstate="firing"}[40m])', eval_time: 40m, exp_samples: [] }

  - name: each fault raises its alert, which ends with it
    interval: 1m
    input_series:
      - { series: 'ratelimitly_failures_total{cause="timeout"}', values: 0x10 0+5x20 100x10 }
      - { series: 'ratelimitly_breaker_open', values: 0x10 1x20 0x10 }
      - { series: 'ratelimitly_requests_total{scope="api",outcome="invalid"}', values: 0x10 0+5x20 100x10 }
      - { series: 'ratelimitly_requests_total{scope="api",outcome="limited"}', values: 0x10 0+500x20 10000x10 }
      - { series: 'ratelimitly_requests_total{scope="api",outcome="shed"}', values: 0x10 0+5x20 100x10 }
      - { series: 'up{job="ratelimitly-server"}', values: 1x10 0x20 1x10 }
      - { series: 'ratelimitly_server_drops_total{reason="key"}', values: 0x10 0+5x20 100x10 }
      - { series: 'ratelimitly_server_drops_total{reason="clock"}', values: 0x10 0+5x20 100x10 }
      - { series: 'ratelimitly_server_drops_total{reason="late"}', values: 0x10 0+5x20 100x10 }
      - { series: 'ratelimitly_server_evictions_total', values: 0x10 0+5x20 100x10 }
      - { series: 'ratelimitly_server_quotas_refused_total', values: 0x10 0+5x20 100x10 }
      - { series: 'ratelimitly_server_held{kind="buckets"}', values: 0x10 81x20 0x10 }
      - { series: 'ratelimitly_server_bound{kind="buckets"}', values: 100x42 }
      - { series: 'ratelimitly_server_save_failures_total', values: 0x10 0+5x20 100x10 }
      - { series: 'ratelimitly_server_keys_stale', values: 0x10 1x20 0x10 }
      - { series: 'ratelimitly_server_store_up', values: 1x10 0x20 1x10 }
      - { series: 'ratelimitly_server_drops_total{reason="store"}', values: 0x10 0+5x20 100x10 }
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples:
          - { labels: '{alertname="RateLimitlyNoDecisions"}', value: 1 }
          - { labels: '{alertname="RateLimitlyBreakerOpen"}', value: 1 }
          - { labels: '{alertname="RateLimitlyUnusableRequests"}', value: 1 }
          - { labels: '{alertname="RateLimitlyManyRefusals"}', value: 1 }
          - { labels: '{alertname="RateLimitlyShedding"}', value: 1 }
          - { labels: '{alertname="RateLimitlyServerDown"}', value: 1 }
          - { labels: '{alertname="RateLimitlyServerDropping"}', value: 2 }
          - { labels: '{alertname="RateLimitlyServerBehind"}', value: 1 }
          - { labels: '{alertname="RateLimitlyServerFull"}', value: 1 }
          - { labels: '{alertname="RateLimitlyServerRefusingQuotas"}', value: 1 }
          - { labels: '{alertname="RateLimitlyServerFilling"}', value: 1 }
          - { labels: '{alertname="RateLimitlyServerCannotSave"}', value: 1 }
          - { labels: '{alertname="RateLimitlyServerStaleKeys"}', value: 1 }
          - { labels: '{alertname="RateLimitlyStoreAway"}', value: 1 }
      - { expr: ALERTS, eval_time: 40m, exp_samples: [] }
    alert_rule_test:
      - alertname: RateLimitlyNoDecisions
        eval_time: 25m
        exp_alerts:
          - exp_labels: { severity: critical, cause: timeout }
            exp_annotations:
              summary: Requests get no decision (timeout), so the fail policy rules. Run ratelimitly doctor.
