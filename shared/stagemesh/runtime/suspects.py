"""Finds the request that kills workers, among those that only shared a batch with it.

A job that has outlived two of its holders is a suspect. Its next holder runs it with nothing else in the process, until
it has passed the point at which the last one died. Only a death during such a trial counts against it.
"""

import asyncio
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager, suppress
from typing import Literal

from stagemesh.bus.connection import Bus
from stagemesh.bus.logs import Log, Writer
from stagemesh.errors import RequestError
from stagemesh.messages import Chunk, Request
from stagemesh.runtime.host import Host

SUSPECT = 2  # deaths
MOST_TRIALS = 5  # that a job may be killed in, even if it gets further each time
PROBATION = 0.2  # seconds past its first new chunk: more than a log lags. It doubles with each further death
SETTLED = 5  # seconds after an outage, by when every live worker is back

State = Literal["holds", "alone", "left"]


class Holder(Chunk):
    worker: str
    state: State
    reached: int = 0  # the stream sequence of the last record of the stage's output


class Holders:
    """A log of who has held one job. A job that is delivered once, as nearly all are, has none."""

    def __init__(self, bus: Bus, request: Request, stage: str) -> None:
        self._bus, self._stage = bus, stage
        self._writer, self._output = Writer(bus, request, f"_held-{stage}"), Log(bus, request, stage)
        self._notes: list[Holder] | None = None

    async def _read(self) -> list[Holder]:
        if self._notes is None:
            self._notes = [note for note in await self._writer.recover() if isinstance(note, Holder)]
        return self._notes

    async def note(self, state: State, worker: str = "") -> None:
        note = Holder(worker or self._bus.id, state, await self._output.last() if state == "alone" else 0)
        with suppress(RequestError):  # if the broker has dropped this log, the stage's own will tell of it
            if (notes := await self._read())[-1:] != [note]:
                await self._writer.write(len(notes), note)
                notes.append(note)

    async def judge(self) -> float:
        """Returns how long the job's probation is, or 0 if it needs none. Raises RequestError if it is guilty."""
        if not await self._read() and self._bus.steady_for > SETTLED:
            await self.note("holds", "first")  # unless the broker was away, that holder is gone
        latest = {note.worker: note for note in await self._read()}
        others = [note for note in latest.values() if note.state != "left" and note.worker != self._bus.id]
        if len(others) < SUSPECT:
            return 0
        while any(note.state == "alone" for note in others) and self._bus.steady_for < SETTLED:
            await asyncio.sleep(0.25)
        answers = await asyncio.gather(*(self._bus.ping(note.worker) for note in others))
        dead = [note for note, answer in zip(others, answers, strict=True) if answer != "alive"]
        trials = [note.reached for note in dead if note.state == "alone"]
        if len(trials) >= MOST_TRIALS or (trials and await self._output.last() in trials):
            message = f"This request was stopped, because it kills or hangs the workers of stage {self._stage!r}."
            raise RequestError(message, status=422, code="request_kills_workers")
        return PROBATION * 2 ** (len(dead) - SUSPECT) if len(dead) >= SUSPECT else 0


class Floor:
    """Says who may compute in this process: everyone, or one suspect at a time."""

    def __init__(self, hosts: Mapping[str, Host]) -> None:
        self.hosts = hosts
        self.open = asyncio.Event()
        self.open.set()
        self._trial, self._suspects = asyncio.Lock(), 0
        self._turns: set[asyncio.Timeout] = set()

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """Its body is cancelled, with no error, when the floor is cleared."""
        try:
            async with asyncio.timeout(None) as turn:
                self._turns.add(turn)
                yield
        except TimeoutError:
            if not turn.expired():
                raise
        finally:
            self._turns.discard(turn)

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[None]:
        self._suspects += 1
        self.open.clear()
        try:
            async with self._trial:
                await self.quiet()
                yield
        finally:
            self._suspects -= 1
            if not self._suspects:
                self.open.set()

    def _clear(self) -> None:
        for turn in self._turns:
            if not turn.expired():
                turn.reschedule(0)

    async def quiet(self) -> None:
        """Ends every turn, and returns once no stage is at work on any."""
        while self._turns:
            self._clear()
            await asyncio.sleep(0.001)
        await asyncio.gather(*(host.call(lambda: None) for host in self.hosts.values() if host.state != "waking"))

    async def clear_after(self, seconds: float, advanced: Callable[[], bool]) -> None:
        """The clock runs once the suspect has got further, or while it waits for a job that may be waiting for it."""
        passed = 0.0
        while passed < seconds:
            await asyncio.sleep(0.02)
            passed = passed + 0.02 if advanced() or not any(host.owes for host in self.hosts.values()) else 0
        self._clear()
