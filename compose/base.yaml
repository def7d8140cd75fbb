# What every deployment includes.
services:
  nats:
    extends: {file: templates.yaml, service: confined}
    build:
      context: .
      dockerfile: nats.Dockerfile
      args: [NATS_IMAGE]
    volumes: [data:/data, token:/run/nats]
    healthcheck:
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8222/healthz"]
      interval: 2s
      start_period: 2m

  # It does nothing, and so never restarts: the others share its memory for their large tensors.
  memory:
    extends: {file: templates.yaml, service: built}
    entrypoint: [sleep, infinity]
    ipc: shareable
    shm_size: 16g
    network_mode: none
    healthcheck:
      test: [CMD, test, -w, /dev/shm]
      interval: 10s

volumes:
  data:
  token:
  models:
