# For one NVIDIA GPU: docker compose -f compose/gpu/wan2.2.yaml up
name: stagemesh-wan22
include: [../base.yaml]

services:
  gateway:
    extends: {file: ../templates.yaml, service: gateway}
    depends_on: [encode, denoise, decode]  # so that it drains before they stop
  encode:
    extends: {file: ../templates.yaml, service: cuda}
    command: [worker, Wan-AI/Wan2.2-TI2V-5B-Diffusers, --stage, encode]
  denoise:
    extends: {file: ../templates.yaml, service: cuda}
    command: [worker, Wan-AI/Wan2.2-TI2V-5B-Diffusers, --stage, denoise]
  decode:
    extends: {file: ../templates.yaml, service: cuda}
    command: [worker, Wan-AI/Wan2.2-TI2V-5B-Diffusers, --stage, decode]
