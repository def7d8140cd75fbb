"""Drives one stage on a thread of its own, so that a model never blocks the event loop."""

import asyncio
import threading
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from queue import SimpleQueue

from stagemesh import plugins
from stagemesh.errors import EngineDead, SetupError
from stagemesh.graph import StageSpec
from stagemesh.messages import INPUT, Chunk, End, Request, Step
from stagemesh.runtime.cpu import Cores
from stagemesh.stage import Context, Job, Output, Stage


class Host:
    """Its public methods belong to the event loop; the stage and the underscored state belong to the thread."""

    stage: Stage

    def __init__(self, name: str, spec: StageSpec, cores: Cores, neighbours: Sequence[tuple[str, StageSpec]]) -> None:
        self.name = name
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
        context = Context(name, spec, lambda: self.inbox.put(lambda: None), self._share, neighbours)
        threading.Thread(target=self._main, args=(context,), name=f"stage-{name}", daemon=True).start()

    @property
    def free_slots(self) -> int:
        return self.stage.slots - len(self.sinks) - len(self.expected)

    @property
    def has_room(self) -> bool:
        return self.free_slots > 0

    @property
    def owes(self) -> bool:
        """Whether it has work in hand, rather than waiting for another stage or for a job."""
        return self.working or 0 in self.unfed.values()

    async def caught_up(self) -> None:
        """Returns once the thread has ended its step, and taken in everything that it was told before."""
        seen = asyncio.Event()
        self.inbox.put(lambda: self.loop.call_soon_threadsafe(seen.set))
        await seen.wait()

    async def room(self) -> None:
        while not self.has_room:
            self.freed.clear()
            await self.freed.wait()

    def unexpect(self, request: str) -> None:
        self.expected.discard(request)
        self.freed.set()

    async def start(self) -> None:
        """Returns once the stage is loaded and warm."""
        await self.loaded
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

    def _deliver(self, job: Job, output: Output) -> None:
        if sink := self.sinks.get(job):
            if isinstance(output, End):
                del self.sinks[job], self.unfed[job]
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

    def _main(self, context: Context) -> None:
        outcome = self.loaded
        try:
            self.stage = plugins.load("stages", f"{context.spec.worker}.{context.spec.cls}")(context)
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
                busy = self.stage.step()
                self.pulse += busy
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
