"""One request at the denoiser: its pipeline, in a greenlet that pauses whenever it needs the transformer's output."""

import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from greenlet import getcurrent, greenlet
from torch import Tensor
from torch.utils._pytree import tree_map_only

from stagemesh.messages import Progress, Text, Usage
from stagemesh.stage import Job
from stagemesh_diffusion import rows
from stagemesh_diffusion.arguments import Json
from stagemesh_diffusion.chunks import Conditioning, Latents
from stagemesh_diffusion.script import Bar, Cut, Script
from stagemesh_diffusion.source import Source


class _Later(Tensor):
    """An output that is waited for only when it is used.

    Most pipelines call the transformer for the prompt and then again for the negative prompt. Not waiting for the first
    is what lets both branches share a batch.
    """

    value: Callable[[], Tensor]

    @classmethod
    def of(cls, value: Callable[[], Tensor]) -> "_Later":
        later = torch.empty(0).as_subclass(cls)
        later.value = cache(value)
        return later

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        def call() -> Any:
            ready_args, ready_kwargs = tree_map_only(cls, lambda later: later.value(), (args, kwargs or {}))
            return function(*ready_args, **ready_kwargs)

        return cls.of(call) if function is Tensor.__getitem__ else call()


@dataclass(eq=False)
class Row:
    part: str
    kwargs: Json
    branch: str
    kind: Hashable
    output: Tensor | None = None


class _Replay(Script):
    def __init__(self, source: Source, dtype: torch.dtype, given: Conditioning, seed: int) -> None:
        super().__init__(source, dtype, given.params, given.brief, seed)
        self.given, self._answers = given, iter(given.answers)

    def encode(self, name: str, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        dtype = args[0].dtype if name == "vae" else self.dtype
        return tree_map_only(Tensor, lambda one: one.to(dtype) if one.is_floating_point() else one, next(self._answers))


class _Preview(_Replay):
    """Runs the pipeline again with no model, as if each step gave `guess`. That unpacks and scales it for the VAE."""

    def latents(self, guess: Tensor, like: Tensor) -> Tensor:
        self._guess, self._like = guess, like
        self.perform()
        return self._guess

    def denoise(self, part: str, kwargs: Json, branch: str) -> Any:
        return (rows.join([self._like] * len(rows.split(kwargs, self.source.family)), kwargs),)

    def step(self, scheduler: Any, step: Any, *args: Any, **kwargs: Any) -> Any:
        return (self._guess,)

    def decode(self, latents: Tensor) -> None:
        self._guess = latents
        raise Cut


class Run(_Replay):
    def __init__(self, source: Source, dtype: torch.dtype, given: Conditioning, job: Job, pads: bool) -> None:
        super().__init__(source, dtype, given, job.seed)
        self.job, self.born, self.bar = job, time.monotonic(), Bar(self._count_step)
        self.rows: list[Row] = []  # what it has asked for and not yet used
        self._pads, self._steps, self._steps_in_pass = pads, 0, 0
        self._passes_left = source.family.passes(self.params)
        self._started = False
        self._fibre = greenlet(self.perform)

    @property
    def steps_left(self) -> int:
        return max(1, self._passes_left * self.bar.total - self._steps_in_pass)

    @property
    def steps(self) -> int:
        return self._steps + self.steps_left

    def advance(self) -> None:
        """Goes on until the pipeline needs the output of `rows`, or ends."""
        self.rows.clear()
        self._fibre.switch()
        if self._fibre.dead:
            self.job.finish()

    def stop(self) -> None:
        self._fibre.throw()
        del self.bar

    def note_start(self) -> None:
        if self.job.params.progress and not self._started:
            self.job.emit(Progress(0))
        self._started = True

    def denoise(self, part: str, kwargs: Json, branch: str) -> Any:
        family = self.source.family
        own = [
            Row(part, row, f"{branch}{i}", (part, self.job.params.lora, rows.kind(row, family, self._pads)))
            for i, row in enumerate(rows.split(kwargs, family))
        ]
        self.rows += own

        def output() -> Any:
            if own[0].output is None:
                getcurrent().parent.switch()
            self._last_output: Any = own[0].output
            return rows.join([row.output for row in own], kwargs)  # type: ignore[misc]

        return (_Later.of(output) if branch == "cond" else output(),)

    def step(self, scheduler: Any, step: Any, *args: Any, **kwargs: Any) -> Any:
        result = step(*args, **kwargs)
        total, wanted = self.bar.total, self.job.params.partial_images or 0
        if self._steps + 1 < total and any(
            self._steps + 1 == -(-total * i // (wanted + 1)) for i in range(1, wanted + 1)
        ):
            velocity, _, sample = args  # in flow matching, the clean image lies straight ahead
            guess = (sample - scheduler.sigmas[scheduler.step_index - 1] * velocity).to(sample.dtype)
            latents = _Preview(self.source, self.dtype, self.given, self.seed).latents(guess, self._last_output)
            self.job.emit(Latents(latents, self.params, partial=True))
        return result

    def _count_step(self) -> None:
        self._steps, self._steps_in_pass = self._steps + 1, self._steps_in_pass + 1
        if self.job.params.progress:
            left = self._passes_left * self.bar.total - self._steps_in_pass
            self.job.emit(Progress(self._steps / (self._steps + max(0, left))))

    def decode(self, latents: Tensor) -> None:
        self._passes_left, self._steps_in_pass = self._passes_left - 1, 0
        self.job.emit(Latents(latents, self.params))
        if not self._passes_left:
            self.job.emit(Usage(self.given.tokens, latents.numel() // rows.VALUES_PER_TOKEN))
            if self.given.rewritten:
                self.job.emit(Text(self.given.rewritten))
            raise Cut
