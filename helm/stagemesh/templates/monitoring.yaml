{{- if .Values.monitoring.scrapeConfig }}
# Any gateway answers for the whole mesh. A ServiceMonitor would ask each, and count everything several times.
apiVersion: monitoring.coreos.com/v1alpha1
kind: ScrapeConfig
metadata:
  {{- include "stagemesh.metadata" (list . "metrics") | nindent 2 }}
  {{- with .Values.monitoring.labels }}{{ toYaml . | nindent 4 }}{{ end }}
spec:
  staticConfigs: [{targets: [{{ include "stagemesh.address" . | quote }}]}]
  authorization:
    credentials: {name: {{ include "stagemesh.secret" . }}, key: api-key}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "stagemesh.metadata" (list . "dashboard") | nindent 2 }}
  {{- merge (dict "grafana_dashboard" "1") .Values.monitoring.labels | toYaml | nindent 4 }}
data:
  stagemesh.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
