"""Dummies of BAGEL-7B-MoT and HunyuanImage-3.0-Instruct."""

from collections.abc import Sequence
from pathlib import Path

from transformers import Qwen2Config, Qwen2Model

from stagemesh.dummy import Layout, Rules, Shapes, Size, biased, choose_variant, pick, recipes, under, write_json
from stagemesh.nn.unified.bagel import MARK, VAE_FILE, Bagel
from stagemesh_llm.qwen import dummy
from stagemesh_llm.qwen.dummy import Json
from stagemesh_llm.unified.hunyuan import SYSTEM_FILE, SYSTEM_NAME

RULES: Rules = {
    "*embed_tokens.weight": {"std": 1}, "*wte.weight": {"std": 1}, "*pos_embed": {"std": 0.5},
    "*lm_head.weight": {"gain": 3}, "*conv2.weight": {"gain": 0.3}, "*decoder.conv_out.weight": {"gain": 0.6},
    "*o_proj*": {"gain": 2},
}  # fmt: skip
HUNYUAN_MARKS = (
    "boi eoi boa eoa bov eov img audio video pad cfg iw ih bot eot text mask timestep recaption /recaption "
    "bof eof face think /think answer /answer und_boi und_eoi src_boi src_eoi gen_boi gen_eoi gen_img"
)


def _residual(name: str, inputs: int, outputs: int, dims: int) -> Shapes:
    shapes = biased("norm1", inputs) | biased("conv1", outputs, inputs, *[3] * dims)
    shapes |= biased("norm2", outputs) | biased("conv2", outputs, outputs, *[3] * dims)
    return under(name, shapes | (biased("nin_shortcut", outputs, inputs, *[1] * dims) if inputs != outputs else {}))


def _middle(width: int, dims: int) -> Shapes:
    shapes = _residual("block_1", width, width, dims) | _residual("block_2", width, width, dims)
    for name in "q", "k", "v", "proj_out":
        shapes |= biased(f"attn_1.{name}", width, width, *[1] * dims)
    return under("mid", shapes | biased("attn_1.norm", width))


def encoder(widths: Sequence[int], blocks: Sequence[int], outputs: int, timed: bool = False) -> Shapes:
    taps, width = [3] * (2 + timed), widths[0]
    shapes = biased("conv_in", width, 3, *taps)
    for i, (own, count) in enumerate(zip(widths, blocks, strict=True)):
        for j in range(count):
            shapes |= _residual(f"down.{i}.block.{j}", width, width := own, len(taps))
        if i < len(widths) - 1:
            folded = widths[i + 1] // (8 if i >= 2 else 4) if timed else width
            shapes |= biased(f"down.{i}.downsample.conv", folded, width, *taps)
            width = widths[i + timed]
    return shapes | _middle(width, len(taps)) | biased("norm_out", width) | biased("conv_out", outputs, width, *taps)


def decoder(widths: Sequence[int], blocks: Sequence[int], inputs: int, timed: bool = False) -> Shapes:
    """`widths` and `blocks` begin at the picture's end."""
    taps, width = [3] * (2 + timed), widths[-1]
    shapes = biased("conv_in", width, inputs, *taps) | _middle(width, len(taps))
    for step, i in enumerate(reversed(range(len(widths)))):
        level = f"up.{step if timed else i}"
        for j in range(blocks[i]):
            shapes |= _residual(f"{level}.block.{j}", width, width := widths[i], len(taps))
        if i:
            unfolded = widths[i - 1] * (8 if step < 2 else 4) if timed else width
            shapes |= biased(f"{level}.upsample.conv", unfolded, width, *taps)
            width = widths[i - timed]
    return shapes | biased("norm_out", width) | biased("conv_out", 3, width, *taps)


def _vision(size: Size, patch: int) -> Json:
    sizes = pick(size, (32, 48, 2, 2), (128, 256, 2, 4), (1152, 4304, 16, 27))
    keys = "hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers"
    own = {"patch_size": patch, "num_channels": 3, "hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6}
    return dict(zip(keys, sizes, strict=True)) | own | {"attention_dropout": 0}


def _siglip(config: Json, layers: int, positions: int) -> Shapes:
    hidden, mlp = config["hidden_size"], config["intermediate_size"]
    layer = biased("layer_norm1", hidden) | biased("layer_norm2", hidden)
    layer |= biased("mlp.fc1", mlp, hidden) | biased("mlp.fc2", hidden, mlp)
    for name in "q", "k", "v", "out":
        layer |= biased(f"self_attn.{name}_proj", hidden, hidden)
    shapes = {f"encoder.layers.{i}.{name}": shape for i in range(layers) for name, shape in layer.items()}
    shapes |= biased("embeddings.patch_embedding", hidden, 3 * config["patch_size"] ** 2)
    return shapes | biased("post_layernorm", hidden) | {"embeddings.position_embedding.weight": (positions, hidden)}


def _clock(name: str, hidden: int) -> Shapes:
    return biased(f"{name}.mlp.0", hidden, 256) | biased(f"{name}.mlp.2", hidden, hidden)


def bagel(folder: Path, size: Size, variant: str | None) -> Layout:
    choose_variant(variant, ["7B-MoT"])
    text: Json = dummy.decoder(size, (28, 3584, 18944, 28, 4)) | {
        "model_type": "qwen2", "vocab_size": 152064, "max_position_embeddings": 32768, "qk_norm": True,
    }  # fmt: skip
    del text["head_dim"]
    hidden, (side, latent, width) = text["hidden_size"], pick(size, (10, 8, 32), (20, 16, 32), (70, 64, 128))
    vision: Json = _vision(size, 14) | {"image_size": 14 * side, "model_type": "siglip_vision_model"}
    config = {"model_type": "bagel", "architectures": ["BagelForConditionalGeneration"], "latent_patch_size": 2}
    write_json(folder / "config.json", config | {"llm_config": text, "vit_config": vision})
    write_json(folder / "llm_config.json", text)
    write_json(folder / "vit_config.json", vision)
    write_json(folder / "generation_config.json", {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.8})
    dummy.write_tokenizer(folder, " ".join(dummy.QWEN3_TOKENS.split()[:22]), {})

    model = dummy.shapes_of(lambda: Qwen2Model(Qwen2Config(**text)))
    for name in (f"layers.{i}.self_attn.{side}_norm" for i in range(text["num_hidden_layers"]) for side in "qk"):
        model[f"{name}.weight"] = (hidden // text["num_attention_heads"],)
    for name, shape in [item for item in model.items() if item[0] != "embed_tokens.weight"]:
        stem, _, kind = name.rpartition(".")
        model[name.replace(".mlp.", f".mlp{MARK}.") if ".mlp." in name else f"{stem}{MARK}.{kind}"] = shape
    shapes = under("language_model.model", model) | {"language_model.lm_head.weight": (text["vocab_size"], hidden)}
    shapes |= under("vit_model.vision_model", _siglip(vision, vision["num_hidden_layers"] - 1, side**2))
    shapes |= biased("connector.fc1", hidden, vision["hidden_size"]) | biased("connector.fc2", hidden, hidden)
    shapes |= _clock("time_embedder", hidden) | biased("vae2llm", hidden, 64) | biased("llm2vae", 64, hidden)
    shapes |= {"vit_pos_embed.pos_embed": (side**2, hidden), "latent_pos_embed.pos_embed": (latent**2, hidden)}
    widths, blocks = (
        [width * times for times in pick(size, (1, 1, 2, 2), (1, 1, 2, 2), (1, 2, 4, 4))],
        1 + (size == "full"),
    )
    vae = under("encoder", encoder(widths, [blocks] * 4, 32)) | under("decoder", decoder(widths, [blocks + 1] * 4, 16))
    return {Bagel.FILE: recipes(shapes, "BF16", RULES), VAE_FILE: recipes(vae, "F32", RULES)}


def _hunyuan_tokens() -> list[str]:
    marks = [
        *HUNYUAN_MARKS.split(),
        *(f"img_size_{n}" for n in (256, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192)),
    ]
    marks += [*(f"img_ratio_{i}" for i in range(33)), "joint_img_sep", "ref", "/ref", "quad", "/quad"]
    marks += [*(f"pos_{axis}_{i}" for axis in "xy" for i in range(1000)), "guidance"]
    marks += [
        *(f"{side}relation_{i}" for side in ("", "/") for i in range(10)),
        *(f"img_ratio_{i}" for i in range(33, 37)),
    ]
    named = ["endoftext", "startoftext", "bos", "eos", "pad", *(f"extra_{i}" for i in range(38))]
    return [*(f"<|{name}|>" for name in named), *(f"<{name}>" for name in (*marks, "timestep_r"))]


def _hunyuan_decoder(config: Json) -> Shapes:
    hidden, dim, mlp = config["hidden_size"], config["attention_head_dim"], config["intermediate_size"]
    heads, count = config["num_attention_heads"], config["num_experts"]
    layer: Shapes = {"self_attn.qkv_proj": ((heads + 2 * config["num_key_value_heads"]) * dim, hidden)}
    layer |= {"self_attn.o_proj": (hidden, heads * dim), "mlp.gate.wg": (count, hidden)}
    layer |= {"self_attn.query_layernorm": (dim,), "self_attn.key_layernorm": (dim,)}
    layer |= {"input_layernorm": (hidden,), "post_attention_layernorm": (hidden,)}
    for expert in "shared_mlp", *(f"experts.{i}" for i in range(count)):
        layer |= {f"mlp.{expert}.gate_and_up_proj": (2 * mlp, hidden), f"mlp.{expert}.down_proj": (hidden, mlp)}
    shapes = {f"layers.{i}.{name}": one for i in range(config["num_hidden_layers"]) for name, one in layer.items()}
    shapes |= {"wte": (config["vocab_size"], hidden), "ln_f": (hidden,)}
    return {f"model.{name}.weight": shape for name, shape in shapes.items()} | {"lm_head.weight": shapes["wte"]}


def _timed_block(name: str, inputs: int, outputs: int, hidden: int) -> Shapes:
    shapes = biased("in_layers.0", inputs) | biased("in_layers.2", outputs, inputs, 3, 3)
    shapes |= biased("out_layers.0", outputs) | biased("out_layers.3", outputs, outputs, 3, 3)
    return under(
        name, shapes | biased("emb_layers.1", 2 * outputs, hidden) | biased("skip_connection", outputs, inputs, 1, 1)
    )


def _hunyuan_config(size: Size) -> Json:
    sizes = pick(size, (2, 64, 32, 4, 2, 16, 4), (8, 512, 256, 4, 2, 128, 16), (32, 4096, 3072, 32, 8, 128, 64))
    keys = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads attention_head_dim"
    config: Json = dict(zip([*keys.split(), "num_experts"], sizes, strict=True))
    vision = _vision(size, 16) | {"num_patches": 256, "_attn_implementation": "sdpa", "use_return_dict": True}
    vision |= {"output_attentions": False, "output_hidden_states": False}
    vae = {
        "block_out_channels": pick(size, [32, 32, 32, 64, 64], [32, 32, 32, 64, 64], [128, 256, 512, 1024, 1024]),
        "in_channels": 3, "out_channels": 3, "latent_channels": 32, "layers_per_block": pick(size, 1, 1, 2),
        "ffactor_spatial": 16, "ffactor_temporal": 4, "sample_size": 384, "sample_tsize": 96,
        "scaling_factor": 0.562679178327931,
    }  # fmt: skip
    processor = {
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
        "max_num_patches": pick(size, 16, 64, 1024),
        "resample": 2,
    }
    aligner = {"projector_type": "mlp_gelu", "input_dim": vision["hidden_size"], "n_embed": sizes[1], "depth": 2}
    return config | {
        "model_type": "hunyuan_image_3_moe", "architectures": ["HunyuanImage3ForCausalMM"], "vocab_size": 133120,
        "moe_topk": [pick(size, 2, 2, 8)] * sizes[0], "moe_intermediate_size": [sizes[2]] * sizes[0],
        "num_shared_expert": [1] * sizes[0], "use_mixed_mlp_moe": True, "use_qk_norm": True, "hidden_act": "silu",
        "rms_norm_eps": 1e-5, "rope_theta": 10000.0, "rope_scaling": {"type": "custom"}, "rope_type": "2d",
        "max_position_embeddings": 22800, "pad_id": 128009, "pad_token_id": 128009, "tie_word_embeddings": False,
        "vae_downsample_factor": [16, 16], "cond_token_attn_type": "joint_full", "cond_image_type": "vae_vit",
        "vit_type": "siglip2-so400m-patch16-naflex", "vae_dtype": "float32", "vae_autocast_dtype": "float16",
        "image_base_size": pick(size, 256, 256, 1024), "patch_embed_hidden_dim": pick(size, 32, 128, 1024),
        "head_dim": sizes[5], "vae": vae, "vit": vision,
        "vit_processor": processor | {"patch_size": 16}, "vit_aligner": aligner,
    }  # fmt: skip


def hunyuan(folder: Path, size: Size, variant: str | None) -> Layout:
    choose_variant(variant, ["Instruct"])
    write_json(folder / "config.json", config := _hunyuan_config(size))
    write_json(folder / "generation_config.json", {
        "do_sample": True, "top_k": 1024, "top_p": 0.95, "temperature": 0.6, "max_length": 22800,
        "diff_guidance_scale": 2.5, "flow_shift": 3.0, "sequence_template": "instruct", "drop_think": False,
        "use_system_prompt": "en_unified", "bot_task": "think_recaption", "diff_infer_steps": 50,
    })  # fmt: skip
    words = "Draw what is asked. " * pick(size, 2, 50, 50)
    (folder / SYSTEM_FILE).write_text(f"{SYSTEM_NAME} = {words!r}\n")
    dummy.write_one_file_tokenizer(folder, _hunyuan_tokens(), 127957, bos_token="<|startoftext|>", pad_token="<pad>")

    hidden, inner, vision, vae = (config[key] for key in ("hidden_size", "patch_embed_hidden_dim", "vit", "vae"))
    shapes, seen = _hunyuan_decoder(config), vision["hidden_size"]
    shapes |= _clock("timestep_emb", hidden) | _clock("time_embed", hidden) | _clock("time_embed_2", hidden)
    shapes |= biased("patch_embed.model.0", inner, 32, 3, 3) | _timed_block(
        "patch_embed.model.1", inner, hidden, hidden
    )
    shapes |= _timed_block("final_layer.model.0", hidden, inner, hidden) | biased("final_layer.model.1.0", inner)
    shapes |= biased("final_layer.model.1.2", 32, inner, 3, 3)
    shapes |= biased("vision_aligner.layers.0", hidden, seen) | biased("vision_aligner.layers.2", hidden, hidden)
    head = {"probe": (1, 1, seen), "attention.in_proj_weight": (3 * seen, seen), "attention.in_proj_bias": (3 * seen,)}
    head |= biased("attention.out_proj", seen, seen) | biased("layernorm", seen)
    head |= biased("mlp.fc1", vision["intermediate_size"], seen) | biased("mlp.fc2", seen, vision["intermediate_size"])
    shapes |= under("vision_model", _siglip(vision, vision["num_hidden_layers"], 256) | under("head", head))
    widths, blocks = vae["block_out_channels"], vae["layers_per_block"]
    halves = under("encoder", encoder(widths, [blocks] * 5, 64, True)) | under(
        "decoder", decoder(widths, [blocks + 1] * 5, 32, True)
    )
    return {".": recipes(shapes, "BF16", RULES) | recipes(under("vae", halves), "F32", RULES)}
