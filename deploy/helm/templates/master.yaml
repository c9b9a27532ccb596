{{- /*
A Deployment and a Service for each master. Clients need an address for each, and a StatefulSet
would not replace a pod whose host is unreachable.
*/}}
{{- $master := .Values.master }}
{{- $secret := .Values.tls.masterSecret }}
{{- /* The Secrets to mount, by their folders in /run/kvpool. */}}
{{- $mounts := dict }}
{{- range $folder, $source := dict "tls" $secret "etcd-login" $master.etcdLoginSecret "etcd-tls" $master.etcdTlsSecret }}
{{- if $source }}
{{- $_ := set $mounts $folder $source }}
{{- end }}
{{- end }}
{{- range $name := include "kvpool.masterNames" . | splitList " " }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "kvpool.labels" $ | nindent 4 }}
spec:
  selector:
    {{- include "kvpool.selector" $ | nindent 4 }}
    kvpool/master: {{ $name }}
  ports:
    - {name: grpc, port: 7451, targetPort: grpc}
    - {name: http, port: 7452, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace | quote }}
  labels:
    {{- include "kvpool.labels" $ | nindent 4 }}
spec:
  replicas: 1
  strategy:
    {{- if $master.etcd }}
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- else }}
    # Without an election, the old master must go first, or each would have half of the nodes.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
    {{- end }}
  selector:
    matchLabels:
      {{- include "kvpool.selector" $ | nindent 6 }}
      kvpool/master: {{ $name }}
  template:
    metadata:
      annotations: {{ toJson $master.podAnnotations }}
      labels:
        {{- include "kvpool.labels" $ | nindent 8 }}
        app.kubernetes.io/component: master
        kvpool/master: {{ $name }}
    spec:
      {{- include "kvpool.pod" (dict "root" $ "own" $master) | nindent 6 }}
      securityContext: {fsGroup: 7451}
      affinity:
        podAntiAffinity:
          preferredDuringSchedulingIgnoredDuringExecution:
            - weight: 100
              podAffinityTerm:
                topologyKey: kubernetes.io/hostname
                labelSelector:
                  matchLabels:
                    {{- include "kvpool.selector" $ | nindent 20 }}
                    app.kubernetes.io/component: master
      containers:
        - name: master
          {{- include "kvpool.image" $ | nindent 10 }}
          {{- $host := eq $master.listenHost "::" | ternary "[::]" $master.listenHost }}
          args:
            - master
            - "--listen={{ $host }}:7451"
            - "--metrics-listen={{ $host }}:7452"
            - --eviction={{ $master.eviction }}
            {{- with $master.etcd }}
            - {{ print "--etcd=" (join "," .) | quote }}
            - --etcd-key=/kvpool/{{ $.Release.Namespace }}/{{ $.Release.Name }}
            {{- end }}
            {{- if $master.etcdLoginSecret }}
            - {{ print "--etcd-user=" $master.etcdUser | quote }}
            - --etcd-password-file=/run/kvpool/etcd-login/password
            {{- end }}
            {{- if $master.etcdTlsSecret }}
            - --etcd-tls-ca=/run/kvpool/etcd-tls/ca.crt
            {{- if $master.etcdClientCertificate }}
            - --etcd-tls-cert=/run/kvpool/etcd-tls/tls.crt
            - --etcd-tls-key=/run/kvpool/etcd-tls/tls.key
            {{- end }}
            {{- end }}
            {{- $admins := $master.admins }}
            {{- if $secret }}
            {{- $admins = append $admins (print $name "." $.Release.Namespace ".svc") }}
            - --tls-client-ca=/run/kvpool/tls/ca.crt
            {{- end }}
            {{- with $admins }}
            - {{ print "--admin=" (join "," .) | quote }}
            {{- end }}
            {{- range $master.extraArgs }}
            - {{ quote . }}
            {{- end }}
          {{- if $secret }}
          env:
            - {name: KVPOOL_MASTER, value: {{ include "kvpool.masters" $ | quote }}}
            {{- include "kvpool.tlsEnv" $ | nindent 12 }}
          {{- else if $master.etcd }}
          env:  # For commands in this pod. Loopback comes first, since only it makes them admins.
            - {name: KVPOOL_MASTER, value: {{ print "127.0.0.1:7451," (include "kvpool.masters" $) | quote }}}
          {{- end }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}  # For the dump reports that have left memory.
            {{- range $folder, $_ := $mounts }}
            - {name: {{ $folder }}, mountPath: /run/kvpool/{{ $folder }}, readOnly: true}
            {{- end }}
          ports:
            - {name: grpc, containerPort: 7451}
            - {name: http, containerPort: 7452}
          resources: {{ toJson $master.resources }}
          {{- include "kvpool.probes" $ | nindent 10 }}
          {{- include "kvpool.securityContext" (dict "user" 7451) | nindent 10 }}
      volumes:
        - {name: tmp, emptyDir: {}}
        {{- range $folder, $source := $mounts }}
        - name: {{ $folder }}
          secret: {secretName: {{ quote $source }}, defaultMode: 288}  # 0440
        {{- end }}
{{- end }}
