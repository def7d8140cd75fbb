"""Which stream a codec decodes next, and how much of it. No tensors and no I/O."""

from dataclasses import dataclass

MARGIN = 4  # a chunk is expected to take at most a quarter of the listener's buffer to decode
CROWD, ALIKE = 8, 8  # with more streams than the first, a piece has at most that many frames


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


def round_down(count: int) -> int:
    """To a power of two, or 0."""
    return 1 << count.bit_length() >> 1


def frames_to_decode(available: int, ended: bool, sent: int, in_hand: float, longest: int) -> int:
    """For a stateful codec, whose cost for each frame falls as pieces grow. 0 means that it should wait for more.

    Pieces start at one frame and at most double. They are powers of two, so that streams fall into batches. Frames are
    held back only while the listener has over twice as many `in_hand` as are waited for.
    """
    most = min(longest, round_down(sent + 1))
    if available >= most or ended:
        return min(most, available)
    frames = round_down(available)
    return 0 if 2 * frames <= in_hand / 2 else frames


def patience(streams: int) -> float:
    """On an accelerator a launch costs as much as fifty frames, so a stream's first and last pieces wait for others."""
    return 1e-4 * streams


def due(now: float, dry_at: float, streams: int, started: bool, ended: bool) -> float:
    """Until when frames may gather for one launch: for a third of what their listener has in hand."""
    wait = max(0, dry_at - now) / 3 if started else patience(streams)
    return now + (min(wait, patience(streams)) if ended else wait)


def frames_to_launch(available: int, ended: bool, streams: int, longest: int) -> int:
    """A power of two, as graphs have. A last piece is padded to that, and a crowd's pieces are mostly of one size."""
    most = ALIKE if streams > CROWD else longest
    if not (ended and available):
        return min(most, round_down(available))
    return most if streams > CROWD else min(most, round_down(2 * available - 1))
