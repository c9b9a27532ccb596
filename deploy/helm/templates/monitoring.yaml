{{- define "kvpool.monitoringMetadata" -}}
metadata:
  name: {{ include "kvpool.name" . }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- merge (include "kvpool.labels" . | fromYaml) .Values.monitoring.labels | toYaml | nindent 4 }}
{{- end }}

{{- if .Values.monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
{{ include "kvpool.monitoringMetadata" . }}
spec:
  selector:
    matchLabels:
      {{- include "kvpool.selector" . | nindent 6 }}
  endpoints:
    - port: http
      relabelings:  # The alerts and the dashboard know a pool by its job.
        - action: replace
          targetLabel: job
          replacement: kvpool/{{ .Release.Namespace }}/{{ .Release.Name }}
    {{- if (.Values.router).enabled }}
    - port: http-api
      relabelings:  # In the pool's job, the alerts would take a router for a master.
        - action: replace
          targetLabel: job
          replacement: kvpool-router/{{ .Release.Namespace }}/{{ .Release.Name }}
    {{- end }}
{{- end }}

{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
{{ include "kvpool.monitoringMetadata" . }}
spec:
  {{- .Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}

{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
{{ include "kvpool.monitoringMetadata" . }}
    grafana_dashboard: "1"
data:
  kvpool.json: {{ .Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
