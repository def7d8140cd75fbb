"""Talkers that read all of their text, and any recording to clone, before they speak."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial

from msgspec.structs import replace

from stagemesh.messages import Chunk, End, Params, Speaker, Text, Usage
from stagemesh.stage import Context, Example, Job, Output
from stagemesh_llm.talker.model import Script
from stagemesh_llm.talker.stage import TalkerStage


@dataclass
class _Reading:
    speaker: Speaker | None = None
    texts: list[str] = field(default_factory=list)
    pieces: list[str] = field(default_factory=list)
    number: int = 0  # of the piece that is being spoken
    frames: int = 0  # in the pieces before it
    part: Job | None = None


class ReadingTalker(TalkerStage):
    """To the engine, each piece of a text is a job of its own. In the output, a `Usage` ends each."""

    passes_speaker_on = False

    @abstractmethod
    def encode(self, text: str) -> list[int]: ...

    @abstractmethod
    def write(self, script: Script, text: str, speaker: Speaker | None, params: Params) -> None: ...

    def cut(self, text: str) -> list[str]:
        return [text]

    def __init__(self, context: Context) -> None:
        self._readings: dict[Job, _Reading] = {}
        self._wholes: dict[Job, Job] = {}  # by their parts
        self._between: list[Job] = []  # whose part has ended
        super().__init__(context)

    def example(self) -> Example:
        return Example("speech", [Text("Hello.")], Params(max_new_tokens=3))

    def admit(self, job: Job) -> None:
        job.params, self._readings[job] = Params(**self._defaults | job.params.given()), _Reading()

    def drop(self, job: Job) -> None:
        self._leave(self._readings.pop(job))

    def _leave(self, reading: _Reading) -> None:
        if part := reading.part:
            part.ended, reading.part = True, None
            del self._wholes[part]
            super().drop(part)

    def feed(self, job: Job, source: str, chunk: Chunk | None) -> None:
        reading = self._readings[job]
        if isinstance(chunk, Speaker):
            reading.speaker = chunk
        elif isinstance(chunk, Text):
            reading.texts.append(chunk.text)
        elif chunk is None:
            reading.pieces = self.cut(text) if (text := "".join(reading.texts)).strip() else []
            if reading.speaker and self.passes_speaker_on:
                job.emit(reading.speaker)
            most = sum(self.bound(len(self.encode(piece))) for piece in reading.pieces)
            super().announce(job, job.params.max_new_tokens - self.spare if job.params.max_new_tokens else most)
            history = job.history[bool(reading.speaker and self.passes_speaker_on) + (job.task == "speech") :]
            job.skip(len(history))
            ends = [i + 1 for i, one in enumerate(history) if isinstance(one, Usage)]
            reading.number, reading.frames = len(ends), sum(u.output_tokens for u in history if isinstance(u, Usage))
            self._go_on(job, history[max(ends, default=0) :])

    def announce(self, job: Job, frames: int) -> None:
        """That is done once, for all the pieces."""

    def _go_on(self, job: Job, history: Sequence[Chunk | None] = ()) -> None:
        reading, most = self._readings[job], job.params.max_new_tokens
        if reading.number == len(reading.pieces) or (most and reading.number and most - self.spare <= reading.frames):
            return job.finish()
        part = job.part(history, partial(self._forward, job))
        part.seed = job.seed_of(reading.number)
        part.params = replace(job.params, max_new_tokens=most and most - reading.frames)
        super().admit(part)
        reading.part, self._wholes[part] = part, job
        return super().feed(part, job.inputs[0], None)

    def hear(self, job: Job, script: Script, chunk: Chunk | None) -> None:
        reading = self._readings[self._wholes[job]]
        script.tokens = len(self.encode(text := reading.pieces[reading.number]))
        self.write(script, text, reading.speaker, job.params)

    def _forward(self, job: Job, part: Job, output: Output) -> None:
        if not isinstance(output, End):
            self._readings[job].frames += output[1].output_tokens if isinstance(output[1], Usage) else 0
            job.emit(output[1])
        elif output.outcome == "done":
            self._between.append(job)
        else:
            job.finish(output)

    def step(self) -> bool:
        while self._between:
            if reading := self._readings.get(job := self._between.pop()):
                self._leave(reading)
                reading.number += 1
                with job.guard():
                    self._go_on(job)
        return super().step()
