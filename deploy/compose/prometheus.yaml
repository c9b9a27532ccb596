global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [alerts.yaml]

scrape_configs:
  # One job for each pool, with all its masters. The alerts expect 'kvpool' or 'kvpool/NAME'.
  - job_name: kvpool
    static_configs:
      - targets: ["127.0.0.1:7452"]
  - job_name: vllm
    static_configs:
      - targets: ["127.0.0.1:8000"]
