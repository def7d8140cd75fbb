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


def unpaired(rows: Tensor, dim: int) -> Tensor:
    """For heads whose neighbouring pairs are turned together. With their rows in this order, `turn` does the same."""
    return torch.unflatten(rows, 0, (-1, dim // 2, 2)).transpose(1, 2).flatten(0, 2)


class Rotary:
    def __init__(self, frequencies: Tensor, place: Placement, scale: float = 1, axes: list[int] | None = None) -> None:
        """`axes` says, for each frequency, whether it follows time (0), height (1) or width (2)."""
        self._frequencies, self._dtype = frequencies.to(place.device, torch.float32).repeat(2), place.dtype
        self._scale, self._rounding = scale, place.dtype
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
        rotary = cls(1 / rope["rope_theta"] ** (torch.arange(0, dim, 2) / dim), place, axes=axes)
        rotary._rounding = rope.get("rope_rounding", place.dtype)  # some makers keep their table in fewer bits
        return rotary

    def __call__(self, positions: Tensor) -> Turns:
        """From positions [tokens] or [tokens, 3]."""
        along = positions[:, None] if positions.ndim == 1 else positions.index_select(1, self._axes)
        angles = (along * self._frequencies)[:, None]
        cos, sin = angles.cos() * self._scale, angles.sin() * self._sign
        return cos.to(self._rounding).to(self._dtype), sin.to(self._rounding).to(self._dtype)
