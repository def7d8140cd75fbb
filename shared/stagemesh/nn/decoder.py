"""One decoder for the Llama and Qwen shapes, dense and mixture-of-experts. The caller owns the cache."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stagemesh.nn.linear import Linear, linear, stored
from stagemesh.nn.placement import Placement
from stagemesh.nn.rotary import Turns, turn
from stagemesh.nn.weights import Weights

Attend = Callable[[int, Tensor, Tensor, Tensor], Tensor]
"""From a layer's index and its queries, keys and values, each [tokens, heads, dim], to [tokens, heads * dim]."""

# A layer uses the optional parts that it finds. A caller names those that must be there.
HEAD_NORMS = ("self_attn.q_norm.weight", "self_attn.k_norm.weight")
BIASES = ("self_attn.q_proj.bias", "self_attn.k_proj.bias", "self_attn.v_proj.bias")
SCALES = ("self_attn_layer_scale.scale", "mlp_layer_scale.scale")
ROUTER, SHARED_EXPERT = "mlp.gate.weight", "mlp.shared_expert_gate.weight"

FEW_ROWS = 256


class Shape(NamedTuple):
    layers: int
    heads: int
    kv_heads: int
    head_dim: int


def _norm(weight: Tensor, eps: float, place: Placement) -> Linear:
    """RMS normalisation of the last dimension. `weight` may have a row for each head."""
    weight, size = place(weight), weight.shape[-1]
    if place.is_cpu and place.dtype == torch.float32:  # there `rms_norm` is twice as many operations as these
        scaled, floor = weight * size**0.5, torch.tensor(eps * size).sqrt()
        return lambda x: (x * scaled).div_(torch.linalg.vector_norm(x, 2, -1, True).hypot_(floor))
    if weight.ndim > 1:
        return lambda x: torch.rms_norm(x, (size,), None, eps).mul_(weight)
    return lambda x: torch.rms_norm(x, (size,), weight, eps)


def _gated(gate_up: Linear, down: Linear) -> Linear:
    def mlp(x: Tensor) -> Tensor:
        gate, up = gate_up(x).chunk(2, -1)
        return down(F.silu(gate).mul_(up))

    return mlp


def _dense(weights: Weights, place: Placement) -> Linear:
    return _gated(stored(weights, place, "gate_proj", "up_proj"), stored(weights, place, "down_proj"))


class Experts:
    def __init__(self, weights: Weights, config: Mapping[str, Any], place: Placement, fixed: bool) -> None:
        router = weights["gate.weight"]
        self._router, self._top_k = linear(router, None, place), config["num_experts_per_tok"]
        self._normalise = config["norm_topk_prob"]
        if "experts.gate_up_proj" in weights:  # as transformers holds them in memory
            gate_up, down = weights["experts.gate_up_proj"], weights["experts.down_proj"]
        else:
            each = [weights / "experts" / i for i in range(len(router))]
            gate_up = torch.stack([torch.cat([one["gate_proj.weight"], one["up_proj.weight"]]) for one in each])
            down = torch.stack([one["down_proj.weight"] for one in each])
        self._all = None
        if fixed:
            gate_up, down = place(gate_up), place(down).transpose(0, 1).contiguous().transpose(0, 1)
            self._all = gate_up.flatten(0, 1), down.transpose(0, 1).flatten(1)  # views of the same memory
        pairs = zip(gate_up, down, strict=True)
        self._experts = [_gated(linear(first, None, place), linear(second, None, place)) for first, second in pairs]
        self._shared = None
        if "shared_expert_gate.weight" in weights:
            self._shared = _dense(weights / "shared_expert", place), stored(weights, place, "shared_expert_gate")

    def __call__(self, x: Tensor) -> Tensor:
        weights, chosen = self._router(x).softmax(-1, dtype=torch.float32).topk(self._top_k)
        weights = (weights / weights.sum(-1, keepdim=True) if self._normalise else weights).to(x.dtype)
        if self._all and len(x) <= FEW_ROWS:
            # Every expert runs, and the unchosen get a weight of zero. That needs no word from the host, and with
            # few rows an accelerator's time goes on reading the weights, most of which a batch needs anyway.
            gate, up = F.linear(x, self._all[0]).view(len(x), len(self._experts), 2, -1).unbind(2)
            mix = x.new_zeros(len(x), len(self._experts)).scatter_(1, chosen, weights)
            out = F.linear((F.silu(gate) * up * mix[:, :, None]).flatten(1), self._all[1])
        else:
            chosen, order = chosen.flatten().sort(stable=True)
            rows = order // self._top_k
            counts = torch.bincount(chosen, minlength=len(self._experts)).tolist()
            used = [expert for expert, count in zip(self._experts, counts, strict=True) if count]
            groups = x.index_select(0, rows).split_with_sizes([count for count in counts if count])
            outputs = torch.cat([expert(group) for expert, group in zip(used, groups, strict=True)])
            out = torch.zeros_like(x).index_add_(0, rows, outputs.mul_(weights.view(-1, 1).index_select(0, order)))
        return out.addcmul_(self._shared[0](x), self._shared[1](x).sigmoid()) if self._shared else out


class Layer:
    def __init__(
        self, weights: Weights, config: Mapping[str, Any], shape: Shape, place: Placement, fixed: bool
    ) -> None:
        attention, mlp, self._shape, eps = weights / "self_attn", weights / "mlp", shape, config["rms_norm_eps"]
        self._attention_norm = _norm(weights["input_layernorm.weight"], eps, place)
        self._mlp_norm = _norm(weights["post_attention_layernorm.weight"], eps, place)
        self._qkv = stored(attention, place, "q_proj", "k_proj", "v_proj")
        self._out = stored(attention, place, "o_proj")
        self._mlp = Experts(mlp, config, place, fixed) if ROUTER in weights else _dense(mlp, place)
        self._scales = [place(weights[name]) for name in SCALES if name in weights]
        self._head_norm = None
        if HEAD_NORMS[0] in weights:
            query, key = (weights[name] for name in HEAD_NORMS)
            self._head_norm = _norm(torch.stack([query] * shape.heads + [key] * shape.kv_heads), eps, place)

    def _add(self, update: Tensor, x: Tensor, which: int) -> Tensor:
        return torch.addcmul(x, update, self._scales[which]) if self._scales else update.add_(x)

    def __call__(self, x: Tensor, index: int, turns: Turns, attend: Attend) -> Tensor:
        _, heads, kv_heads, dim = self._shape
        qkv = self._qkv(self._attention_norm(x)).view(x.shape[0], -1, dim)
        qk, value = qkv.split_with_sizes((heads + kv_heads, kv_heads), 1)
        if self._head_norm:
            qk = self._head_norm(qk)
        query, key = turn(qk, turns).split_with_sizes((heads, kv_heads), 1)
        x = self._add(self._out(attend(index, query, key, value)), x, 0)
        return self._add(self._mlp(self._mlp_norm(x)), x, 1)


class Decoder:
    def __init__(
        self,
        weights: Weights,
        config: Mapping[str, Any],
        place: Placement,
        parts: Sequence[str] = (),
        fixed: bool = False,
    ) -> None:
        """With `fixed`, and always on an accelerator, a step of few rows never waits for the host."""
        heads, count = config["num_attention_heads"], config["num_hidden_layers"]
        dim = config.get("head_dim") or config["hidden_size"] // heads
        self.shape = Shape(count, heads, config["num_key_value_heads"], dim)
        weights.require(f"layers.{index}.{part}" for index in range(count) for part in parts)
        self._norm = _norm(weights["norm.weight"], config["rms_norm_eps"], place)
        self._layers = [
            Layer(weights / "layers" / index, config, self.shape, place, fixed or not place.is_cpu)
            for index in range(count)
        ]

    def __call__(
        self, x: Tensor, turns: Turns, attend: Attend, after: Callable[[int, Tensor], None] | None = None
    ) -> Tensor:
        """From embeddings [tokens, hidden] to the final states. `after` sees each layer's output, and may change it."""
        for index, layer in enumerate(self._layers):
            x = layer(x, index, turns, attend)
            if after:
                after(index, x)
        return self._norm(x)
