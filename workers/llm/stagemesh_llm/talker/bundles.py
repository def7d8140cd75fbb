"""When a talker sends its frames. With many streams, a message for each would cost more than making it."""

from dataclasses import dataclass

CROWD, MOST = 4, 16  # with more streams than the first, a chunk holds up to that many frames
MARGIN = 3  # the listener must have this many times a wait in hand
THRONG, OPENING = 128, 4  # each so many streams double the first chunk, up to that many frames


@dataclass
class Bundler:
    """Follows a listener who starts with the first chunk. Chunks are powers of two, as a codec's pieces are."""

    sent_at: float = 0
    dry_at: float = 0

    def holds(self, count: int, crowd: int, now: float) -> bool:
        """Whether `count` frames can wait for the next."""
        if crowd <= CROWD or count >= MOST:
            return False
        if not self.dry_at:  # a crowd's steps are long and uneven, and one frame would not last until the next
            return count < min(OPENING, 1 << crowd // THRONG)
        period, missing = (now - self.sent_at) / count, (1 << count.bit_length()) - count
        return MARGIN * missing * period < self.dry_at - now

    def sent(self, seconds: float, now: float) -> None:
        self.sent_at, self.dry_at = now, max(self.dry_at, now) + seconds
