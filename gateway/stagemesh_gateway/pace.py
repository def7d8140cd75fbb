"""How many speeches one model can make at once and keep each ahead of its listener.

Slots bound memory, and say nothing of speed. So the gateway times each speech's first seconds, and once they come
barely faster than they play, it lets no more start than that total speed can carry.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from dataclasses import dataclass

from stagemesh.client import Event
from stagemesh.errors import RequestError, overloaded
from stagemesh.messages import Audio

MARGIN = 1.25  # times real time
TIMED = (0.5, 3.0)  # seconds after its first sound. An older speech's average says little about the present load
OUTAGE = 1.5  # seconds of silence that show a failover, and not a load
MEMORY = 300  # seconds for which a limit stands after the last slow speech
LONGEST_WAIT = 10  # seconds that a speech is expected to wait. It is refused if that turns into twice as many
STALL = 1  # seconds for which its client may take nothing, before a speech gives up its place


def _refusal() -> RequestError:
    return overloaded("More speech would make the streams that are playing stutter.")


@dataclass(eq=False)
class Speech:
    live: bool  # it is played as it comes
    started: float = 0
    first_sound: float | None = None
    last_sound: float = 0
    company: int = 0  # how many there were at its first sound
    seconds: float = 0


class Pace:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        self._running: set[Speech] = set()
        self._waiting: deque[tuple[Speech, asyncio.Event]] = deque()
        self._limit, self._slow_at, self._duration = 1, -math.inf, 0.0
        self._hopeless = False  # even one alone is slower than it plays, so a limit would only cost throughput

    @property
    def limit(self) -> float:
        return math.inf if self._hopeless or self._clock() - self._slow_at > MEMORY else self._limit

    def _fits(self, speech: Speech) -> bool:
        return len(self._running) < self.limit or not (speech.live or any(one.live for one in self._running))

    async def wait(self, speech: Speech) -> None:
        try:
            async with asyncio.timeout(2 * LONGEST_WAIT):
                await self.ask(speech).wait()
        except TimeoutError:
            raise _refusal() from None

    async def timed(self, speech: Speech, events: AsyncIterator[Event]) -> AsyncIterator[Event]:
        async for event in events:
            sounds = [chunk for chunk in event[2] or () if isinstance(chunk, Audio)]
            if (sounds or event[1:] == ("audio", None)) and not event[0] and speech in self._running:
                self.heard(speech, sum(one.samples.shape[-1] / one.rate for one in sounds), last=not sounds)
            stall = asyncio.get_running_loop().call_later(STALL, self.leave, speech)
            yield event
            stall.cancel()

    def ask(self, speech: Speech) -> asyncio.Event:
        """The event is set when the speech may start. However it ends, `leave` must follow."""
        if not self._fits(speech):
            duration = max(self._duration, self._clock() - min(one.started for one in self._running))
            if (len(self._waiting) + 1) * duration / self._limit > LONGEST_WAIT:
                raise _refusal()
        self._waiting.append((speech, turn := asyncio.Event()))
        self._start_next()
        return turn

    def heard(self, speech: Speech, seconds: float, last: bool = False) -> None:
        now = self._clock()
        if speech.first_sound is None:
            speech.first_sound, speech.company = now, len(self._running)
        elif now - speech.last_sound > OUTAGE:
            speech.first_sound = -math.inf  # it is timed no more
        speech.seconds, speech.last_sound = speech.seconds + seconds, now
        if (age := now - speech.first_sound) <= TIMED[1]:
            speed, count = speech.seconds / max(age, TIMED[0]), (speech.company + len(self._running)) / 2
            carried = max(1, int(count * speed / MARGIN))
            if speed >= MARGIN and (age >= TIMED[0] or last):
                self._limit, self._hopeless = max(self._limit, carried), False
                self._start_next()
            elif age >= TIMED[0]:
                self._limit, self._slow_at, self._hopeless = carried, now, self._hopeless or (count == 1 and speed < 1)

    def leave(self, speech: Speech) -> None:
        if speech in self._running:
            self._running.remove(speech)
            self._duration += (self._clock() - speech.started - self._duration) / 4
        else:
            self._waiting = deque(entry for entry in self._waiting if entry[0] is not speech)
        self._start_next()

    def _start_next(self) -> None:
        while self._waiting and self._fits(self._waiting[0][0]):
            speech, turn = self._waiting.popleft()
            speech.started = self._clock()
            self._running.add(speech)
            turn.set()
