{{- define "kvpool.name" -}}
{{- contains "kvpool" .Release.Name | ternary .Release.Name (print .Release.Name "-kvpool") | trunc 54 | trimSuffix "-" -}}
{{- end }}

{{- define "kvpool.selector" -}}
app.kubernetes.io/name: kvpool
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{- define "kvpool.labels" -}}
{{ include "kvpool.selector" . }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* The name of each master's Deployment and Service, separated by spaces. */}}
{{- define "kvpool.masterNames" -}}
{{- $first := print (include "kvpool.name" .) "-master" -}}
{{ $first }}{{ range untilStep 2 (add1 .Values.master.replicas | int) 1 }} {{ $first }}-{{ . }}{{ end }}
{{- end }}

{{/* The masters' addresses, as clients give them in their `master` setting. */}}
{{- define "kvpool.masters" -}}
{{- range $index, $name := include "kvpool.masterNames" . | splitList " " -}}
{{ if $index }},{{ end }}{{ $name }}.{{ $.Release.Namespace }}.svc:7451
{{- end -}}
{{- end }}

{{/* The name of the folder that the chart makes inside each host path. */}}
{{- define "kvpool.folder" -}}
{{ include "kvpool.name" . }}.{{ .Release.Namespace }}
{{- end }}

{{/* Converts a size in Mi, Gi or Ti to a number of Mi. */}}
{{- define "kvpool.mebibytes" -}}
{{ mul (regexFind "^[0-9]+" .) (get (dict "Mi" 1 "Gi" 1024 "Ti" 1048576) (trunc -2 .)) }}
{{- end }}

{{- define "kvpool.image" -}}
image: {{ print .Values.image.repository ":" (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* A container's security context. It takes the user's id and the capabilities to keep. */}}
{{- define "kvpool.securityContext" -}}
securityContext:
  runAsUser: {{ .user }}
  runAsGroup: 7451
  runAsNonRoot: {{ ne .user 0 }}
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  seccompProfile: {type: RuntimeDefault}
  capabilities: {drop: [ALL]{{ with .capabilities }}, add: {{ toJson . }}{{ end }}}
{{- end }}

{{/* What all pods share. It takes the root, and the component's values as `own`. */}}
{{- define "kvpool.pod" -}}
automountServiceAccountToken: false
# Kubernetes would otherwise name variables KVPOOL_* after the Services.
enableServiceLinks: false
nodeSelector: {{ toJson .own.nodeSelector }}
tolerations: {{ toJson .own.tolerations }}
{{- with .own.priorityClassName }}
priorityClassName: {{ quote . }}
{{- end }}
{{- with .root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
{{- end }}

{{/* Variables and not flags, so that commands which are run in the pod get them too. */}}
{{- define "kvpool.tlsEnv" -}}
- {name: KVPOOL_TLS_CA, value: /run/kvpool/tls/ca.crt}
- {name: KVPOOL_TLS_CERT, value: /run/kvpool/tls/tls.crt}
- {name: KVPOOL_TLS_KEY, value: /run/kvpool/tls/tls.key}
{{- end }}

{{/* The probes are slow to fail: a restart costs a node its blocks, and a rollout replaces unready pods at once. */}}
{{- define "kvpool.probes" -}}
startupProbe:
  httpGet: {path: /healthz, port: http}
  periodSeconds: 1
  timeoutSeconds: 5
  failureThreshold: 120
livenessProbe:
  httpGet: {path: /healthz, port: http}
  periodSeconds: 10
  timeoutSeconds: 6
  failureThreshold: 6
readinessProbe:
  httpGet: {path: /readyz, port: http}
  periodSeconds: 5
  timeoutSeconds: 5
  failureThreshold: 6
{{- end }}
