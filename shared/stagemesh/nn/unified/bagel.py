"""BAGEL: Qwen2 with a second set of weights for the tokens of latents. All of an image's tokens share one position."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from stagemesh.checkpoint import read_json
from stagemesh.nn.decoder import BIASES, HEAD_NORMS, Decoder
from stagemesh.nn.linear import Linear, stored
from stagemesh.nn.placement import Placement
from stagemesh.nn.rotary import Rotary
from stagemesh.nn.unified.trunk import Memory, Passage, Trunk, clock
from stagemesh.nn.weights import Weights

VAE_FILE, SCALE, SHIFT = "ae.safetensors", 0.3611, 0.1159
MARK, PIXELS = "_moe_gen", 16  # in the names of the drawing weights; and along the side of one token


def patches(image: Tensor, size: int) -> Tensor:
    """From [1, channels, height, width] to [rows, columns, values]."""
    return image[0].unfold(1, size, size).unfold(2, size, size).permute(1, 2, 3, 4, 0).flatten(2)


def unpatched(values: Tensor) -> Tensor:
    rows, columns, _ = values.shape
    return values.view(rows, columns, 2, 2, -1).permute(4, 0, 2, 1, 3).reshape(1, -1, 2 * rows, 2 * columns)


def grid(table: Tensor) -> Tensor:
    """Published configs understate these tables' sizes."""
    return table.view(math.isqrt(len(table)), -1, table.shape[1])


class Bagel(Trunk):
    FILE = "ema.safetensors"

    def __init__(self, path: Path, weights: Weights, places: Sequence[Placement]) -> None:
        super().__init__(path, weights, places)
        config, model, place = read_json(path / "llm_config.json"), weights / "language_model.model", self.place
        drawing = {name.replace(MARK, ""): partial(model.__getitem__, name) for name in model if MARK in name}
        self.reader, self.drawer = (
            Decoder(one, config, place, (*BIASES, *HEAD_NORMS), places) for one in (model, model.derive(drawing))
        )
        self.rotary = Rotary.of(config, self.reader.shape.head_dim, place)
        self.table, self.context_length = (
            model["embed_tokens.weight"].to(place.device),
            config["max_position_embeddings"],
        )
        self._clock = clock(weights / "time_embedder", F.silu, place)
        self._in, self._out = (stored(weights, place, name, biased=True) for name in ("vae2llm", "llm2vae"))
        self._grid = grid(place(weights["latent_pos_embed.pos_embed"]))
        self.most_pixels = len(self._grid) * PIXELS  # along a side

    def head(self, weights: Weights) -> Linear:
        return stored(weights, self.place, "language_model.lm_head")

    def shown(self, memory: Memory, lead: Tensor, image: Tensor) -> Passage:
        positions = torch.full((len(lead) + len(image), 3), float(memory.position))
        return Passage(memory, lead, image, positions, memory.position + 1, causal=False)

    def noisy(self, memory: Memory, latents: Tensor, time: float, lead: Sequence[int]) -> Passage:
        """`lead` is the marks of an image's start and end, whose order nothing can tell."""
        values = patches(self.place(latents), 2)
        x = (
            self._in(values.flatten(0, 1))
            + self._clock(time)
            + self._grid[: len(values), : values.shape[1]].flatten(0, 1)
        )
        return self.shown(memory, self.embed(lead), x)

    def velocity(self, states: Tensor, like: Tensor, time: float) -> Tensor:
        return unpatched(self._out(self.drawer.norm.apply(states)).view(like.shape[2] // 2, like.shape[3] // 2, -1))
