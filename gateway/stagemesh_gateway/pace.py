"""How many speeches one model can make at once and keep each ahead of its listener.

Slots bound memory, and say nothing of speed. So the gateway times the seconds after each speech begins, and once the
speeches come barely faster than they play, it lets no more start than that total speed can carry.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass

from stagemesh.errors import RequestError, overloaded
from stagemesh.messages import Audio, Event

MARGIN = 1.5  # times real time
TRIAL = 1.05  # times real time, that one more speech must leave even if it adds nothing to the total speed
NEAR_BEST = 0.8  # of the best speed seen. That is asked instead, of a model that is never much faster than real time
SLOWED = 0.67  # of the best speed seen. Below it the load tells, and the limit starts from twice the margin
TIMED = (0.5, 3.0)  # seconds after a first sound. A longer average says little about the present load
RISE = 2  # seconds over which the limit follows a better figure
OUTAGE = 1.5  # seconds of silence that show a failover, and not a load
MEMORY = 300  # seconds for which a limit stands after the last slow speech
SHORT_WAIT, LONGEST_WAIT = 10, 60  # seconds
STALL = 1  # seconds for which its client may take nothing, before a speech gives up its place


def _refusal() -> RequestError:
    return overloaded("More speech would make the streams that are playing stutter.")


@dataclass(eq=False)
class Speech:
    live: bool  # it is played as it comes
    started: float = 0
    first_sound: float | None = None
    last_sound: float = 0
    before: tuple[float, float] = (0, 0)  # what had been made and played by its first sound


class Pace:
    def __init__(self, always_taken: int, clock: Callable[[], float] = time.monotonic) -> None:
        """Past that many, running or waiting, a speech is refused unless its wait will be short."""
        self._always_taken, self._clock = always_taken, clock
        self._running: set[Speech] = set()
        self._waiting: deque[tuple[Speech, asyncio.Event]] = deque()
        self._limit, self._slow_at, self._raised_at = 1.0, -math.inf, -math.inf
        self._duration = self._best = 0.0
        self._made = self._played = 0.0  # seconds of sound, and seconds that listeners have listened for, in all
        self._sounding, self._ticked_at, self._outage_at = 0, clock(), -math.inf
        self._hopeless = False  # even one alone is slower than it plays, so a limit would only cost throughput

    @property
    def limit(self) -> float:
        return math.inf if self._hopeless or self._clock() - self._slow_at > MEMORY else self._limit

    def _fits(self, speech: Speech) -> bool:
        return len(self._running) + 1 <= self.limit or not (speech.live or any(one.live for one in self._running))

    async def wait(self, speech: Speech, tell: Callable[[], Awaitable[None]]) -> None:
        """`tell` is called each second of a wait, which is load that no queue shows."""
        turn = self.ask(speech)
        for _ in range(LONGEST_WAIT):
            if turn.is_set():
                return
            await tell()
            with suppress(TimeoutError):
                async with asyncio.timeout(1):
                    await turn.wait()
        if not turn.is_set():
            raise _refusal()

    async def timed(self, speech: Speech, events: AsyncIterator[Event]) -> AsyncIterator[Event]:
        async for event in events:
            sounds = [chunk for chunk in event[2] or () if isinstance(chunk, Audio)]
            if (sounds or event[1:] == ("audio", None)) and not event[0] and speech in self._running:
                self.heard(speech, sum(one.seconds for one in sounds), last=not sounds)
                if not sounds:  # its request may go on, with an image
                    self.leave(speech)
            stall = asyncio.get_running_loop().call_later(STALL, self.leave, speech)
            yield event
            stall.cancel()

    def ask(self, speech: Speech) -> asyncio.Event:
        """The event is set when the speech may start. However it ends, `leave` must follow."""
        if not self._fits(speech) and len(self._running) + len(self._waiting) >= self._always_taken:
            duration = max(self._duration, self._clock() - min(one.started for one in self._running))
            if (len(self._waiting) + 1) * duration / self._limit > SHORT_WAIT:
                raise _refusal()
        self._waiting.append((speech, turn := asyncio.Event()))
        self._start_next()
        return turn

    def heard(self, speech: Speech, seconds: float, last: bool = False) -> None:
        """The speed is the mean of all, since a codec favours the newest speech at the others' cost."""
        now = self._tick()
        if speech.first_sound is None:
            speech.first_sound, speech.before = now, (self._made + seconds, self._played)
            self._sounding += 1
        elif now - speech.last_sound > OUTAGE:
            self._outage_at = now
        self._made, speech.last_sound = self._made + seconds, now
        age, made, played = now - speech.first_sound, self._made - speech.before[0], self._played - speech.before[1]
        if speech.first_sound > self._outage_at and played and age <= TIMED[1] and (age >= TIMED[0] or last):
            self._learn(made / played * min(1, age / TIMED[0]), played / age, exact=age >= TIMED[0])
            self._start_next()

    def _learn(self, speed: float, count: float, exact: bool) -> None:
        """`count` speeches came at `speed`, or if not `exact` at least that. Slowness counts at once."""
        alone = exact and count < 1.01
        self._best = speed if alone and speed < MARGIN else max(self._best, speed)
        wanted = min(MARGIN, max(1, NEAR_BEST * self._best))
        now, carried = self._clock(), max(1, count * speed / wanted)
        if exact and speed < max(wanted, min(2 * MARGIN, SLOWED * self._best)):
            self._limit, self._slow_at = min(self.limit, carried), now
            self._hopeless |= alone
        if speed >= wanted:
            self._hopeless = False
            if exact and count * speed >= TRIAL * (round(count) + 1):  # only a trial shows what a larger batch gains
                carried = max(carried, round(count) + 1.5)  # past one more, as the limit only nears its aim
        if exact or speed >= wanted:  # a crowd that is too slow still shows how many could be carried
            self._limit += max(0, carried - self._limit) * min(TIMED[0], now - self._raised_at) / RISE
            self._raised_at = now

    def _tick(self) -> float:
        now = self._clock()
        self._played, self._ticked_at = self._played + self._sounding * (now - self._ticked_at), now
        return now

    def leave(self, speech: Speech) -> None:
        self._tick()
        if speech in self._running:
            self._running.remove(speech)
            self._sounding -= speech.first_sound is not None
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
