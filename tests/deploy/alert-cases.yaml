# For 'promtool test rules'. A check with no exp_alerts expects silence.
rule_files: [../../deploy/helm/monitoring/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a master stops, one's target vanishes, and one only stands by
    interval: 1m
    input_series:
      - {series: 'up{job="kvpool", instance="a"}', values: 1x4 0x10}
      - {series: 'kvpool_leader{job="kvpool", instance="a"}', values: 1x4 stale}
      - {series: 'up{job="kvpool/gone", instance="b"}', values: 1x4 stale}
      - {series: 'kvpool_leader{job="kvpool/gone", instance="b"}', values: 1x4 stale}
      - {series: 'up{job="kvpool/standby", instance="d"}', values: 1x15}
      - {series: 'kvpool_leader{job="kvpool/standby", instance="d"}', values: 1x4 0x10}
      - {series: 'up{job="vllm", instance="e"}', values: 0x15}
    alert_rule_test:
      - {alertname: KVPoolDown, eval_time: 6m}
      - alertname: KVPoolDown
        eval_time: 8m
        exp_alerts:
          - exp_labels: {severity: critical, job: kvpool}
            exp_annotations:
              summary: "kvpool has no leading master. Check the masters, and etcd if they use it."
          - exp_labels: {severity: critical, job: kvpool/gone}
            exp_annotations:
              summary: "kvpool/gone has no leading master. Check the masters, and etcd if they use it."
          - exp_labels: {severity: critical, job: kvpool/standby}
            exp_annotations:
              summary: "kvpool/standby has no leading master. Check the masters, and etcd if they use it."
      - {alertname: KVPoolMasterDown, eval_time: 15m}

  - name: a standby takes over, and the old leader stays down
    interval: 1m
    input_series:
      - {series: 'up{job="kvpool", instance="a"}', values: 1x4 0x20}
      - {series: 'up{job="kvpool", instance="b"}', values: 1x25}
      - {series: 'kvpool_leader{job="kvpool", instance="a"}', values: 1x4 stale}
      - {series: 'kvpool_leader{job="kvpool", instance="b"}', values: 0x4 1x20}
      - {series: 'kvpool_capacity_bytes{job="kvpool", instance="a"}', values: 100x4 stale}
      - {series: 'kvpool_capacity_bytes{job="kvpool", instance="b"}', values: 0x4 100x20}
    alert_rule_test:
      - {alertname: KVPoolDown, eval_time: 20m}
      - {alertname: KVPoolNoMemory, eval_time: 20m}
      - {alertname: KVPoolCapacityLost, eval_time: 20m}
      - alertname: KVPoolMasterDown
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: kvpool, instance: a}
            exp_annotations:
              summary: "The standby a is down, so it cannot take over. Check its log."

  - name: nodes leave, and a standby has none as usual
    interval: 1m
    input_series:
      - {series: 'kvpool_leader{job="kvpool", instance="a"}', values: 1x40}
      - {series: 'kvpool_leader{job="kvpool", instance="b"}', values: 0x40}
      - {series: 'kvpool_capacity_bytes{job="kvpool", instance="a"}', values: 100x4 50x14 0x20}
      - {series: 'kvpool_capacity_bytes{job="kvpool", instance="b"}', values: 0x40}
    alert_rule_test:
      - {alertname: KVPoolNoMemory, eval_time: 18m}
      - {alertname: KVPoolCapacityLost, eval_time: 10m}
      - alertname: KVPoolCapacityLost
        eval_time: 18m
        exp_alerts:
          - exp_labels: {severity: warning, job: kvpool}
            exp_annotations:
              summary: "kvpool has 50% of its recent memory. See which nodes 'kvpool status' does not show as up."
      - {alertname: KVPoolCapacityLost, eval_time: 30m}
      - alertname: KVPoolNoMemory
        eval_time: 30m
        exp_alerts:
          - exp_labels: {severity: critical, job: kvpool, instance: a}
            exp_annotations:
              summary: "No node lends memory to kvpool. Check the nodes' logs."

  - name: a disk has an error, and later hangs
    interval: 1m
    input_series:
      - {series: 'kvpool_failures_total{job="kvpool", instance="a", reason="disk"}', values: 0x9 1x60}
      - {series: 'kvpool_node_disk_up{job="kvpool", instance="a", node="n"}', values: 1x49 0x20}
    alert_rule_test:
      - {alertname: KVPoolDiskFailing, eval_time: 9m}
      - alertname: KVPoolDiskFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: kvpool}
            exp_annotations:
              summary: "A disk of kvpool fails or hangs. Its node's log says how."
      - {alertname: KVPoolDiskFailing, eval_time: 45m}
      - alertname: KVPoolDiskFailing
        eval_time: 60m
        exp_alerts:
          - exp_labels: {severity: warning, job: kvpool}
            exp_annotations:
              summary: "A disk of kvpool fails or hangs. Its node's log says how."

  - name: checksums fail steadily in one pool, and once in another
    interval: 1m
    input_series:
      - {series: 'kvpool_failures_total{job="kvpool", instance="a", reason="checksum"}', values: 0+1x20}
      - {series: 'kvpool_failures_total{job="kvpool/well", instance="c", reason="checksum"}', values: 0x16 9x4}
    alert_rule_test:
      - alertname: KVPoolChecksumFailures
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: kvpool}
            exp_annotations:
              summary: "Blocks of kvpool keep failing their checksum. Look for bad memory or disks, or a pool so small that blocks are evicted while they are read."

  - name: a quarter of the puts find no space
    interval: 1m
    input_series:
      - {series: 'kvpool_failures_total{job="kvpool", instance="a", reason="no_space"}', values: 0+25x20}
      - {series: 'kvpool_failures_total{job="kvpool", instance="a", reason="throttled"}', values: 0+1x20}
      - {series: 'kvpool_puts_total{job="kvpool", instance="a", outcome="no_space"}', values: 0+25x20}
      - {series: 'kvpool_puts_total{job="kvpool", instance="a", outcome="throttled"}', values: 0+1x20}
      - {series: 'kvpool_puts_total{job="kvpool", instance="a", outcome="stored"}', values: 0+74x20}
    alert_rule_test:
      - alertname: KVPoolPutsRefused
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: kvpool, reason: no_space}
            exp_annotations:
              summary: "kvpool refuses 25% of its puts as no_space. Add memory, or raise the cap."

  - name: one model's engines meet faults
    interval: 1m
    input_series:
      - {series: 'vllm:kvpool_requests_total{model_name="sick"}', values: 0+100x20}
      - {series: 'vllm:kvpool_failed_lookups_total{model_name="sick"}', values: 0+6x20}
      - {series: 'vllm:kvpool_failed_loads_total{model_name="sick"}', values: 0+4x20}
      - {series: 'vllm:kvpool_requests_total{model_name="well"}', values: 0+100x20}
      - {series: 'vllm:kvpool_failed_lookups_total{model_name="well"}', values: 0+1x20}
      - {series: 'vllm:kvpool_failed_loads_total{model_name="well"}', values: 0+0x20}
    alert_rule_test:
      - alertname: KVPoolEnginesFailing
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, model_name: sick}
            exp_annotations:
              summary: "10% of requests for sick recompute because of a fault. Run 'kvpool doctor' beside an engine."

  - name: one model's hits stop, one's go on, and one's traffic stops
    interval: 1m
    input_series:
      - {series: 'kvpool_prompt_tokens_total{job="kvpool", instance="a", model="fell"}', values: 0+100x200}
      - {series: 'kvpool_prompt_supplied_tokens_total{job="kvpool", instance="a", model="fell"}', values: 0+80x120 9600x79}
      - {series: 'kvpool_prompt_tokens_total{job="kvpool", instance="a", model="steady"}', values: 0+100x200}
      - {series: 'kvpool_prompt_supplied_tokens_total{job="kvpool", instance="a", model="steady"}', values: 0+80x200}
      - {series: 'kvpool_prompt_tokens_total{job="kvpool", instance="a", model="idle"}', values: 0+100x120 12000x79}
      - {series: 'kvpool_prompt_supplied_tokens_total{job="kvpool", instance="a", model="idle"}', values: 0+80x120 9600x79}
    alert_rule_test:
      - {alertname: KVPoolHitRateFell, eval_time: 120m}
      - alertname: KVPoolHitRateFell
        eval_time: 200m
        exp_alerts:
          - exp_labels: {severity: warning, job: kvpool, model: fell}
            exp_annotations:
              summary: "The hit rate of fell is under half of its daily rate. See the misses by reason, or run 'kvpool explain'."

  - name: one pool is split, paused, small and busy, and another is well
    interval: 1m
    input_series:
      - {series: 'kvpool_misses_total{job="kvpool", instance="a", reason="other_namespace"}', values: 0+50x70}
      - {series: 'kvpool_misses_total{job="kvpool", instance="a", reason="never_stored"}', values: 0+50x70}
      - {series: 'kvpool_misses_total{job="kvpool/well", instance="c", reason="other_namespace"}', values: 0+1x70}
      - {series: 'kvpool_misses_total{job="kvpool/well", instance="c", reason="other_tenant"}', values: 0+50x70}
      - {series: 'kvpool_misses_total{job="kvpool/well", instance="c", reason="never_stored"}', values: 0+50x70}
      - {series: 'kvpool_paused{job="kvpool", instance="a", operation="loads"}', values: 1x70}
      - {series: 'kvpool_paused{job="kvpool", instance="a", operation="saves"}', values: 0x70}
      - {series: 'kvpool_estimated_hit_rate{job="kvpool", instance="a", capacity_factor="1"}', values: 0.25x70}
      - {series: 'kvpool_estimated_hit_rate{job="kvpool", instance="a", capacity_factor="2"}', values: 0.5x70}
      - {series: 'kvpool_estimated_hit_rate{job="kvpool/well", instance="c", capacity_factor="1"}', values: 0.5x70}
      - {series: 'kvpool_estimated_hit_rate{job="kvpool/well", instance="c", capacity_factor="2"}', values: 0.55x70}
      - {series: 'kvpool_estimated_hit_rate_by_disk{job="kvpool", instance="a", capacity_factor="1"}', values: 0.25x70}
      - {series: 'kvpool_estimated_hit_rate_by_disk{job="kvpool", instance="a", capacity_factor="2"}', values: 0.75x70}
      - {series: 'kvpool_estimated_hit_rate_by_disk{job="kvpool/well", instance="c", capacity_factor="1"}', values: 0.5x70}
      - {series: 'kvpool_estimated_hit_rate_by_disk{job="kvpool/well", instance="c", capacity_factor="2"}', values: 0.55x70}
      - {series: 'kvpool_process_cpu_seconds_total{job="kvpool", instance="a"}', values: 0+54x70}
      - {series: 'kvpool_process_cpu_seconds_total{job="kvpool/well", instance="c"}', values: 0+12x70}
    alert_rule_test:
      - alertname: KVPoolNamespacesDiffer
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: info, job: kvpool}
            exp_annotations:
              summary: "Engines of kvpool miss blocks that another namespace has. 'kvpool explain' names the field that differs."
      - {alertname: KVPoolPaused, eval_time: 30m}
      - alertname: KVPoolPaused
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: warning, job: kvpool, operation: loads}
            exp_annotations:
              summary: "kvpool still has loads paused. Resume with 'kvpool pause loads --undo'."
      - alertname: KVPoolTooSmall
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: info, job: kvpool}
            exp_annotations:
              summary: "With twice the memory, kvpool would hit a further 25% of prompt blocks."
      - alertname: KVPoolDiskTooSmall
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: info, job: kvpool}
            exp_annotations:
              summary: "With twice the disk, kvpool would hit a further 50% of prompt blocks."
      - alertname: KVPoolMasterBusy
        eval_time: 70m
        exp_alerts:
          - exp_labels: {severity: warning, job: kvpool, instance: a}
            exp_annotations:
              summary: "The master a uses most of its one thread. Use larger blocks, or split the pool."

  - name: nodes are lost, slow between tries, or briefly silent, and the master sheds calls
    interval: 1m
    input_series:
      - {series: 'kvpool_node_state{job="kvpool", node="killed", state="lost"}', values: 0x4 1x20}
      - {series: 'kvpool_node_disk_state{job="kvpool", node="killed", state="lost"}', values: 0x4 1x20}
      - {series: 'kvpool_node_disk_up{job="kvpool", node="killed"}', values: 1x4 0x20}
      - {series: 'kvpool_node_state{job="kvpool", node="restarted", state="lost"}', values: 0x10 1 1 0x10}
      - {series: 'kvpool_node_state{job="kvpool", node="slow", state="slow"}', values: 0x4 1 1 1 0 1 1 1 0 1 1 1 0 1 1 1 0}
      - {series: 'kvpool_node_state{job="kvpool", node="paused", state="silent"}', values: 0x13 1 0x10}
      - {series: 'kvpool_node_state{job="kvpool", node="walled disk", state="slow"}', values: 0x24}
      - {series: 'kvpool_node_disk_state{job="kvpool", node="walled disk", state="unreachable"}', values: 0x4 1x20}
      - {series: 'kvpool_shed_total{job="kvpool", operation="lookup"}', values: 0x4 100+100x20}
      - {series: 'kvpool_shed_total{job="kvpool/one burst", operation="lookup"}', values: 0x9 100x15}
    alert_rule_test:
      - {alertname: KVPoolDiskFailing, eval_time: 16m}
      - alertname: KVPoolNodeLost
        eval_time: 12m
        exp_alerts:
          - exp_labels: {severity: warning, job: kvpool, node: killed}
            exp_annotations:
              summary: "The node killed or one of its disks left kvpool without warning. Start it again, or run 'kvpool forget'."
      - alertname: KVPoolNodeUnhealthy
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, job: kvpool, node: slow}
            exp_annotations:
              summary: "The node slow of kvpool is slow, unreachable or silent. 'kvpool status' says which."
          - exp_labels: {severity: warning, job: kvpool, node: walled disk}
            exp_annotations:
              summary: "The node walled disk of kvpool is slow, unreachable or silent. 'kvpool status' says which."
      - alertname: KVPoolMasterShedding
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, job: kvpool}
            exp_annotations:
              summary: "The master of kvpool is overloaded, so lookups miss and saves are dropped. Use larger blocks, or split the pool."
