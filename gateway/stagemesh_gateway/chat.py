"""POST /v1/chat/completions"""

import uuid

from fastapi import Request, Response

from stagemesh.errors import RequestError
from stagemesh.messages import Audio, Chunk, Cutoff, Modality, Text, ToolCall
from stagemesh_gateway import conversation, voices
from stagemesh_gateway.bodies import AudioOptions, ChatBody
from stagemesh_gateway.encoder import Aligned, Encoder
from stagemesh_gateway.generation import Choice, Json, reply, token_logprob
from stagemesh_gateway.mesh import Mesh
from stagemesh_gateway.parsing import parse


async def create(request: Request) -> Response:
    mesh, body = Mesh.of(request), parse(ChatBody, await request.body())
    model, params = mesh.model(body.model), body.params()
    wanted: list[Modality] = ["text"]
    audio = None
    if "audio" in body.modalities:
        wanted.append("audio")
        audio = body.audio or AudioOptions(format="pcm16" if body.stream else "wav")
        params |= await voices.resolve(mesh, model, audio.voice, "audio.voice")
    elif body.audio:
        raise RequestError('`audio` needs `modalities: ["text", "audio"]`.', "audio")
    plan = model.plan("chat", conversation.media_in(body.messages), wanted, params, body.by_stage())
    messages = await conversation.load(mesh, body.messages, model, body.use_audio_in_video is not False)
    events = await mesh.call(request, model, "chat", plan, [messages], body.seed, body.n)
    choices = [_Spoken(mesh, audio, body.stream) if audio else _Written() for _ in range(body.n)]
    return await reply(body, model.name, ("chatcmpl", "chat.completion", "chat.completion.chunk"), choices, events)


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
