"""The WebSocket /v1/audio/speech/stream, for text that arrives word by word. The protocol is vLLM-Omni's."""

from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import Literal

from pydantic import Field
from starlette.types import Scope, Send

from stagemesh.clauses import Clauses
from stagemesh.encoder import RATE
from stagemesh.errors import RequestError
from stagemesh.graph import Work, first_seed
from stagemesh.messages import Text
from stagemesh_gateway import speech
from stagemesh_gateway.bodies import Body, SpeechBody
from stagemesh_gateway.generation import Json
from stagemesh_gateway.parsing import validate
from stagemesh_gateway.sockets import Talk

MOST_WAITING = 128 << 10  # characters that are not yet spoken
LONGEST = 2048  # a piece is cut at the next space past this, and in any case at twice this, the limit of one speech
_STEP = 256  # characters handed to the cutter at once


class Config(SpeechBody):
    input: Literal["-"] = "-"
    stream: Literal[False] = False
    stream_format: None = None
    stream_audio: bool = False
    split_granularity: Literal["none", "sentence", "clause"] | None = None


class _Words(Body):
    text: str = Field(max_length=MOST_WAITING)


@dataclass
class _Utterance:
    index: int
    config: Config
    work: Work  # with a stand-in for the text
    clauses: Clauses | None
    text: str = ""  # if it is not to be cut
    begun: bool = False
    pieces: int = 0


class Reading(Talk):
    IDLE = 300

    def __init__(self, scope: Scope, send: Send) -> None:
        super().__init__(scope, send)
        self._now: _Utterance | None = None
        self._backlog: deque[tuple[int, Callable[[], Awaitable[None]]]] = deque()  # each with its size
        self._waiting = 0

    async def refuse(self, error: RequestError, event: Json) -> None:
        await self.send({"type": "error", "message": error.message})

    async def handle(self, event: Json) -> None:
        kind, now = event.pop("type", None), self._now
        if kind == "session.close":
            if now and now.begun:
                self._finish(now)
            self.ending = True
        elif kind == "session.config":
            if now and now.begun:
                raise RequestError("Send `input.done` before another `session.config`.")
            config = validate(Config, event)
            config.response_format = config.response_format or ("pcm" if config.stream_audio else "wav")
            with self.briefly():
                self._begin(now.index if now else 0, config, await speech.prepare(self.mesh, config))
        elif kind not in ("input.text", "input.done"):
            raise RequestError("`type` must be session.config, input.text, input.done or session.close.")
        elif not now:
            raise RequestError("Send `session.config` first.")
        elif self._waiting + len(text := validate(_Words, event).text if kind == "input.text" else "") > MOST_WAITING:
            raise RequestError(f"Over {MOST_WAITING:,} characters are waiting to be spoken, so this was not taken.")
        elif kind == "input.text":
            self._read(now, text)
        else:
            self._finish(now)

    def _begin(self, index: int, config: Config, work: Work) -> None:
        split = config.split_granularity or ("none" if self.mesh.settings.omni else "sentence")
        sentences = 2 * LONGEST, LONGEST
        clauses = None if split == "none" else Clauses() if split == "clause" else Clauses(sentences, sentences)
        self._now = _Utterance(index, config, work, clauses)

    def _read(self, now: _Utterance, text: str) -> None:
        if not now.clauses and len(now.text + text) > 2 * LONGEST:
            raise RequestError(f"An utterance has at most {2 * LONGEST:,} characters, unless it is split by sentence.")
        now.begun, now.text = True, "" if now.clauses else now.text + text
        for start in range(0, len(text), _STEP):
            self._queue_pieces(now, now.clauses.push(text[start : start + _STEP]) if now.clauses else [])

    def _finish(self, now: _Utterance) -> None:
        self._queue_pieces(now, now.clauses.flush() if now.clauses else [now.text])
        done = {"type": "session.done", "utterance_index": now.index, "total_sentences": now.pieces}
        self._queue(1, partial(self.send, done))
        self._begin(now.index + 1, now.config, now.work)

    def _queue_pieces(self, now: _Utterance, pieces: list[str]) -> None:
        for piece in pieces:
            if any(character.isalnum() for character in piece):
                self._queue(len(piece), partial(self._speak, now, now.pieces, piece.strip()))
                now.pieces += 1

    def _queue(self, size: int, step: Callable[[], Awaitable[None]]) -> None:
        self._backlog.append((size, step))
        self._waiting += size
        if len(self._backlog) == 1:
            self.spawn(self._work_off())

    async def _work_off(self) -> None:
        while self._backlog:
            await self._backlog[0][1]()
            self._waiting -= self._backlog.popleft()[0]

    async def _speak(self, utterance: _Utterance, index: int, text: str) -> None:
        config, place = utterance.config, {"utterance_index": utterance.index, "sentence_index": index}
        rate = {"sample_rate": config.sample_rate or RATE} if config.response_format == "pcm" else {}
        await self.send(
            {"type": "audio.start", **place, "sentence_text": text, "format": config.response_format} | rate
        )
        size, ending = 0, Json(error=True)
        try:
            async with self.request() as scope:
                choice = Text(text), first_seed(config.seed) % 2**63
                work = replace(utterance.work, model=self.mesh.model(utterance.work.model.name), choices=[choice])
                spoken = await speech.Spoken.start(scope, config, work, config.stream_audio, config.stream_audio)
                async for data in spoken.pieces():
                    size += len(data)
                    if data:
                        await self.send(data)
                ending = {"error": False, **spoken.ending}
        except RequestError as error:
            await self.refuse(error, {})
        await self.send({"type": "audio.done", **place, "total_bytes": size, **ending})
