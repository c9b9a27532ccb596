# A pool on one Linux host, with Prometheus and Grafana. Everything listens on the host's loopback.
#   SEGMENT_SIZE=16GB SOCKET_GROUP=$(id -g) docker compose -f deploy/compose/compose.yaml up -d
name: kvpool

x-daemon: &daemon
  network_mode: host
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-kvpool: &kvpool
  image: kvpool:0.1.0
  pull_policy: never
  read_only: true

services:
  master:
    <<: [*daemon, *kvpool]
    build: {context: ../.., dockerfile: deploy/Dockerfile}
    command: [master]
    volumes: [/tmp]  # For the dump reports that have left memory.
    healthcheck:
      test: [CMD, kvpool, status]
      interval: 10s

  # Docker makes the folder as root, and the node is not root.
  socket-folder:
    <<: *kvpool
    network_mode: none
    user: "0:0"
    cap_drop: [ALL]
    cap_add: [CHOWN]
    entrypoint: [chown]
    command: ["7451:7451", /run/kvpool]
    volumes: ["/var/lib/kvpool-sockets:/run/kvpool"]
    depends_on: [master]

  node:
    <<: [*daemon, *kvpool]
    command:
      - node
      - --segment-size=${SEGMENT_SIZE:-1GB}
      - --socket-dir=/var/lib/kvpool-sockets
      - --socket-group=${SOCKET_GROUP:-7451}
      - --health-listen=127.0.0.1:7454
    group_add: ["${SOCKET_GROUP:-7451}"]
    # The same path on both sides, so that engines on the host need no setting. It is not under
    # /run, since Docker restarts the node after a reboot but does not repeat the chown.
    volumes: ["/var/lib/kvpool-sockets:/var/lib/kvpool-sockets"]
    stop_grace_period: 30s  # Above --stop-timeout.
    healthcheck:
      test:
        - CMD
        - python3
        - -c
        - >-
          import http.client; node = http.client.HTTPConnection("127.0.0.1:7454");
          node.request("GET", "/readyz"); raise SystemExit(node.getresponse().status != 200)
      interval: 10s
      start_period: 5m
    depends_on:
      master: {condition: service_started}  # So the node stops first, while it can still save.
      socket-folder: {condition: service_completed_successfully}

  prometheus:
    <<: *daemon
    image: prom/prometheus:v3.5.0
    command:
      - --config.file=/etc/prometheus/prometheus.yaml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=127.0.0.1:9090
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yaml:ro
      - ../helm/monitoring/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus

  grafana:
    <<: *daemon
    image: grafana/grafana:12.1.0
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_AUTH_ANONYMOUS_ENABLED: "true"  # To view only.
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/kvpool.json
    volumes:
      - ./grafana-datasource.yaml:/etc/grafana/provisioning/datasources/kvpool.yaml:ro
      - ./grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/kvpool.yaml:ro
      - ../helm/monitoring/dashboard.json:/etc/grafana/dashboards/kvpool.json:ro

volumes:
  prometheus:
