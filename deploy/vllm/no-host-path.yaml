# vLLM without hostPath. It reaches every node over the network, its own host's too.
# It expects 'helm install kvpool deploy/helm' in the namespace 'default'.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: vllm
spec:
  replicas: 2
  selector:
    matchLabels: {app: vllm}
  template:
    metadata:
      labels: {app: vllm}
    spec:
      enableServiceLinks: false  # A Service named vllm would set VLLM_PORT, which vLLM reads.
      containers:
        - name: vllm
          image: vllm-kvpool:0.1.0  # From the Dockerfile beside this file.
          command: [vllm, serve]
          args:
            - HuggingFaceTB/SmolLM2-135M-Instruct
            - --kv-transfer-config
            - >-
              {"kv_connector": "KVPoolConnector", "kv_role": "kv_both",
              "kv_connector_extra_config": {"master": "kvpool-master.default.svc:7451"}}
          ports:
            - {name: http, containerPort: 8000}
          readinessProbe:  # The engine's alone: it serves with or without the pool.
            httpGet: {path: /health, port: http}
          resources:
            limits: {nvidia.com/gpu: 1}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm  # For vLLM's own processes.
          emptyDir: {medium: Memory}
