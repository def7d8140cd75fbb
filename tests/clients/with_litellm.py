"""LiteLLM, configured by OPENAI_BASE_URL and OPENAI_API_KEY. Prints what it got."""

import json

import litellm

request = {"model": "openai/talking", "seed": 3, "messages": [{"role": "user", "content": "hi"}]}
spoken = litellm.speech(model="openai/demo", voice="alloy", input="Good morning to you.").content
got = {
    "text": litellm.completion(**request).choices[0].message.content,
    "streamed": "".join(chunk.choices[0].delta.content or "" for chunk in litellm.completion(**request, stream=True)),
    "heard": litellm.transcription(model="openai/demo", file=("a.mp3", spoken)).text,
    "image": litellm.image_generation(model="openai/z-image", prompt="a cup", size="64x32").data[0].b64_json,
}
print(json.dumps(got))
