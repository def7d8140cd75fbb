{{- if .Values.nats.bundled }}
{{- $own := list . "nats" }}
{{- $name := printf "%s-nats" (include "stagemesh.name" .) }}
{{- $hosts := include "stagemesh.natsHosts" . | trim | splitList " " }}
{{- with .Values.nats }}
apiVersion: v1
kind: ConfigMap
metadata: {{- include "stagemesh.metadata" $own | nindent 2 }}
data:
  nats.conf: |
    server_name: $POD_NAME
    port: 4222
    http_port: 8222
    authorization { token: $NATS_TOKEN }
    jetstream { store_dir: "/data" }
    {{- if gt (len $hosts) 1 }}
    cluster {
      name: stagemesh
      port: 6222
      no_advertise: true
      authorization { user: route, password: $NATS_TOKEN }
      routes: [{{ range $i, $_ := $hosts }}{{ if $i }}, {{ end }}$ROUTE_{{ $i }}{{ end }}]
    }
    {{- end }}
---
apiVersion: apps/v1
kind: StatefulSet
metadata: {{- include "stagemesh.metadata" $own | nindent 2 }}
spec:
  serviceName: {{ $name }}
  replicas: {{ .replicas }}
  # No node of a cluster is ready before a majority has started.
  podManagementPolicy: Parallel
  selector:
    matchLabels: {{- include "stagemesh.selector" $own | nindent 6 }}
  template:
    metadata:
      labels: {{- include "stagemesh.selector" $own | nindent 8 }}
    spec:
      {{- include "stagemesh.pod" (list $ . "nats") | nindent 6 }}
      containers:
        - name: nats
          image: {{ quote .image }}
          command: [nats-server, --config, /etc/nats/nats.conf]
          ports:
            - {name: client, containerPort: 4222}
            - {name: cluster, containerPort: 6222}
            - {name: monitor, containerPort: 8222}
          env:
            - name: POD_NAME
              valueFrom: {fieldRef: {fieldPath: metadata.name}}
            - name: NATS_TOKEN
              valueFrom: {secretKeyRef: {name: {{ include "stagemesh.secret" $ }}, key: nats-token}}
            {{- range $i, $host := gt (len $hosts) 1 | ternary $hosts list }}
            - {name: ROUTE_{{ $i }}, value: '"nats://route:$(NATS_TOKEN)@{{ $host }}:6222"'}
            {{- end }}
          startupProbe: {httpGet: {path: /healthz, port: monitor}, periodSeconds: 2, failureThreshold: 300}
          livenessProbe: {httpGet: {path: "/healthz?js-enabled-only=true", port: monitor}, timeoutSeconds: 5}
          readinessProbe: {httpGet: {path: "/healthz?js-server-only=true", port: monitor}, timeoutSeconds: 5}
          resources: {{ toJson .resources }}
          {{- include "stagemesh.confined" . | nindent 10 }}
          volumeMounts:
            - {name: config, mountPath: /etc/nats}
            - {name: data, mountPath: /data}
      volumes:
        - {name: config, configMap: {name: {{ $name }}}}
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources: {requests: {storage: {{ .storage }}}}
---
apiVersion: v1
kind: Service
metadata: {{- include "stagemesh.metadata" $own | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  ports: [{name: client, port: 4222}, {name: cluster, port: 6222}]
  selector: {{- include "stagemesh.selector" $own | nindent 4 }}
---
{{ include "stagemesh.budget" $own }}
{{- end }}
{{- end }}
