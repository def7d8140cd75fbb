"""POST /v1/audio/speech"""

from collections.abc import AsyncIterator
from typing import Self

from fastapi import Request, Response
from starlette.types import Scope

from stagemesh.encoder import RATE, Aligned, Encoder
from stagemesh.errors import RequestError
from stagemesh.graph import Work
from stagemesh.messages import Audio, Cutoff, Event, Text, Usage
from stagemesh_gateway import voices
from stagemesh_gateway.bodies import SpeechBody
from stagemesh_gateway.generation import Json
from stagemesh_gateway.guard import error_body
from stagemesh_gateway.mesh import Mesh
from stagemesh_gateway.parsing import parse
from stagemesh_gateway.replies import Stream, event_stream, sse
from stagemesh_gateway.served import Served


async def prepare(served: Served, body: SpeechBody) -> Work:
    if not body.input.strip():
        raise RequestError("`input` is empty.", "input")
    model = served.model(body.model)
    params = await voices.with_voice(served, model, body.params(), body.voice, "voice")
    plan = model.plan("speech", set(), ["audio"], params, body.by_stage())
    return Work.of(model, "speech", plan, [Text(body.input)], body.seed)


class Spoken:
    """One speech as a file, and what is learnt about it on the way."""

    def __init__(self, events: AsyncIterator[Event], encoder: Encoder, speed: float) -> None:
        self._events, self._encoder, self._speed, self.media_type = events, encoder, speed, encoder.media_type
        self._read = self._written = 0
        self.headers, self.ending = dict[str, str](), {"finish_reason": "stop"}

    @classmethod
    async def start(cls, scope: Scope, body: SpeechBody, work: Work, streamed: bool, live: bool = False) -> Self:
        assert body.response_format
        rate = body.sample_rate or RATE
        encoder = Encoder(body.response_format, streamed=streamed, speed=body.speed, like=(rate, 1))
        if encoder.rate != rate:
            raise RequestError(f"{body.response_format} has no rate of {rate} Hz; wav and flac do.", "sample_rate")
        return cls(await Mesh.of(scope).call(scope, work, live), encoder, body.speed)

    async def pieces(self) -> AsyncIterator[bytes]:
        async for _, _, chunks in self._events:
            for chunk in chunks or ():
                if isinstance(chunk, Usage):
                    self._read, self._written = self._read + chunk.input_tokens, self._written + chunk.output_tokens
                elif isinstance(chunk, Cutoff) and chunk.reached:
                    self.ending["finish_reason"] = "length"
                elif isinstance(chunk, Cutoff):
                    self.headers["X-Max-Seconds"] = f"{chunk.seconds / self._speed:g}"
            if chunks is None:
                yield self._encoder.finish()
            elif sound := [chunk for chunk in chunks if isinstance(chunk, Audio)]:
                yield await self._encoder.add(sound)

    async def whole(self) -> bytes:
        return b"".join([data async for data in self.pieces()])

    def usage(self, detailed: bool) -> Json:
        usage = {"input_tokens": self._read, "output_tokens": self._written, "total_tokens": self._read + self._written}
        return usage | ({"input_token_details": {"text_tokens": self._read, "audio_tokens": 0}} if detailed else {})


def _as_events(spoken: Spoken, format: str, omni: bool) -> Response:
    def event(kind: str, **fields: object) -> bytes:
        return (f"event: speech.audio.{kind}\n".encode() if omni else b"") + sse(
            {"type": f"speech.audio.{kind}"} | fields
        )

    def delta(data: bytes) -> bytes:
        return event("delta", audio=data, **{"response_format": format} if omni else {}) if data else b""

    def failure(error: RequestError) -> bytes:
        return event("error", error=error_body(error, omni)["error"] | {"partial_audio": True, "action": "discard"})

    async def events() -> AsyncIterator[bytes]:
        align = Aligned()
        async for data in spoken.pieces():
            yield delta(align(data))
        yield delta(align(b"", last=True)) + event("done", usage=spoken.usage(omni), **spoken.ending)

    return Stream(events(), "text/event-stream", failure) if omni else event_stream(events())


async def create(request: Request) -> Response:
    mesh, body = Mesh.of(request), parse(SpeechBody, await request.body())
    omni, asked = mesh.settings.omni, body.stream_format or ("sse" if body.stream else None)
    format = body.response_format = body.response_format or ("wav" if omni else "mp3")
    # WAV and FLAC headers state the length, so those wait for the end unless the client asked for a stream.
    streamed = asked is not None or not (omni or format in ("wav", "flac"))
    live = asked is not None or (streamed and format == "pcm")
    spoken = await Spoken.start(request.scope, body, await prepare(mesh, body), streamed, live)
    if asked == "sse":
        return _as_events(spoken, format, omni)
    if streamed:
        return Stream(spoken.pieces(), spoken.media_type, headers=spoken.headers)
    content, usage = await spoken.whole(), spoken.usage(detailed=False)
    headers = spoken.headers | {"X-Finish-Reason": spoken.ending["finish_reason"]}
    if omni:
        usage |= {"input_text_tokens": usage["input_tokens"], "input_audio_tokens": 0}
        headers |= {f"X-VLLM-OMNI-{key.replace('_', '-').upper()}": str(count) for key, count in usage.items()}
    return Response(content, 200, headers, spoken.media_type)
