"""One decoder for the Llama and Qwen shapes, dense and mixture-of-experts, built from transformers' loaded modules."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stagemesh_llm.native.attention import Batch, Shape
from stagemesh_llm.native.linear import Linear, Placement, fuse, linear

MODEL_TYPES = ("llama", "mistral", "qwen2", "qwen3", "qwen2_moe", "qwen3_moe")
FIXED_ROPES = ("default", "linear", "llama3", "yarn")  # the others change with the longest sequence in the batch


def covers(config: Any) -> bool:
    return (
        config.model_type in MODEL_TYPES
        and config.hidden_act == "silu"
        and config.rope_parameters["rope_type"] in FIXED_ROPES
        and not getattr(config, "sliding_window", None)
    )


def _norm(weight: Tensor, eps: float, place: Placement) -> Callable[[Tensor], Tensor]:
    weight = place(weight)
    return lambda x: torch.rms_norm(x, weight.shape, weight, eps)


def _gated(gate_up: Linear, down: Linear) -> Linear:
    def mlp(x: Tensor) -> Tensor:
        gate, up = gate_up(x).chunk(2, -1)
        return down(F.silu(gate).mul_(up))

    return mlp


def _dense(mlp: Any, place: Placement) -> Linear:
    return _gated(fuse(place, mlp.gate_proj, mlp.up_proj), fuse(place, mlp.down_proj))


class Experts:
    def __init__(self, block: Any, place: Placement) -> None:
        self._router, self._top_k = linear(block.gate.weight, None, place), block.gate.top_k
        self._normalise = block.gate.norm_topk_prob
        weights = zip(block.experts.gate_up_proj, block.experts.down_proj, strict=True)
        self._experts = [_gated(linear(gate_up, None, place), linear(down, None, place)) for gate_up, down in weights]
        self._shared = None
        if "shared_expert" in dict(block.named_children()):
            self._shared = _dense(block.shared_expert, place), fuse(place, block.shared_expert_gate)

    def __call__(self, x: Tensor) -> Tensor:
        weights, chosen = self._router(x).softmax(-1, dtype=torch.float32).topk(self._top_k)
        if self._normalise:
            weights /= weights.sum(-1, keepdim=True)
        chosen, order = chosen.flatten().sort(stable=True)
        rows = order // self._top_k
        groups = x[rows].split(torch.bincount(chosen, minlength=len(self._experts)).tolist())
        outputs = torch.cat([expert(group) for expert, group in zip(self._experts, groups, strict=True) if len(group)])
        out = torch.zeros_like(x).index_add_(0, rows, outputs * weights.flatten()[order, None].to(x.dtype))
        return out.addcmul_(self._shared[0](x), self._shared[1](x).sigmoid()) if self._shared else out


class Layer:
    def __init__(self, source: Any, shape: Shape, eps: float, place: Placement) -> None:
        attention, self._shape = source.self_attn, shape
        self._attention_norm = _norm(source.input_layernorm.weight, eps, place)
        self._mlp_norm = _norm(source.post_attention_layernorm.weight, eps, place)
        self._qkv = fuse(place, attention.q_proj, attention.k_proj, attention.v_proj)
        self._out = fuse(place, attention.o_proj)
        self._mlp = (
            Experts(source.mlp, place) if "experts" in dict(source.mlp.named_children()) else _dense(source.mlp, place)
        )
        self._head_norm, self._eps = None, eps
        if "q_norm" in dict(attention.named_children()):
            weights = [attention.q_norm.weight] * shape.heads + [attention.k_norm.weight] * shape.kv_heads
            self._head_norm = place(torch.stack(weights))

    def __call__(self, x: Tensor, index: int, batch: Batch, cos: Tensor, sin: Tensor) -> Tensor:
        _, heads, kv_heads, dim = self._shape
        qk, value = (
            self._qkv(self._attention_norm(x)).view(len(x), -1, dim).split_with_sizes((heads + kv_heads, kv_heads), 1)
        )
        if self._head_norm is not None:
            qk = torch.rms_norm(qk, (dim,), None, self._eps).mul_(self._head_norm)
        query, key = qk.roll(dim // 2, -1).mul_(sin).addcmul_(qk, cos).split_with_sizes((heads, kv_heads), 1)
        x = self._out(batch.attend(index, query, key, value)).add_(x)
        return self._mlp(self._mlp_norm(x)).add_(x)


class Decoder:
    def __init__(self, source: Any, place: Placement) -> None:
        """Takes the layers out of `source` one by one, so that only one is ever in memory twice."""
        config = source.config
        dim = source.layers[0].self_attn.head_dim
        self.shape = Shape(len(source.layers), config.num_attention_heads, config.num_key_value_heads, dim)
        self._rotary = type(source.rotary_emb)(config).to(place.device)  # a new one: its frequencies must stay float32
        self._sign = place(torch.tensor([-1.0, 1.0]).repeat_interleave(dim // 2))
        self._norm = _norm(source.norm.weight, config.rms_norm_eps, place)
        self._layers = [
            Layer(source.layers.pop(0), self.shape, config.rms_norm_eps, place) for _ in range(self.shape.layers)
        ]

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        """From embeddings [tokens, hidden] to the final hidden states."""
        cos, sin = (part[0, :, None] for part in self._rotary(x, batch.positions[None]))
        sin = sin * self._sign
        for index, layer in enumerate(self._layers):
            x = layer(x, index, batch, cos, sin)
        return self._norm(x)
