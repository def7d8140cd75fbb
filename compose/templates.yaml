# What a deployment's services extend: `gateway`, and for each stage `cpu`, `cuda`, `rocm` or `xpu`.
services:
  confined:
    init: true
    restart: unless-stopped
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    logging:
      driver: local  # it rotates

  built:
    extends: confined
    build:
      context: ..
      dockerfile: compose/Dockerfile
      args: [BASE_IMAGE, PIP_INDEX_URL, PIP_FIND_LINKS, PIP_NO_INDEX, PIP_TRUSTED_HOST]

  member:
    extends: built
    ipc: service:memory
    depends_on:
      nats: {condition: service_healthy}
    env_file: [{path: ../.env, required: false}]
    environment:
      STAGEMESH_NATS_URL: nats://nats:4222
      STAGEMESH_NATS_TOKEN_FILE: /run/nats/token
      STAGEMESH_DATA_DIR: /dev/shm/stagemesh  # where the stages tell each other when they use the cores
      STAGEMESH_PROBE_PORT: 8091
    volumes: ["token:/run/nats:ro"]
    healthcheck:
      test: [CMD, python, -IS, -c, "import http.client as h; c = h.HTTPConnection('127.0.0.1:8091'); c.request('GET', '/ready'); assert c.getresponse().status == 200"]
      interval: 5s
      timeout: 10s
      start_period: 2h  # a first start downloads the model

  gateway:
    extends: member
    command: [gateway, --host, 0.0.0.0, --port, "8091"]
    ports: ["${STAGEMESH_HOST:-127.0.0.1}:${STAGEMESH_PORT:-8091}:8091"]
    environment:
      STAGEMESH_PUBLISHED_HOST: ${STAGEMESH_HOST:-127.0.0.1}
      STAGEMESH_API_KEY:
    stop_grace_period: 16m  # it finishes its requests, each within request_timeout

  worker:
    extends: member
    environment:
      HF_TOKEN:
      HF_HUB_DISABLE_PROGRESS_BARS: 1
    volumes: ["${STAGEMESH_MODELS:-models}:/models"]
    stop_grace_period: 45s

  cpu:
    extends: worker
    build:
      args: {EXTRAS: all, TORCH_INDEX: "https://download.pytorch.org/whl/cpu"}

  accelerated:
    extends: worker
    build:
      args: {EXTRAS: all, BASE_IMAGE: "${GPU_BASE_IMAGE:-python:3.14}"}  # Triton needs a C compiler

  cuda:
    extends: accelerated
    build:
      args: {EXTRAS: "all,vllm"}
    environment: {STAGEMESH_PLATFORM: cuda}
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: all, capabilities: [gpu]}]

  rocm:
    extends: accelerated
    build:
      args: {TORCH_INDEX: "https://download.pytorch.org/whl/rocm${ROCM_VERSION:-7.2}"}
    environment: {STAGEMESH_PLATFORM: rocm}
    devices: [/dev/kfd, /dev/dri]
    group_add: ["${RENDER_GID:-video}"]

  xpu:
    extends: accelerated
    build:
      args: {TORCH_INDEX: "https://download.pytorch.org/whl/xpu"}
    environment: {STAGEMESH_PLATFORM: xpu}
    devices: [/dev/dri]
    group_add: ["${RENDER_GID:-video}"]
