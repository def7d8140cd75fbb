"""What one request measured, and the summary of many."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from rich import print as rich_print
from rich.table import Table

from stagemesh.playback import Player

BYTES_PER_SECOND = 48000  # OpenAI's PCM: 24 kHz, 16 bits, mono
AUDIBLE = 328  # -40 dB of full scale


@dataclass
class Sample:
    """Times are of the monotonic clock, which the client processes share."""

    start: float
    end: float = 0
    first_token: float | None = None
    first_audio: float | None = None
    first_audible: float | None = None  # when a player that began with the first chunk would reach a sound
    tokens: int = 0
    error: str | None = None
    _player: Player = field(default_factory=Player)
    _odd_byte: bytes = b""

    @property
    def audio_seconds(self) -> float:
        return self._player.seconds

    @property
    def underruns(self) -> int:
        return self._player.underruns

    def hear(self, pcm: bytes, now: float) -> None:
        pcm = self._odd_byte + pcm
        samples, self._odd_byte = np.frombuffer(pcm, "<i2", len(pcm) // 2), pcm[len(pcm) // 2 * 2 :]
        if not len(samples):
            return
        if self.first_audio is None:
            self.first_audio = now
        plays_at = self._player.add(samples.nbytes / BYTES_PER_SECOND, now)
        if self.first_audible is None and (loud := np.abs(samples.astype(np.int32)) >= AUDIBLE).any():
            self.first_audible = plays_at + 2 * int(loud.argmax()) / BYTES_PER_SECOND


def summarise(samples: list[Sample]) -> dict[str, Any]:
    good = [sample for sample in samples if not sample.error]
    seconds = max(sample.end for sample in samples) - min(sample.start for sample in samples)
    series = {
        "jct_s": [s.end - s.start for s in good],
        "first_token_s": [s.first_token - s.start for s in good if s.first_token],
        "first_audio_s": [s.first_audio - s.start for s in good if s.first_audio],
        "first_audible_s": [s.first_audible - s.start for s in good if s.first_audible],
        "real_time_factor": [(s.end - s.start) / s.audio_seconds for s in good if s.audio_seconds],
    }
    return {
        "completed": len(good),
        "failed": len(samples) - len(good),
        "seconds": seconds,
        "requests_per_s": len(good) / seconds,
        "tokens_per_s": sum(s.tokens for s in good) / seconds,
        "audio_seconds_per_s": sum(s.audio_seconds for s in good) / seconds,
        "underruns": sum(s.underruns for s in good),
        "errors": dict(Counter(s.error for s in samples if s.error)),
        "latency": {
            name: {"mean": float(np.mean(values))}
            | {f"p{p}": float(np.percentile(values, p)) for p in (50, 90, 99, 100)}
            for name, values in series.items()
            if values
        },
    }


def show(summary: dict[str, Any]) -> None:
    latency, totals = Table("", "mean", "p50", "p90", "p99", "max"), Table(show_header=False, box=None)
    for name, row in summary["latency"].items():
        latency.add_row(name, *(f"{value:.3f}" for value in row.values()))
    for name, value in summary.items():
        if not isinstance(value, dict):
            totals.add_row(name, f"{value:.2f}" if isinstance(value, float) else str(value))
    rich_print(latency, totals)
    for error, count in summary["errors"].items():
        print(f"{count} x {error}")
