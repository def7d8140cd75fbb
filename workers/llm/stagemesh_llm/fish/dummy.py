"""A dummy Fish Speech S2 Pro."""

from pathlib import Path

from stagemesh.dummy import (
    Layout,
    Rules,
    Shapes,
    Size,
    biased,
    choose_variant,
    normed,
    pick,
    recipes,
    under,
    write_json,
)
from stagemesh_llm.qwen import dummy
from stagemesh_llm.qwen.dummy import Json

MARKS = "pad phoneme_start phoneme_end text voice interleave audio_start audio_end audio_pad"
END, CODES = 151645, 4096
RULES: Rules = {
    "*original0": {"mean": 1, "std": 0.1}, "*weight_g": {"mean": 1, "std": 0.1}, "*alpha": {"mean": 1, "std": 0.1},
    "*gamma": {"mean": 0.3}, "*block.3.conv.*original0": {"mean": 0.3, "std": 0.03},
    "encoder.block.0.*original0": {"mean": 10}, "decoder.model.6.*original0": {"mean": 0.2, "std": 0},
    "decoder.model.6.conv.bias": {"std": 0.01}, "*upsample.?.0.conv.weight": {"gain": 1.4},
}  # fmt: skip


def _decoder(layers: int, dim: int, mlp: int, heads: int, kv_heads: int, head_dim: int, extra: Shapes) -> Shapes:
    layer = extra | {
        "attention.wqkv.weight": ((heads + 2 * kv_heads) * head_dim, dim), "feed_forward.w1.weight": (mlp, dim),
        "attention.wo.weight": (dim, heads * head_dim), "feed_forward.w3.weight": (mlp, dim),
        "feed_forward.w2.weight": (dim, mlp),
        "attention_norm.weight": (dim,), "ffn_norm.weight": (dim,),
    }  # fmt: skip
    shapes = {f"layers.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    return shapes | {"norm.weight": (dim,)}


def _windowed(prefix: str, layers: int, dim: int) -> Shapes:
    scales: Shapes = {"attention_layer_scale.gamma": (dim,), "ffn_layer_scale.gamma": (dim,)}
    return under(prefix, _decoder(layers, dim, 3 * dim, dim // 64, dim // 64, 64, scales))


def _residuals(block: str, first: int, dim: int) -> Shapes:
    unit = (
        {"0.alpha": (1, dim, 1), "2.alpha": (1, dim, 1)} | normed("1.conv", dim, dim, 7) | normed("3.conv", dim, dim, 1)
    )
    return {f"{block}.{i}.block.{name}": shape for i in range(first, first + 3) for name, shape in unit.items()}


def _quantiser(dim: int, layers: int) -> Shapes:
    shapes = _windowed("pre_module", layers, dim) | _windowed("post_module", layers, dim)
    step = biased("0.conv", dim, dim, 2) | biased("1.dwconv.conv", dim, 1, 7) | biased("1.norm", dim)
    step |= biased("1.pwconv1", 4 * dim, dim) | biased("1.pwconv2", dim, 4 * dim) | {"1.gamma": (dim,)}
    for prefix in "downsample.0", "downsample.1", "upsample.0", "upsample.1":
        shapes |= under(prefix, step)
    for book, size in (
        ("semantic_quantizer.quantizers.0", CODES),
        *((f"quantizer.quantizers.{i}", 1024) for i in range(9)),
    ):
        shapes[f"{book}.codebook.weight"] = size, 8
        for name, outputs, inputs in ("in_proj", 8, dim), ("out_proj", dim, 8):
            parts = {"weight_g": (outputs, 1, 1), "weight_v": (outputs, inputs, 1), "bias": (outputs,)}
            shapes |= under(f"{book}.{name}", parts)
    return under("quantizer", shapes)


def _codec(size: Size) -> Shapes:
    dim, wide, layers = pick(size, (4, 64, 2), (16, 256, 8), (64, 1536, 8))
    shapes = normed("encoder.block.0.conv", dim, 1, 7)
    for i, stride in enumerate((2, 4, 8, 8), 1):
        block = f"encoder.block.{i}.block"
        shapes |= _residuals(block, 0, dim) | {f"{block}.3.alpha": (1, dim, 1)}
        shapes |= normed(f"{block}.4.conv", 2 * dim, dim, 2 * stride)
        dim *= 2
    shapes |= _windowed("encoder.block.4.block.5", layers // 2, dim) | {"encoder.block.5.alpha": (1, dim, 1)}
    shapes |= normed("encoder.block.6.conv", dim, dim, 3) | _quantiser(dim, layers)
    shapes |= normed("decoder.model.0.conv", wide, dim, 7)
    for i, stride in enumerate((8, 8, 4, 2), 1):
        block = f"decoder.model.{i}.block"
        shapes |= {f"{block}.0.alpha": (1, wide, 1)} | _residuals(block, 2, wide // 2)
        shapes |= normed(f"{block}.1.conv", wide, wide // 2, 2 * stride, bias=wide // 2)
        wide //= 2
    return shapes | {"decoder.model.5.alpha": (1, wide, 1)} | normed("decoder.model.6.conv", 1, wide, 7)


def fish_s2(folder: Path, size: Size, variant: str | None) -> Layout:
    choose_variant(variant, ["Pro"])
    sizes = dim, _, _, _, head_dim = pick(size, (64, 96, 4, 2, 32), (512, 1536, 4, 2, 128), (2560, 9728, 32, 8, 128))
    common: Json = dict(zip(("dim", "intermediate_size", "n_head", "n_local_heads", "head_dim"), sizes, strict=True))
    common |= {"norm_eps": 1e-6, "rope_base": 1000000, "attention_qkv_bias": False, "attention_o_bias": False}
    text: Json = common | {
        "model_type": "fish_qwen3", "n_layer": pick(size, 2, 8, 36), "vocab_size": 155776, "attention_qk_norm": True,
        "max_seq_len": pick(size, 4096, 4096, 32768), "tie_word_embeddings": True,
    }  # fmt: skip
    audio: Json = common | {
        "model_type": "fish_qwen3_audio_decoder", "n_layer": pick(size, 2, 2, 4), "vocab_size": CODES,
        "text_dim": dim, "attention_qk_norm": False, "num_codebooks": 10, "max_seq_len": 11,
    }  # fmt: skip
    config = {
        "model_type": "fish_qwen3_omni", "dtype": "bfloat16", "eos_token_id": END, "pad_token_id": 151669,
        "audio_pad_token_id": 151677, "semantic_start_token_id": 151678, "semantic_end_token_id": 155773,
    }  # fmt: skip
    write_json(folder / "config.json", config | {"text_config": text, "audio_decoder_config": audio})
    own = [*MARKS.split(), *(f"semantic:{i}" for i in range(CODES))]
    dummy.write_one_file_tokenizer(folder, [*dummy.QWEN3_TOKENS.split()[:26], *(f"<|{name}|>" for name in own)])

    norms: Shapes = {"attention.q_norm.weight": (head_dim,), "attention.k_norm.weight": (head_dim,)}
    slow = _decoder(text["n_layer"], *sizes, norms) | {"embeddings.weight": (text["vocab_size"], dim)}
    fast = _decoder(audio["n_layer"], *sizes, {}) | {"codebook_embeddings.weight": (10 * CODES, dim)}
    fast |= {"embeddings.weight": (CODES, dim), "output.weight": (CODES, dim)}
    rules: Rules = {  # the end's logit is 0, so it is never among the likeliest
        "text_model.model.embeddings.weight": {"gain": 3, "blank": END}, "audio_decoder.*embeddings.weight": {"std": 1},
        "audio_decoder.output.weight": {"gain": 3},
    }  # fmt: skip
    shapes = under("text_model.model", slow) | under("audio_decoder", fast)
    return {".": recipes(shapes, "BF16", rules), "codec.pth": recipes(_codec(size), "F32", RULES)}
