{{- if and .Values.nats.bundled .Values.nats.url }}
{{- fail "nats.url is for an external broker; set nats.bundled to false" }}
{{- else if and .Values.secrets.existing (or .Values.secrets.apiKey .Values.secrets.hfToken .Values.nats.url) }}
{{- fail "with secrets.existing, put the API key, the hub's token and the broker's URL in that Secret" }}
{{- else if not .Values.secrets.existing }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "stagemesh.name" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ include "stagemesh.name" . }}
data:
  api-key: {{ .Values.secrets.apiKey | b64enc | default (get $kept "api-key") | default (randAlphaNum 40 | b64enc) }}
  {{- if .Values.nats.bundled }}
  # It starts with a letter, since the broker's configuration would read a digit as the start of a number.
  nats-token: {{ get $kept "nats-token" | default (print "k" (randAlphaNum 40) | b64enc) }}
  {{- else }}
  nats-url: {{ required "an external broker needs nats.url" .Values.nats.url | b64enc }}
  {{- end }}
  {{- with .Values.secrets.hfToken }}
  hf-token: {{ b64enc . }}
  {{- end }}
{{- end }}
