# For one NVIDIA GPU of 80 GB: docker compose -f compose/gpu/qwen3-omni.yaml up
name: stagemesh-qwen3-omni
include: [../base.yaml]

services:
  gateway:
    extends: {file: ../templates.yaml, service: gateway}
    depends_on: [thinker, talker, code2wav]  # so that it drains before they stop
  thinker:
    extends: {file: ../templates.yaml, service: cuda}
    command: [worker, Qwen/Qwen3-Omni-30B-A3B-Instruct, --stage, thinker]
  talker:
    extends: {file: ../templates.yaml, service: cuda}
    command: [worker, Qwen/Qwen3-Omni-30B-A3B-Instruct, --stage, talker]
  code2wav:
    extends: {file: ../templates.yaml, service: cuda}
    command: [worker, Qwen/Qwen3-Omni-30B-A3B-Instruct, --stage, code2wav]
