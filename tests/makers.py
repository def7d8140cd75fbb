"""Requests for the families whose references cannot be installed, and a record of what their makers' code answers.

The records were made with `python tests/makers.py FAMILY URL`. At the URL, the makers' code (docs/families.md names the
commits) served `stagemesh dummy FAMILY` in float32 on a CPU, and had loaded every weight strictly. Where it draws
random numbers, it was given ours. A record is a reply's text, or its length and a few hundred evenly spread values.
"""

import base64
import io
import json
import sys
from pathlib import Path

import httpx
import numpy as np
import PIL.Image

from harness import audio_file, image_file, pcm, url_part, user

RECORDS, KEPT = Path(__file__).parent / "records", 300
SPEECH, CHAT = "/v1/audio/speech", "/v1/chat/completions"


def recording(seconds, rate, seed=0):
    """Noise and a wandering tone, so that no two frames are alike."""
    rng, count = np.random.default_rng(seed), int(seconds * rate)
    pitch = np.interp(np.arange(count), np.linspace(0, count, 40), rng.uniform(0.02, 0.9, 40))
    samples = 6000 * np.sin(pitch.cumsum()) + rng.normal(0, 1000, count)
    return "data:audio/wav;base64," + base64.b64encode(audio_file(samples, rate=rate)).decode()


def speech(text="Hello there.", frames=40, **fields):
    return SPEECH, {
        "input": text,
        "voice": "alloy",
        "response_format": "pcm",
        "max_new_tokens": frames,
        "seed": 1,
    } | fields


def fish():
    cloned = {"ref_audio": recording(7, 44100), "ref_text": "What was said."}  # longer than the encoder's windows
    cases = {
        "greedy": speech(frames=150, temperature=0),
        "sampled": speech(frames=60, temperature=0.3, top_p=0.3, seed=2),
        "cloned": speech(frames=20, **cloned),
        "dialogue": speech("<|speaker:0|>Hi. <|speaker:1|>[whisper] Hush.", 12),
    }
    return {name: (route, body | {"sample_rate": 44100}) for name, (route, body) in cases.items()}


def cosyvoice():
    voice = {"ref_audio": recording(2.5, 24000)}
    return {
        "greedy": speech(temperature=0, ref_text="What was said.", **voice),
        "sampled": speech("A [breath] [j][ǐ] [AH0] [ǜ].", 110, ref_text="What was said.", **voice),
        "instructed": speech(instructions="Speak softly.", **voice),
        "no words": speech(frames=9, ref_audio=recording(1.01, 24000, 1)),
        "whole": speech(frames=60, non_streaming_mode=True, ref_text="What was said.", **voice),
    }


def picture(width, height, seed=0):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    return url_part("image", image_file(PIL.Image.fromarray(coarse).resize((width, height))))


def chat(*content, **fields):
    return CHAT, {"messages": user(*content), "max_tokens": 12, "temperature": 0, "seed": 1} | fields


def drawing(prompt, *images, **fields):
    body = {"prompt": prompt, "num_inference_steps": 5, "seed": 1} | fields
    urls = [one["image_url"]["url"] for one in images]
    return ("/v1/images/edits", body | {"image": urls}) if images else ("/v1/images/generations", body)


def bagel():
    thought = {"bot_task": "think", "stage_params": {"thinker": {"max_tokens": 6}}}
    return {
        "text": chat("Hello?"),
        "sees": chat(picture(90, 50), "And this?", picture(30, 200, 1), "Compare them."),
        "draws": drawing("a cup", size="96x64"),
        "thinks": drawing("a cup", size="64x64", guidance_scale=2.5, flow_shift=2, **thought),
        "edits": drawing("make it red", picture(150, 100)),
        "thinks about two": drawing("join them", picture(40, 60), picture(70, 70, 1), **thought),
    }


def hunyuan():
    # Letters, and the marks that end each part, so that a random model's thought comes to an end.
    letters = dict.fromkeys([*range(64, 70), 128019, 128024], 100)
    thought = {"stage_params": {"thinker": {"temperature": 2, "logit_bias": letters}}, "num_inference_steps": 3}
    return {
        "text": chat("Hello?"),
        "sees": chat(picture(90, 50), "What is it?"),
        "draws": drawing("a cup", size="224x288", bot_task="image", num_inference_steps=3),
        "rewrites": drawing("a cup", seed=28, **thought),
        "edits two": drawing("join them", picture(40, 60), picture(70, 70, 1), size="256x256", seed=87, **thought),
    }


def heard(seconds):
    data = recording(seconds, 16000).partition(",")[2]
    return {"type": "input_audio", "input_audio": {"data": data, "format": "wav"}}


def dynin():
    happy = "gender-male_emotion-happy_speed-slow_pitch-low"
    return {
        "text": chat("Hello?", max_tokens=32),
        "two blocks": chat("Hello?", max_tokens=256, temperature=0.8, num_inference_steps=6),
        "sees": chat(picture(90, 51), "What is it?"),
        "hears": chat(heard(1.53), max_tokens=8),
        "draws": drawing("a cup", num_inference_steps=3),
        "edits": drawing("make it red", picture(150, 100), guidance_scale=2),
        "speaks": speech(frames=150, stage_params={"token2text": {"num_inference_steps": 40}}, sample_rate=22050),
        "in a style": speech(
            frames=20,
            voice=happy,
            temperature=0.7,
            stage_params={"token2text": {"guidance_scale": 0}},
            sample_rate=22050,
        ),
    }


CASES = {"dynin-omni": dynin, "fish-s2": fish, "cosyvoice3": cosyvoice, "bagel": bagel, "hunyuan-image-3": hunyuan}


def _pixels(found):
    return np.asarray(PIL.Image.open(io.BytesIO(base64.b64decode(found["b64_json"]))), int)


def last_image(events):
    return _pixels(json.loads(events.rpartition(b"data: ")[2]))


def ask(url, model, route, body):
    reply = httpx.post(url + route, json=body | {"model": model}, timeout=600)
    assert reply.status_code == 200, reply.text
    if route == SPEECH:
        return pcm(reply.content)
    if "data" in (found := reply.json()):
        return _pixels(found["data"][0])
    return found["choices"][0]["message"]["content"]


def summary(reply):
    if isinstance(reply, str):
        return reply
    return {"shape": list(reply.shape), "values": reply.flat[np.linspace(0, reply.size - 1, KEPT, dtype=int)].tolist()}


def matches(found, expected):
    """Within 3 levels of a byte or of 16-bit sound."""
    if isinstance(expected, str):
        return found == expected
    assert np.std(expected["values"]) > 20
    return found["shape"] == expected["shape"] and np.abs(np.subtract(found["values"], expected["values"])).max() <= 3


def recorded(family):
    return json.loads((RECORDS / f"{family}.json").read_text())


if __name__ == "__main__":
    family, url = sys.argv[1:]
    lines = [f'"{name}": {json.dumps(summary(ask(url, "m", *case)))}' for name, case in CASES[family]().items()]
    (RECORDS / f"{family}.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")
