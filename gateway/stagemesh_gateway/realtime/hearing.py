"""The caller's audio: its formats, and where their turns begin and end. No I/O."""

import math
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Any, Literal

import av
import numpy as np
import webrtcvad

from stagemesh.messages import Audio
from stagemesh_gateway.media import resampled
from stagemesh_gateway.realtime.events import Detection, Format

FRAME_MS = 10
ONSET_MS, ONSET_WITHIN_MS = 60, 100  # this much voice within that long is speech. A click or a knock is shorter
PAUSE_MS = 150  # of silence, after which the turn may well be over
NOISE_MS, ABOVE_NOISE = 2000, 9  # speech is this many dB above the quietest frame of that long


@cache
def _companded(codec: str) -> Any:
    context = av.CodecContext.create(codec, "r")
    assert isinstance(context, av.AudioCodecContext)
    context.sample_rate, context.layout = 8000, "mono"
    return context.decode(av.Packet(bytes(range(256))))[0].to_ndarray()[0]


def _samples(data: bytes, format: Format) -> Any:
    if format.name == "pcm":
        return np.frombuffer(data, "<i2", len(data) // 2)
    return _companded("pcm_mulaw" if format.name == "pcmu" else "pcm_alaw")[np.frombuffer(data, np.uint8)]


@dataclass(frozen=True)
class Recording:
    data: bytes
    format: Format

    @property
    def seconds(self) -> float:
        return len(self.data) / self.format.bytes_a_second

    def audio(self, rate: int) -> Audio:
        frame = av.AudioFrame.from_ndarray(_samples(self.data, self.format)[None], "s16", "mono")
        frame.sample_rate = self.format.hertz
        return Audio(np.concatenate([one.to_ndarray()[0] for one in resampled(iter([frame]), rate)]), rate)


Change = Literal["started", "paused", "resumed", "stopped"]


class Ear:
    """The input buffer. Times are milliseconds of all the audio that was ever appended."""

    def __init__(self, format: Format, start_ms: int = 0) -> None:
        self.format, self.speaking = format, False
        self._each = format.bytes_a_second // 1000
        self._data = bytearray()
        self._start = self._judged = self._end = start_ms * self._each  # these three count bytes
        self._vad = webrtcvad.Vad(2)
        self._levels: deque[float] = deque(maxlen=NOISE_MS // FRAME_MS)
        self._recent: deque[bool] = deque(maxlen=ONSET_WITHIN_MS // FRAME_MS)
        self._silent_ms = 0

    @property
    def size(self) -> int:
        return len(self._data)

    @property
    def start_ms(self) -> int:
        return self._start // self._each

    @property
    def now_ms(self) -> int:
        return self._judged // self._each

    def _is_voice(self, frame: bytes, threshold: float) -> bool:
        """WebRTC's detector knows a voice's spectrum, but takes any steady noise for one at first."""
        narrow = _samples(frame, self.format).reshape(8 * FRAME_MS, -1).mean(axis=1)
        level = 10 * math.log10(narrow.var() / 32768**2 + 1e-12)
        self._levels.append(level)
        voiced = self._vad.is_speech(narrow.astype("<i2").tobytes(), 8000)
        least = 60 * threshold - 72 - 8 * self.speaking  # in dB of full scale. The ends of words are soft
        return bool(voiced) and level > max(least, min(self._levels) + ABOVE_NOISE)

    def append(self, data: bytes, detection: Detection | None) -> Iterator[Change]:
        """Each change is told at its moment, so `take` and `peek` then give the turn up to there."""
        self._data += data
        self._end += len(data)
        step = FRAME_MS * self._each
        while detection and self._judged + step <= self._end:
            at, self._judged = self._judged - self._start, self._judged + step
            if change := self._judge(self._is_voice(bytes(self._data[at : at + step]), detection.threshold), detection):
                yield change
        if not detection:
            self._skip()

    def _skip(self) -> None:
        """To the end, but for half a sample."""
        self._judged = self._end - self._end % (2 if self.format.name == "pcm" else 1)

    def _judge(self, voice: bool, detection: Detection) -> Change | None:
        self._recent.append(voice)
        if not self.speaking:
            lead = len(self._recent) - self._recent.index(True) if any(self._recent) else 0
            self._drop(self._judged - (lead * FRAME_MS + detection.prefix_padding_ms) * self._each)
            self.speaking, self._silent_ms = sum(self._recent) * FRAME_MS >= ONSET_MS, 0
            return "started" if self.speaking else None
        before, self._silent_ms = self._silent_ms, 0 if voice else self._silent_ms + FRAME_MS
        if self._silent_ms >= max(FRAME_MS, detection.silence_duration_ms):
            return "stopped"
        return "paused" if self._silent_ms == PAUSE_MS else "resumed" if voice and before >= PAUSE_MS else None

    def _drop(self, until: int) -> None:
        if until > self._start:
            del self._data[: until - self._start]
            self._start = until

    def peek(self) -> Recording:
        return Recording(bytes(self._data[: self._judged - self._start]), self.format)

    def take(self, everything: bool = False) -> Recording:
        if everything:
            self._skip()
        recording, self.speaking = self.peek(), False
        self._drop(self._judged)
        self._recent.clear()
        return recording
