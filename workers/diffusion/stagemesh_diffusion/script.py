"""Runs a diffusers pipeline, unchanged, with stand-ins for its models.

Every stage runs the same script. `encode` answers the calls to the encoders for real, notes the answers, and stops at
the first call to the transformer. `denoise` gives those answers back, batches the transformer's calls with other
requests', and stops at the call to the VAE's decoder, whose argument goes to `decode`. So the noise, the schedule and
the guidance are diffusers' own. The script runs on the CPU, and a waiting request holds nothing on an accelerator.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial, wraps
from types import SimpleNamespace
from typing import Any

import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from torch import Tensor

from stagemesh.messages import Brief, Params
from stagemesh_diffusion import arguments
from stagemesh_diffusion.arguments import Json
from stagemesh_diffusion.families import diffusers_class
from stagemesh_diffusion.source import TRANSFORMERS, Source

CPU = torch.device("cpu")


class Cut(Exception):
    """Ends a script where this stage's part in it ends."""


class Bar:
    """Takes the place of a pipeline's progress bar, which is how any pipeline tells of its steps."""

    def __init__(self, on_step: Any = lambda: None) -> None:
        self.total, self._on_step = 0, on_step

    def __call__(self, iterable: Any = None, total: int | None = None) -> "Bar":
        self._steps = [] if iterable is None else list(iterable)
        self.total = total or len(self._steps)
        return self

    def __iter__(self) -> Iterator[Any]:
        for step in self._steps:
            yield step
            self.update()

    def __enter__(self) -> "Bar":
        return self

    def __exit__(self, *_: object) -> None: ...

    def update(self, *_: object) -> None:
        self._on_step()


class _StandIn:
    """Has a model's config and sizes, and none of its weights."""

    device = CPU

    def __init__(self, outline: Any, dtype: torch.dtype, **methods: Any) -> None:
        self.__dict__.update(methods, _outline=outline, dtype=dtype, modules=tuple, branch="")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._outline, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        names = list(arguments.takes(type(self._outline).forward))[1:]
        return self.call(dict(zip(names, args, strict=False)) | kwargs, self.branch)

    @contextmanager
    def cache_context(self, branch: str, **_: Any) -> Iterator[None]:
        self.branch = branch
        yield


@cache
def _detached(name: str) -> Any:
    """The pipeline, less its searches through every module for a device and for hooks."""
    return type(name, (diffusers_class(name),), {"_execution_device": CPU, "maybe_free_model_hooks": lambda _: None})


class Script:
    """One request's run. A subclass says what the stand-ins do."""

    def __init__(self, source: Source, dtype: torch.dtype, params: Params, brief: Brief, seed: int) -> None:
        self.source, self.dtype, self.params, self.brief, self.seed = source, dtype, params, brief, seed
        self.bar = Bar()

    def encode(self, name: str, method: Any, /, *args: Any, **kwargs: Any) -> Any:
        """A call to one of the family's `encoders`, or if `name` is "vae", for the moments of an image's latents."""
        raise NotImplementedError

    def denoise(self, part: str, kwargs: Json, branch: str) -> Any:
        raise Cut

    def step(self, scheduler: Any, step: Any, *args: Any, **kwargs: Any) -> Any:
        return step(*args, **kwargs)

    def decode(self, latents: Tensor) -> None:
        raise Cut

    def perform(self, **components: Any) -> None:
        family, brief = self.source.family, self.brief
        kind = _detached((family.masked if brief.mask else family.edit if brief.images else family.plain) or "")
        call = arguments.build(self.params, brief, self.seed, family.redraws or (bool(brief.mask) and not brief.video))
        family.adjust(call, self.params, brief)
        given: Json = self.source.index | dict.fromkeys(self.source.parts) | self._stand_ins() | components
        if self.params.boundary_ratio is not None:
            given["boundary_ratio"] = self.params.boundary_ratio
        wanted = [name for name in arguments.takes(kind.__init__) if name in given]
        pipeline = kind(**{name: None if isinstance(given[name], list) else given[name] for name in wanted})
        pipeline.progress_bar = self.bar
        for name in family.encoders:
            setattr(pipeline, name, partial(self.encode, name, getattr(pipeline, name, None)))
        try:
            with suppress(Cut):
                pipeline(**arguments.conform(kind, call))
        finally:  # these refer to each other, and would keep large tensors until a full collection
            vars(pipeline).clear()
            del given["scheduler"].step

    def _stand_ins(self) -> Json:
        source, scheduler = self.source, copy.deepcopy(self.source.scheduler)
        if self.params.flow_shift:
            scheduler = scheduler.from_config(
                scheduler.config, **{str(arguments.shift_key(scheduler)): self.params.flow_shift}
            )
        scheduler.step = wraps(scheduler.step)(partial(self.step, scheduler, scheduler.step))

        def encode(pixels: Tensor) -> Any:
            return SimpleNamespace(latent_dist=DiagonalGaussianDistribution(self.encode("vae", None, pixels)))

        def decode(latents: Tensor, **_: Any) -> tuple[Tensor]:
            self.decode(latents)
            return (torch.empty(0),)

        parts = {"scheduler": scheduler}
        for part, outline in source.outlines.items():
            dtype = torch.float32 if part == "vae" and source.family.exact_vae else self.dtype
            own = (
                {"call": partial(self.denoise, part)} if part in TRANSFORMERS else {"encode": encode, "decode": decode}
            )
            parts[part] = _StandIn(outline, dtype, **own)
        return parts
