"""What a stage author writes: a batching `Stage`, or a `GeneratorStage`. Neither sees the broker.

Resuming after a death is part of the contract. A stage may simply produce its output again from the start, the same
for the same input and seed: `Job.emit` drops what was already delivered. A stage for which that is too slow or not
repeatable rebuilds its state from `Job.history`, and calls `Job.skip` for what it will not emit again. One whose
state is not in its output keeps `Job.state` up to date, and goes on from there.
"""

import copy
import inspect
import logging
import types
from abc import ABC, abstractmethod
from asyncio import CancelledError
from collections import deque
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Coroutine, Generator, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from stagemesh import typos
from stagemesh.checkpoint import Checkpoint
from stagemesh.errors import EngineDead, RequestError, SetupError
from stagemesh.graph import Description, StageSpec
from stagemesh.memory import Claim
from stagemesh.messages import Chunk, End, Params, Request, Task
from stagemesh.observe import profiling

log = logging.getLogger(__name__)

Output = tuple[int, Chunk] | End


class Options(msgspec.Struct, forbid_unknown_fields=True):
    """The base of a stage's options, so that an unknown key is an error."""


class RuntimeOptions(msgspec.Struct):
    """What any stage takes, and never sees."""

    sleep_after: Annotated[float, msgspec.Meta(gt=0)] | None = None


@dataclass(frozen=True)
class Context:
    """What a stage is built from."""

    name: str
    spec: StageSpec
    wake: Callable[[], None]  # asks for a `step` soon; safe from any thread
    cores: Callable[[], int]  # this stage's share of the machine's cores, at this moment
    neighbours: Sequence[tuple[str, StageSpec]] = ()  # the other replicas that may share its accelerator

    def options[T](self, kind: type[T]) -> T:
        hidden = () if kind is RuntimeOptions else RuntimeOptions.__struct_fields__
        own = {key: value for key, value in self.spec.options.items() if key not in hidden}
        return typos.convert(own, kind, f"options of stage {self.name!r}")

    def model_path(self, parts: Sequence[str] = ("*",), code: bool = False) -> Path:
        if not self.spec.model:
            raise SetupError(f"stage {self.name!r} needs a `model`")
        return Checkpoint(self.spec.model, self.spec.revision).download(parts, code)

    def companion(self, model: str) -> Path:
        """A second model that this one needs: the folder of that name in a local checkpoint, or else the hub's."""
        inside = Path(self.spec.model or "") / Path(model).name
        return inside if inside.is_dir() else Checkpoint(model).download()


class Example(NamedTuple):
    task: Task
    inputs: list[Chunk]
    params: Params


class Job:
    """One request at one stage."""

    def __init__(
        self, request: Request, stage: str, history: Sequence[Chunk | None], send: Callable[["Job", Output], None]
    ) -> None:
        self.id, self.task, self.seed = request.id, request.task, request.seed
        self.inputs, self.params = request.steps[stage].inputs, request.steps[stage].params
        self.readers = request.readers_of(stage)  # the later stages that this request runs on its output
        self.history = history
        """What earlier replicas delivered. None stands for a large chunk that died with its producer: emit it again."""
        self.state: Chunk | None = None
        """For a stage that `saves`. It sets this to a new chunk as it works, and the runtime stores one now and then,
        after what was emitted before it. On a resume it starts as the last that was stored, if any was."""
        self.ended = False
        self._send, self._cursor = send, 0

    def emit(self, chunk: Chunk) -> None:
        """Hands the chunk over. The stage must not change its tensors afterwards."""
        index, self._cursor = self._cursor, self._cursor + 1
        if not self.ended and (index >= len(self.history) or self.history[index] is None):
            self._send(self, (index, chunk))

    def skip(self, count: int) -> None:
        """Passes over `count` chunks of the history."""
        if any(chunk is None for chunk in self.history[self._cursor : self._cursor + count]):
            raise RuntimeError("a chunk that died with its producer must be emitted again")
        self._cursor += count

    def seed_of(self, part: int) -> int:
        """For a stage that does a request in parts. It stays clear of the seeds of the request's other choices."""
        return (self.seed + (part << 53)) % 2**63

    def part(self, history: Sequence[Chunk | None], send: Callable[["Job", Output], None]) -> "Job":
        """A job like this one whose output goes to `send`, for a stage that does a request as several."""
        part = copy.copy(self)
        part.history, part._send, part._cursor = history, send, 0
        return part

    def finish(self, end: End | None = None) -> None:
        if not self.ended:
            self.ended = True
            if end is None and self._cursor < len(self.history):
                end = End("error", "A worker died, and its successor could not reproduce what it had sent.")
            self._send(self, end or End("done"))

    def fail(self, error: Exception) -> None:
        if isinstance(error, RequestError):
            self.finish(End.of(error))
        else:
            log.error("request %s failed", self.id, exc_info=error, extra={"request": self.id})
            self.finish(End("error", f"A stage failed with {type(error).__name__}; see its log for request {self.id}."))

    @contextmanager
    def guard(self) -> Iterator[None]:
        """Makes an exception end this job alone, and not the batch that it is in."""
        try:
            yield
        except EngineDead:
            raise
        except Exception as error:
            self.fail(error)


class Stage(ABC):
    """A batching engine. The runtime builds it and calls every method on one thread."""

    description: Description
    slots = 16  # how many jobs one replica takes at once
    saves = False  # whether it uses `Job.state`

    @abstractmethod
    def __init__(self, context: Context) -> None:
        """Loads the model."""

    @classmethod
    def claim(cls, context: Context) -> Claim | None:
        """What a replica needs of an accelerator, worked out without loading it."""
        return None

    def example(self) -> Example | None:
        """A small request that the runtime runs before it takes real ones, to warm the stage up and to check it."""
        return None

    @abstractmethod
    def admit(self, job: Job) -> None: ...

    @abstractmethod
    def feed(self, job: Job, source: str, chunk: Chunk | None) -> None:
        """The next chunk of the input `source`, from its start even after a resume. None ends that input.

        Its tensors may be shared memory, which is reused once the request is over. Copy what must outlast the job.
        """

    @abstractmethod
    def step(self) -> bool:
        """Does a little work. Returns False if there is none left until more input comes."""

    @abstractmethod
    def drop(self, job: Job) -> None:
        """Frees a job's state. Called once for each admitted job, however it ended."""

    @property
    def cache_pages(self) -> int:
        """How many pages of a key-value cache its jobs hold. This alone is read from another thread."""
        return 0

    def profile(self) -> profiling.Recording:
        return profiling.record()

    def close(self) -> None:  # noqa: B027
        """Stops any processes that the stage started. To sleep, a stage is closed and dropped, and later built anew."""


_STARVED = object()


@types.coroutine
def _starve() -> Generator[object, None, None]:
    yield _STARVED


@dataclass
class _Run:
    queues: dict[str, deque[Chunk | None]]
    steps: Coroutine[object, None, None] = field(init=False)

    async def inputs(self) -> AsyncIterator[Chunk]:
        for queue in self.queues.values():
            while True:
                while not queue:
                    await _starve()
                if (chunk := queue.popleft()) is None:
                    break
                yield chunk


@types.coroutine
def _pause() -> Generator[None, None, None]:
    yield


class GeneratorStage(Stage):
    """A stage written as one generator per request. Requests take turns, one chunk each, on the stage's thread."""

    def __init__(self, context: Context) -> None:
        self._runs: dict[Job, _Run] = {}
        self._ready: dict[Job, None] = {}  # an ordered set

    @abstractmethod
    def run(self, job: Job, inputs: AsyncIterator[Chunk]) -> AsyncGenerator[Chunk, None]:
        """An `async def` that awaits nothing but `inputs`, and yields the same chunks for the same input and seed.

        Several inputs arrive one after another in the graph's order, so that timing cannot change a replay.
        """

    def admit(self, job: Job) -> None:
        run = self._runs[job] = _Run({source: deque() for source in job.inputs})
        run.steps = self._drive(job, self.run(job, run.inputs()))
        self._ready[job] = None

    async def _drive(self, job: Job, chunks: AsyncGenerator[Chunk, None]) -> None:
        try:
            async for chunk in chunks:
                job.emit(chunk)
                await _pause()
        finally:
            await chunks.aclose()

    def feed(self, job: Job, source: str, chunk: Chunk | None) -> None:
        self._runs[job].queues[source].append(chunk)
        self._ready[job] = None

    def step(self) -> bool:
        if self._ready:
            job = next(iter(self._ready))
            del self._ready[job]
            with job.guard():
                try:
                    if self._runs[job].steps.send(None) is not _STARVED:
                        self._ready[job] = None
                except StopIteration:
                    job.finish()
        return bool(self._ready)

    def drop(self, job: Job) -> None:
        self._ready.pop(job, None)
        steps = self._runs.pop(job).steps
        if inspect.getcoroutinestate(steps) != inspect.CORO_CLOSED:
            with job.guard(), suppress(CancelledError):
                steps.throw(CancelledError())  # unlike `close`, this reaches a generator that is waiting for input
