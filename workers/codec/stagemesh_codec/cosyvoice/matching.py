"""CosyVoice3's flow matching, from speech tokens to a mel spectrogram of two frames for each.

A frame attends to its own block and to all before it, and the noise is the same for every request. So what each
evaluation needs of earlier blocks can be kept, and that of a cloned recording serves all who use that voice.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import accumulate, pairwise
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stagemesh.messages import Speaker
from stagemesh.nn.linear import linear, stored
from stagemesh.nn.placement import Placement
from stagemesh.nn.rotary import Rotary
from stagemesh.nn.weights import Weights
from stagemesh_codec.dit import Dit

STEPS, NOISE_FRAMES = 10, 15000  # the makers'


@dataclass(frozen=True)
class Past:
    """Never changed, so it can be shared."""

    tokens: int = 0
    kept: list[Tensor] = field(default_factory=list)  # in the order in which a solve asks for them


@dataclass
class Window:
    speaker: Speaker
    tokens: list[int]  # from the recording's first
    past: Past
    end: int
    keeps: bool  # whether `past` is to be replaced with one that reaches `end`
    blockwise: bool = True  # if not, each frame sees the whole


class Matching:
    def __init__(self, weights: Weights, config: Mapping[str, Any], place: Placement) -> None:
        dit, own, self._place = weights / "decoder.estimator", config["flow"]["decoder"], place
        self.block: int = config["chunk_size"]
        self._guidance = own["cfm_params"]["content"]["inference_cfg_rate"]
        grid = 1 - torch.cos(torch.linspace(0, 1, STEPS + 1) * 0.5 * torch.pi)
        self._steps, self._dit = grid.diff().tolist(), Dit(dit, own["estimator"]["dim_head"], grid[:-1], place)
        self._rotary, self._table = (
            Rotary(dit["rotary_embed.inv_freq"], place),
            place(weights["input_embedding.weight"]),
        )
        self._speaker, bands = stored(weights, place, "spk_embed_affine_layer", biased=True), self._table.shape[1]
        self._noise = place(torch.randn(bands, NOISE_FRAMES, generator=torch.Generator().manual_seed(0)).T)

        def conv(layer: Weights) -> tuple[Tensor, Tensor]:
            return place(layer["weight"]), place(layer["bias"])

        self._ahead, self._behind = (conv(weights / f"pre_lookahead_layer.conv{i}") for i in (1, 2))
        self._positions = [conv(dit / f"input_embed.conv_pos_embed.conv{i}.0") for i in (1, 2)]
        for i, (weight, bias) in enumerate(self._positions):
            self._positions[i] = weight[:, :, None].contiguous(memory_format=torch.channels_last), bias
        weight, self._bias = conv(dit / "input_embed.proj")
        self._in, self._given = (linear(part.contiguous(), None, place) for part in weight.split([bands, 3 * bands], 1))
        self.lookahead = self._ahead[0].shape[2] - 1
        inner = own["estimator"]["heads"] * own["estimator"]["dim_head"]
        # Two frames, with and without guidance, of keys and values.
        self.token_bytes: int = 8 * STEPS * own["estimator"]["depth"] * inner * place.dtype.itemsize

    def _condition(self, window: Window) -> Tensor:
        """[frames, hidden]: what the recording, the tokens and the voice add to the guided input."""
        place, start, reach = self._place, window.past.tokens, self._behind[0].shape[2] - 1
        first = max(0, start - reach)
        x = place.rows(self._table, window.tokens[first : window.end + self.lookahead]).T
        x = F.pad(x, (0, window.end + self.lookahead - first - x.shape[1]))
        y = F.conv1d(F.pad(F.leaky_relu(F.conv1d(x, *self._ahead)), (reach, 0)), *self._behind)
        tokens = (y + x[:, : y.shape[1]]).T[start - first :].repeat_interleave(2, 0)
        heard = place(torch.tensor(window.speaker.mel[2 * start : 2 * window.end]))
        voice = self._speaker(F.normalize(place(torch.tensor(window.speaker.vector))[None])).expand_as(tokens)
        return self._given(torch.cat([F.pad(heard, (0, 0, 0, len(tokens) - len(heard))), tokens, voice], 1))

    def _mask(self, window: Window) -> Tensor | None:
        if not window.blockwise or window.end - window.past.tokens <= self.block:
            return None
        blocks = torch.arange(2 * window.end, device=self._place.device) // (2 * self.block)
        return self._place(torch.where(blocks[2 * window.past.tokens :, None] >= blocks, 0, -torch.inf))

    def __call__(self, windows: list[Window]) -> list[Tensor]:
        """Each window's mel [frames, bands], by Euler's method."""
        spans = [range(2 * window.past.tokens, 2 * window.end) for window in windows]
        positions = self._place.indices([at for span in spans for at in span])
        rows = [slice(*ends) for ends in pairwise(accumulate(map(len, spans), initial=0))]
        turns, masks = self._rotary(positions), list(map(self._mask, windows))
        guided = torch.cat(list(map(self._condition, windows)))
        condition = torch.stack([guided, torch.zeros_like(guided)]) + self._bias
        pasts = [iter(window.past.kept) for window in windows]
        kept: list[list[Tensor]] = [[] for _ in windows]

        def attend(_: int, qkv: Tensor) -> Tensor:
            """`qkv` is [2 for guidance, frames, 3, heads, dim]."""
            heard = []
            for i, own in enumerate(qkv[:, some].permute(2, 0, 3, 1, 4) for some in rows):
                kv = torch.cat([next(pasts[i]), own[1:]], 3) if windows[i].past.tokens else own[1:].contiguous()
                kept[i] += [kv] * windows[i].keeps
                heard.append(F.scaled_dot_product_attention(own[0], kv[0], kv[1], masks[i]).transpose(1, 2))
            return torch.cat(heard, 1).flatten(2)

        def placed(i: int, x: Tensor) -> Tensor:
            for weight, bias in self._positions:
                reach = weight.shape[3] - 1
                x = torch.cat([next(pasts[i]), x], 1) if windows[i].past.tokens else F.pad(x, (0, 0, reach, 0))
                kept[i] += [x[:, -reach:].clone()] * windows[i].keeps
                x = F.conv2d(x[:, None].permute(0, 3, 1, 2), weight, bias, groups=len(weight) // weight.shape[1])
                x = F.mish(x[:, :, 0].transpose(1, 2))
            return x

        mel = self._noise[positions % NOISE_FRAMES]
        for time, step in enumerate(self._steps):
            x = self._in(mel) + condition
            x += torch.cat([placed(i, x[:, some]) for i, some in enumerate(rows)], 1)
            guided, free = self._dit(x, time, turns, attend)
            mel = mel + step * ((1 + self._guidance) * guided - self._guidance * free)
        for window, own in zip(windows, kept, strict=True):
            window.past = Past(window.end, own) if window.keeps else Past()
        return [mel[some] for some in rows]
