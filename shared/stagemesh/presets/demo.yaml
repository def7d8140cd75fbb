# Speech in, text and speech out, on a laptop's CPU.
name: demo
stages:
  asr:
    worker: llm
    class: whisper
    model: openai/whisper-base
    output: transcript
  llm:
    worker: llm
    class: chat
    model: HuggingFaceTB/SmolLM2-135M-Instruct
    inputs: [asr]
    output: text
    options:
      # A model this small rambles at OpenAI's default temperature of 1.
      defaults: {temperature: 0.2, top_p: 0.9, max_tokens: 512}
  acoustic:
    worker: codec
    class: piper-acoustic
    model: rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx
    inputs: [llm]
  vocoder:
    worker: codec
    class: piper-vocoder
    model: rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx
    inputs: [acoustic]
    output: audio
