# A pool is one job, named 'kvpool' or 'kvpool/NAME', that scrapes all its masters. None of these
# means that requests fail: engines recompute what the pool does not give them.
groups:
  - name: kvpool
    rules:
      - alert: KVPoolDown
        # Kubernetes drops the target of a pod that is gone, so a recent one counts too.
        expr: >-
          group by (job) (last_over_time(up{job=~"kvpool(/.*)?"}[6h]))
          unless on (job) kvpool_leader == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.job }} has no leading master. Check the masters, and etcd if they use it."

      - alert: KVPoolMasterDown
        expr: up == 0 and on (job) kvpool_leader == 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The standby {{ $labels.instance }} is down, so it cannot take over. Check its log."

      - alert: KVPoolNoMemory
        expr: kvpool_capacity_bytes == 0 and kvpool_leader == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "No node lends memory to {{ $labels.job }}. Check the nodes' logs."

      - alert: KVPoolCapacityLost
        expr: >-
          (max by (job) (kvpool_capacity_bytes) > 0)
          / max by (job) (max_over_time(kvpool_capacity_bytes[1h])) < 0.9
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} has {{ $value | humanizePercentage }} of its recent memory. See which nodes 'kvpool status' does not show as up."

      - alert: KVPoolNodeLost
        expr: >-
          group by (job, node) (
            kvpool_node_state{state="lost"} == 1 or kvpool_node_disk_state{state="lost"} == 1
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The node {{ $labels.node }} or one of its disks left {{ $labels.job }} without warning. Start it again, or run 'kvpool forget'."

      - alert: KVPoolNodeUnhealthy
        # A node that is tried again is up for a moment, which must not end the alert.
        expr: >-
          group by (job, node) (
            avg_over_time(kvpool_node_state{state=~"slow|unreachable|silent"}[5m]) > 0.4
            or avg_over_time(kvpool_node_disk_state{state="unreachable"}[5m]) > 0.4
          )
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "The node {{ $labels.node }} of {{ $labels.job }} is slow, unreachable or silent. 'kvpool status' says which."

      - alert: KVPoolDiskFailing
        expr: >-
          sum by (job) (increase(kvpool_failures_total{reason="disk"}[30m])) > 0
          or count by (job) (kvpool_node_disk_up == 0 unless on (job, node) kvpool_node_disk_state{state="lost"} == 1)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A disk of {{ $labels.job }} fails or hangs. Its node's log says how."

      - alert: KVPoolChecksumFailures
        expr: sum by (job) (rate(kvpool_failures_total{reason="checksum"}[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Blocks of {{ $labels.job }} keep failing their checksum. Look for bad memory or disks, or a pool so small that blocks are evicted while they are read."

      - alert: KVPoolPutsRefused
        expr: >-
          sum by (job, reason) (rate(kvpool_failures_total{reason=~"no_space|too_large|throttled|over_cap"}[5m]))
          / on (job) group_left sum by (job) (rate(kvpool_puts_total[5m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} refuses {{ $value | humanizePercentage }} of its puts as {{ $labels.reason }}. Add memory, or raise the cap."

      - alert: KVPoolEnginesFailing
        expr: >-
          sum by (model_name) (rate(vllm:kvpool_failed_lookups_total[5m]) + rate(vllm:kvpool_failed_loads_total[5m]))
          / sum by (model_name) (rate(vllm:kvpool_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests for {{ $labels.model_name }} recompute because of a fault. Run 'kvpool doctor' beside an engine."

      - alert: KVPoolHitRateFell
        expr: >-
          sum by (job, model) (rate(kvpool_prompt_supplied_tokens_total[30m]))
          / sum by (job, model) (rate(kvpool_prompt_tokens_total[30m]))
          < 0.5 * (
            sum by (job, model) (rate(kvpool_prompt_supplied_tokens_total[1d]))
            / sum by (job, model) (rate(kvpool_prompt_tokens_total[1d])) > 0.1
          )
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: "The hit rate of {{ $labels.model }} is under half of its daily rate. See the misses by reason, or run 'kvpool explain'."

      - alert: KVPoolNamespacesDiffer
        expr: >-
          sum by (job) (rate(kvpool_misses_total{reason="other_namespace"}[10m]))
          / sum by (job) (rate(kvpool_misses_total[10m])) > 0.2
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "Engines of {{ $labels.job }} miss blocks that another namespace has. 'kvpool explain' names the field that differs."

      - alert: KVPoolPaused
        expr: max by (job, operation) (kvpool_paused) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.job }} still has {{ $labels.operation }} paused. Resume with 'kvpool pause {{ $labels.operation }} --undo'."

      - alert: KVPoolTooSmall
        expr: >-
          max by (job) (kvpool_estimated_hit_rate{capacity_factor="2"})
          - max by (job) (kvpool_estimated_hit_rate{capacity_factor="1"}) > 0.1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "With twice the memory, {{ $labels.job }} would hit a further {{ $value | humanizePercentage }} of prompt blocks."

      - alert: KVPoolDiskTooSmall
        expr: >-
          max by (job) (kvpool_estimated_hit_rate_by_disk{capacity_factor="2"})
          - max by (job) (kvpool_estimated_hit_rate_by_disk{capacity_factor="1"}) > 0.1
        for: 1h
        labels: {severity: info}
        annotations:
          summary: "With twice the disk, {{ $labels.job }} would hit a further {{ $value | humanizePercentage }} of prompt blocks."

      - alert: KVPoolMasterBusy
        expr: rate(kvpool_process_cpu_seconds_total[5m]) > 0.7
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The master {{ $labels.instance }} uses most of its one thread. Use larger blocks, or split the pool."

      - alert: KVPoolMasterShedding
        expr: sum by (job) (rate(kvpool_shed_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The master of {{ $labels.job }} is overloaded, so lookups miss and saves are dropped. Use larger blocks, or split the pool."
