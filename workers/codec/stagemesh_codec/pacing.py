"""Which stream a codec decodes next, and how much of it. No tensors and no I/O."""

from dataclasses import dataclass

MARGIN = 4  # a chunk is expected to take at most a quarter of the listener's buffer to decode


@dataclass
class Listener:
    """A player that starts with the first chunk, and pauses whenever it runs dry."""

    dry_at: float  # when what it has been sent runs out

    def sent(self, seconds: float, now: float) -> None:
        self.dry_at = max(self.dry_at, now) + seconds

    def next_chunk(self, now: float, shortest: float, longest: float, cost: float) -> float:
        """Seconds to decode: as many as can safely be made while the listener plays what it has in hand.

        `cost` is the seconds that a second of audio has lately taken.
        """
        return min(longest, max(shortest, (self.dry_at - now) / (MARGIN * cost)))
