"""What the Python API returns."""

import base64
import io
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

import av
import numpy as np
import PIL.Image
from numpy.typing import NDArray

from stagemesh import messages
from stagemesh.encoder import Encoder
from stagemesh.errors import RequestError
from stagemesh.messages import Chunk, Modality

File = str | os.PathLike[str]
AUDIO_SUFFIXES = {".wav": "wav", ".flac": "flac", ".mp3": "mp3", ".opus": "opus", ".ogg": "opus", ".aac": "aac"}


def _player(tag: str, media_type: str, data: bytes) -> str:
    return f'<{tag} controls src="data:{media_type};base64,{base64.b64encode(data).decode()}"></{tag}>'


class Text(str):
    def save(self, path: File) -> None:
        Path(path).write_text(self, "utf-8")


@dataclass(eq=False)
class Audio:
    samples: NDArray[np.float32] = field(repr=False)
    """[n], or from a model of music and sound, [channels, n]"""
    rate: int

    @property
    def seconds(self) -> float:
        return int(self.samples.shape[-1]) / self.rate

    def encode(self, format: str = "wav", speed: float = 1) -> bytes:
        like = self.rate, len(np.atleast_2d(self.samples))
        encoder = Encoder(format, streamed=False, speed=speed, like=like)
        encoder.write([messages.Audio(self.samples, self.rate)])
        return encoder.finish()

    def save(self, path: File, speed: float = 1) -> None:
        if (suffix := Path(path).suffix.lower()) not in AUDIO_SUFFIXES:
            raise ValueError(f"the name of an audio file must end in one of {', '.join(AUDIO_SUFFIXES)}")
        Path(path).write_bytes(self.encode(AUDIO_SUFFIXES[suffix], speed))

    def _repr_html_(self) -> str:
        return _player("audio", "audio/wav", self.encode())


@dataclass(eq=False)
class Video:
    data: bytes = field(repr=False)
    """A whole file."""
    format: Literal["mp4", "mkv"]
    width: int
    height: int
    num_frames: int

    def frames(self) -> NDArray[np.uint8]:
        """[frames, height, width, 3]"""
        with av.open(io.BytesIO(self.data), "r") as file:
            return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)], dtype=np.uint8)

    def save(self, path: File) -> None:
        if Path(path).suffix.lower() != f".{self.format}":
            raise ValueError(f"this video's file must end in .{self.format}; `output_format` chooses mp4 or mkv")
        Path(path).write_bytes(self.data)

    def _repr_html_(self) -> str:
        return _player("video", "video/mp4", self.data)


@dataclass(eq=False)
class Output:
    """All that one prompt gave, or in a stream, what is new since the last piece."""

    request_id: str
    seed: int
    text: Text = Text()  # noqa: RUF009
    audio: Audio | None = None
    images: list[PIL.Image.Image] = field(default_factory=list)
    video: Video | None = None
    previews: list[PIL.Image.Image] = field(default_factory=list)  # in a stream, with `partial_images`
    progress: float | None = None  # of a diffusion model's steps, from 0 to 1
    revised_prompt: str | None = None
    tool_calls: list[messages.ToolCall] = field(default_factory=list)
    logprobs: list[list[messages.Logprob]] = field(default_factory=list)  # each token's own, then the likeliest
    segments: list[messages.Segment] = field(default_factory=list)
    input_tokens: int = 0
    output_tokens: int = 0
    finish_reason: Literal["stop", "length", "tool_calls", "abort", "error"] | None = None
    error: RequestError | None = None

    def __repr__(self) -> str:
        return f"Output({', '.join(f'{key}={value!r}' for key, value in vars(self).items() if value)})"

    def take(self, modality: Modality, chunks: Iterable[Chunk], counted: bool) -> None:
        words, sounds = [str(self.text)], []
        for chunk in chunks:
            match chunk:
                case messages.Text() if modality != "text":
                    self.revised_prompt = chunk.text
                case messages.Text():
                    words.append(chunk.text)
                    self.tool_calls += chunk.calls or ()
                    self.logprobs += [chunk.logprobs] if chunk.logprobs else []
                    self.finish_reason = chunk.finish or self.finish_reason
                case messages.Transcript():
                    words.append(chunk.text)
                    self.segments += chunk.segments
                case messages.Audio():
                    sounds.append(Audio(chunk.samples, chunk.rate))
                case messages.Picture():
                    (self.previews if chunk.partial else self.images).append(PIL.Image.fromarray(chunk.pixels))
                case messages.Clip():
                    kind: Any = "mp4" if chunk.data[4:8] == b"ftyp" else "mkv"
                    self.video = Video(chunk.data, kind, chunk.width, chunk.height, chunk.frames)
                case messages.Progress():
                    self.progress = chunk.share
                case messages.Cutoff(reached=True):
                    self.finish_reason = "length"
                case messages.Usage() if counted:
                    self.input_tokens += chunk.input_tokens
                    self.output_tokens += chunk.output_tokens
        self.text, self.audio = Text("".join(words)), _join(sounds)

    @classmethod
    def join(cls, pieces: Sequence["Output"]) -> "Output":
        """The whole of a stream."""
        whole, calls = cls(pieces[0].request_id, pieces[0].seed), dict[int, messages.ToolCall]()
        for piece in pieces:
            for name in ("images", "logprobs", "segments", "input_tokens", "output_tokens"):
                vars(whole)[name] += vars(piece)[name]
            for name in ("video", "revised_prompt", "finish_reason", "error"):
                vars(whole)[name] = vars(piece)[name] or vars(whole)[name]
            for call in piece.tool_calls:
                calls.setdefault(
                    call.index, messages.ToolCall(call.index, call.id, call.name)
                ).arguments += call.arguments
        text = "".join(piece.text for piece in pieces)
        whole.text, whole.tool_calls = Text(text.strip() if whole.segments else text), list(calls.values())
        whole.audio = _join([piece.audio for piece in pieces if piece.audio])
        return whole


def _join(sounds: Sequence[Audio]) -> Audio | None:
    return Audio(np.concatenate([one.samples for one in sounds], -1), sounds[0].rate) if sounds else None


class BatchError(RequestError):
    """Some prompts of a batch failed. `outputs` has them all, and those that failed have an `error`."""

    def __init__(self, outputs: list[Output]) -> None:
        (index, first), *others = [(i, one.error) for i, one in enumerate(outputs) if one.error]
        message = f"{1 + len(others)} of {len(outputs)} prompts failed. Prompt {index}: {first.message}"
        super().__init__(message, first.param, first.status, first.code)
        self.outputs = outputs
