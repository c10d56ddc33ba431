groups:
  - name: stepscope
    rules:
      # A tenant whose use is unknown, as on MIG or under MPS, has no busy time and never matches.
      - alert: GpuHeldButUnused
        expr: |
          increase(stepscope_tenant_busy_seconds_total[6h]) / increase(stepscope_tenant_share_seconds_total[6h]) < 0.15
          and increase(stepscope_tenant_held_seconds_total[6h]) > 0.98 * 6 * 3600
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.tenant }} has used under 15% of what it holds of GPU {{ $labels.gpu }} on {{ $labels.Hostname }} for 6 hours"
