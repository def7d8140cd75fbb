# `docker compose up` serves the demo on 127.0.0.1:8091. docs/compose.md has the rest.
name: stagemesh
include: [compose/base.yaml]

services:
  gateway:
    extends: {file: compose/templates.yaml, service: gateway}
    depends_on: [asr, llm, acoustic, vocoder]  # so that it drains before they stop
  asr:
    extends: {file: compose/templates.yaml, service: cpu}
    command: [worker, demo, --stage, asr]
  llm:
    extends: {file: compose/templates.yaml, service: cpu}
    command: [worker, demo, --stage, llm]
  acoustic:
    extends: {file: compose/templates.yaml, service: cpu}
    command: [worker, demo, --stage, acoustic]
  vocoder:
    extends: {file: compose/templates.yaml, service: cpu}
    command: [worker, demo, --stage, vocoder]
