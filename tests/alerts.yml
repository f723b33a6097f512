# For `promtool test rules`: one event after a quiet start raises its alert, and no other.
rule_files: [../docs/alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'onceward_claims_total{outcome="claimed"}', values: 0+100x40}
      - {series: 'onceward_claims_total{outcome="mismatched"}', values: 0+0x40}
      - {series: 'onceward_claims_total{outcome="in_doubt"}', values: 0+0x4 1+0x35}
      - {series: onceward_keys_in_doubt, values: 0+0x4 1+0x35}
      - {series: onceward_synced, values: 1+0x40}
    promql_expr_test:
      - {expr: ALERTS, eval_time: 4m, exp_samples: []}
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 6m
        exp_samples: [{labels: '{alertname="OncewardClientToldOutcomeUnknown"}', value: 1}]
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 25m
        exp_samples: [{labels: '{alertname="OncewardKeysInDoubt"}', value: 1}]
