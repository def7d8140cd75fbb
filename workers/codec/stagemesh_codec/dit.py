"""The transformer of F5-TTS's kind that Qwen2.5-Omni and CosyVoice3 solve for a mel spectrogram.

Its times are known in advance, so all that depends only on them is worked out once.
"""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from stagemesh.nn.linear import linear, stored
from stagemesh.nn.placement import Placement
from stagemesh.nn.rotary import Turns, turn, unpaired
from stagemesh.nn.weights import Weights

Attend = Callable[[int, Tensor], Tensor]
"""From a block's index and its queries, keys and values [..., 3, heads, dim] to [..., heads * dim]."""


def _norm(x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], 1 + scale, shift, 1e-6)


def _embedded(weights: Weights, times: Tensor) -> Tensor:
    angles = 1000 * times[:, None] * torch.exp(torch.arange(128) * -(math.log(10000) / 127))
    x = torch.cat([angles.sin(), angles.cos()], 1)
    for layer in weights / 0, weights / 2:
        x = F.silu(F.linear(x, layer["weight"].cpu().float(), layer["bias"].cpu().float()))
    return x


class _Block:
    def __init__(self, weights: Weights, dim: int, times: Tensor, place: Placement) -> None:
        self.modulations = stored(weights, place, "attn_norm.linear", biased=True)(times).unflatten(1, (6, -1))

        def rows(kind: str) -> Tensor:
            """Only the first head is rotated."""
            query, key, value = (weights[f"attn.to_{name}.{kind}"] for name in "qkv")
            return torch.cat([unpaired(query[:dim], dim), query[dim:], unpaired(key[:dim], dim), key[dim:], value])

        self.qkv = linear(rows("weight"), rows("bias"), place)
        mlp = ("ff.ff.0", "ff.ff.3") if "ff.ff.0.bias" in weights else ("ff.ff.0.0", "ff.ff.2")
        self.out, self.up, self.down = (stored(weights, place, name, biased=True) for name in ("attn.to_out.0", *mlp))


class Dit:
    def __init__(self, weights: Weights, head_dim: int, times: Tensor, place: Placement) -> None:
        blocks, times = weights / "transformer_blocks", place(_embedded(weights / "time_embed.time_mlp", times))
        self._blocks = [_Block(blocks / i, head_dim, times, place) for i in range(blocks.count("attn.to_q.weight"))]
        self._final = stored(weights, place, "norm_out.linear", biased=True)(times).unflatten(1, (2, -1))
        self._out, self._dim = stored(weights, place, "proj_out", biased=True), head_dim

    def __call__(self, x: Tensor, time: int, turns: Turns, attend: Attend) -> Tensor:
        """From inputs [..., hidden] at the time with that index, to slopes [..., bands]."""
        for index, block in enumerate(self._blocks):
            shift, scale, gate, mlp_shift, mlp_scale, mlp_gate = block.modulations[time]
            qkv = block.qkv(_norm(x, shift, scale)).unflatten(-1, (3, -1, self._dim))
            qkv[..., :2, 0, :] = turn(qkv[..., :2, 0, :], turns)
            x = torch.addcmul(x, block.out(attend(index, qkv)), gate)
            x.addcmul_(block.down(F.gelu(block.up(_norm(x, mlp_shift, mlp_scale)), approximate="tanh")), mlp_gate)
        scale, shift = self._final[time]
        return self._out(_norm(x, shift, scale))
