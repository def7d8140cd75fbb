# A language model turns a few words into a full prompt, and an image model draws that.
name: rewrite
stages:
  writer:
    worker: llm
    class: chat
    model: Qwen/Qwen3-4B-Instruct-2507
    options:
      system: >-
        The user names a picture. Describe it in one paragraph of at most 60 words: subject, setting, light and style.
        Write nothing else.
      defaults: {temperature: 0.7, max_tokens: 100}
  encode:
    worker: diffusion
    class: encode
    model: &painter Tongyi-MAI/Z-Image-Turbo
    inputs: [writer, input]  # the prompt comes from the first, and any image to edit from the second
  denoise: {worker: diffusion, class: denoise, model: *painter, inputs: [encode]}
  decode: {worker: diffusion, class: decode, model: *painter, inputs: [denoise], output: image}
