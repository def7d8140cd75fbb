"""What a codec keeps of any request, whatever its model."""

import time
from dataclasses import dataclass, field

from stagemesh.messages import Audio, Chunk, Tensor
from stagemesh.stage import Job
from stagemesh_codec.pacing import Listener


@dataclass(eq=False)
class CodeStream:
    job: Job
    listener: Listener = field(default_factory=lambda: Listener(time.monotonic()))
    waiting: list[list[int]] = field(default_factory=list)  # frames of codes that are still to be decoded
    notes: list[Chunk] = field(default_factory=list)  # to pass on after the sound
    input_ended: bool = False

    def play(self, samples: Tensor, rate: int) -> None:
        self.listener.sent(len(samples) / rate, time.monotonic())
        self.job.emit(Audio(samples, rate))

    def finish_if_done(self) -> None:
        if self.input_ended and not self.waiting:
            for note in self.notes:
                self.job.emit(note)
            self.job.finish()
