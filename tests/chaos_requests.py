"""Seeded requests of every kind. Each is a function of a client and a callback that hears of every piece of output.

It returns arrays by kind, and TOLERANCES says how far those may differ from an undisturbed run's.
"""

import io
import random
import time
from contextlib import suppress
from functools import partial

import numpy as np
import openai
import PIL.Image

from harness import PIPER, SPOKEN, WHISPER, audio_file, audio_part, collect, image_file, pcm, url_part, user
from painting import frames, pixels

TOLERANCES = {"text": 0, "audio": 2, "pixels": 1}


def letters(text):
    return np.array([*map(ord, text)], int)


def chat(model, spoken, rng, scale, client, tick):
    noise, parts = np.random.default_rng(rng.randrange(10**6)), [f"question {rng.random()}"]
    if (draw := rng.random()) < 0.2:  # large enough to travel outside the log
        parts.append(
            url_part("image", image_file(PIL.Image.fromarray(noise.integers(0, 256, (320, 320, 3), np.uint8))))
        )
    elif draw < 0.4:
        parts.append(audio_part(audio_file(noise.normal(0, 3000, 20_000))))
    fields = {"max_tokens": scale * rng.randint(20, 120), "temperature": rng.choice([0, 1]), "seed": rng.randrange(999)}
    extra = {"ignore_eos": True} | (
        {"stage_params": {"talker": {"max_new_tokens": scale * rng.randint(20, 60)}}} if spoken else {}
    )
    with client.chat.completions.create(
        model=model, messages=user(*parts), stream=True, extra_body=extra, **fields, **SPOKEN if spoken else {}
    ) as stream:
        text, audio = collect(stream, lambda *_: tick())
    return {"text": letters(text), "audio": pcm(audio)}


def speech(model, rng, scale, client, tick):
    extra = {"seed": rng.randrange(999)} | (
        {"max_new_tokens": scale * rng.randint(20, 90)} if model == "CustomVoice" else {}
    )
    text = " ".join(f"The number is {rng.randrange(99)}." for _ in range(scale * rng.randint(1, 2)))
    fields = {"input": text, "voice": rng.choice(["alloy", "echo", "nova"]), "response_format": "pcm"}
    with client.audio.speech.with_streaming_response.create(model=model, extra_body=extra, **fields) as reply:
        return {"audio": pcm(b"".join(tick() or piece for piece in reply.iter_bytes()))}


def transcript(rng, scale, client, tick):
    words = " ".join(f"The number is {rng.randrange(99)}." for _ in range(scale * 4))
    recording = client.audio.speech.create(
        model=PIPER_NAME, voice="alloy", input=words, response_format="wav", extra_body={"seed": 1}
    )
    stream = client.audio.transcriptions.create(model=WHISPER, file=io.BytesIO(recording.content), stream=True)
    return {"text": letters([tick() or event for event in stream][-1].text)}


def image(rng, scale, client, tick):
    extra = {"seed": rng.randrange(999), "num_inference_steps": min(200, scale * rng.randint(4, 30))}
    size = rng.choice(["32x32", "64x64", "128x64", "320x320"]) if scale == 1 else "512x512"
    fields = {"prompt": f"picture {rng.random()}", "size": size, "partial_images": rng.choice([1, 3])}
    with client.images.generate(model="z-image", stream=True, extra_body=extra, **fields) as events:
        return {"pixels": np.stack([tick() or pixels(event.b64_json) for event in events])}


def sound(rng, scale, client, tick):
    body = {"model": "stable-audio", "input": f"sound {rng.random()}", "seed": rng.randrange(999)}
    body |= {"num_inference_steps": scale * 6, "audio_length": 0.5, "response_format": "pcm"}
    return {"audio": pcm(client.post("/audio/generate", body=body, cast_to=bytes))}


def video(rng, scale, client, tick):
    """A job outlives its gateway, so this client waits for that to come back."""
    extra = {"seed": rng.randrange(999), "num_inference_steps": scale * rng.randint(4, 20), "output_format": "mkv"}
    job = client.videos.create(model="wan2.2", prompt=f"film {rng.random()}", extra_body=extra)
    patient = client.with_options(max_retries=10)
    while (job := patient.videos.retrieve(job.id)).status != "completed":
        assert job.status != "failed", job.error
        time.sleep(0.1)
    data = patient.videos.download_content(job.id).content
    with suppress(openai.NotFoundError):  # a first try was carried out
        patient.videos.delete(job.id)
    return {"pixels": frames(data)}


PIPER_NAME = PIPER.rpartition("/")[2].removesuffix(".onnx")
KINDS = {
    "text": partial(chat, "qwen3-omni", False),
    "voice": partial(chat, "qwen3-omni", True),
    "speech": partial(speech, "CustomVoice"),
    "image": image,
    "video": video,
    "voice 2.5": partial(chat, "qwen2.5-omni", True),
    "piper": partial(speech, PIPER_NAME),
    "transcript": transcript,
    "sound": sound,
}


def send(kind, seed, client, tick=lambda: None, scale=1):
    return KINDS[kind](random.Random(f"{kind}/{seed}"), scale, client, tick)


def differences(got, expected):
    """Empty if they are the same."""
    return [
        f"{name}: {one.shape} for {expected[name].shape}"
        if one.shape != expected[name].shape
        else f"{name}: off by {np.abs(one - expected[name]).max()}"
        for name, one in got.items()
        if one.shape != expected[name].shape or np.abs(one - expected[name]).max(initial=0) > TOLERANCES[name]
    ]
