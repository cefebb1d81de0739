# promtool test rules rules.test.yml. In each test, one series must raise the alert and the others must not.
rule_files: [rules.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'up{job="tidegate", instance="down"}', values: 0x30 }
      - { series: 'up{job="tidegate", instance="blip"}', values: 1x28 0 1 }
      - { series: 'tidegate_flow_up{flow="flapping"}', values: 1x20 0 1 0 1 0 1 0 1 0 1 }
      - { series: 'tidegate_flow_up{flow="restarted once"}', values: 1x27 0 1 1 }
      - { series: 'tidegate_flow_up{flow="dropped"}', values: 0x28 stale }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 30m
        exp_samples:
          - { labels: 'ALERTS{alertname="TidegateDown", alertstate="firing", severity="critical", job="tidegate", instance="down"}', value: 1 }
          - { labels: 'ALERTS{alertname="TidegateFlowFailing", alertstate="firing", severity="critical", flow="flapping"}', value: 1 }

  - interval: 1m
    input_series:
      - { series: 'tidegate_watermark_seconds{flow="f", source="still"}', values: 0+60x10 600x19 }
      - { series: 'tidegate_watermark_seconds{flow="f", source="moving"}', values: 0+60x30 }
      - { series: 'tidegate_watermark_seconds{flow="f", source="ended"}', values: +Inf+0x30 }
      - { series: 'tidegate_source_behind_seconds{flow="f", source="flood"}', values: 0+60x30 }
      - { series: 'tidegate_source_behind_seconds{flow="f", source="burst"}', values: 0x25 60+60x4 }
    alert_rule_test:
      - alertname: TidegateWatermarkStalled
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, flow: f, source: still }
            exp_annotations: { summary: The watermark of still in flow f stands still. EXPLAIN WHY says what holds it. }
      - alertname: TidegateFallingBehind
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, flow: f, source: flood }
            exp_annotations: { summary: Flow f has not caught up with flood for ten minutes. }

  - interval: 1m
    input_series:
      - { series: 'tidegate_barrier_latency_seconds_sum{flow="slow"}', values: 0+20x30 }
      - { series: 'tidegate_commit_latency_seconds_sum{flow="slow"}', values: 0+40x30 }
      - { series: 'tidegate_commit_latency_seconds_count{flow="slow"}', values: 0+10x30 }
      - { series: 'tidegate_barrier_latency_seconds_sum{flow="quick"}', values: 0+1x30 }
      - { series: 'tidegate_commit_latency_seconds_sum{flow="quick"}', values: 0+2x30 }
      - { series: 'tidegate_commit_latency_seconds_count{flow="quick"}', values: 0+60x30 }
      - { series: 'tidegate_last_checkpoint_timestamp_seconds{flow="quick"}', values: 0+60x30 }
      - { series: 'tidegate_last_checkpoint_timestamp_seconds{flow="stuck"}', values: 0+60x20 1200x9 }
      - { series: 'tidegate_flow_up{flow="quick"}', values: 1x30 }
      - { series: 'tidegate_flow_up{flow="stuck"}', values: 1x30 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 30m
        exp_samples:
          - { labels: 'ALERTS{alertname="TidegateCheckpointsSlow", alertstate="firing", severity="warning", flow="slow"}', value: 1 }
          - { labels: 'ALERTS{alertname="TidegateCheckpointsStuck", alertstate="firing", severity="critical", flow="stuck"}', value: 1 }

  - interval: 1m
    input_series:
      - { series: 'tidegate_rejected_rows_total{reason="late"}', values: 0x25 3x4 }
      - { series: 'tidegate_rejected_rows_total{reason="malformed"}', values: 0x5 3x24 }
      - { series: 'tidegate_disk_free_bytes{instance="full"}', values: 9x30 }
      - { series: 'tidegate_disk_size_bytes{instance="full"}', values: 100x30 }
      - { series: 'tidegate_state_store_bytes{instance="full"}', values: 5x30 }
      - { series: 'tidegate_disk_free_bytes{instance="tight"}', values: 40x30 }
      - { series: 'tidegate_disk_size_bytes{instance="tight"}', values: 100x30 }
      - { series: 'tidegate_state_store_bytes{instance="tight"}', values: 50x30 }
    promql_expr_test:
      - expr: ALERTS{alertstate="firing"}
        eval_time: 30m
        exp_samples:
          - { labels: 'ALERTS{alertname="TidegateRejectingRows", alertstate="firing", severity="warning", reason="late"}', value: 1 }
          - { labels: 'ALERTS{alertname="TidegateDiskAlmostFull", alertstate="firing", severity="critical", instance="full"}', value: 1 }
          - { labels: 'ALERTS{alertname="TidegateDiskTooFullToCompact", alertstate="firing", severity="warning", instance="tight"}', value: 1 }
