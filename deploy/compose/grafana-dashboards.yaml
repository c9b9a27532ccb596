apiVersion: 1
providers:
  - name: kvpool
    type: file
    options: {path: /etc/grafana/dashboards}
