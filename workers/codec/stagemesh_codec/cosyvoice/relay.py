"""What the stages after CosyVoice3's talker share: a request is several utterances, and a `Usage` ends each."""

import time
from collections import deque
from collections.abc import Iterator
from itertools import takewhile

from stagemesh.messages import Chunk, Cutoff, Speaker, Tensor, Usage
from stagemesh.stage import Job
from stagemesh_codec.pacing import Listener

FRAME_RATE = 50  # of the spectrogram


class Mel(Chunk):
    frames: Tensor  # numpy [n, bands]


class Relay:
    """Hands a stage one utterance at a time, and on a resume none that is over. It passes the notes on."""

    def __init__(self, job: Job) -> None:
        self.job, self.listener, self.inbox = job, Listener(time.monotonic()), deque[Chunk | None]()
        self.sent = list(takewhile(lambda chunk: not isinstance(chunk, Usage), reversed(job.history)))
        """What other replicas have sent of the first utterance that is not over."""
        self.whole = False  # whether all of this utterance has been read
        self._told = sum(isinstance(chunk, Cutoff | Usage) for chunk in job.history)
        self._over = sum(isinstance(chunk, Usage) for chunk in job.history)
        self._notes: list[Chunk] = []
        job.skip(len(job.history))

    def read(self) -> Iterator[Chunk]:
        while self.inbox and not self.whole:
            if (chunk := self.inbox.popleft()) is None:
                self.job.finish()
            elif not isinstance(chunk, Cutoff | Usage):
                yield from [chunk] * (not self._over or isinstance(chunk, Speaker))
            elif self._told:
                self._told, self._over = self._told - 1, self._over - isinstance(chunk, Usage)
            elif isinstance(chunk, Cutoff) and not chunk.reached:
                self.job.emit(chunk)
            else:
                self._notes.append(chunk)
                self.whole = isinstance(chunk, Usage)

    def close(self) -> None:
        for note in self._notes:
            self.job.emit(note)
        self._notes, self.whole = [], False
