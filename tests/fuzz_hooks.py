"""Points schemathesis's requests at models that exist, and keeps those that are valid short and off the network."""

import random

import schemathesis

MODELS = {
    "/v1/chat/completions": "qwen3-omni", "/v1/completions": "qwen3-omni", "/v1/audio/speech": "Base",
    "/v1/audio/transcriptions": "openai/whisper-tiny", "/v1/audio/generate": "stable-audio",
    "/v1/images/generations": "z-image", "/v1/images/edits": "z-image", "/v1/videos": "wan2.2",
    "/v1/videos/sync": "wan2.2", "/v1/chat/completions/batch": "qwen3-omni", "/v1/audio/speech/batch": "Base",
    "/v1/mesh/run": "z-image",
}  # fmt: skip
NEEDED = "messages", "prompt", "input", "file", "items"
SHORT = {"chat": {"max_tokens": 3}, "speech": {"max_new_tokens": 3}}


def offline(value):
    if isinstance(value, dict):
        return {key: offline(one) for key, one in value.items()}
    if isinstance(value, list):
        return list(map(offline, value))
    return "data:," if isinstance(value, str) and value.lower().startswith("http") else value


@schemathesis.hook
def before_call(context, case, kwargs):
    if isinstance(case.body, dict) and case.path in MODELS:
        short = next((fields for word, fields in SHORT.items() if word in case.path), {})
        rng = random.Random(repr(case.body))
        if rng.random() < 0.7:  # with dozens of fields, one is always refused, and no stage would be reached
            some = rng.sample(list(case.body), min(2, len(case.body)))
            case.body = {key: value for key, value in case.body.items() if key in (*NEEDED, *some)}
        case.body = offline(case.body) | {"model": MODELS[case.path]}
        case.body |= {key: value for key, value in short.items() if case.body.get(key) is None}
