"""Rotary positions, plain and in three dimensions."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from stagemesh.errors import SetupError
from stagemesh.nn.placement import Placement

Turns = tuple[Tensor, Tensor]  # cosines and signed sines, each [tokens, 1, dim]


def turn(x: Tensor, turns: Turns) -> Tensor:
    return x.roll(x.shape[-1] // 2, -1).mul_(turns[1]).addcmul_(x, turns[0])


class Rotary:
    def __init__(self, frequencies: Tensor, place: Placement, scale: float = 1, axes: list[int] | None = None) -> None:
        """`axes` says, for each frequency, whether it follows time (0), height (1) or width (2)."""
        self._frequencies, self._dtype = frequencies.to(place.device, torch.float32).repeat(2), place.dtype
        self._scale = scale
        self._sign = torch.tensor([-scale, scale], device=place.device).repeat_interleave(len(frequencies))
        self._axes = torch.tensor(2 * (axes or [0] * len(frequencies)), device=place.device)

    @classmethod
    def of(cls, config: Mapping[str, Any], dim: int, place: Placement) -> "Rotary":
        """From a config as either major version of transformers writes it."""
        rope = {**config, **(config.get("rope_parameters") or config.get("rope_scaling") or {})}
        if rope.get("rope_type", "default") not in ("default", "mrope"):
            raise SetupError(f"this model cannot use the rope type {rope['rope_type']!r}")
        sections = rope.get("mrope_section", [dim // 2])
        axes = [axis for axis, count in enumerate(sections) for _ in range(count)]
        if rope.get("interleaved") or rope.get("mrope_interleaved"):
            axes = [i % 3 if i < 3 * sections[i % 3] else 0 for i in range(dim // 2)]
        return cls(1 / rope["rope_theta"] ** (torch.arange(0, dim, 2) / dim), place, axes=axes)

    def __call__(self, positions: Tensor) -> Turns:
        """From positions [tokens] or [tokens, 3]."""
        along = positions[:, None] if positions.ndim == 1 else positions.index_select(1, self._axes)
        angles = (along * self._frequencies)[:, None]
        return (angles.cos() * self._scale).to(self._dtype), (angles.sin() * self._sign).to(self._dtype)
