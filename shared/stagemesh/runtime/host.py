"""Drives one stage on a thread of its own, so that a model never blocks the event loop."""

import asyncio
import sys
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from functools import partial
from queue import SimpleQueue
from typing import NoReturn

from stagemesh import heap, platforms, plugins
from stagemesh.errors import EngineDead, SetupError
from stagemesh.graph import StageSpec
from stagemesh.load import State
from stagemesh.messages import INPUT, Chunk, End, Request, Step
from stagemesh.runtime.cpu import Cores
from stagemesh.runtime.visit import Meters
from stagemesh.stage import Context, GeneratorStage, Job, Output, RuntimeOptions, Stage


class _Dormant(GeneratorStage):
    """What is left of a stage that sleeps."""

    def __init__(self, context: Context, stage: Stage) -> None:
        super().__init__(context)
        self.description, self.slots, self.saves = stage.description, stage.slots, stage.saves

    def run(self, job: Job, inputs: object) -> NoReturn:
        raise EngineDead("a stage was given a job in its sleep")


class Host:
    """Its public methods belong to the event loop; the stage and the underscored state belong to the thread."""

    stage: Stage

    def __init__(
        self, meters: Meters, spec: StageSpec, cores: Cores, neighbours: Sequence[tuple[str, StageSpec]]
    ) -> None:
        self.name, self.meters = meters.stage, meters
        self.state: State = "awake"
        self.used_at = time.monotonic()
        self.sinks: dict[Job, Callable[[Output], None]] = {}  # the jobs being computed, and where their output goes
        self.expected: set[str] = set()  # requests that hold a slot while their logs are read
        self.loop = asyncio.get_running_loop()
        self.loaded: asyncio.Future[None] = self.loop.create_future()
        self.stopped: asyncio.Future[None] = self.loop.create_future()
        self.freed = asyncio.Event()
        self.inbox: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self.outbox: deque[tuple[Job, Output]] = deque()
        self.flush_due = False
        self.unfed: dict[Job, int] = {}  # how many of each job's inputs are still open
        self.working = False  # the thread is in the stage's code
        self.pulse = 0  # counts the signs that the stage is getting on
        self._jobs: set[Job] = set()
        self._ended: list[Job] = []
        self._open, self._cores = True, cores
        self.paused = False
        self.guests = 0  # those that keep it awake without a slot
        self._context = Context(self.name, spec, lambda: self.inbox.put(lambda: None), self._share, neighbours)
        self.sleep_after = self._context.options(RuntimeOptions).sleep_after
        threading.Thread(target=self._main, name=f"stage-{self.name}", daemon=True).start()

    @property
    def free_slots(self) -> int:
        return self.stage.slots - len(self.sinks) - len(self.expected)

    @property
    def has_room(self) -> bool:
        return self.state == "awake" and self.free_slots > 0

    @property
    def idle_seconds(self) -> float:
        return 0 if self.sinks or self.expected or self.guests else time.monotonic() - self.used_at

    @property
    def owes(self) -> bool:
        """Whether it has work in hand, rather than waiting for another stage or for a job."""
        return self.state != "waking" and not self.paused and (self.working or 0 in self.unfed.values())

    async def call[T](self, function: Callable[[], T]) -> T:
        """Runs it on the thread, once that has ended its step and taken in everything that it was told before."""
        future: Future[T] = Future()

        def run() -> None:
            if future.set_running_or_notify_cancel():
                try:
                    future.set_result(function())
                except Exception as error:
                    future.set_exception(error)

        self.inbox.put(run)
        return await asyncio.wrap_future(future)

    @asynccontextmanager
    async def pause(self) -> AsyncIterator[None]:
        """Holds its thread between two steps."""
        held, released = asyncio.Event(), threading.Event()
        self.inbox.put(lambda: (self.loop.call_soon_threadsafe(held.set), released.wait()))
        try:
            await held.wait()
            self.paused = True
            yield
        finally:
            self.paused = False
            released.set()

    @contextmanager
    def kept_awake(self) -> Iterator[None]:
        self.guests += 1
        try:
            yield
        finally:
            self.guests -= 1

    async def sleep(self, changed: Callable[[], None]) -> int:
        """Finishes its jobs, and lets go of its model. Returns what the process still has of an accelerator."""
        self.state = "asleep"
        self.freed.set()
        changed()
        while not self.idle_seconds:
            await asyncio.sleep(0.02)
        return await self.call(self._unload)

    async def wake(self, changed: Callable[[], None], alone: AbstractAsyncContextManager[None]) -> None:
        self.state = "waking"
        changed()
        async with alone:
            await self.call(self._load)
            await self.start()
        self.state = "awake"
        self.freed.set()
        changed()

    async def room(self, rouse: Callable[[], None] = lambda: None) -> None:
        while not self.has_room:
            if self.state == "asleep":
                rouse()
            self.freed.clear()
            await self.freed.wait()

    def unexpect(self, request: str) -> None:
        self.expected.discard(request)
        self.freed.set()

    async def start(self) -> None:
        """Returns once the stage is loaded and warm."""
        await asyncio.shield(self.loaded)
        if example := self.stage.example():
            outputs: asyncio.Queue[Output] = asyncio.Queue()
            request = Request("warm-up", "", example.task, {self.name: Step([INPUT], example.params)}, 0, 0)
            job = self.admit(request, [], outputs.put_nowait)
            for chunk in (*example.inputs, None):
                self.feed(job, INPUT, chunk)
            self.stopped.add_done_callback(lambda _: outputs.put_nowait(End("error", "its engine stopped")))
            while not isinstance(output := await outputs.get(), End):
                pass
            if output.outcome != "done":
                raise SetupError(f"stage {self.name!r} failed its warm-up: {output.message}")
        self.used_at = time.monotonic()

    def admit(
        self,
        request: Request,
        history: Sequence[Chunk | None],
        sink: Callable[[Output], None],
        state: Chunk | None = None,
    ) -> Job:
        job = Job(request, self.name, history, self._send)
        job.state, self.sinks[job], self.unfed[job] = state, sink, len(job.inputs)
        self.inbox.put(partial(self._admit, job))
        return job

    def feed(self, job: Job, source: str, chunk: Chunk | None) -> None:
        if chunk is None and job in self.unfed:
            self.unfed[job] -= 1
        self.inbox.put(partial(self._feed, job, source, chunk))

    def end(self, job: Job, end: End) -> None:
        """Ends a job from outside. Its sink hears of it at once, even in the middle of a long step."""
        self._deliver(job, end)
        self.inbox.put(partial(job.finish, end))

    def close(self) -> None:
        self.inbox.put(self._close)

    async def unload(self) -> None:
        """Closes it in a process that lives on, and so must get the memory back."""
        await asyncio.wait([self.loaded])
        if not (self.loaded.exception() or self.stopped.done()):
            await self.call(self._unload)
            self.close()
            await self.stopped

    def _deliver(self, job: Job, output: Output) -> None:
        if sink := self.sinks.get(job):
            if isinstance(output, End):
                del self.sinks[job], self.unfed[job]
                self.used_at = time.monotonic()
                self.freed.set()
            sink(output)

    def _flush(self) -> None:
        self.flush_due = False
        while self.outbox:
            self._deliver(*self.outbox.popleft())

    def _share(self) -> int:
        self.pulse += 1  # on a CPU, a diffusion model asks before each block of a step that may take many minutes
        return self._cores.share()

    def _send(self, job: Job, output: Output) -> None:
        if isinstance(output, End):
            self._ended.append(job)
        else:
            self.pulse += 1
        self.outbox.append((job, output))
        if not self.flush_due:  # one wake-up serves a whole batch
            self.flush_due = True
            self.loop.call_soon_threadsafe(self._flush)

    def _load(self) -> None:
        self.stage = plugins.load("stages", self._context.spec.kind)(self._context)

    def _unload(self) -> int:
        self._drop_ended()
        self.stage.close()
        self.stage = _Dormant(self._context, self.stage)
        heap.trim()
        if "torch" not in sys.modules:
            return 0
        platforms.current().give_back()
        return platforms.current().reserved()

    def _main(self) -> None:
        outcome = self.loaded
        try:
            self._load()
            self.loop.call_soon_threadsafe(outcome.set_result, None)
            outcome = self.stopped
            self._serve()
            self._cores.mark(False)
            self.stage.close()
            self.loop.call_soon_threadsafe(outcome.set_result, None)
        except Exception as error:
            self.loop.call_soon_threadsafe(outcome.set_exception, error)

    def _serve(self) -> None:
        busy = False
        while self._open:
            if not busy:
                self._cores.mark(False)
                self.working = False
                first = self.inbox.get()
                self.working = True
                first()
            self._cores.mark(True)
            for _ in range(self.inbox.qsize()):
                self.inbox.get()()
            self._drop_ended()
            try:
                count, pulse = len(self._jobs), self.pulse
                busy = self.stage.step()
                self.pulse += busy
                if count and self.pulse != pulse:
                    self.meters.batch.observe(count)
            except EngineDead:
                raise
            except Exception as error:
                busy = False
                for job in self._jobs:
                    job.fail(error)
            busy = self._drop_ended() or busy  # what a drop frees may let a waiting job run

    def _admit(self, job: Job) -> None:
        with job.guard():
            self.stage.admit(job)
            self._jobs.add(job)

    def _feed(self, job: Job, source: str, chunk: Chunk | None) -> None:
        if not job.ended:
            with job.guard():
                self.stage.feed(job, source, chunk)

    def _drop_ended(self) -> bool:
        ended, self._ended = [job for job in self._ended if job in self._jobs], []
        for job in ended:
            self._jobs.remove(job)
            self.stage.drop(job)
        return bool(ended)

    def _close(self) -> None:
        self._open = False
