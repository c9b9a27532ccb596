{{- $router := .Values.router | default dict }}
{{- if $router.enabled }}
{{- $name := print (include "kvpool.name" .) "-router" }}
{{- $secret := .Values.tls.routerSecret }}
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kvpool.labels" . | nindent 4 }}
spec:
  selector:
    {{- include "kvpool.selector" . | nindent 4 }}
    app.kubernetes.io/component: router
  ports:  # The ServiceMonitor takes a port named http for a master's.
    - {name: http-api, port: 7450, targetPort: http-api}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "kvpool.labels" . | nindent 4 }}
spec:
  replicas: {{ int $router.replicas }}
  selector:
    matchLabels:
      {{- include "kvpool.selector" . | nindent 6 }}
      app.kubernetes.io/component: router
  template:
    metadata:
      annotations: {{ toJson $router.podAnnotations }}
      labels:
        {{- include "kvpool.labels" . | nindent 8 }}
        app.kubernetes.io/component: router
    spec:
      {{- include "kvpool.pod" (dict "root" . "own" $router) | nindent 6 }}
      securityContext: {fsGroup: 7451}
      containers:
        - name: router
          {{- include "kvpool.image" . | nindent 10 }}
          args:
            - route
            - "--listen={{ eq .Values.master.listenHost "::" | ternary "[::]" "0.0.0.0" }}:7450"
            {{- range $router.engines }}
            - {{ print "--engine=" . | quote }}
            {{- end }}
            {{- range $router.prefill }}
            - {{ print "--prefill=" . | quote }}
            {{- end }}
            {{- range $router.extraArgs }}
            - {{ quote . }}
            {{- end }}
          env:
            - {name: KVPOOL_MASTER, value: {{ include "kvpool.masters" . | quote }}}
            {{- if $secret }}
            {{- include "kvpool.tlsEnv" . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http-api, containerPort: 7450}
          resources: {{ toJson $router.resources }}
          lifecycle:  # The Service sends requests for a moment after the pod is told to stop.
            preStop:
              exec: {command: [sleep, "5"]}
          # Not /health: a router with no engine should still tell its clients so.
          startupProbe:
            httpGet: {path: /healthz, port: http-api}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 120
          livenessProbe:
            httpGet: {path: /healthz, port: http-api}
            timeoutSeconds: 6
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /healthz, port: http-api}
            periodSeconds: 5
            timeoutSeconds: 5
          {{- include "kvpool.securityContext" (dict "user" 7451) | nindent 10 }}
          {{- if $secret }}
          volumeMounts:
            - {name: tls, mountPath: /run/kvpool/tls, readOnly: true}
      volumes:
        - name: tls
          secret: {secretName: {{ quote $secret }}, defaultMode: 288}  # 0440
          {{- end }}
{{- end }}
