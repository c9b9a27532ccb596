# One file for the daemons and the engines.
master:
  - pool.example:7451
  - "[::1]:7451"
segment_size: 200 GB
eviction: adaptive
timeout_s: 2.5
shared_memory: false
numa_node: 1
socket_dir: /run/kvpool
tenant_id: équipe 007
