# For one NVIDIA GPU: docker compose -f compose/gpu/z-image.yaml up
name: stagemesh-z-image
include: [../base.yaml]

services:
  gateway:
    extends: {file: ../templates.yaml, service: gateway}
    depends_on: [encode, denoise, decode]  # so that it drains before they stop
  encode:
    extends: {file: ../templates.yaml, service: cuda}
    command: [worker, Tongyi-MAI/Z-Image-Turbo, --stage, encode]
  denoise:
    extends: {file: ../templates.yaml, service: cuda}
    command: [worker, Tongyi-MAI/Z-Image-Turbo, --stage, denoise]
  decode:
    extends: {file: ../templates.yaml, service: cuda}
    command: [worker, Tongyi-MAI/Z-Image-Turbo, --stage, decode]
