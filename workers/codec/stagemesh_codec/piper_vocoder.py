"""Piper's second half: latent frames to a waveform, a window at a time, equal to decoding each utterance whole."""

import json
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from stagemesh.graph import Description
from stagemesh.messages import Audio, Chunk, Params, Tensor, Usage
from stagemesh.stage import Context, Example, Job, Stage
from stagemesh_codec.pacing import Listener
from stagemesh_codec.piper_graph import Piece, PiperLatents, PiperOptions, Voice

SHORTEST = 0.2  # seconds. A window costs its context too, so less would hardly come sooner
MOST_SAMPLES = 60_000  # a chunk travels inside its message, and so outlives this worker


@dataclass
class _Stream:
    listener: Listener
    delivered: int  # frames that earlier replicas sent, and that are still to be passed over
    utterances: deque[PiperLatents] = field(default_factory=deque)
    position: int = 0  # in the first utterance
    usage: Usage | None = None
    input_ended: bool = False


class PiperVocoder(Stage):
    """A step decodes the most urgent windows, one on each core. On a CPU that beats one batched convolution."""

    def __init__(self, context: Context) -> None:
        options, path = context.options(PiperOptions), context.model_path()
        self._rate: int = json.loads(Path(f"{path}.json").read_bytes())["audio"]["sample_rate"]
        voice = Voice(path)
        self._decoder = Piece(voice.decoder(), threads=1)
        self._threads, self._cores = ThreadPoolExecutor(), context.cores
        self._hop, self._context = voice.decoder_geometry()
        self._example = voice.blank_latents()
        self._streams: dict[Job, _Stream] = {}
        self._cost = 1.0
        self.slots = options.slots
        self.description = Description(("chat", "speech"))

    def example(self) -> Example:
        return Example("speech", [self._example], Params())

    def admit(self, job: Job) -> None:
        sent = [len(chunk.samples) for chunk in job.history if isinstance(chunk, Audio)]
        job.skip(len(sent))
        self._streams[job] = _Stream(Listener(time.monotonic()), sum(sent) // self._hop)

    def drop(self, job: Job) -> None:
        del self._streams[job]

    def feed(self, job: Job, source: str, chunk: Chunk | None) -> None:
        stream = self._streams[job]
        if isinstance(chunk, PiperLatents):
            if stream.utterances and not stream.utterances[-1].last:
                chunk = PiperLatents(
                    np.hstack([stream.utterances.pop().frames, chunk.frames]), chunk.last, chunk.speaker
                )
            stream.utterances.append(chunk)
            skipped = min(stream.delivered, self._available(stream))
            stream.delivered -= skipped
            self._advance(stream, skipped)
        elif isinstance(chunk, Usage):
            stream.usage = chunk
        stream.input_ended = chunk is None
        self._finish_if_done(job, stream)

    def _available(self, stream: _Stream) -> int:
        """Frames whose context has all arrived."""
        if not stream.utterances:
            return 0
        first = stream.utterances[0]
        return max(0, int(first.frames.shape[1]) - stream.position - (0 if first.last else self._context))

    def _advance(self, stream: _Stream, frames: int) -> None:
        stream.position += frames
        if stream.utterances[0].last and not self._available(stream):
            stream.utterances.popleft()
            stream.position = 0

    def _finish_if_done(self, job: Job, stream: _Stream) -> None:
        if stream.input_ended and not stream.utterances:
            if stream.usage:
                job.emit(stream.usage)
            job.finish()

    def step(self) -> bool:
        windows: list[tuple[Job, Future[Tensor]]] = []
        start, longest = time.monotonic(), 0
        for cores in range(self._cores(), 0, -1):
            if ready := [job for job, stream in self._streams.items() if self._available(stream)]:
                job = min(ready, key=lambda job: self._streams[job].listener.dry_at)
                windows.append((job, self._start_window(self._streams[job], start, max(1, cores // len(ready)))))
        for job, samples in windows:
            with job.guard():
                job.emit(Audio(samples.result(), self._rate))
                longest = max(longest, len(samples.result()))
        for job, _ in windows:
            self._finish_if_done(job, self._streams[job])
        self._cost = (time.monotonic() - start) / max(SHORTEST, longest / self._rate) if windows else self._cost
        return bool(windows)

    def _start_window(self, stream: _Stream, now: float, cores: int) -> Future[Tensor]:
        """`cores` is how many windows of this stream the step still has room for."""
        per_second, available = self._rate / self._hop, self._available(stream)
        longest = min(MOST_SAMPLES / self._rate, max(SHORTEST, (available + cores) / per_second / cores))
        frames = min(available, int(stream.listener.next_chunk(now, SHORTEST, longest, self._cost) * per_second))
        samples = self._threads.submit(self._decode, stream.utterances[0], stream.position, frames)
        stream.listener.sent(frames * self._hop / self._rate, now)
        self._advance(stream, frames)
        return samples

    def _decode(self, utterance: PiperLatents, start: int, frames: int) -> Tensor:
        left = min(start, self._context)
        window = utterance.frames[None, :, start - left : start + frames + self._context]
        inputs = {self._decoder.inputs[0]: window, **utterance.speaker}
        (waveform,) = self._decoder({name: value[:, :, None].copy() for name, value in inputs.items()}).values()
        return waveform.ravel()[left * self._hop : (left + frames) * self._hop]
