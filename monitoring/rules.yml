# Recording rules for flopmeter's counters. MFU is always a ratio of two sums, and never an average of ratios.
groups:
  - name: flopmeter
    rules:
      - record: run:flopmeter_seconds_at_peak:rate5m
        expr: sum by (cluster, job, workload, model, device) (rate(flopmeter_seconds_at_peak_total[5m]))
      - record: run:flopmeter_hardware_seconds_at_peak:rate5m
        expr: sum by (cluster, job, workload, model, device) (rate(flopmeter_hardware_seconds_at_peak_total[5m]))
      - record: run:flopmeter_device_seconds:rate5m
        expr: sum by (cluster, job, workload, model, device) (rate(flopmeter_device_seconds_total[5m]))
      - record: run:flopmeter_seconds_at_bandwidth:rate5m
        expr: sum by (cluster, job, workload, model, device) (rate(flopmeter_seconds_at_bandwidth_total[5m]))
      - record: run:flopmeter_bandwidth_device_seconds:rate5m
        expr: sum by (cluster, job, workload, model, device) (rate(flopmeter_bandwidth_device_seconds_total[5m]))
      - record: run:flopmeter_flops:rate5m
        expr: sum by (cluster, job, workload, model, device) (rate(flopmeter_flops_total[5m]))
      - record: run:flopmeter_tokens:rate5m
        expr: sum by (cluster, job, workload, model, device) (rate(flopmeter_tokens_total[5m]))
      - record: job:flopmeter_mfu:ratio_rate5m
        expr: sum by (job) (run:flopmeter_seconds_at_peak:rate5m) / (sum by (job) (run:flopmeter_device_seconds:rate5m) > 0)
      - record: model:flopmeter_mfu:ratio_rate5m
        expr: sum by (model) (run:flopmeter_seconds_at_peak:rate5m) / (sum by (model) (run:flopmeter_device_seconds:rate5m) > 0)
      - record: device:flopmeter_mfu:ratio_rate5m
        expr: sum by (device) (run:flopmeter_seconds_at_peak:rate5m) / (sum by (device) (run:flopmeter_device_seconds:rate5m) > 0)
      - record: cluster:flopmeter_mfu:ratio_rate5m
        expr: sum by (cluster) (run:flopmeter_seconds_at_peak:rate5m) / (sum by (cluster) (run:flopmeter_device_seconds:rate5m) > 0)
      - record: fleet:flopmeter_mfu:ratio_rate5m
        expr: sum(run:flopmeter_seconds_at_peak:rate5m) / (sum(run:flopmeter_device_seconds:rate5m) > 0)
