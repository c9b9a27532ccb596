image:
  repository: kvpool  # Build deploy/Dockerfile, and push it where your cluster pulls from.
  tag: ""  # The chart's appVersion if empty.
  pullPolicy: IfNotPresent
  pullSecrets: []  # Names of Secrets.

master:
  replicas: 1  # More than 1 adds standbys, which needs etcd.
  etcd: []  # Endpoints of an etcd that you run, such as etcd.default.svc:2379.
  etcdUser: ""  # If etcd has authentication on.
  etcdLoginSecret: ""  # A Secret whose key `password` has that user's password.
  etcdTlsSecret: ""  # A Secret with etcd's ca.crt, and a tls.crt and tls.key for the masters.
  etcdClientCertificate: true  # Turn it off if that Secret has only ca.crt.
  eviction: lru
  # Certificate names that may purge, drain and pause, or "*" for every caller. Commands that are run in
  # the master's own pod always may.
  admins: []
  listenHost: 0.0.0.0  # "::" in an IPv6 cluster.
  extraArgs: []
  resources:  # The master uses one core. docs/performance.md gives its memory for each block.
    requests: {cpu: 1, memory: 1Gi}
  podAnnotations: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []

node:
  enabled: true
  segmentSize: 4Gi  # Memory that each host lends, in Mi, Gi or Ti.
  extraMemory: 512Mi  # For the process itself. The chart adds what grows with the sizes.
  cpu: 1  # A CPU request. There is no limit.
  hugePages: ""  # 2Mi or 1Gi, whichever is the hosts' default, takes the segment from huge pages.

  # Folders on the host. In each, the chart makes and owns a folder named NAME.NAMESPACE.
  socketDir: /run  # Empty for no shared memory.
  segmentDir: ""  # On tmpfs, such as /dev/shm, or hugetlbfs. It keeps blocks through a restart.
  diskDir: ""
  moreDiskDirs: []  # A folder on each further disk.
  diskSize: ""  # Of each disk.

  socketGroup: 7451  # Pods in this group may map the segment.
  stopTimeoutSeconds: 20  # Time to save memory to disk. The pod's grace period is 10 s more.
  hostNetwork: false
  rdma:
    resource: ""  # A device plugin's, such as rdma/hca_shared_devices_a. It turns RDMA on.
    protocol: rdma  # Or efa, with the resource vpc.amazonaws.com/efa.
    devices: ""  # Comma-separated NICs; all if empty.
    # Runs the node as root with only IPC_LOCK, which Kubernetes gives to no other user. Turn it
    # off if your container runtime has no limit on locked memory.
    ipcLock: true
  maxUnavailable: 1
  extraArgs: []
  podAnnotations: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}

# `kvpool route`, behind the Service NAME-router on port 7450. It has no authentication of its own.
router:
  enabled: false
  # Each is a URL, or dns+http://SERVICE.NAMESPACE.svc:8000 for every pod of a headless Service.
  engines: []
  prefill: []  # Engines that only prefill, in the same forms.
  replicas: 1  # Each remembers only the prompts that it has routed.
  extraArgs: []
  resources:  # Large request bodies can take 2Gi more. docs/routing.md has the limits.
    requests: {cpu: 1, memory: 512Mi}
  podAnnotations: {}
  priorityClassName: ""
  nodeSelector: {}
  tolerations: []

# Secrets with ca.crt, tls.crt and tls.key. With them, every client needs a certificate.
tls:
  masterSecret: ""  # For server and client use, naming each master as SERVICE.NAMESPACE.svc.
  nodeSecret: ""
  routerSecret: ""  # For its calls to the master. Its own clients use plain HTTP.

monitoring:
  serviceMonitor: false  # This and the alerts need the Prometheus Operator.
  alerts: false  # The alerts and the dashboard cover every pool, so one release is enough.
  dashboard: false  # A ConfigMap for Grafana's sidecar.
  labels: {}  # Those by which your Prometheus selects, such as release: kube-prometheus-stack.
