{{- $release := include "stagemesh.name" . }}
{{- $taken := list "gateway" "nats" }}
{{- $scaled := false }}
{{- range $given := .Values.stages }}
{{- $stage := deepCopy $.Values.workers }}
{{- range $key, $value := $given }}{{ $_ := set $stage $key $value }}{{ end }}
{{- $target := $stage.target | default $.Values.target }}
{{- $revision := $stage.revision | default (empty $stage.target | ternary $.Values.revision "") }}
{{- $pipeline := get $.Values.pipelines $target }}
{{- $model := hasPrefix "/" $target | or (gt (len (splitList "/" $target)) 2) | ternary (base $target | trimSuffix ".onnx") $target }}
{{- if $pipeline }}{{ $model = $pipeline.name }}
{{- else if regexMatch `\.ya?ml$` $target }}{{ fail (printf "put the content of %s under `pipelines`" $target) }}
{{- end }}
{{- $id := $stage.id | default (regexReplaceAll "[^a-z0-9]+" (lower $stage.name) "-" | trunc 32 | trimAll "-") }}
{{- if has $id $taken }}{{ fail (printf "two things would be named %s; give the stage an `id`" $id) }}{{ end }}
{{- if and $stage.autoscaling (hasKey $stage "replicas") }}{{ fail (printf "give %s `replicas` or `autoscaling`, not both" $id) }}{{ end }}
{{- $taken = append $taken $id }}
{{- $own := list $ $id }}
{{- $resources := deepCopy $stage.resources }}
{{- if $stage.gpus }}{{ $_ := merge $resources (dict "limits" (dict $stage.gpuResource $stage.gpus)) }}{{ end }}
{{- with $stage }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- include "stagemesh.metadata" $own | nindent 2 }}
spec:
  {{- if not .autoscaling }}
  replicas: {{ hasKey . "replicas" | ternary .replicas 1 }}
  {{- end }}
  strategy: {{ toJson .strategy }}
  progressDeadlineSeconds: {{ int .startSeconds }}
  selector:
    matchLabels: {{- include "stagemesh.selector" $own | nindent 6 }}
  template:
    metadata:
      labels: {{- include "stagemesh.selector" $own | nindent 8 }}
      annotations: {checksum/values: {{ list (include "stagemesh.given" $) $pipeline | toJson | sha256sum | quote }}}
    spec:
      {{- include "stagemesh.pod" (list $ . $id) | nindent 6 }}
      {{- with .runtimeClassName }}
      runtimeClassName: {{ quote . }}
      {{- end }}
      terminationGracePeriodSeconds: {{ add .drainSeconds 15 }}
      containers:
        - name: worker
          image: {{ quote .image }}
          command:
            - stagemesh
            - worker
            - {{ include "stagemesh.literal" (empty $pipeline | ternary $target "/etc/stagemesh/pipeline.yaml") }}
            - --stage={{ .name }}
            {{- with $revision }}
            - {{ include "stagemesh.literal" (print "--revision=" .) }}
            {{- end }}
            {{- range $name := splitList "," .name }}
            {{- range $option, $value := $stage.options }}
            - {{ include "stagemesh.literal" (printf "--set=%s.%s=%s" $name $option (toJson $value)) }}
            {{- end }}
            {{- end }}
          ports: [{name: probe, containerPort: 8092}]
          env:
            {{- include "stagemesh.env" $ | nindent 12 }}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: {{ include "stagemesh.secret" $ }}, key: hf-token, optional: true}}
            - {name: HF_HUB_DISABLE_PROGRESS_BARS, value: "1"}
            - {name: STAGEMESH_PROBE_PORT, value: "8092"}
            - {name: STAGEMESH_DRAIN_TIMEOUT, value: "{{ int .drainSeconds }}"}
            - {name: STAGEMESH_SHARED_GPU, value: "false"}
            {{- if and .gpus .platform }}
            - {name: STAGEMESH_PLATFORM, value: {{ quote .platform }}}
            {{- end }}
            {{- with .env }}{{ toYaml . | nindent 12 }}{{ end }}
          startupProbe: {httpGet: {path: /ready, port: probe}, periodSeconds: 2, failureThreshold: {{ div .startSeconds 2 }}}
          livenessProbe: {httpGet: {path: /live, port: probe}, timeoutSeconds: 10, failureThreshold: 12}
          readinessProbe: {httpGet: {path: /ready, port: probe}, timeoutSeconds: 10}
          resources: {{ toJson $resources }}
          {{- include "stagemesh.confined" . | nindent 10 }}
          volumeMounts:
            {{- include "stagemesh.mounts" $ | nindent 12 }}
            - {name: models, mountPath: /models}
            - {name: shm, mountPath: /dev/shm}
            {{- if $pipeline }}
            - {name: pipeline, mountPath: /etc/stagemesh}
            {{- end }}
            {{- with .volumeMounts }}{{ toYaml . | nindent 12 }}{{ end }}
      volumes:
        {{- include "stagemesh.volumes" $ | nindent 8 }}
        - {name: shm, emptyDir: {medium: Memory}}
        {{- if .cacheClaim }}
        - {name: models, persistentVolumeClaim: {claimName: {{ quote .cacheClaim }}}}
        {{- else }}
        - {name: models, emptyDir: {}}
        {{- end }}
        {{- if $pipeline }}
        - {name: pipeline, configMap: {name: {{ $release }}-{{ $id }}}}
        {{- end }}
        {{- with .volumes }}{{ toYaml . | nindent 8 }}{{ end }}
---
{{ include "stagemesh.budget" $own }}
{{- if $pipeline }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- include "stagemesh.metadata" $own | nindent 2 }}
data:
  pipeline.yaml: {{ toJson $pipeline | quote }}
{{- end }}
{{- with .autoscaling }}
{{- $scaled = true }}
---
apiVersion: keda.sh/v1alpha1
kind: ScaledObject
metadata: {{- include "stagemesh.metadata" $own | nindent 2 }}
spec:
  scaleTargetRef: {name: {{ $release }}-{{ $id }}}
  minReplicaCount: {{ .min | default 0 }}
  maxReplicaCount: {{ .max }}
  pollingInterval: 5
  cooldownPeriod: {{ hasKey . "cooldownSeconds" | ternary .cooldownSeconds 300 | int }}
  triggers:
    {{- range $name := splitList "," $stage.name }}
    # KEDA's own scaler for JetStream needs a queue's name, which depends on the weights.
    - type: metrics-api
      metadata:
        url: http://{{ include "stagemesh.address" $ }}/v1/mesh/load?model={{ urlquery $model }}&stage={{ $name }}
        valueLocation: load
        targetValue: "{{ $stage.autoscaling.requestsPerReplica | default 8 }}"
        authMode: bearer
      authenticationRef: {name: {{ $release }}-gateway}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- if $scaled }}
---
apiVersion: keda.sh/v1alpha1
kind: TriggerAuthentication
metadata: {{- include "stagemesh.metadata" (list . "gateway") | nindent 2 }}
spec:
  secretTargetRef: [{parameter: token, name: {{ include "stagemesh.secret" . }}, key: api-key}]
{{- end }}
