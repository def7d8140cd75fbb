"""POST /v1/chat/completions"""

import asyncio
import base64
import uuid
from collections import defaultdict
from collections.abc import AsyncIterator

from fastapi import Request, Response
from msgspec.structs import replace

from stagemesh.client import Event
from stagemesh.errors import RequestError
from stagemesh.messages import Audio, Brief, Chunk, Cutoff, Modality, Picture, Text, ToolCall
from stagemesh_gateway import conversation, images, voices
from stagemesh_gateway.bodies import AudioOptions
from stagemesh_gateway.drawing import MAX_IMAGES, AnyChatBody
from stagemesh_gateway.encoder import Aligned, Encoder
from stagemesh_gateway.generation import Choice, Json, reply, token_logprob
from stagemesh_gateway.mesh import Mesh
from stagemesh_gateway.parsing import parse


async def create(request: Request) -> Response:
    mesh, body = Mesh.of(request), parse(AnyChatBody, await request.body())
    model, params, each = mesh.model(body.model), body.params(), body.num_outputs_per_prompt
    asked = body.modalities or ["image" if model.outputs == ["image"] else "text"]
    wanted: list[Modality] = ["text"] * ("text" in asked or "audio" in asked)
    audio = None
    if "audio" in asked:
        wanted.append("audio")
        audio = body.audio or AudioOptions(format="pcm16" if body.stream else "wav")
        params |= await voices.resolve(mesh, model, audio.voice, "audio.voice")
    elif body.audio:
        raise RequestError('`audio` needs `modalities: ["text", "audio"]`.', "audio")
    if "image" in asked:
        wanted.append("image")
    if (each > 1 and wanted != ["image"]) or ("image" in wanted and body.n * each > MAX_IMAGES):
        message = f"A request may make {MAX_IMAGES} images, and several in one choice only if it asks for nothing else."
        raise RequestError(message, "num_outputs_per_prompt" if each > 1 else "n")
    turns = conversation.without_drawings(body.messages) if "image" in model.outputs else body.messages
    plan = model.plan("chat", conversation.media_in(turns), wanted, params, body.by_stage())
    messages = await conversation.load(mesh, turns, model, body.use_audio_in_video is not False)
    model.fit(plan, Brief.of(messages), shared=True)
    events = await mesh.call(request, model, "chat", plan, [messages], body.seed, body.n * each, live=body.stream)
    choices: list[Choice] = [_Spoken(mesh, audio, body.stream) if audio else _Written() for _ in range(body.n)]
    if "image" in wanted:
        choices = [_Illustrated(choice, "text" in wanted, each) for choice in choices]
    names = "chatcmpl", "chat.completion", "chat.completion.chunk"
    return await reply(body, model.name, names, choices, events if each == 1 else _in_order(events, each), wanted[0])


async def _in_order(events: AsyncIterator[Event], each: int) -> AsyncIterator[Event]:
    """Gives every `each` requests' images to one choice, in the order of their seeds."""
    held: defaultdict[int, list[Chunk]] = defaultdict(list)
    async for index, _, chunks in events:
        held[index] += [replace(c, pixels=c.pixels.copy()) if isinstance(c, Picture) else c for c in chunks or ()]
    for index in sorted(held):
        yield index // each, "image", held[index]
        yield index // each, "image", None


def _call_delta(call: ToolCall) -> Json:
    head = {"id": call.id, "type": "function"} if call.id else {}
    name = {"name": call.name} if call.name else {}
    return {"index": call.index, **head, "function": {**name, "arguments": call.arguments}}


class _Written(Choice):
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


class _Spoken(_Written):
    """As at OpenAI, the words are the audio's transcript, and `content` is null."""

    def __init__(self, mesh: Mesh, options: AudioOptions, streamed: bool) -> None:
        super().__init__()
        self._mesh, self._id = mesh, f"audio_{uuid.uuid4().hex}"
        self._encoder, self._align = Encoder(options.format.removesuffix("16"), streamed=streamed), Aligned()
        self._transcript: list[str] = []
        self._open_outputs, self._announced, self._cut = 2, False, False

    def _audio(self, **fields: object) -> Json:
        # The SDK joins the strings of successive deltas, so the id is sent once.
        head, self._announced = {} if self._announced else {"id": self._id}, True
        return {"audio": head | fields}

    def _words(self, text: str) -> Json:
        self._transcript.append(text)
        return self._audio(transcript=text)

    async def deltas(self, modality: Modality, chunks: list[Chunk] | None) -> list[Json]:
        if chunks is not None and modality == "text":
            return await super().deltas(modality, chunks)
        if chunks is not None:
            self._cut = self._cut or any(isinstance(chunk, Cutoff) and chunk.reached for chunk in chunks)
            data = self._align(await self._encoder.add([chunk for chunk in chunks if isinstance(chunk, Audio)]))
            return [self._delta(self._audio(data=data))] if data else []
        self._open_outputs -= 1
        if self._open_outputs:
            return []
        deltas, data = [], self._align(self._encoder.finish(), last=True)
        if self._announced or self._finish != "tool_calls":
            expires_at = await self._mesh.remember(self._id, "".join(self._transcript))
            deltas = [self._delta(self._audio(data=data)), self._delta(self._audio(expires_at=expires_at))]
        if self._cut and self._finish == "stop":
            self._finish = "length"
        return deltas + await super().deltas(modality, None)

    def merge(self, deltas: list[Json]) -> Json:
        choice = super().merge(deltas)
        choice["message"]["content"] = None
        if audio := {key: value for delta in deltas for key, value in delta["delta"].get("audio", {}).items()}:
            choice["message"]["audio"] = audio | {"transcript": "".join(self._transcript)}
        return choice


class _Illustrated(Choice):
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
