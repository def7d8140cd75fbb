"""One request at the denoiser: its pipeline, in a greenlet that pauses whenever it needs the transformer's output."""

import copy
import time
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from diffusers.schedulers.scheduling_utils import SchedulerOutput
from greenlet import getcurrent, greenlet
from msgspec.structs import replace
from torch import Tensor
from torch.utils._pytree import tree_map_only

from stagemesh.messages import Progress, Text, Usage
from stagemesh.stage import Job
from stagemesh_diffusion import rows
from stagemesh_diffusion.arguments import Json
from stagemesh_diffusion.chunks import Conditioning, Latents, Midway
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


def _memory(scheduler: Any) -> Json:
    def like_latents(value: Any) -> bool:
        return (
            any(map(like_latents, value)) if isinstance(value, list) else isinstance(value, Tensor) and value.ndim > 2
        )

    return {
        name: copy.copy(one) if isinstance(one, list) else one
        for name, one in vars(scheduler).items()
        if like_latents(one)
    }


class Run(_Replay):
    """On a resume the pipeline starts over with no model, so that it counts its steps and draws its noise as before."""

    def __init__(self, source: Source, dtype: torch.dtype, given: Conditioning, job: Job, pads: bool) -> None:
        super().__init__(source, dtype, given, job.seed)
        self.job, self.born, self.bar = job, time.monotonic(), Bar(self._count_step)
        self.rows: list[Row] = []  # what it has asked for and not yet used
        self._pads, self._steps, self._steps_in_pass = pads, 0, 0
        self._passes_left = source.family.passes(self.params)
        self._started = False
        self._resumed = job.state if isinstance(job.state, Midway) else Midway()
        self._stand_in_outputs = iter(self._resumed.outputs)
        self._so_far = Midway()  # its `results` lack the last step's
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
        if self._so_far.steps < self._resumed.steps:
            self.note_start()
            shapes = [next(self._stand_in_outputs) for _ in rows.split(kwargs, family)]
            return (self._join([torch.ones(shape, dtype=getattr(torch, kind)) for shape, kind in shapes], kwargs),)
        own = [
            Row(part, row, f"{branch}{i}", (part, self.job.params.lora, rows.kind(row, family, self._pads)))
            for i, row in enumerate(rows.split(kwargs, family))
        ]
        self.rows += own

        def output() -> Any:
            if own[0].output is None:
                getcurrent().parent.switch()
            return self._join([row.output for row in own], kwargs)

        return (_Later.of(output) if branch == "cond" else output(),)

    def _join(self, outputs: list[Any], kwargs: Json) -> Any:
        self._last_output: Tensor = outputs[0]
        self._so_far.outputs += [(list(one.shape), str(one.dtype).removeprefix("torch.")) for one in outputs]
        return rows.join(outputs, kwargs)

    def step(self, scheduler: Any, step: Any, *args: Any, **kwargs: Any) -> Any:
        so_far, resumed, result = self._so_far, self._resumed, step(*args, **kwargs)[0]
        so_far.steps += 1
        if so_far.steps in resumed.results:
            result = resumed.results[so_far.steps].to(result.dtype, copy=True)
        if so_far.steps == resumed.steps:
            vars(scheduler).update({name: copy.copy(one) for name, one in resumed.scheduler.items()})
        if args[1] == scheduler.timesteps[-1]:  # later passes, and later levels of a pyramid, start from this
            so_far.results[so_far.steps] = result
        self._preview(scheduler, *args[:3])
        if so_far.steps > resumed.steps:
            self.job.state = replace(
                so_far, outputs=[*so_far.outputs], previews=[*so_far.previews],
                results=so_far.results | {so_far.steps: result}, scheduler=_memory(scheduler),
            )  # fmt: skip
        return SchedulerOutput(result)

    def _preview(self, scheduler: Any, velocity: Tensor, _: Any, sample: Tensor) -> None:
        total, wanted, shown = self.bar.total, self.job.params.partial_images or 0, self._so_far.previews
        due = (-(-total * i // (wanted + 1)) for i in range(1, wanted + 1))
        if self._steps + 1 >= total or self._steps + 1 not in due:
            return
        if len(shown) < len(self._resumed.previews):
            shown.append(self._resumed.previews[len(shown)])
        else:  # in flow matching, the clean image lies straight ahead
            guess = (sample - scheduler.sigmas[scheduler.step_index - 1] * velocity).to(sample.dtype)
            shown.append(_Preview(self.source, self.dtype, self.given, self.seed).latents(guess, self._last_output))
        self.job.emit(Latents(shown[-1], self.params, partial=True))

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
