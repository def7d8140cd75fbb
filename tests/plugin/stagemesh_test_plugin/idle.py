"""Stages that compute nothing, and send what a language model and a codec would. They are for timing the mesh."""

import threading
import time

import numpy as np

from stagemesh.graph import Description
from stagemesh.messages import Audio, Text, Usage
from stagemesh.stage import Options, Stage

RATE, FRAME, LONGEST = 24000, 1920, 8  # as Qwen3's codec: frames of 80 ms
SOUND = np.sin(np.arange(LONGEST * FRAME, dtype=np.float32) / 10) / 2


class IdleOptions(Options):
    period: float = 0  # the least time between two steps
    frames: int = 88


class Idle(Stage):
    """Each step gives one chunk to every job whose input has begun."""

    slots = 4096

    def __init__(self, context):
        self.options, self._wake = context.options(IdleOptions), context.wake
        self._outputs, self._due = {}, 0

    def admit(self, job): ...

    def feed(self, job, source, chunk):
        if job not in self._outputs:
            self._outputs[job] = self.chunks(job)

    def step(self):
        if not self._outputs or time.monotonic() < self._due:
            return False
        for job, chunks in self._outputs.items():
            job.emit(chunk) if (chunk := next(chunks, None)) else job.finish()
        if period := self.options.period:
            self._due = time.monotonic() + period
            threading.Timer(period, self._wake).start()
        time.sleep(0)  # as a model's kernels do, this lets the event loop run
        return True

    def drop(self, job):
        self._outputs.pop(job, None)


class Tokens(Idle):
    description = Description(("chat",), parameters=("max_tokens",))

    def chunks(self, job):
        count = job.params.max_tokens or 1
        yield from (Text(" word", 1000 + i) for i in range(count))
        yield Usage(1, count)


class Sound(Idle):
    description = Description(("chat", "speech"), parameters=("voice",), voices=("hum",))

    def chunks(self, job):
        size, left = 1, self.options.frames
        while left:
            yield Audio(SOUND[: min(size, left) * FRAME], RATE)
            size, left = min(LONGEST, 2 * size), left - min(size, left)
