# One chat request gives words, a picture of them, and their sound. The picture is drawn while the words are spoken.
name: postcard
stages:
  writer:
    worker: llm
    class: chat
    model: Qwen/Qwen3-4B-Instruct-2507
    output: text
    options:
      system: Write the user a postcard from the place that they name. Describe the view in three plain sentences.
      defaults: {temperature: 0.7, max_tokens: 100}
  encode:
    worker: diffusion
    class: encode
    model: &painter Tongyi-MAI/Z-Image-Turbo
    inputs: [writer]
  denoise: {worker: diffusion, class: denoise, model: *painter, inputs: [encode]}
  decode: {worker: diffusion, class: decode, model: *painter, inputs: [denoise], output: image}
  acoustic:
    worker: codec
    class: piper-acoustic
    model: &voice rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx
    inputs: [writer]
  vocoder: {worker: codec, class: piper-vocoder, model: *voice, inputs: [acoustic], output: audio}
