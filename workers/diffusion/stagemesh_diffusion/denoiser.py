"""The transformers on one device, with their adapters and their step cache."""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import torch
from diffusers import CacheMixin
from diffusers.hooks import FirstBlockCacheConfig, apply_first_block_cache
from diffusers.hooks._helpers import TransformerBlockRegistry
from torch import Tensor

from stagemesh.errors import SetupError
from stagemesh.messages import Lora
from stagemesh.nn.placement import Placement, Positive
from stagemesh_diffusion import rows, tuning
from stagemesh_diffusion.arguments import Json
from stagemesh_diffusion.families import diffusers_class
from stagemesh_diffusion.lora import Adapters, Listed
from stagemesh_diffusion.source import TRANSFORMERS, Source


class DenoiseOptions(tuning.LinearOptions):
    slots: Positive = 32
    batch_tokens: Positive | None = None
    loras: Listed = {}  # noqa: RUF012
    step_cache: Annotated[float, msgspec.Meta(gt=0)] | None = None
    context_parallel: Positive = 1
    guidance_parallel: Literal[1, 2] = 1

    @property
    def team(self) -> list[torch.device]:
        """A device for each process."""
        return self.share(self.context_parallel * self.guidance_parallel, self.device)


class Batch(NamedTuple):
    part: str
    lora: Lora | None
    rows: Sequence[Json]
    memo: str = ""  # names the one row's place in the step cache; without one, the step is computed in full


class Denoiser:
    def __init__(self, source: Source, options: DenoiseOptions, place: Placement) -> None:
        self._family, self._place, self._run = source.family, place, tuning.Runner(options, place)
        self.models = {p: source.load(p, place.dtype, place.device) for p in TRANSFORMERS if p in source.parts}
        self._adapters = Adapters(diffusers_class(source.index["_class_name"]), self.models, options.loras)
        self._width = options.context_parallel
        self._memos: list[dict[str, Any]] = []
        for model in self.models.values():
            if options.step_cache:
                self._cache_steps(model, options.step_cache)
            tuning.tune(model, options, place)

    def _cache_steps(self, model: Any, threshold: float) -> None:
        """If the first block's output has changed by less than `threshold`, the other blocks' last work is reused."""
        if not self._family.caches_steps:
            raise SetupError(f"option `step_cache`: diffusers cannot cache the steps of {type(model).__name__}")
        apply_first_block_cache(model, FirstBlockCacheConfig(threshold))
        if hasattr(model, "noise_refiner"):  # Z-Image's blocks call their input `x`, which the cache does not expect
            TransformerBlockRegistry.get(type(model.layers[0]))._cached_parameter_indices = {"hidden_states": 0}
        registries = (module._diffusers_hook for module in model.modules() if hasattr(module, "_diffusers_hook"))
        self._memos.append(next(iter(next(registries).hooks.values())).state_manager._state_cache)

    def __call__(self, batch: Batch) -> list[Tensor]:
        model, kwargs = self.models[batch.part], rows.merge(batch.rows, self._family, self._width)
        self._adapters.use(batch.part, batch.lora)
        try:
            with CacheMixin.cache_context(model, batch.memo) if self._memos else nullcontext():
                return list(self._run(lambda: model(**tuning.moved(kwargs, self._place.device))[0]))
        finally:
            for memos in self._memos:
                memos.pop("", None)

    def forget(self, request: str) -> None:
        for memos in self._memos:
            for memo in [memo for memo in memos if memo.startswith(request)]:
                del memos[memo]
        tuning.give_back(self._place)

    def close(self) -> None: ...
