"""Which stream a codec decodes next, and how much of it. No tensors and no I/O."""

from dataclasses import dataclass


@dataclass
class Listener:
    """A player that starts with the first chunk, and pauses whenever it runs dry."""

    dry_at: float  # when what it has been sent runs out

    def sent(self, seconds: float, now: float) -> None:
        self.dry_at = max(self.dry_at, now) + seconds

    def next_chunk(self, now: float, shortest: float, longest: float) -> float:
        """Seconds to decode: as many as the listener has in hand, so that chunks double as its buffer does."""
        return min(longest, max(shortest, self.dry_at - now))
