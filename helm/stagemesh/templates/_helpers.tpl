{{- define "stagemesh.name" -}}
{{ .Release.Name | trunc 24 | trimSuffix "-" }}
{{- end }}

{{- define "stagemesh.secret" -}}
{{ .Values.secrets.existing | default (include "stagemesh.name" .) }}
{{- end }}

{{- define "stagemesh.address" -}}
{{ include "stagemesh.name" . }}-gateway.{{ .Release.Namespace }}.svc:{{ .Values.gateway.service.port }}
{{- end }}

{{/* Kubernetes would read $(NAME) in a user's text as a variable. */}}
{{- define "stagemesh.literal" -}}
{{ ternary . (toJson .) (kindIs "string" .) | replace "$" "$$" | quote }}
{{- end }}

{{/* These take the root and a component's name. */}}
{{- define "stagemesh.selector" -}}
app.kubernetes.io/name: stagemesh
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . | quote }}
{{- end }}

{{- define "stagemesh.metadata" -}}
name: {{ include "stagemesh.name" (first .) }}-{{ last . }}
labels:
  {{- include "stagemesh.selector" . | nindent 2 }}
  app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end }}

{{- define "stagemesh.budget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- include "stagemesh.metadata" . | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "stagemesh.selector" . | nindent 6 }}
{{- end }}

{{/* This takes the root, the component's values and its name. */}}
{{- define "stagemesh.pod" -}}
{{- $root := first . -}}
# A Service named stagemesh would otherwise set STAGEMESH_PORT.
enableServiceLinks: false
automountServiceAccountToken: false
imagePullSecrets: {{ toJson $root.Values.imagePullSecrets }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    labelSelector:
      matchLabels: {{- include "stagemesh.selector" (list $root (last .)) | nindent 8 }}
{{ toYaml (pick (index . 1) "nodeSelector" "tolerations" "affinity") }}
{{- end }}

{{- define "stagemesh.confined" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
{{- end }}

{{/* Pods start again when a secret that the values give has changed. */}}
{{- define "stagemesh.given" -}}
{{ list .Values.secrets .Values.nats.url | toJson | sha256sum }}
{{- end }}

{{- define "stagemesh.natsHosts" -}}
{{- range $i := until (int .Values.nats.replicas) }}
{{- $name := printf "%s-nats" (include "stagemesh.name" $) }} {{ $name }}-{{ $i }}.{{ $name }}.{{ $.Release.Namespace }}.svc
{{- end }}
{{- end }}

{{- define "stagemesh.env" -}}
{{- if .Values.nats.bundled -}}
- name: NATS_TOKEN
  valueFrom: {secretKeyRef: {name: {{ include "stagemesh.secret" . }}, key: nats-token}}
{{- $urls := list }}
{{- range include "stagemesh.natsHosts" . | trim | splitList " " }}
{{- $urls = append $urls (printf "nats://$(NATS_TOKEN)@%s:4222" .) }}
{{- end }}
- name: STAGEMESH_NATS_URL
  value: {{ join "," $urls | quote }}
{{- else -}}
- name: STAGEMESH_NATS_URL
  valueFrom: {secretKeyRef: {name: {{ include "stagemesh.secret" . }}, key: nats-url}}
{{- end }}
{{- range $name, $value := .Values.settings }}
{{- if has $name (list "api_key" "nats_url" "drain_timeout" "host" "port" "probe_port" "shared_gpu" "platform") }}
{{- fail (printf "settings.%s is set by the chart; see `secrets`, `nats`, `gateway` and `workers`" $name) }}
{{- end }}
- name: STAGEMESH_{{ upper $name }}
  value: {{ include "stagemesh.literal" $value }}
{{- end }}
{{- with .Values.env }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "stagemesh.mounts" -}}
- {name: scratch, mountPath: /tmp, subPath: tmp}
- {name: scratch, mountPath: /home/stagemesh, subPath: home}
{{- if .Values.nats.filesSecret }}
- {name: nats-client, mountPath: /etc/nats-client, readOnly: true}
{{- end }}
{{- end }}

{{- define "stagemesh.volumes" -}}
- {name: scratch, emptyDir: {}}
{{- with .Values.nats.filesSecret }}
- {name: nats-client, secret: {secretName: {{ quote . }}}}
{{- end }}
{{- end }}
