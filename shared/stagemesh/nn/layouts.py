"""Other ways to store a decoder, read as transformers' way."""

from collections.abc import Callable, Mapping
from functools import partial, reduce
from typing import Any

import torch
from torch import Tensor

from stagemesh.nn.rotary import unpaired
from stagemesh.nn.weights import Weights

_FISH = {
    "input_layernorm.weight": "attention_norm.weight", "post_attention_layernorm.weight": "ffn_norm.weight",
    "self_attn.o_proj.weight": "attention.wo.weight", "mlp.gate_proj.weight": "feed_forward.w1.weight",
    "mlp.up_proj.weight": "feed_forward.w3.weight", "mlp.down_proj.weight": "feed_forward.w2.weight",
    "self_attn_layer_scale.scale": "attention_layer_scale.gamma", "mlp_layer_scale.scale": "ffn_layer_scale.gamma",
}  # fmt: skip


def from_fish(weights: Weights, given: Mapping[str, Any]) -> tuple[Weights, dict[str, Any]]:
    """Fish Speech's decoders and their configs: one matrix for queries, keys and values, which turn in pairs."""
    heads, kv_heads, dim = given["n_head"], given["n_local_heads"], given["head_dim"]
    config = {
        "num_hidden_layers": given["n_layer"], "num_attention_heads": heads, "num_key_value_heads": kv_heads,
        "head_dim": dim, "rms_norm_eps": given["norm_eps"], "rope_theta": given["rope_base"],
        "rope_rounding": torch.bfloat16,
    }  # fmt: skip

    def part(layer: Weights, index: int) -> Tensor:
        rows = layer["attention.wqkv.weight"].split_with_sizes([heads * dim, kv_heads * dim, kv_heads * dim])[index]
        return unpaired(rows, dim) if index < 2 else rows

    def gains(layer: Weights, name: str) -> Tensor:
        return unpaired(layer[f"attention.{name}"], dim)

    makers: dict[str, Callable[[], Tensor]] = {}
    for index in range(given["n_layer"]):
        layer = weights / "layers" / index
        own: dict[str, Callable[[], Tensor]]
        own = {ours: partial(layer.__getitem__, theirs) for ours, theirs in _FISH.items() if theirs in layer}
        own |= {f"self_attn.{name}_proj.weight": partial(part, layer, i) for i, name in enumerate("qkv")}
        if given.get("attention_qk_norm"):
            own |= {f"self_attn.{name}": partial(gains, layer, name) for name in ("q_norm.weight", "k_norm.weight")}
        makers |= {f"layers.{index}.{name}": make for name, make in own.items()}
    return weights.derive(makers), config


def from_hunyuan(weights: Weights, given: Mapping[str, Any]) -> tuple[Weights, dict[str, Any]]:
    """Each key head lies after its queries, and each expert's gate after what it gates."""
    kv_heads, dim, top = given["num_key_value_heads"], given["attention_head_dim"], given["moe_topk"]
    config = {**given, "head_dim": dim, "num_experts_per_tok": top if isinstance(top, int) else top[0]}
    config |= {"norm_topk_prob": True, "router_dtype": torch.float32, "norms_after_turning": True}
    parts = {"q": slice(-2), "k": slice(-2, -1), "v": slice(-1, None)}
    renamed = {
        "query_layernorm": "q_norm", "key_layernorm": "k_norm", "gate.wg": "gate", "shared_mlp": "shared_expert",
        "ln_f": "norm",
    }  # fmt: skip

    def heads(name: str, part: slice) -> Tensor:
        return torch.unflatten(weights[name], 0, (kv_heads, -1, dim))[:, part].flatten(0, 2)

    def half(name: str, index: int) -> Tensor:
        return weights[name].chunk(2)[index]

    makers: dict[str, Callable[[], Tensor]] = {}
    for name in weights:
        ours = reduce(lambda text, pair: text.replace(*pair), renamed.items(), name)
        if "qkv_proj" in name:
            makers |= {ours.replace("qkv", key): partial(heads, name, part) for key, part in parts.items()}
        elif "gate_and_up" in name:
            makers |= {ours.replace("gate_and_up", key): partial(half, name, i) for i, key in enumerate(("up", "gate"))}
        elif ours != name:
            makers[ours] = partial(weights.__getitem__, name)
    return weights.derive(makers), config


def from_llada(weights: Weights, given: Mapping[str, Any]) -> tuple[Weights, dict[str, Any]]:
    config = {
        **given, "num_hidden_layers": given["n_layers"], "hidden_size": given["d_model"],
        "num_attention_heads": given["n_heads"], "num_key_value_heads": given.get("n_kv_heads") or given["n_heads"],
    }  # fmt: skip
    parts = {
        "input_layernorm": "attn_norm", "post_attention_layernorm": "ff_norm", "self_attn.o_proj": "attn_out",
        "mlp.gate_proj": "ff_proj", "mlp.up_proj": "up_proj", "mlp.down_proj": "ff_out",
    } | {f"self_attn.{name}_proj": f"{name}_proj" for name in "qkv"}  # fmt: skip
    names = {f"layers.{i}.{ours}": f"blocks.{i}.{one}" for i in range(given["n_layers"]) for ours, one in parts.items()}
    makers = {
        f"{ours}.weight": partial(weights.__getitem__, f"{one}.weight")
        for ours, one in (names | {"norm": "ln_f"}).items()
    }
    return weights.derive(makers), config
