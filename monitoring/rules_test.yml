# promtool test rules monitoring/rules_test.yml
rule_files: [rules.yml]
evaluation_interval: 1m
tests:
  # Each minute, one H100 is at 50% for 60 s, and three A100s are at 12.5% for 180 device seconds.
  - interval: 1m
    input_series:
      - series: 'flopmeter_seconds_at_peak_total{job="a", model="llama", device="H100", cluster="east"}'
        values: 0+30x10
      - series: 'flopmeter_device_seconds_total{job="a", model="llama", device="H100", cluster="east"}'
        values: 0+60x10
      - series: 'flopmeter_seconds_at_peak_total{job="b", model="llama", device="A100", cluster="west"}'
        values: 0+22.5x10
      - series: 'flopmeter_device_seconds_total{job="b", model="llama", device="A100", cluster="west"}'
        values: 0+180x10
      # A job that has stalled has no MFU, rather than 0 / 0.
      - series: 'flopmeter_seconds_at_peak_total{job="c", model="vit", device="L4", cluster="north"}'
        values: 5+0x10
      - series: 'flopmeter_device_seconds_total{job="c", model="vit", device="L4", cluster="north"}'
        values: 9+0x10
    promql_expr_test:
      # (30 + 22.5) / (60 + 180), where the mean of the two ratios would be 0.3125.
      - expr: fleet:flopmeter_mfu:ratio_rate5m
        eval_time: 10m
        exp_samples: [{labels: 'fleet:flopmeter_mfu:ratio_rate5m', value: 0.21875}]
      - expr: model:flopmeter_mfu:ratio_rate5m
        eval_time: 10m
        exp_samples: [{labels: 'model:flopmeter_mfu:ratio_rate5m{model="llama"}', value: 0.21875}]
      - expr: job:flopmeter_mfu:ratio_rate5m
        eval_time: 10m
        exp_samples:
          - {labels: 'job:flopmeter_mfu:ratio_rate5m{job="a"}', value: 0.5}
          - {labels: 'job:flopmeter_mfu:ratio_rate5m{job="b"}', value: 0.125}
      - expr: device:flopmeter_mfu:ratio_rate5m
        eval_time: 10m
        exp_samples:
          - {labels: 'device:flopmeter_mfu:ratio_rate5m{device="H100"}', value: 0.5}
          - {labels: 'device:flopmeter_mfu:ratio_rate5m{device="A100"}', value: 0.125}
      - expr: cluster:flopmeter_mfu:ratio_rate5m
        eval_time: 10m
        exp_samples:
          - {labels: 'cluster:flopmeter_mfu:ratio_rate5m{cluster="east"}', value: 0.5}
          - {labels: 'cluster:flopmeter_mfu:ratio_rate5m{cluster="west"}', value: 0.125}
