"""A listener who plays audio from the moment that its first piece arrives."""

from dataclasses import dataclass

STALL = 0.02  # a player's own buffer hides a gap shorter than this


@dataclass
class Player:
    seconds: float = 0
    underruns: int = 0
    _dry_at: float = 0

    def add(self, seconds: float, now: float) -> float:
        """Returns when that piece starts to play."""
        self.underruns += bool(self.seconds and now > self._dry_at + STALL)
        starts = max(now, self._dry_at)
        self._dry_at, self.seconds = starts + seconds, self.seconds + seconds
        return starts
