"""Denoises over the cache that a thinker handed on. Requests and their guidance copies share each pass."""

import time
from dataclasses import dataclass, field
from typing import ClassVar

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor

from stagemesh.checkpoint import read_json
from stagemesh.memory import Claim
from stagemesh.messages import Brief, Chunk, Params, Primed, Progress, Text, Usage
from stagemesh.nn import placement
from stagemesh.nn.placement import DeviceOptions, Placement, Positive
from stagemesh.nn.unified.trunk import Memory, Trunk
from stagemesh.nn.weights import Weights
from stagemesh.stage import Context, Job, Stage
from stagemesh_diffusion import arguments, tuning
from stagemesh_diffusion.chunks import Latents, Midway
from stagemesh_diffusion.schedule import Waiting, next_batch
from stagemesh_diffusion.unified.recipes import BagelRecipe, HunyuanRecipe, Recipe, Start


class UnifiedOptions(DeviceOptions):
    slots: Positive = 8
    batch_tokens: Positive | None = None
    pipeline_parallel: Positive = 1
    defaults: Params = msgspec.field(default_factory=Params)
    limits: arguments.Limits = msgspec.field(default_factory=arguments.Limits)

    @property
    def own_devices(self) -> list[torch.device]:
        return self.share(self.pipeline_parallel, self.device)


@dataclass(eq=False)
class _Run:
    job: Job
    primed: Primed
    params: Params
    start: Start
    memories: list[Memory]
    latents: Tensor
    step: int = 0
    previews: list[Tensor] = field(default_factory=list)
    born: float = field(default_factory=time.monotonic)
    velocities: dict[int, Tensor] = field(default_factory=dict)  # of this step so far, by their memory's number

    @property
    def steps(self) -> int:
        return len(self.start.times) - 1

    @property
    def tokens(self) -> int:
        return (self.params.width or 0) * (self.params.height or 0) // 256


class UnifiedDenoise(Stage):
    RECIPE: ClassVar[type[Recipe]]
    saves = True

    def __init__(self, context: Context) -> None:
        options, path = context.options(UnifiedOptions), context.model_path()
        placement.budget(context)
        places = Placement.spread(options.own_devices, options.dtype, torch.bfloat16)
        with torch.inference_mode():
            weights = Weights.open(path / self.RECIPE.TRUNK.FILE, places[0].device)
            self._trunk: Trunk = self.RECIPE.TRUNK(path, weights, places)
        self._recipe = recipe = self.RECIPE(self._trunk, read_json(path / "generation_config.json"))
        own = (*recipe.parameters, "progress", "partial_images")
        self.description = arguments.describe("image", recipe.canvas, own, options.defaults, options.limits)
        self.slots, self._most_tokens = options.slots, options.batch_tokens or (2048 if places[0].is_cpu else 16384)
        self._share_cores = placement.thread_sharer(context.cores, options.threads)
        self._runs: dict[Job, _Run] = {}
        self._read: dict[Job, int] = {}  # tokens

    @classmethod
    def claim(cls, context: Context) -> Claim | None:
        options, path = context.options(UnifiedOptions), context.model_path() / cls.RECIPE.TRUNK.FILE
        return placement.claim_spread(context, options.own_devices, path, options.dtype, caches=False)

    def admit(self, job: Job) -> None:
        self._read[job] = 0

    def drop(self, job: Job) -> None:
        del self._read[job]
        self._runs.pop(job, None)
        tuning.give_back(self._trunk.place)

    def feed(self, job: Job, source: str, chunk: Chunk | None) -> None:
        if isinstance(chunk, Usage):
            self._read[job] += chunk.input_tokens
        elif isinstance(chunk, Primed):
            self._begin(job, chunk)
        elif chunk is None and job not in self._runs:
            raise ValueError("this `denoise` stage must read its model's `thinker`")

    def _begin(self, job: Job, primed: Primed) -> None:
        assert self.description.canvas
        params = self.description.canvas.fit(job.params, Brief("its words"))
        if primed.size and not (job.params.width or job.params.height):
            params = replace(params, width=primed.size[0], height=primed.size[1])
        start = self._recipe.start(primed, params, torch.Generator().set_state(primed.noise.clone()))
        segments = list(map(self._trunk.place.__call__, primed.segments))
        memories = [Memory(tuple(segments[i] for i in own), position) for own, position in primed.memories]
        run = self._runs[job] = _Run(job, replace(primed, segments=[]), params, start, memories, start.latents)
        if params.progress:
            job.emit(Progress(0))
        if isinstance(saved := job.state, Midway):
            run.previews = [*saved.previews]
            for _ in range(saved.steps):
                self._count_step(run, saved.results[0].clone(), None)

    def _needed(self, run: _Run) -> list[int]:
        """Copies that are the same are computed once."""
        count = self._recipe.branches(run.primed, run.params, run.start.times[run.step])
        return [run.primed.memories.index(one) for one in run.primed.memories[:count]]

    @torch.inference_mode()
    def step(self) -> bool:
        now, runs = time.monotonic(), [run for run in self._runs.values() if not run.job.ended]
        rows = [(run, i) for run in runs for i in dict.fromkeys(self._needed(run)) if i not in run.velocities]
        waiting = [Waiting(None, run.tokens, run.steps, run.steps - run.step, now - run.born) for run, _ in rows]
        if not (batch := [rows[i] for i in next_batch(waiting, self._most_tokens)]):
            return False
        self._share_cores()
        trunk, times = self._trunk, {run: run.start.times[run.step] for run, _ in batch}
        passages = [trunk.noisy(run.memories[i], run.latents, times[run], run.start.lead) for run, i in batch]
        for (run, i), states in zip(batch, trunk.run(passages)[1].split([len(p.image) for p in passages]), strict=True):
            run.velocities[i] = trunk.velocity(states, run.latents, times[run]).float().cpu()
        for run, at in times.items():
            if run.velocities.keys() >= set(needed := self._needed(run)):
                velocity = self._recipe.guide(run.primed, run.params, [run.velocities[i] for i in needed])
                later = run.latents - velocity * (at - run.start.times[run.step + 1])
                self._count_step(run, later, run.latents - at * velocity)
                run.job.state = Midway(run.step, results={0: later}, previews=[*run.previews])
        return True

    def _count_step(self, run: _Run, latents: Tensor, guess: Tensor | None) -> None:
        """`guess` is where the step points. On a resume there is none, and the previews come from the save."""
        job, wanted = run.job, run.params.partial_images or 0
        run.step, run.latents, run.velocities = run.step + 1, latents, {}
        due = sorted({-(-run.steps * i // (wanted + 1)) for i in range(1, wanted + 1)} - {run.steps})
        if run.step in due:
            run.previews += [] if guess is None else [guess]
            job.emit(Latents(run.previews[due.index(run.step)], run.params, partial=True))
        if run.params.progress:
            job.emit(Progress(run.step / run.steps))
        if run.step == run.steps:
            job.emit(Latents(latents, run.params))
            job.emit(Usage(self._read[job], run.tokens))
            if run.primed.rewritten:
                job.emit(Text(run.primed.rewritten))
            job.finish()


class BagelDenoise(UnifiedDenoise):
    RECIPE = BagelRecipe


class HunyuanDenoise(UnifiedDenoise):
    RECIPE = HunyuanRecipe
