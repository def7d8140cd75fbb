"""The second stage: one transformer call a step, shared by as many requests and guidance branches as fit."""

import time
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor
from torch.utils._pytree import tree_map

from stagemesh import memory
from stagemesh.errors import EngineDead
from stagemesh.graph import Description
from stagemesh.messages import Chunk, Params
from stagemesh.nn.placement import budget, find_dtype
from stagemesh.stage import Context, Example, Job, Stage
from stagemesh_diffusion import arguments, rows, team, tuning
from stagemesh_diffusion.chunks import Conditioning
from stagemesh_diffusion.denoiser import Batch, DenoiseOptions, Denoiser
from stagemesh_diffusion.run import Row, Run
from stagemesh_diffusion.schedule import Waiting, next_batch
from stagemesh_diffusion.script import Script
from stagemesh_diffusion.source import TRANSFORMERS, Source


class _Rehearsal(Script):
    """Makes up the encoders' answers, for a warm-up."""

    def record(self) -> Conditioning:
        self._result = Conditioning(self.params, self.brief, [])
        self.perform()
        return self._result

    def encode(self, name: str, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        if name == "vae":
            shapes = tuple(self.source.outlines["vae"].encode(args[0].float().to("meta")).latent_dist.parameters.shape)
        else:
            shapes = self.source.family.blank()[name]
        noise = torch.Generator().manual_seed(0)
        answer = tree_map(
            lambda s: s and torch.rand(s, generator=noise), shapes, is_leaf=lambda s: isinstance(s, tuple)
        )
        self._result.answers.append(answer)
        return answer


class DenoiseStage(Stage):
    saves = True

    def __init__(self, context: Context) -> None:
        options = self._options = context.options(DenoiseOptions)
        budget(context)
        self._source = source = Source.of(context, TRANSFORMERS)
        devices = options.team
        self._denoiser: Denoiser | team.Team
        if len(devices) > 1:
            torch.set_grad_enabled(False)
            self._denoiser = team.Team(context, source, options)
        else:
            place = tuning.placement(options, devices[0])
            self._denoiser = Denoiser(source, options, place)
            tuning.share_cores(context, options, place, *self._denoiser.models.values())
        self._dtype, on_cpu = find_dtype(devices[0], options.dtype, torch.bfloat16), devices[0].type == "cpu"
        # Past these a device is fully used, and a larger batch only makes each step longer.
        self._most_tokens = (options.batch_tokens or (2048 if on_cpu else 16384)) * options.guidance_parallel
        self._runs: dict[Job, Run] = {}
        own = ("lora", "progress", *(("partial_images",) if source.family.output == "image" else ()))
        self.description = Description(
            arguments.TASKS[source.family.output], parameters=own, loras=tuple(options.loras)
        )
        self.slots = options.slots

    @classmethod
    def claim(cls, context: Context) -> memory.Claim | None:
        options = context.options(DenoiseOptions)
        devices = options.team
        found = tuning.claim(context, replace(options, device=str(devices[0]), devices=None), TRANSFORMERS, 2)
        return found and found._replace(devices=[device.index or 0 for device in devices])

    def example(self) -> Example:
        canvas = self._source.family.full_canvas()
        brief, given = arguments.sample_brief(canvas), arguments.least(canvas)
        if self._options.compile:  # for the size that most requests will have
            given = replace(given, width=canvas.defaults.width, height=canvas.defaults.height, num_frames=None)
        rehearsal = _Rehearsal(self._source, self._dtype, canvas.fit(given, brief), brief, 0)
        return Example(self.description.tasks[0], [rehearsal.record()], Params())

    def admit(self, job: Job) -> None: ...

    def feed(self, job: Job, source: str, chunk: Chunk | None) -> None:
        if isinstance(chunk, Conditioning):
            pads = not self._options.attention  # most other backends take no mask
            self._runs[job] = Run(self._source, self._dtype, chunk, job, pads)
            self._runs[job].advance()
        elif chunk is None and job not in self._runs:
            raise ValueError("a `denoise` stage must read an `encode` stage")

    def step(self) -> bool:
        now, pending = time.monotonic(), [(run, row) for run in self._runs.values() for row in run.rows]
        pending = [(run, row) for run, row in pending if row.output is None and not run.job.ended]
        waiting = [self._waiting(run, row, now) for run, row in pending]
        if not (batch := [pending[i] for i in next_batch(waiting, self._most_tokens, self._options.guidance_parallel)]):
            return False
        for run, _ in batch:
            run.note_start()
        self._compute(batch)
        for run in dict.fromkeys(run for run, _ in batch):
            if not run.job.ended and all(row.output is not None for row in run.rows):
                with run.job.guard():
                    run.advance()
        return True

    def _waiting(self, run: Run, row: Row, now: float) -> Waiting:
        tokens = rows.tokens(row.kwargs)
        # Whether a step is skipped is decided for a whole batch, so with a step cache each branch goes alone.
        kind = row if self._options.step_cache else row.kind
        return Waiting(kind, tokens, run.steps * len(run.rows), run.steps_left * len(run.rows), now - run.born)

    def _compute(self, batch: list[tuple[Run, Row]]) -> None:
        """A batch that fails is tried again in halves, so that only the request at fault fails."""
        run, row = batch[0]
        memo = "" if run.params.quality == "lossless" else f"{run.job.id}/{row.branch}"
        try:
            outputs: list[Tensor] = self._denoiser(
                Batch(row.part, run.job.params.lora, [r.kwargs for _, r in batch], memo)
            )
        except EngineDead:
            raise
        except Exception as error:
            if len(batch) == 1:
                return run.job.fail(error)
            if isinstance(error, tuning.OutOfMemory):
                self._most_tokens = min(self._most_tokens, len(batch) // 2 * rows.tokens(row.kwargs))
        else:
            for (_, row), output in zip(batch, outputs, strict=True):
                row.output = output
            return None
        for half in (batch[: len(batch) // 2], batch[len(batch) // 2 :]):
            if alive := [(run, row) for run, row in half if not run.job.ended]:
                self._compute(alive)
        return None

    def drop(self, job: Job) -> None:
        if run := self._runs.pop(job, None):
            run.stop()
            self._denoiser.forget(job.id)

    def close(self) -> None:
        self._denoiser.close()
