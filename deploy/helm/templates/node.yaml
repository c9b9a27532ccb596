{{- $node := .Values.node }}
{{- if $node.enabled }}
{{- $secret := .Values.tls.nodeSecret }}
{{- $locks := and $node.rdma.resource $node.rdma.ipcLock | empty | not }}
{{- $user := ternary 0 7451 $locks }}
{{- $folders := dict }}
{{- $parents := dict "sockets" $node.socketDir "segment" $node.segmentDir "disk" $node.diskDir }}
{{- range $index, $parent := $node.moreDiskDirs }}
{{- $_ := set $parents (print "disk-" (add $index 2)) $parent }}
{{- end }}
{{- range $name, $parent := $parents }}
{{- if $parent }}
{{- $_ := print $parent "/" (include "kvpool.folder" $) | clean | set $folders $name }}
{{- end }}
{{- end }}

{{- /* In Mi. Page tables and ledgers grow with the segment and the disk. */}}
{{- $segment := include "kvpool.mebibytes" $node.segmentSize }}
{{- $disk := include "kvpool.mebibytes" ($node.diskSize | default "0Mi") | mul (len $node.moreDiskDirs | add1) }}
{{- $memory := add (include "kvpool.mebibytes" $node.extraMemory) (div $segment 128) (div $disk 1024) }}
{{- $limits := dict }}
{{- if $node.hugePages }}
{{- $page := include "kvpool.mebibytes" $node.hugePages }}
{{- $pages := div (add $segment $page -1) $page }}
{{- if $node.segmentDir }}
{{- $pages = add $pages 2 (div $pages 256) }}
{{- end }}
{{- $_ := set $limits (print "hugepages-" $node.hugePages) (print (mul $pages $page) "Mi") }}
{{- else }}
{{- $memory = add $memory $segment }}
{{- end }}
{{- $_ := set $limits "memory" (print $memory "Mi") }}
{{- with $node.rdma.resource }}
{{- $_ := set $limits . 1 }}
{{- end }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ include "kvpool.name" . }}-node
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kvpool.labels" . | nindent 4 }}
spec:
  updateStrategy:
    rollingUpdate: {maxUnavailable: {{ toJson $node.maxUnavailable }}}
  selector:
    matchLabels:
      {{- include "kvpool.selector" . | nindent 6 }}
      app.kubernetes.io/component: node
  template:
    metadata:
      annotations: {{ toJson $node.podAnnotations }}
      labels:
        {{- include "kvpool.labels" . | nindent 8 }}
        app.kubernetes.io/component: node
    spec:
      {{- include "kvpool.pod" (dict "root" . "own" $node) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $node.stopTimeoutSeconds 10 }}
      {{- if $node.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      securityContext:
        fsGroup: 7451
        supplementalGroups: [{{ int $node.socketGroup }}]
      {{- if $folders }}
      initContainers:
        # Kubernetes makes a hostPath as root, and fsGroup does not apply to it.
        - name: folders
          {{- include "kvpool.image" . | nindent 10 }}
          command: [chown, -R, "{{ $user }}:7451"{{ range $name, $_ := $folders }}, /run/kvpool/{{ $name }}{{ end }}]
          resources:
            requests: {cpu: 10m}
            limits: {memory: 64Mi}
          volumeMounts:
            {{- range $name, $_ := $folders }}
            - {name: {{ $name }}, mountPath: /run/kvpool/{{ $name }}}
            {{- end }}
          {{- include "kvpool.securityContext" (dict "user" 0 "capabilities" (list "CHOWN")) | nindent 10 }}
      {{- end }}
      containers:
        - name: node
          {{- include "kvpool.image" . | nindent 10 }}
          args:
            - node
            - "--node-name=$(HOST_NAME):{{ include "kvpool.name" . }}"
            - --segment-size={{ $node.segmentSize }}
            - "--data-listen=[$(POD_IP)]:7453"
            - "--health-listen=[$(POD_IP)]:7454"
            - --socket-dir=/run/kvpool/sockets
            - --socket-group={{ int $node.socketGroup }}
            - --stop-timeout={{ int $node.stopTimeoutSeconds }}
            {{- if $node.segmentDir }}
            - --segment-dir=/run/kvpool/segment
            {{- end }}
            {{- if $node.diskDir }}
            - --disk=/run/kvpool/disk{{ range $index, $_ := $node.moreDiskDirs }},/run/kvpool/disk-{{ add $index 2 }}{{ end }}
            - --disk-size={{ $node.diskSize }}
            {{- end }}
            {{- if $node.rdma.resource }}
            - --protocol={{ $node.rdma.protocol | default "rdma" }}
            - {{ print "--device-name=" $node.rdma.devices | quote }}
            {{- end }}
            {{- range $node.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            - name: HOST_NAME  # Unlike the pod's name and address, it outlasts the pod.
              valueFrom:
                fieldRef: {fieldPath: spec.nodeName}
            - {name: KVPOOL_MASTER, value: {{ include "kvpool.masters" . | quote }}}
            {{- if $secret }}
            {{- include "kvpool.tlsEnv" . | nindent 12 }}
            {{- end }}
          ports:
            - {name: data, containerPort: 7453}
            - {name: http, containerPort: 7454}
          resources:  # The limits are requests too.
            requests: {cpu: {{ toString $node.cpu | quote }}}
            limits: {{ toJson $limits }}
          volumeMounts:
            {{- range $name, $_ := merge (dict "sockets" "") $folders }}
            - {name: {{ $name }}, mountPath: /run/kvpool/{{ $name }}}
            {{- end }}
            {{- if $secret }}
            - {name: tls, mountPath: /run/kvpool/tls, readOnly: true}
            {{- end }}
          {{- include "kvpool.probes" . | nindent 10 }}
          {{- include "kvpool.securityContext" (dict "user" $user "capabilities" (ternary (list "IPC_LOCK") list $locks)) | nindent 10 }}
      volumes:
        {{- range $name, $path := $folders }}
        - name: {{ $name }}
          hostPath: {path: {{ quote $path }}, type: DirectoryOrCreate}
        {{- end }}
        {{- if not $node.socketDir }}
        - {name: sockets, emptyDir: {}}
        {{- end }}
        {{- with $secret }}
        - name: tls
          secret: {secretName: {{ quote . }}, defaultMode: 288}  # 0440
        {{- end }}
{{- end }}
