"""The requests of `stagemesh verify` for the Qwen families. Their media are made here, and stored without loss."""

import base64
import io
from pathlib import Path
from typing import Any

import av
import numpy as np
import PIL.Image

from stagemesh.check import Check, Json
from stagemesh.checkpoint import read_json
from stagemesh_llm.qwen.thinker import SPEAKING_SYSTEM

SCRIPT = Path(__file__).with_name("reference.py")
SHORT = "The rain had stopped by noon."
LONG = " ".join(f"On day {day} we walked along the river, and rested under the old willow." for day in range(1, 8))


def _sound(seconds: float, rate: int) -> Any:
    """A rising, throbbing tone in a little noise."""
    time = np.arange(int(seconds * rate)) / rate
    tone = np.sin(2 * np.pi * (150 + 20 * time) * time) * np.sin(9 * time) ** 2
    return (9000 * tone + np.random.default_rng(0).normal(0, 500, len(time))).astype(np.int16)


def _picture(shift: int) -> Any:
    rows, columns = np.mgrid[:96, :160]
    disc = (rows - 40) ** 2 + (columns - 30 - 20 * shift) ** 2 < 600
    return np.stack([disc * 255, rows * 2, columns], -1).astype(np.uint8)


def _url(file: io.BytesIO, kind: str) -> str:
    return f"data:{kind};base64,{base64.b64encode(file.getvalue()).decode()}"


def _clip(seconds: float, rate: int | None, pictures: int = 0) -> str:
    with av.open(file := io.BytesIO(), "w", "mov" if pictures else "wav") as output:
        video = output.add_stream("png", 2, width=160, height=96, pix_fmt="rgb24") if pictures else None
        audio = output.add_stream("pcm_s16le", rate, layout="mono") if rate else None
        if isinstance(video, av.VideoStream):
            for picture in [*(av.VideoFrame.from_ndarray(_picture(i), "rgb24") for i in range(pictures)), None]:
                output.mux(video.encode(picture))
        if rate and isinstance(audio, av.AudioStream):
            frame = av.AudioFrame.from_ndarray(_sound(seconds, rate)[None], "s16", "mono")
            frame.sample_rate, frame.pts = rate, 0
            output.mux(audio.encode(frame) + audio.encode(None))
    return _url(file, "video/quicktime" if pictures else "audio/wav")


def qwen3_tts(path: Path) -> Check:
    config = read_json(path / "config.json")
    speakers, style = list(config["talker_config"]["spk_id"]), {"instructions": "A calm, low voice."}
    cases: dict[str, Json]
    if config["tts_model_type"] == "base":
        clone = {"ref_audio": _clip(2.01, 24000), "ref_text": "A few words."}
        cases = {
            "cloned": clone,
            "cloned, 12 s of reference": clone | {"ref_audio": _clip(12, 24000), "language": "English"},
            "cloned, all text first": clone | {"non_streaming_mode": True},
            "speaker vector alone": {"ref_audio": clone["ref_audio"], "x_vector_only_mode": True},
        }  # fmt: skip
    elif speakers:
        style = {} if config["tts_model_size"] == "0b6" else style
        cases = {
            "speaker": {"voice": speakers[0]},
            "dialect": {"voice": speakers[-1], "language": "Chinese", "input": "你好世界。"},
            "language and style": {"voice": speakers[1 % len(speakers)], "language": "German", **style},
            "text fed frame by frame": {"voice": speakers[0], "non_streaming_mode": False},
        }  # fmt: skip
    else:
        cases = {"described voice": style, "language": style | {"language": "French"}}
    cases["past 300 frames"] = next(iter(cases.values())) | {"input": LONG, "max_new_tokens": 321}
    common = {"input": SHORT, "response_format": "pcm", "temperature": 0, "max_new_tokens": 41}
    return Check({name: common | case for name, case in cases.items()}, SCRIPT, needs="qwen_tts")


def omni(path: Path) -> Check:
    def part(kind: str, url: str) -> Json:
        return {"type": f"{kind}_url", f"{kind}_url": {"url": url}}

    def turn(role: str, *parts: Json | str) -> Json:
        return {
            "role": role,
            "content": [{"type": "text", "text": one} if isinstance(one, str) else one for one in parts],
        }

    config = read_json(path / "config.json")
    older, speaks = config["model_type"] == "qwen2_5_omni", config.get("enable_audio_output", True)
    PIL.Image.fromarray(_picture(0)).save(file := io.BytesIO(), "PNG")
    image, audio = part("image", _url(file, "image/png")), part("audio", _clip(2.3, 16000))
    mute, film = part("video", _clip(3, None, 6)), part("video", _clip(3, 16000, 6))
    ask, reply = "What is this?", turn("assistant", "A red disc.")
    conversations = {
        "text": [turn("user", "Say hello.")], "image": [turn("user", image, ask)], "audio": [turn("user", audio, ask)],
        "video": [turn("user", mute, ask)], "video with sound": [turn("user", film, ask)],
        "several turns": [turn("user", image, ask), reply, turn("user", "And these?", mute, audio)],
        "past 300 frames": [turn("user", "Tell a long story.")],
    }  # fmt: skip
    cases = {}
    for i, (name, turns) in enumerate(conversations.items()):
        tokens, codes = (60, 321) if name == "past 300 frames" else (8, 41)
        cases[name] = {
            "messages": [turn("system", SPEAKING_SYSTEM), *turns],
            "temperature": 0,
            "max_tokens": tokens,
            "seed": i,
        }
        if speaks:
            cases[name] |= {
                "modalities": ["text", "audio"], "audio": {"voice": ("Ethan", "Chelsie")[i % 2], "format": "pcm16"},
                "stage_params": {"talker": {"temperature": 0, "max_new_tokens": codes}},
            }  # fmt: skip
    # With so few experts to a token, a near-tie between two of them moves its logits far.
    few = not older and config["thinker_config"]["text_config"]["num_experts_per_tok"] <= 2
    return Check(cases, SCRIPT, least_decibels=60 if older else None, stray_gap=2 if few else 0)
