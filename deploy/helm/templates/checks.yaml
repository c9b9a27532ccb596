{{- $master := .Values.master }}
{{- $node := .Values.node }}
{{- $tls := .Values.tls }}
{{- if and (gt (int $master.replicas) 1) (not $master.etcd) }}
{{- fail "master.replicas above 1 needs master.etcd to elect a leader. Give its endpoints, or keep one master." }}
{{- end }}
{{- if and $node.enabled (ne (empty $tls.masterSecret) (empty $tls.nodeSecret)) }}
{{- fail "tls.masterSecret and tls.nodeSecret go together. Give both, or neither." }}
{{- end }}
{{- if and (without $master.admins "*") (not $tls.masterSecret) }}
{{- fail "master.admins names certificates, so it needs tls.masterSecret." }}
{{- end }}
{{- if ne (empty $node.diskDir) (empty $node.diskSize) }}
{{- fail "node.diskDir and node.diskSize go together. Give both, or neither." }}
{{- end }}
{{- if and $node.moreDiskDirs (not $node.diskDir) }}
{{- fail "node.moreDiskDirs needs node.diskDir, for the first disk." }}
{{- end }}
{{- if ne (empty $master.etcdUser) (empty $master.etcdLoginSecret) }}
{{- fail "master.etcdUser and master.etcdLoginSecret go together. Give both, or neither." }}
{{- end }}
{{- if and (or $master.etcdUser $master.etcdTlsSecret) (not $master.etcd) }}
{{- fail "a login or a TLS Secret for etcd needs master.etcd. Give its endpoints." }}
{{- end }}
{{- if (.Values.router).enabled }}
{{- if not .Values.router.engines }}
{{- fail "router.enabled needs router.engines. Give their URLs, or dns+http://SERVICE.NAMESPACE.svc:8000 for a headless Service." }}
{{- end }}
{{- if ne (empty $tls.masterSecret) (empty $tls.routerSecret) }}
{{- fail "with a router, tls.masterSecret and tls.routerSecret go together. Give both, or neither." }}
{{- end }}
{{- end }}
