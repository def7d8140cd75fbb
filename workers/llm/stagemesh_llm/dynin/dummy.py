"""A dummy of Dynin-Omni, with its two tokenizers in folders of its own."""

from pathlib import Path

import torch
from torch import Tensor
from transformers import VitsConfig, VitsModel
from transformers.audio_utils import mel_filter_bank

from stagemesh.dummy import Layout, Rules, Shapes, Size, biased, choose_variant, pick, recipes, under, write_json
from stagemesh.nn.dynin import BITS, EMOVA, MAGVIT, MAGVIT_FILE, STYLES, vits_config, vits_name
from stagemesh.tensors import Entry
from stagemesh_llm.dynin.spiral import NAMES, RATE
from stagemesh_llm.dynin.unmasking import MASK
from stagemesh_llm.qwen import dummy
from stagemesh_llm.unified.dummy import RULES, decoder, encoder

SPEECH_RULES: Rules = {
    "*GAMMA": {"mean": 1}, "*weight_g": {"mean": 0.8, "std": 0.05}, "*convs2*weight_g": {"mean": 0.4},
    "*ups*weight_g": {"mean": 1.5}, "*conv_post.weight": {"gain": 0.4}, "*dp.flows*proj.weight": {"gain": 0.3},
    "*flows.0.m": {"mean": -0.5, "std": 0.01}, "*flows.0.logs": {"mean": 0.7, "std": 0.01}, "style*": {"std": 1},
    "*enc_p.proj.weight": {"gain": 0.5}, "*post.weight": {"gain": 0.3}, "*pre_quant.weight": {"gain": 0.7},
}  # fmt: skip


def _fixed(tensors: dict[str, Tensor]) -> dict[str, Entry]:
    return {
        name: Entry("F32" if one.is_floating_point() else "I64", tuple(one.shape), values=one.flatten().tolist())
        for name, one in tensors.items()
    }


def _language(folder: Path, size: Size) -> dict[str, Entry]:
    layers, hidden, mlp, heads = pick(size, (2, 64, 96, 2), (8, 512, 1536, 4), (32, 4096, 12288, 32))
    write_json(folder / "config.json", {
        "model_type": "dynin_omni", "architectures": ["DyninOmniModelLM"], "d_model": hidden, "n_heads": heads,
        "n_kv_heads": heads, "n_layers": layers, "mlp_hidden_size": mlp, "rope": True, "rope_theta": 500000.0,
        "rms_norm_eps": 1e-5, "max_sequence_length": 4096, "mask_token_id": MASK, "vocab_size": 138752,
        "embedding_size": 138752, "block_type": "llama", "layer_norm_type": "rms", "activation_type": "silu",
        "weight_tying": False, "include_bias": False, "include_qkv_bias": False, "codebook_size": 2**BITS,
    })  # fmt: skip
    marks = ["<|endoftext|>", "<|startoftext|>", *(f"<|reserved_token_{i}|>" for i in range(254)), "<|mdm_mask|>"]
    marks += [
        *(f"<|reserved_token_{i}|>" for i in range(254, 263)),
        "<|start_header_id|>",
        "<|end_header_id|>",
        "<|eot_id|>",
    ]
    dummy.write_one_file_tokenizer(folder, marks, 126080, bos_token=marks[1])
    block: Shapes = {"attn_norm": (hidden,), "ff_norm": (hidden,), "ff_out": (hidden, mlp)}
    block |= dict.fromkeys(("q_proj", "k_proj", "v_proj", "attn_out"), (hidden, hidden))
    block |= dict.fromkeys(("ff_proj", "up_proj"), (mlp, hidden))
    shapes = {f"blocks.{i}.{name}": shape for i in range(layers) for name, shape in block.items()}
    shapes |= {"wte": (138752, hidden), "ff_out": (138752, hidden), "ln_f": (hidden,)}
    rules: Rules = {"*wte*": {"std": 0.2}, "*transformer.ff_out*": {"gain": 3}, "*[qk]_proj*": {"gain": 2}}
    return recipes({f"model.transformer.{name}.weight": shape for name, shape in shapes.items()}, "BF16", rules)


def _magvit(size: Size) -> dict[str, Entry]:
    down, up = pick(
        size,
        ([32] * 5,) * 2,
        ([32, 64, 64, 128, 128], [32, 32, 64, 64, 128]),
        ([128, 256, 256, 512, 512], [128, 128, 256, 256, 512]),
    )
    blocks = ([4, 3, 4, 3, 4], [4, 4, 3, 4, 3]) if size == "full" else ([1] * 5,) * 2
    shapes = under("encoder", encoder(down, blocks[0], BITS) | biased("quant_conv", BITS, BITS, 1, 1))
    shapes |= under("decoder", decoder(up, blocks[1], BITS) | biased("post_quant_conv", BITS, BITS, 1, 1))
    powers = 2 ** torch.arange(BITS).flip(0)
    signs = (torch.arange(2**BITS)[:, None] & powers > 0) * 2.0 - 1
    return recipes(shapes, "F32", RULES) | _fixed({"quantize.embedding": signs, "quantize.power_vals": powers})


def _spiral(size: Size) -> Shapes:
    first, narrow, wide, last, few, many = pick(
        size, (32, 64, 96, 128, 1, 1), (96, 128, 384, 192, 2, 4), (384, 512, 1536, 768, 2, 10)
    )
    blocks: Shapes = {}
    convs = {
        0: (first, 128, 5),
        1: (narrow, first, 5),
        2: (narrow, narrow, 1),
        4: (wide, narrow, 5),
        5: (last, wide, 1),
    }
    for i, shape in convs.items():
        blocks |= biased(f"{i}.conv.conv", *shape) | biased(f"{i}.norm", shape[0])
    for i, width, count in (3, narrow, few), (6, last, many):
        layer = (
            biased(NAMES[2], width)
            | biased(NAMES[3], width)
            | biased("fc1", 4 * width, width)
            | biased("fc2", width, 4 * width)
        )
        for name in "q", "k", "v", "out":
            layer |= biased(f"self_attn.{name}_proj", width, width)
        blocks |= {f"{i}.layers.{j}.{name}": shape for j in range(count) for name, shape in layer.items()}
        place: Shapes = {"weight_g": (1, 1, 128), "weight_v": (width, width // 16, 128), "bias": (width,)}
        blocks |= under(f"{i}.pos_conv.0", place) | biased(f"{i}.layer_norm", width)
    shapes = under("encoder.feature_encoder.block_modules", blocks) | {"encoder.mask_emb": (128,)}
    phones = pick(size, 16, 16, 512)
    for i in range(4):
        shapes |= biased(f"decoder.conv_layers.{i}.conv.conv", phones, phones if i else 4, 5)
    return shapes | biased("pre_quant", 4, last) | biased("decoder.decoder_layers.0", 241, phones, 1)


def _vits(size: Size) -> Shapes:
    hidden, mlp, layers, channels = pick(size, (16, 32, 2, 64), (96, 384, 3, 256), (192, 768, 6, 512))
    shapes: Shapes = {}
    for name, shape in dummy.shapes_of(
        lambda: VitsModel(VitsConfig(**vits_config(hidden, mlp, layers, channels, 256)))
    ).items():
        if (stored := vits_name(name)).endswith("weight") and (".ups." in stored or ".resblocks." in stored):
            shapes |= {f"{stored}_g": (shape[0], 1, 1), f"{stored}_v": shape}
        else:
            shapes[stored] = (*shape, 1) if "attn_layers" in stored and len(shape) == 2 else shape
    styler = biased("spectral.0.fc", hidden, 513) | biased("fc.fc", 256, hidden)
    for name in "spectral.3.fc", "slf_attn.w_qs", "slf_attn.w_ks", "slf_attn.w_vs", "slf_attn.fc":
        styler |= biased(name, hidden, hidden)
    for i in range(2):
        styler |= biased(f"temporal.{i}.conv1.conv", 2 * hidden, hidden, 5)
    return shapes | under("decoder.enc_r", styler) | {"decoder.emb_g.weight": (1344, 256)}


def dynin(folder: Path, size: Size, variant: str | None) -> Layout:
    choose_variant(variant, ["8B"])
    magvit, emova = Path(MAGVIT).name, Path(EMOVA).name
    write_json(folder / magvit / "config.json", {"_class_name": "MAGVITv2"})
    styles = {name: i for i, name in enumerate(STYLES)}
    write_json(folder / emova / "config.json", {"model_type": "emova_speech_tokenizer", "u2s_style2idx": styles})
    bank = torch.tensor(mel_filter_bank(257, 128, 0, RATE / 2, RATE, "slaney", "slaney")).float()
    speech = recipes(under("encoder", _spiral(size)) | _vits(size), "F32", SPEECH_RULES) | _fixed({
        "encoder.encoder.wav2spec.featurizer.window": torch.hann_window(320, periodic=False),
        "encoder.encoder.wav2spec.featurizer.fb": bank.T[None],
        "encoder.quantizer._levels_np": torch.tensor([8] * 4), "encoder.quantizer._basis": 8 ** torch.arange(4),
    })  # fmt: skip
    return {".": _language(folder, size), f"{magvit}/{MAGVIT_FILE}": _magvit(size), emova: speech}
