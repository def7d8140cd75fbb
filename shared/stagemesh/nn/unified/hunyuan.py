"""HunyuanImage-3.0: one mixture of experts for text and images, whose positions have a row and a column."""

from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from stagemesh.checkpoint import read_json
from stagemesh.errors import SetupError
from stagemesh.nn.autoencoder import SAME, activated, conv, norm
from stagemesh.nn.decoder import Decoder
from stagemesh.nn.layouts import from_hunyuan
from stagemesh.nn.linear import Linear, stored
from stagemesh.nn.placement import Placement
from stagemesh.nn.rotary import Rotary
from stagemesh.nn.unified.trunk import Memory, Passage, Trunk, clock
from stagemesh.nn.weights import Weights

PIXELS = 16  # along the side of one token


def sizes(base: int) -> list[tuple[int, int]]:
    """The widths and heights that it was trained on, in the order of their tokens."""
    step = base // 16
    wide = [(base + i * step, max(base - i * step, base // 2)) for i in range(16, 0, -1)]
    return [
        *wide,
        (base, base),
        *(size[::-1] for size in wide[::-1]),
        (768, 1024),
        (720, 1280),
        (1024, 768),
        (1280, 720),
    ]


def nearest(among: Sequence[tuple[int, int]], width: int, height: int) -> int:
    return min(range(len(among)), key=lambda i: abs(among[i][1] / among[i][0] - height / width))


def positions(start: int, count: int, images: Sequence[tuple[int, int, int]]) -> Tensor:
    """Of `count` tokens. Each image, given by its first token among them and its size, is centred on its stretch."""
    found = torch.arange(start, start + count)[:, None].repeat(1, 3)
    for first, height, width in images:
        cells, area = torch.cartesian_prod(torch.arange(height), torch.arange(width)), height * width
        found[first : first + area, :2] = cells + torch.tensor([area - height, area - width]) // 2 + start + first
    return found.float()


def _block(weights: Weights, time: Weights, place: Placement) -> Callable[[Tensor, float], Tensor]:
    first, last = (
        activated(weights / "in_layers.0", weights / "in_layers.2", place, 1e-5),
        conv(weights / "out_layers.3", place),
    )
    normed, embed = norm(weights / "out_layers.0", place, 1e-5), clock(time, F.gelu, place)
    modulate = stored(weights, place, "emb_layers.1", biased=True)
    skip = conv(weights / "skip_connection", place) if "skip_connection.bias" in weights else SAME

    def apply(x: Tensor, at: float) -> Tensor:
        scale, shift = modulate(F.silu(embed(at)))[:, :, None, None].chunk(2, 1)
        return last(F.silu(torch.addcmul(shift, normed(first(x)), 1 + scale))).add_(skip(x))

    return apply


class Hunyuan(Trunk):
    def __init__(self, path: Path, weights: Weights, places: Sequence[Placement]) -> None:
        super().__init__(path, weights, places)
        self.config, place = read_json(path / "config.json"), self.place
        if self.config.get("cfg_distilled") or self.config.get("use_meanflow"):
            raise SetupError(
                f"{path} is a distilled HunyuanImage, which is not supported; use HunyuanImage-3.0-Instruct"
            )
        model, config = from_hunyuan(weights / "model", self.config)
        self.reader = self.drawer = Decoder(model, config, place, places=places)
        dim = self.reader.shape.head_dim
        self.rotary = Rotary(
            1 / config["rope_theta"] ** (torch.arange(0, dim, 2) / dim), place, axes=[0, 1] * (dim // 4)
        )
        self.table, self.context_length = model["wte.weight"].to(place.device), config["max_position_embeddings"]
        self.base: int = self.config.get("image_base_size", 1024)
        self.sizes, self._clock = sizes(self.base), clock(weights / "timestep_emb", F.gelu, place)
        first, last = weights / "patch_embed.model", weights / "final_layer.model"
        self._in, self._up = conv(first / 0, place), _block(first / 1, weights / "time_embed", place)
        self._down = _block(last / 0, weights / "time_embed_2", place)
        self._out = activated(last / "1.0", last / "1.2", place, 1e-5)

    def head(self, weights: Weights) -> Linear:
        return stored(weights, self.place, "lm_head")

    def noisy(self, memory: Memory, latents: Tensor, time: float, lead: Sequence[int]) -> Passage:
        given = self.place(latents).contiguous(memory_format=torch.channels_last)
        x, first = self._up(self._in(given), 1000 * time)[0].flatten(1).T, len(lead) + 1
        where = positions(memory.position, first + len(x), [(first, latents.shape[2], latents.shape[3])])
        before = torch.cat([self.embed(lead), self._clock(1000 * time)])
        return Passage(memory, before, x, where, memory.position + len(where))

    def velocity(self, states: Tensor, like: Tensor, time: float) -> Tensor:
        return self._out(self._down(states.view(1, *like.shape[2:], -1).permute(0, 3, 1, 2), 1000 * time))
