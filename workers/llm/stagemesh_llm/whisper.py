"""The speech recognition stage. It answers transcriptions, and in a chat it replaces each recording with its words."""

import hashlib
from collections import OrderedDict, deque
from collections.abc import Generator
from dataclasses import dataclass, field
from typing import Literal

import msgspec
import numpy as np

from stagemesh.graph import Description
from stagemesh.messages import Audio, Chunk, Conversation, Params, Part, Transcript
from stagemesh.nn.placement import Positive
from stagemesh.stage import Context, Example, Job
from stagemesh_llm.engine import EngineOptions, EngineStage, Sequence, Token
from stagemesh_llm.whisper_windows import RATE, Decode, Transcriber, split

WINDOWS_AT_ONCE = 4  # of one request
REMEMBERED = 256


class WhisperOptions(EngineOptions):
    slots: Positive = 8
    trust_remote_code: Literal[False] = False
    language: str | None = None


@dataclass
class _Clip:
    """One recording's progress."""

    audio: Audio
    language: str | None
    spans: list[tuple[int, int]]
    windows: dict[int, Transcript] = field(default_factory=dict)  # by first sample


@dataclass
class _Work:
    conversation: Conversation | None = None
    clips: dict[int, _Clip] = field(default_factory=dict)  # by the id of their Audio
    waiting: deque[tuple[_Clip, tuple[int, int]]] = field(default_factory=deque)
    running: set[Sequence] = field(default_factory=set)
    emitted: int = 0


class WhisperStage(EngineStage):
    OPTIONS = WhisperOptions

    def __init__(self, context: Context) -> None:
        options = context.options(WhisperOptions)
        super().__init__(context, options)
        self._transcriber = Transcriber(self.path, self.engine.context_length)
        self._language = self._transcriber.language(options.language)
        self._work: dict[Job, _Work] = {}
        # A client sends a conversation's earlier recordings again with every turn.
        self._heard: OrderedDict[bytes, str] = OrderedDict()
        self.description = Description(
            tasks=("chat", "transcription"), accepts=("audio",), only_with="audio", sample_rate=RATE,
            parameters=("language", "prompt", "temperature", "timestamps"),
        )  # fmt: skip

    def example(self) -> Example:
        return Example("transcription", [Audio(np.full(RATE // 10, 0.01, np.float32), RATE)], Params())

    def admit(self, job: Job) -> None:
        self._work[job] = _Work()

    def drop(self, job: Job) -> None:
        for sequence in self._work.pop(job).running:
            self.engine.release(sequence)

    def feed(self, job: Job, source: str, chunk: Chunk | None) -> None:
        work, language = self._work[job], self._transcriber.language(job.params.language) or self._language
        if isinstance(chunk, Audio):
            clip = work.clips[id(chunk)] = _Clip(chunk, language, split(chunk.samples))
            for span, window in zip(clip.spans, job.history, strict=False):
                assert isinstance(window, Transcript)
                clip.windows[span[0]], clip.language = (
                    window,
                    clip.language or self._transcriber.language(window.language),
                )
        elif isinstance(chunk, Conversation):
            work.conversation = Conversation([msgspec.structs.replace(m, parts=list(m.parts)) for m in chunk.messages])
            for message in work.conversation.messages:
                for i, part in enumerate(message.parts):
                    if not part.audio:
                        continue
                    if message is not work.conversation.messages[-1] and (key := _digest(part.audio)) in self._heard:
                        message.parts[i] = Part(text=self._heard[key])
                    else:
                        # A copy, because its words are remembered: once a request is cancelled, the shared memory
                        # behind its input may pass to another request.
                        audio = Audio(part.audio.samples.copy(), part.audio.rate)
                        work.clips[id(part.audio)] = _Clip(audio, language, split(audio.samples))
        elif chunk is None:
            work.waiting.extend(
                (clip, span) for clip in work.clips.values() for span in clip.spans if span[0] not in clip.windows
            )
            self._advance(job, work)

    def _advance(self, job: Job, work: _Work) -> None:
        # Until a recording's language is known, its windows go one at a time.
        while work.waiting and len(work.running) < (WINDOWS_AT_ONCE if work.waiting[0][0].language else 1):
            clip, span = work.waiting.popleft()
            self._decode(
                job, clip, span[0], self._transcriber.window(clip.audio, span, clip.language, job.params), None
            )
        if not work.conversation:
            for clip in work.clips.values():
                while work.emitted < len(clip.spans) and (window := clip.windows.get(clip.spans[work.emitted][0])):
                    job.emit(window)
                    work.emitted += 1
        if not work.waiting and not work.running:
            if work.conversation:
                for message in work.conversation.messages:
                    message.parts = [
                        self._words(work.clips[id(part.audio)]) if part.audio else part for part in message.parts
                    ]
                job.emit(work.conversation)
            job.finish()

    def _decode(
        self,
        job: Job,
        clip: _Clip,
        start: int,
        steps: Generator[Decode, list[Token], Transcript],
        tokens: list[Token] | None,
    ) -> None:
        """Gives a window the tokens that it asked for, and runs its next decode."""
        work, output = self._work[job], []
        try:
            decode = next(steps) if tokens is None else steps.send(tokens)
        except StopIteration as done:
            clip.windows[start] = done.value
            clip.language = clip.language or self._transcriber.language(done.value.language)
            return

        def on_token(token: Token) -> None:
            output.append(token)
            if self.engine.finish_reason(sequence):
                work.running.remove(sequence)
                self.engine.release(sequence)
                self._decode(job, clip, start, steps, output)
                self._advance(job, work)

        sequence = Sequence(job, decode.input, decode.params, decode.max_tokens, self._transcriber.end_tokens, on_token)
        work.running.add(sequence)
        self.engine.submit(sequence)

    def _words(self, clip: _Clip) -> Part:
        text = "".join(clip.windows[start].text for start, _ in clip.spans).strip()
        self._heard[_digest(clip.audio)] = text
        if len(self._heard) > REMEMBERED:
            self._heard.popitem(last=False)
        return Part(text=text)


def _digest(audio: Audio) -> bytes:
    return hashlib.sha256(audio.samples).digest()
