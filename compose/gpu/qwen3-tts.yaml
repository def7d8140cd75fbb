# For one NVIDIA GPU: docker compose -f compose/gpu/qwen3-tts.yaml up
name: stagemesh-qwen3-tts
include: [../base.yaml]

services:
  gateway:
    extends: {file: ../templates.yaml, service: gateway}
    depends_on: [talker, code2wav]  # so that it drains before they stop
  talker:
    extends: {file: ../templates.yaml, service: cuda}
    command: [worker, Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice, --stage, talker]
  code2wav:
    extends: {file: ../templates.yaml, service: cuda}
    command: [worker, Qwen/Qwen3-TTS-12Hz-1.7B-CustomVoice, --stage, code2wav]
