"""The requests of a benchmark. Each depends only on the seed and its number, so that two servers get the same load."""

import base64
import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import aiohttp

from stagemesh.bench.command import Kind

_TOPICS = ("the tides", "a violin", "sourdough", "glaciers", "a compass", "honey bees", "a lighthouse", "railways")
_ASKS = ("Explain {} to a child.", "Write a short story about {}.", "What should everyone know about {}?")
_SAYINGS = (
    "We spent the whole afternoon reading about {}, and nobody noticed that the rain had stopped.",
    "Tomorrow's lecture is about {}. Please bring a notebook, and arrive ten minutes early.",
)
_SCENES = ("A watercolour of {}, no. {}", "Evening light on {}, take {}")  # numbered, so that no cache knows them
_DRAWN = {
    "image": ("/images/generations", "prompt"),
    "video": ("/videos/sync", "prompt"),
    "sound": ("/audio/generate", "input"),
}


@dataclass(frozen=True)
class Workload:
    kind: Kind
    model: str
    prompts: list[str] | None = None
    input_tokens: int | None = None
    audio: Path | None = None
    fields: dict[str, Any] | None = None
    seed: int = 0

    def request(self, number: int) -> tuple[str, dict[str, Any]]:
        """The path, and the arguments of aiohttp's `post`."""
        rng, fields = random.Random(f"{self.seed}/{number}"), {"model": self.model, **(self.fields or {})}
        templates = _SAYINGS if self.kind == "speech" else _SCENES if self.kind in _DRAWN else _ASKS
        text = rng.choice(templates).format(rng.choice(_TOPICS), number)
        text = self.prompts[number % len(self.prompts)] if self.prompts else text
        if self.kind == "transcription":
            assert self.audio
            form = aiohttp.FormData({k: v if isinstance(v, str) else json.dumps(v) for k, v in fields.items()})
            form.add_field("file", self.audio.read_bytes(), filename=self.audio.name)
            return "/audio/transcriptions", {"data": form}
        if self.kind == "speech":
            body = {"input": text, "voice": "alloy", "response_format": "pcm", "stream_format": "audio"}
            return "/audio/speech", {"json": body | fields}
        if self.kind in _DRAWN:
            path, key = _DRAWN[self.kind]
            return path, {"json": {key: text, "seed": rng.randrange(2**31)} | fields}
        fields = {"stream": True, "stream_options": {"include_usage": True}, "seed": rng.randrange(2**31)} | fields
        if self.kind == "completion":
            prompt = [rng.randrange(1000, 20000) for _ in range(self.input_tokens or 0)] or text
            return "/completions", {"json": {"prompt": prompt} | fields}
        content: object = text
        if self.audio:
            clip = {"data": base64.b64encode(self.audio.read_bytes()).decode(), "format": self.audio.suffix[1:].lower()}
            content = [{"type": "input_audio", "input_audio": clip}]
        if self.kind == "voice":
            fields = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "pcm16"}} | fields
        return "/chat/completions", {"json": {"messages": [{"role": "user", "content": content}]} | fields}
