{{- $own := list . "gateway" }}
{{- with .Values.gateway }}
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "stagemesh.metadata" $own | nindent 2 }}
spec:
  replicas: {{ .replicas }}
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
  selector:
    matchLabels: {{- include "stagemesh.selector" $own | nindent 6 }}
  template:
    metadata:
      labels: {{- include "stagemesh.selector" $own | nindent 8 }}
      annotations: {checksum/values: {{ include "stagemesh.given" $ | quote }}}
    spec:
      {{- include "stagemesh.pod" (list $ . "gateway") | nindent 6 }}
      terminationGracePeriodSeconds: {{ add .drainSeconds 15 }}
      containers:
        - name: gateway
          image: {{ quote .image }}
          command: [stagemesh, gateway, --host, 0.0.0.0, --port, "8091"]
          ports: [{name: http, containerPort: 8091}]
          env:
            {{- include "stagemesh.env" $ | nindent 12 }}
            - name: STAGEMESH_API_KEY
              valueFrom: {secretKeyRef: {name: {{ include "stagemesh.secret" $ }}, key: api-key}}
            - {name: STAGEMESH_DRAIN_TIMEOUT, value: "{{ int .drainSeconds }}"}
          startupProbe: {httpGet: {path: /live, port: http}, periodSeconds: 1, failureThreshold: 120}
          livenessProbe: {httpGet: {path: /live, port: http}, timeoutSeconds: 5, failureThreshold: 6}
          # Not /health: a request has to get in to wake a stage that has no replica.
          readinessProbe: {httpGet: {path: /ready, port: http}, periodSeconds: 5, timeoutSeconds: 5}
          lifecycle:
            # It stops listening at SIGTERM, and the Service takes a moment to hear that it is leaving.
            preStop: {exec: {command: [sleep, "5"]}}
          resources: {{ toJson .resources }}
          {{- include "stagemesh.confined" . | nindent 10 }}
          volumeMounts: {{- include "stagemesh.mounts" $ | nindent 12 }}
      volumes: {{- include "stagemesh.volumes" $ | nindent 8 }}
---
apiVersion: v1
kind: Service
metadata: {{- include "stagemesh.metadata" $own | nindent 2 }}
spec:
  type: {{ .service.type }}
  ports: [{name: http, port: {{ .service.port }}, targetPort: http}]
  selector: {{- include "stagemesh.selector" $own | nindent 4 }}
---
{{ include "stagemesh.budget" $own }}
{{- end }}
