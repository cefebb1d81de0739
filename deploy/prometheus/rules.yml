# Each rule is a measure, a comparison and a threshold. Set the thresholds for your jobs.
groups:
  - name: tidegate
    rules:
      - alert: TidegateDown
        expr: up{job="tidegate"} < 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer. See its log."

      - alert: TidegateFlowFailing
        # An average also catches a flow that fails again after each restart.
        expr: (avg_over_time(tidegate_flow_up[2m]) and tidegate_flow_up) < 1
        for: 3m
        labels: { severity: critical }
        annotations:
          summary: "Flow {{ $labels.flow }} is down. EXPLAIN WHY has its error."

      - alert: TidegateWatermarkStalled
        # A source whose input has ended is at +Inf, and is left out.
        expr: (changes(tidegate_watermark_seconds[10m]) and tidegate_watermark_seconds < +Inf) < 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The watermark of {{ $labels.source }} in flow {{ $labels.flow }} stands still. EXPLAIN WHY says what holds it."

      - alert: TidegateFallingBehind
        expr: tidegate_source_behind_seconds > 600
        labels: { severity: warning }
        annotations:
          summary: "Flow {{ $labels.flow }} has not caught up with {{ $labels.source }} for ten minutes."

      - alert: TidegateCheckpointsSlow
        expr: (rate(tidegate_barrier_latency_seconds_sum[5m]) + rate(tidegate_commit_latency_seconds_sum[5m])) / rate(tidegate_commit_latency_seconds_count[5m]) > 5
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The checkpoints of flow {{ $labels.flow }} take over five seconds."

      - alert: TidegateCheckpointsStuck
        # The threshold must be well above --checkpoint-interval.
        expr: (time() - tidegate_last_checkpoint_timestamp_seconds and tidegate_flow_up == 1) > 300
        labels: { severity: critical }
        annotations:
          summary: "Flow {{ $labels.flow }} has finished no checkpoint for five minutes, and so shows no new output."

      - alert: TidegateRejectingRows
        expr: increase(tidegate_rejected_rows_total[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "Flow {{ $labels.flow }} sets rows of {{ $labels.source }} aside as {{ $labels.reason }}. See system.rejected_rows."

      - alert: TidegateDiskAlmostFull
        expr: tidegate_disk_free_bytes / tidegate_disk_size_bytes < 0.1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "The state folder's disk on {{ $labels.instance }} is over 90% full."

      - alert: TidegateDiskTooFullToCompact
        # Compaction may write a second copy of the state before it removes the first.
        expr: tidegate_state_store_bytes / tidegate_disk_free_bytes > 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The state on {{ $labels.instance }} is larger than the space that is left."
