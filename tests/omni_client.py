"""A client written for vLLM-Omni. `python omni_client.py URL KIND MODEL` prints the shape of each reply.

omni_shapes.json is its output against vLLM-Omni 0.30, on the `small` dummies.
"""

import base64
import json
import sys
from contextlib import suppress

import httpx
from websockets.sync.client import connect

MAGIC = {b"RIFF": "wav", b"\x89PNG": "png", b"\xff\xd8\xff": "jpeg", b"fLaC": "flac", b"OggS": "ogg", b"PK": "zip"}
NAMING = {"type", "object", "modality", "role", "status", "format", "response_format", "output_format", "media_type"}
SPEECH = {"input": "Good morning.", "voice": "vivian", "max_new_tokens": 9, "seed": 1}
IMAGE = {"prompt": "a cup", "size": "64x64", "num_inference_steps": 2, "guidance_scale": 0, "seed": 1}
HELLO = [{"role": "user", "content": "Hello."}]
STAGES = [{"max_tokens": 6, "temperature": 0}, {"max_tokens": 9, "temperature": 0.9, "top_k": 50}]


def kind_of(data):
    return next((kind for magic, kind in MAGIC.items() if data.startswith(magic)), "bytes")


def shape(value, path=""):
    """Each path in a JSON value, with the kind of what is there."""
    if isinstance(value, dict):
        return {line for key, inner in value.items() for line in shape(inner, f"{path}.{key}")} or {f"{path}: {{}}"}
    if isinstance(value, list):
        return {line for inner in value for line in shape(inner, f"{path}[]")} or {f"{path}: []"}
    kind = {bool: "boolean", int: "number", float: "number", str: "text"}.get(type(value), "null")
    if kind == "text" and path.rpartition(".")[2] in NAMING:
        kind = repr(value)
    elif kind == "text" and len(value) > 400:
        with suppress(ValueError):
            kind = f"base64 of {kind_of(base64.b64decode(value.rpartition(',')[2], validate=True))}"
    return {f"{path}: {kind}"}


def http(url, route, body=None, **options):
    reply = httpx.request(
        "POST" if body is not None or options else "GET", url + route, json=body, timeout=300, **options
    )
    media_type = reply.headers["content-type"].partition(";")[0]
    lines = {f"status: {reply.status_code}", f"content-type: {media_type}"}
    lines |= {f"header: {name}" for name in reply.headers if name.startswith("x-vllm")}
    if media_type == "application/json":
        return lines | shape(reply.json())
    if media_type != "text/event-stream":
        return lines | {f"body: {kind_of(reply.content)}"}
    for line in filter(None, reply.text.splitlines()):
        event = json.loads(line[6:]) if line.startswith("data: {") else None
        lines |= shape(event, event.get("modality") or event.get("type") or "") if event else {line}
    return lines


def speak_word_by_word(url, **config):
    lines = set()
    with connect(url.replace("http", "ws") + "/v1/audio/speech/stream", max_size=None) as socket:
        socket.send(json.dumps({"type": "session.config", "voice": "vivian", "max_new_tokens": 9, **config}))
        for word in ("Good ", "morning. ", "Tea?"):
            socket.send(json.dumps({"type": "input.text", "text": word}))
        socket.send(json.dumps({"type": "input.done"}))
        for message in socket:
            event = json.loads(message) if isinstance(message, str) else None
            lines |= shape(event, event["type"]) if event else {f"binary: {kind_of(message)}"}
            if event and event["type"] in ("session.done", "error"):
                return lines | {f"sentences: {event.get('total_sentences')}"}
    return lines


def speech(url, model):
    body = SPEECH | {"model": model}
    batch = {
        "model": model,
        "voice": "vivian",
        "max_new_tokens": 9,
        "items": [{"input": "One."}, {"input": "Two.", "voice": "nobody"}],
    }
    return {
        "file": http(url, "/v1/audio/speech", body),
        "flac": http(url, "/v1/audio/speech", body | {"response_format": "flac", "sample_rate": 24000}),
        "bytes": http(url, "/v1/audio/speech", body | {"stream_format": "audio", "response_format": "pcm"}),
        "events": http(url, "/v1/audio/speech", body | {"stream": True, "response_format": "pcm"}),
        "batch": http(url, "/v1/audio/speech/batch", batch),
        "wrong voice": http(url, "/v1/audio/speech", body | {"voice": "nobody"}),
        "voices": http(url, "/v1/audio/voices"),
        "socket": speak_word_by_word(url, model=model),
        "socket by sentence": speak_word_by_word(
            url, model=model, split_granularity="sentence", stream_audio=True, response_format="pcm"
        ),
        "health": http(url, "/health"),
    }


def chat(url, model):
    body = {"model": model, "messages": HELLO, "sampling_params_list": STAGES}
    text = {"model": model, "messages": HELLO, "max_tokens": 6, "modalities": ["text"]}
    counted = {"stream": True, "stream_options": {"include_usage": True}}
    return {
        "text": http(url, "/v1/chat/completions", text),
        "streamed text": http(url, "/v1/chat/completions", text | counted),
        "everything": http(url, "/v1/chat/completions", body | {"speaker": "Chelsie"}),
        "everything streamed": http(url, "/v1/chat/completions", body | counted),
        "batch": http(url, "/v1/chat/completions/batch", text | {"messages": [HELLO, HELLO]}),
        "wrong modality": http(url, "/v1/chat/completions", text | {"modalities": ["image"]}),
    }


def image(url, model):
    body, extra = IMAGE | {"model": model}, {key: value for key, value in IMAGE.items() if key != "prompt"}
    return {
        "images": http(url, "/v1/images/generations", body | {"n": 2}),
        "file": http(url, "/v1/images/generations", body | {"response_format": "file", "output_format": "jpeg"}),
        "zip": http(url, "/v1/images/generations", body | {"response_format": "file", "n": 2}),
        "chat": http(url, "/v1/chat/completions", {"model": model, "messages": HELLO, "extra_body": extra}),
        "streamed chat": http(
            url, "/v1/chat/completions", {"model": model, "messages": HELLO, "stream": True, **extra}
        ),
        "models": http(url, "/v1/models"),
    }


def shapes(url, kind, model):
    return {name: sorted(lines) for name, lines in globals()[kind](url, model).items()}


if __name__ == "__main__":
    print(json.dumps(shapes(*sys.argv[1:]), indent=1))
