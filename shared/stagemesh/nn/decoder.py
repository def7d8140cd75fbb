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


class Shape(NamedTuple):
    layers: int
    heads: int
    kv_heads: int
    head_dim: int


class Norm:
    """RMS normalisation of the last dimension. `weight` may have a row for each head."""

    def __init__(self, weight: Tensor, eps: float, place: Placement) -> None:
        self.weight = weight = place(weight)
        self.eps, size = eps, weight.shape[-1]
        self.apply: Linear
        if place.is_cpu and place.dtype == torch.float32:  # there `rms_norm` is twice as many operations as these
            scaled, floor = weight * size**0.5, torch.tensor(eps * size).sqrt()
            self.apply = lambda x: (x * scaled).div_(torch.linalg.vector_norm(x, 2, -1, True).hypot_(floor))
        elif weight.ndim > 1:
            self.apply = lambda x: torch.rms_norm(x, (size,), None, eps).mul_(weight)
        else:
            self.apply = lambda x: torch.rms_norm(x, (size,), weight, eps)


class Ops:
    """A model's work in plain torch. `kernels.Fused` does the same in few launches."""

    def normed(self, x: Tensor, norm: Norm, layer: Linear, gated: bool = False) -> Tensor:
        out = layer(norm.apply(x))
        return self.gate(out) if gated else out

    def added(self, x: Tensor, layer: Linear, given: Tensor, scale: Tensor | None = None) -> Tensor:
        """`x` plus the layer's output for `given`. It may use up `x`."""
        return layer(given).add_(x) if scale is None else torch.addcmul(x, layer(given), scale)

    def turn(self, qk: Tensor, norm: Norm | None, turns: Turns) -> Tensor:
        return turn(norm.apply(qk) if norm else qk, turns)

    def gate(self, gate_up: Tensor) -> Tensor:
        gate, up = gate_up.chunk(2, -1)
        return F.silu(gate).mul_(up)

    def mix(self, experts: "Experts", x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        """The weighted sum of each token's experts. `chosen` and `weights` are [tokens, top_k]."""
        ranked, order = chosen.flatten().sort(stable=True)
        rows = order // chosen.shape[1]
        counts = torch.bincount(ranked, minlength=len(experts.each)).tolist()
        used = [expert for expert, count in zip(experts.each, counts, strict=True) if count]
        groups = x.index_select(0, rows).split_with_sizes([count for count in counts if count])
        outputs = torch.cat([expert.apply(group, self) for expert, group in zip(used, groups, strict=True)])
        return torch.zeros_like(x).index_add_(0, rows, outputs.mul_(weights.view(-1, 1).index_select(0, order)))


PLAIN = Ops()


class Mlp(NamedTuple):
    gate_up: Linear
    down: Linear
    scale: Tensor | None = None

    @classmethod
    def of(cls, weights: Weights, place: Placement, scale: Tensor | None = None) -> "Mlp":
        return cls(stored(weights, place, "gate_proj", "up_proj"), stored(weights, place, "down_proj"), scale)

    def apply(self, x: Tensor, ops: Ops) -> Tensor:
        return self.down(ops.gate(self.gate_up(x)))

    def add_to(self, x: Tensor, norm: Norm, ops: Ops) -> Tensor:
        return ops.added(x, self.down, ops.normed(x, norm, self.gate_up, gated=True), self.scale)


class Experts:
    def __init__(self, weights: Weights, config: Mapping[str, Any], place: Placement) -> None:
        router = weights["gate.weight"]
        self._routing = place._replace(dtype=config.get("router_dtype", place.dtype))
        self._router, self._top_k = linear(router, None, self._routing), config["num_experts_per_tok"]
        self._normalise = config["norm_topk_prob"]
        if "experts.gate_up_proj" in weights:  # as transformers holds them in memory
            gate_up, down = weights["experts.gate_up_proj"], weights["experts.down_proj"]
        else:
            each = [weights / "experts" / i for i in range(len(router))]
            gate_up = torch.stack([torch.cat([one["gate_proj.weight"], one["up_proj.weight"]]) for one in each])
            down = torch.stack([one["down_proj.weight"] for one in each])
        if not place.is_cpu:  # a CPU keeps only its packed copies
            self.stacked = gate_up, down = place(gate_up).contiguous(), place(down).contiguous()
        pairs = zip(gate_up, down, strict=True)
        self.each = [Mlp(linear(first, None, place), linear(second, None, place)) for first, second in pairs]
        shared, gated = "shared_expert.up_proj.weight" in weights, "shared_expert_gate.weight" in weights
        self._shared = Mlp.of(weights / "shared_expert", place) if shared else None
        self._shared_gate = stored(weights, place, "shared_expert_gate") if gated else None

    def add_to(self, residual: Tensor, norm: Norm, ops: Ops) -> Tensor:
        x = norm.apply(residual)
        weights, chosen = self._router(x.to(self._routing.dtype)).softmax(-1, dtype=torch.float32).topk(self._top_k)
        weights = (weights / weights.sum(-1, keepdim=True) if self._normalise else weights).to(x.dtype)
        out = ops.mix(self, x, chosen, weights)
        if self._shared:
            shared = self._shared.apply(x, ops)
            out.addcmul_(shared, self._shared_gate(x).sigmoid()) if self._shared_gate else out.add_(shared)
        return out.add_(residual)


class Layer:
    def __init__(self, weights: Weights, config: Mapping[str, Any], shape: Shape, place: Placement) -> None:
        attention, mlp, eps = weights / "self_attn", weights / "mlp", config["rms_norm_eps"]
        self.norm = Norm(weights["input_layernorm.weight"], eps, place)
        self.mlp_norm = Norm(weights["post_attention_layernorm.weight"], eps, place)
        self.qkv, self.out = stored(attention, place, "q_proj", "k_proj", "v_proj"), stored(attention, place, "o_proj")
        self.scale, mlp_scale = (place(weights[name]) if name in weights else None for name in SCALES)
        self.mlp = Experts(mlp, config, place) if ROUTER in weights else Mlp.of(mlp, place, mlp_scale)
        self.head_norm, self._gains, self._shape = None, None, shape
        if HEAD_NORMS[0] in weights:
            query, key = (weights[name] for name in HEAD_NORMS)
            gains = torch.stack([query] * shape.heads + [key] * shape.kv_heads)
            if config.get("norms_after_turning"):  # a turn keeps a head's length, so only the gains have to wait
                gains, self._gains = torch.ones_like(gains), place(gains)
            self.head_norm = Norm(gains, eps, place)

    def project(self, x: Tensor, turns: Turns, ops: Ops) -> tuple[Tensor, Tensor, Tensor]:
        _, heads, kv_heads, dim = self._shape
        qkv = ops.normed(x, self.norm, self.qkv).view(x.shape[0], -1, dim)
        qk, value = qkv.split_with_sizes((heads + kv_heads, kv_heads), 1)
        qk = ops.turn(qk, self.head_norm, turns)
        query, key = (qk if self._gains is None else qk.mul_(self._gains)).split_with_sizes((heads, kv_heads), 1)
        return query, key, value

    def complete(self, x: Tensor, heard: Tensor, ops: Ops) -> Tensor:
        return self.mlp.add_to(ops.added(x, self.out, heard, self.scale), self.mlp_norm, ops)


class DistantLayer(Layer):
    """For a model too large for one device. The states, the cache and attention stay on the first."""

    def project(self, x: Tensor, turns: Turns, ops: Ops) -> tuple[Tensor, Tensor, Tensor]:
        there = self.norm.weight.device
        query, key, value = super().project(x.to(there), (turns[0].to(there), turns[1].to(there)), ops)
        return query.to(x.device), key.to(x.device), value.to(x.device)

    def complete(self, x: Tensor, heard: Tensor, ops: Ops) -> Tensor:
        there = self.norm.weight.device
        return super().complete(x.to(there), heard.to(there), ops).to(x.device)


class Decoder:
    def __init__(
        self, weights: Weights, config: Mapping[str, Any], place: Placement, parts: Sequence[str] = (),
        places: Sequence[Placement] = (),
    ) -> None:  # fmt: skip
        """The layers are dealt out over any `places`, of which `place` is the first."""
        heads, count = config["num_attention_heads"], config["num_hidden_layers"]
        dim = config.get("head_dim") or config["hidden_size"] // heads
        self.shape = Shape(count, heads, config["num_key_value_heads"], dim)
        weights.require(f"layers.{index}.{part}" for index in range(count) for part in parts)
        self.norm, self.layers = Norm(weights["norm.weight"], config["rms_norm_eps"], place), list[Layer]()
        for index in range(count):
            kind, own = (DistantLayer, places[i]) if (i := index * len(places) // count) else (Layer, place)
            self.layers.append(kind(weights / "layers" / index, config, self.shape, own))

    def __call__(
        self,
        x: Tensor,
        turns: Turns,
        attend: Attend,
        ops: Ops = PLAIN,
        after: Callable[[int, Tensor], Tensor] | None = None,
        head: Linear | None = None,
    ) -> Tensor:
        """From embeddings [tokens, hidden], which it uses up, to the final states or what `head` makes of them.

        `after` gives what to go on with after each layer.
        """
        for index, layer in enumerate(self.layers):
            x = layer.complete(x, attend(index, *layer.project(x, turns, ops)), ops)
            x = after(index, x) if after else x
        return ops.normed(x, self.norm, head) if head else self.norm.apply(x)
