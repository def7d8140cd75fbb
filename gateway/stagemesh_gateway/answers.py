"""The forms of one choice of a chat: written, spoken, or with images."""

import asyncio
import base64
import uuid
from abc import abstractmethod

import numpy as np

from stagemesh.encoder import RATE, Aligned, Encoder
from stagemesh.messages import Audio, Chunk, Cutoff, Modality, Picture, Text, ToolCall
from stagemesh_gateway import images
from stagemesh_gateway.bodies import AudioOptions
from stagemesh_gateway.generation import Choice, Json, token_logprob
from stagemesh_gateway.mesh import Mesh


def _call_delta(call: ToolCall) -> Json:
    head = {"id": call.id, "type": "function"} if call.id else {}
    name = {"name": call.name} if call.name else {}
    return {"index": call.index, **head, "function": {**name, "arguments": call.arguments}}


class Written(Choice):
    def __init__(self) -> None:
        self._first: Json = {"role": "assistant"}
        self._finish = "stop"

    def _delta(self, delta: Json, logprobs: Json | None = None, finish: str | None = None) -> Json:
        delta, self._first = self._first | delta, {}
        return {"delta": delta, "logprobs": logprobs, "finish_reason": finish}

    def opening(self) -> list[Json]:
        return [self._delta({})]

    def _words(self, text: str) -> Json:
        return {"content": text}

    async def deltas(self, modality: Modality, chunks: list[Chunk] | None) -> list[Json]:
        if chunks is None:
            return [self._delta({}, finish=self._finish)]
        deltas = []
        for chunk in chunks:
            if isinstance(chunk, Text):
                self._finish = chunk.finish or self._finish
                delta, logprobs = self._words(chunk.text) if chunk.text else {}, None
                if chunk.calls:
                    delta["tool_calls"] = list(map(_call_delta, chunk.calls))
                if chunk.logprobs:
                    own, *top = map(token_logprob, chunk.logprobs)
                    logprobs = {"content": [{**own, "top_logprobs": top}], "refusal": None}
                if delta or logprobs:
                    deltas.append(self._delta(delta, logprobs))
        return deltas

    def merge(self, deltas: list[Json]) -> Json:
        calls: dict[int, Json] = {}
        for piece in (piece for delta in deltas for piece in delta["delta"].get("tool_calls", ())):
            call = calls.setdefault(piece.pop("index"), piece)
            if call is not piece:
                call["function"]["arguments"] += piece["function"]["arguments"]
        content = "".join(delta["delta"].get("content", "") for delta in deltas)
        message: Json = {"role": "assistant", "content": content, "refusal": None}
        if calls:
            message |= {"content": content or None, "tool_calls": list(calls.values())}
        tokens = [token for delta in deltas if delta["logprobs"] for token in delta["logprobs"]["content"]]
        logprobs = {"content": tokens, "refusal": None} if tokens else None
        return {"message": message, "logprobs": logprobs, "finish_reason": self._finish}


class _Voiced(Written):
    """It ends once both the words and the sound have."""

    def __init__(self, mesh: Mesh, options: AudioOptions, streamed: bool) -> None:
        super().__init__()
        self._mesh, self._id, self._streamed = mesh, f"audio_{uuid.uuid4().hex}", streamed
        self._named, self._format = options.format, options.format.removesuffix("16")
        self._encoder = self._open_encoder()
        self._transcript: list[str] = []
        self._open_outputs, self._cut = 2, False

    def _open_encoder(self) -> Encoder:
        return Encoder(self._format, streamed=self._streamed)

    @abstractmethod
    async def _sound(self, data: bytes) -> list[Json]: ...

    @abstractmethod
    async def _end(self, data: bytes) -> list[Json]: ...

    async def deltas(self, modality: Modality, chunks: list[Chunk] | None) -> list[Json]:
        if chunks is not None and modality == "text":
            self._transcript += (chunk.text for chunk in chunks if isinstance(chunk, Text))
            return await super().deltas(modality, chunks)
        if chunks is not None:
            self._cut = self._cut or any(isinstance(chunk, Cutoff) and chunk.reached for chunk in chunks)
            return await self._sound(await self._encoder.add([chunk for chunk in chunks if isinstance(chunk, Audio)]))
        self._open_outputs -= 1
        if self._open_outputs:
            return []
        if self._cut and self._finish == "stop":
            self._finish = "length"
        return await self._end(self._encoder.finish())


class Spoken(_Voiced):
    """As at OpenAI, the words are the audio's transcript, and `content` is null."""

    def __init__(self, mesh: Mesh, options: AudioOptions, streamed: bool) -> None:
        super().__init__(mesh, options, streamed)
        self._align, self._announced = Aligned(), False

    def _audio(self, **fields: object) -> Json:
        # The SDK joins the strings of successive deltas, so the id is sent once.
        head, self._announced = {} if self._announced else {"id": self._id}, True
        return {"audio": head | fields}

    def _words(self, text: str) -> Json:
        return self._audio(transcript=text)

    async def _sound(self, data: bytes) -> list[Json]:
        return [self._delta(self._audio(data=data))] if (data := self._align(data)) else []

    async def _end(self, data: bytes) -> list[Json]:
        deltas, data = [], self._align(data, last=True)
        if self._announced or self._finish != "tool_calls":
            expires_at = await self._mesh.remember(self._id, "".join(self._transcript))
            deltas = [self._delta(self._audio(data=data)), self._delta(self._audio(expires_at=expires_at))]
        return [*deltas, self._delta({}, finish=self._finish)]

    def merge(self, deltas: list[Json]) -> Json:
        choice = super().merge(deltas)
        choice["message"]["content"] = None
        if audio := {key: value for delta in deltas for key, value in delta["delta"].get("audio", {}).items()}:
            choice["message"]["audio"] = audio | {"transcript": "".join(self._transcript)}
        return choice


class SpokenInContent(_Voiced):
    """vLLM-Omni's form: the words stay in `content`, and a stream has each piece of sound there too, as a file."""

    _whole: Json

    def _open_encoder(self) -> Encoder:
        return Encoder("pcm" if self._streamed else self._format, streamed=self._streamed)

    def _metadata(self, samples: int) -> Json:
        return {
            "audio_metadata": {"format": self._named, "sample_rate_hz": RATE, "frame_count": samples, "channels": 1}
        }

    async def _sound(self, data: bytes) -> list[Json]:
        if not data:
            return []
        file = Encoder(self._format, streamed=False)
        await file.add([Audio(np.frombuffer(data, "<i2") / np.float32(32768), RATE)])
        delta = self._delta({"role": "assistant", "content": file.finish()})
        return [delta | {"modality": "audio"} | self._metadata(file.samples)]

    async def _end(self, data: bytes) -> list[Json]:
        if self._streamed:
            return [*await self._sound(data), self._delta({}, finish=self._finish) | {"modality": "audio"}]
        expires_at = await self._mesh.remember(self._id, transcript := "".join(self._transcript))
        self._whole = {"id": self._id, "data": data, "expires_at": expires_at, "transcript": transcript}
        return [self._delta({}, finish=self._finish)]

    def merge(self, deltas: list[Json]) -> Json:
        choice = super().merge(deltas)
        choice["message"]["audio"] = self._whole
        return choice | self._metadata(self._encoder.samples)


class Illustrated(Choice):
    """OpenAI's chat has no place for an image, so as in vLLM-Omni, `content` becomes a list of parts."""

    def __init__(self, words: Choice, with_words: bool, count: int) -> None:
        self._words, self._with_words, self._open_outputs = words, with_words, count + with_words
        self._last: list[Json] = []  # the words' last delta, which has the `finish_reason`

    def opening(self) -> list[Json]:
        return self._words.opening()

    async def deltas(self, modality: Modality, chunks: list[Chunk] | None) -> list[Json]:
        deltas: list[Json] = []
        if modality != "image":
            deltas = await self._words.deltas(modality, chunks)
            if deltas and deltas[-1]["finish_reason"]:
                self._last, self._open_outputs = [deltas.pop()], self._open_outputs - 1
        elif chunks is None:
            self._open_outputs -= 1
        for chunk in chunks or ():
            if isinstance(chunk, Picture):
                data = base64.b64encode(await asyncio.to_thread(images.encode, chunk)).decode()
                part = {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{data}"}}
                deltas.append(
                    {"delta": {"role": "assistant", "content": [part]}, "logprobs": None, "finish_reason": None}
                )
        if self._open_outputs:
            return deltas
        return deltas + (self._last if self._with_words else await self._words.deltas("text", None))

    def merge(self, deltas: list[Json]) -> Json:
        drawn = [delta["delta"]["content"][0] for delta in deltas if isinstance(delta["delta"].get("content"), list)]
        choice = self._words.merge([delta for delta in deltas if not isinstance(delta["delta"].get("content"), list)])
        text = choice["message"]["content"]
        choice["message"]["content"] = [{"type": "text", "text": text}] * bool(text) + drawn
        return choice
