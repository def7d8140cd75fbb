# docs/kubernetes.md says how to build the two images. `stagemesh export helm TARGET` writes the next two values.

# What the stages belong to: a preset, a hub id, a folder in the pods, or a key of `pipelines`.
target: demo
# A commit of a hub id. Without one, replicas that start on either side of a change to the hub cannot work together.
revision: ""

# A Deployment for each. An entry may have its own `target` and `revision`, any key of `workers`, and:
#   name         the stage, or several with commas to run them in one process
#   id           the Deployment's name, after the release's
#   options      the stage's options, such as {dtype: bfloat16, sleep_after: 300}
#   replicas     a fixed count; or
#   autoscaling  {min: 0, max: 4, requestsPerReplica: 8, cooldownSeconds: 300}, which needs KEDA
stages:
  - name: asr
  - name: llm
  - name: acoustic
  - name: vocoder

# Pipeline files, by a key of your choice.
pipelines: {}

# For every process, by their names in docs/configuration.md.
settings:
  log_format: json
  replica_timeout: 600  # long enough for a stage to start from zero
# More variables for every process, in Kubernetes' form; OTEL_EXPORTER_OTLP_ENDPOINT, say.
env: []
imagePullSecrets: []

secrets:
  # A Secret with the keys api-key, nats-token (nats-url for an external broker) and optionally hf-token.
  # Use one wherever the chart is rendered apart from the cluster, as by Argo CD, or its secrets change every time.
  existing: ""
  apiKey: ""  # generated if empty, and kept over upgrades
  hfToken: ""

gateway:
  image: stagemesh-gateway:0.1.0
  replicas: 2
  service: {type: ClusterIP, port: 8091}
  drainSeconds: 900  # its connections end with it, so this should cover request_timeout
  resources:
    requests: {cpu: 250m, memory: 256Mi}
  nodeSelector: {}
  tolerations: []
  affinity: {}

workers:
  image: stagemesh-worker:0.1.0
  gpus: 0
  gpuResource: nvidia.com/gpu
  platform: ""  # such as cuda, so that a pod with `gpus` fails rather than run on its CPU
  drainSeconds: 30  # after which other replicas take over its requests
  startSeconds: 3600  # to download and load
  cacheClaim: ""  # a ReadWriteMany claim for the model cache; without one each pod downloads its own
  # The new pod comes first, and so needs a spare GPU.
  strategy: {type: RollingUpdate, rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}
  resources: {}
  env: []
  volumes: []
  volumeMounts: []
  runtimeClassName: ""
  nodeSelector: {}
  tolerations: []
  affinity: {}

nats:
  bundled: true
  # For an external one: its URLs with commas, which may hold a token. They are kept in the Secret.
  url: ""
  # A Secret that is mounted at /etc/nats-client, for the settings nats_creds, nats_ca, nats_cert and nats_key.
  filesSecret: ""
  image: nats:2.15-alpine
  replicas: 1  # or 3, to survive the loss of a node
  storage: 20Gi
  storageClass: ""
  resources:
    requests: {cpu: 250m, memory: 256Mi}
  nodeSelector: {}
  tolerations: []
  affinity: {}

monitoring:
  scrapeConfig: false  # for the Prometheus Operator
  dashboard: false  # a ConfigMap for Grafana's sidecar
  labels: {}  # on both
