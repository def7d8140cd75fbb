"""Every route and family at a small size, a usual one and ten times that: the seconds, and the memory that it adds."""

import argparse
import base64
import itertools
import json
import random
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import httpx
import numpy as np
import PIL.Image
import psutil
from openai import OpenAI
from websockets.sync.client import connect

from common import STAGEMESH, serve, show
from stagemesh import Omni

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from harness import audio_file, audio_part, image_file, url_part, user, video_file

WORDS = "the old ferry left before dawn while gulls circled over nets and rope near a quiet harbour wall".split()  # noqa: SIM905
SERIAL = itertools.count()


def prose(words):
    """New each time, so that no cache helps."""
    rng = random.Random(next(SERIAL))
    return " ".join(word + "." * (i % 12 == 11) for i, word in enumerate(rng.choices(WORDS, k=words))) + "."


def picture(side):
    blobs = np.random.default_rng(next(SERIAL)).integers(0, 256, (8, 8, 3), np.uint8)
    return PIL.Image.fromarray(blobs).resize((side, side), PIL.Image.Resampling.BICUBIC)


def hiss(seconds):
    return audio_file(np.random.default_rng(next(SERIAL)).normal(0, 3000, seconds * 16000), rate=16000)


class Calls:
    """Each method prepares a request, and returns the function that sends it and reads the whole reply."""

    def __init__(self, url):
        self.url, self.client = url, OpenAI(base_url=url, api_key="none", timeout=3000, max_retries=0)
        self.model = self.client.models.list().data[0].id

    def post(self, route, files=None, **fields):
        body = {"data" if files else "json": {"model": self.model} | fields, "files": files}
        return lambda: httpx.post(f"{self.url}/{route}", **body, timeout=3000).raise_for_status()

    def chat(self, *content, **fields):
        return self.post("chat/completions", **{"messages": user(*content), "max_tokens": 4} | fields)

    def speak(self, text, **fields):
        return self.post("audio/speech", input=text, **{"voice": "alloy", "response_format": "pcm"} | fields)

    def voice(self, speech_tokens):
        audio, talker = {"voice": "alloy", "format": "wav"}, {"talker": {"max_new_tokens": speech_tokens}}
        return self.chat(prose(10), modalities=["text", "audio"], audio=audio, stage_params=talker)

    def transcribe(self, seconds):
        samples = np.resize(np.frombuffer(self.speak(prose(600))().content, np.int16), seconds * 24000)
        return self.post("audio/transcriptions", {"file": ("talk.mp3", audio_file(samples, "mp3", "libmp3lame"))})

    def read_aloud(self, words):
        def send(text=prose(words)):  # noqa: B008
            with connect(f"ws{self.url[4:]}/audio/speech/stream", max_queue=None) as socket:
                socket.send(json.dumps({"type": "session.config", "model": self.model, "stream_audio": True}))
                for word in text.split():
                    socket.send(json.dumps({"type": "input.text", "text": f"{word} "}))
                socket.send(json.dumps({"type": "session.close"}))
                assert sum(len(message) for message in socket if isinstance(message, bytes)) > 4000 * words

        return send

    def draw(self, route, **fields):
        return self.post(route, **{"prompt": prose(8), "num_inference_steps": 2} | fields)

    def video_job(self, frames):
        def send():
            fields = {"num_frames": frames, "num_inference_steps": 2}
            job = self.client.videos.create_and_poll(prompt=prose(8), poll_interval_ms=20, extra_body=fields)
            self.client.videos.download_content(job.id).read()

        return send

    def python(self, count):
        def send():
            with Omni(url=self.url) as omni:
                omni.generate([prose(10) for _ in range(count)], progress=False, max_new_tokens=13)

        return send


def turns(count):
    return [{"role": ("user", "assistant")[i % 2], "content": prose(12)} for i in range(count | 1)]


def film(seconds):
    return url_part("video", video_file([np.asarray(picture(224))] * 10 * seconds))


def cloned(calls, seconds):
    reference = "data:audio/wav;base64," + base64.b64encode(hiss(seconds)).decode()
    return calls.post("audio/speech", input=prose(10), ref_audio=reference, ref_text=prose(9), max_new_tokens=13)


def side(pixels):
    return 64 * round(pixels**0.5 / 64)


def square(pixels):
    return {"size": f"{side(pixels)}x{side(pixels)}"}


HEARS = {
    "chat, seconds of sound": ((1, 30, 300), lambda c, n: c.chat(audio_part(hiss(n)))),
    "chat, a picture's pixels": ((5e4, 5e5, 5e6), lambda c, n: c.chat(url_part("image", image_file(picture(side(n)))))),
    "chat, seconds of video": ((1, 10, 100), lambda c, n: c.chat(film(n))),
}
AREAS = 16384, 65536, 655360
DRAWS = {
    "image, pixels": (AREAS, lambda c, n: c.draw("images/generations", **square(n))),
    "edit, pixels": (
        AREAS,
        lambda c, n: c.draw("images/edits", files={"image": image_file(picture(side(n)))}, **square(n)),
    ),
}
FILMS = {"video, frames": ((5, 17, 169), lambda c, n: c.draw("videos/sync", num_frames=n))}
CASES = {
    "demo": {
        "chat, words in": ((20, 600, 6000), lambda c, n: c.chat(prose(n))),
        "chat, turns": ((1, 30, 300), lambda c, n: c.chat(messages=turns(n))),
        "completion, tokens out": (
            (10, 200, 2000), lambda c, n: c.post("completions", prompt="A", max_tokens=n, ignore_eos=True, stream=True)
        ),
        "chat, choices of 300 words in": ((1, 4, 40), lambda c, n: c.chat(prose(300), n=n)),
        "chat batch": (
            (1, 12, 120),
            lambda c, n: c.post("chat/completions/batch", messages=[turns(1) for _ in range(n)], max_tokens=16),
        ),
        "speech as MP3, words": ((8, 70, 700), lambda c, n: c.speak(prose(n), response_format="mp3")),
        "speech socket, words": ((8, 500, 5000), Calls.read_aloud),
        "transcription, seconds": ((5, 360, 3599), Calls.transcribe),
    },
    "qwen3-tts": {
        "speech, frames": ((12, 100, 1000), lambda c, n: c.speak(prose(10), max_new_tokens=n)),
        "speech, words in": ((8, 70, 700), lambda c, n: c.speak(prose(n), max_new_tokens=13)),
        "speech batch": (
            (1, 3, 30),
            lambda c, n: c.post("audio/speech/batch", items=[{"input": prose(10)}] * n, max_new_tokens=25),
        ),
        "Python API, prompts": ((1, 10, 100), Calls.python),
    },
    "qwen3-tts/Base": {"cloning, seconds of recording": ((1, 3, 30), cloned)},
    "qwen3-omni": HEARS | {"spoken reply, frames": ((12, 100, 1000), Calls.voice)},
    "qwen2.5-omni": HEARS | {"spoken reply, codes": ((50, 250, 2500), Calls.voice)},
    "z-image": DRAWS | {"images": ((1, 1, 10), lambda c, n: c.draw("images/generations", n=n))},
    "qwen-image": DRAWS, "flux": DRAWS, "sd3": DRAWS,
    "wan2.2": FILMS | {"video job, frames": ((5, 17, 169), Calls.video_job)},
    "wan-vace": FILMS,
    "helios": {"video, frames": ((5, 33, 329), FILMS["video, frames"][1])},
    "stable-audio": {
        "sound, seconds": (
            (0.2, 1.1, 11), lambda c, n: c.post("audio/generate", input=prose(8), audio_length=n, num_inference_steps=2)
        )
    },
}  # fmt: skip


def measure(send):
    """The seconds, and how far the server's processes rose above the megabytes that they had."""
    processes = psutil.Process().children(recursive=True)

    def memory():
        return sum(process.memory_info().rss for process in processes) >> 20

    def timed():
        start = time.monotonic()
        send()
        return time.monotonic() - start

    with ThreadPoolExecutor(1) as pool:
        before = peak = memory()
        future = pool.submit(timed)
        while not future.done():
            time.sleep(0.05)
            peak = max(peak, memory())
        return future.result(), peak - before


def run(name, only, folder):
    family, _, variant = name.partition("/")
    if family != "demo":
        subprocess.run([*STAGEMESH, "dummy", family, folder, "--size=small", *[f"--variant={variant}"] * bool(variant)])
    with serve("demo" if family == "demo" else folder) as url:
        calls = Calls(url)
        for case, (sizes, prepare) in CASES[name].items():
            if only in case:
                prepare(calls, sizes[0])()
                seconds, added = zip(*map(measure, map(partial(prepare, calls), sizes)), strict=True)
                yield name, case, " / ".join(f"{n:g}" for n in sizes), *seconds, seconds[2] / seconds[1], *added[1:]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--only", default="", help="the cases whose names hold this text")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "The Sora API")
    for name in args.models:
        with tempfile.TemporaryDirectory() as folder:
            columns = ["Model", "Case", "Sizes", "Small, s", "Usual", "Ten times", "Growth", "Usual, MB", "Ten times"]
            show(columns, list(run(name, args.only, folder)))
