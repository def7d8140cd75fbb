"""What Dynin-Omni's stages share: where its two tokenizers are, and how EMOVA stores its VITS."""

import re
from itertools import product

MAGVIT, MAGVIT_FILE, EMOVA = "snu-aidas/magvitv2", "pytorch_model.safetensors", "snu-aidas/emova_speech_tokenizer_hf"
BITS, UNITS = 13, 4096  # of an image's code, the highest first; of speech
FIRST_UNIT = 178  # among VITS's symbols, after its letters
STYLES = sorted(
    f"gender-{gender}_emotion-{emotion}_speed-{speed}_pitch-{pitch}"
    for gender, emotion, speed, pitch in product(
        ("female", "male"), ("angry", "disgusted", "fearful", "happy", "neutral", "sad", "surprised"),
        ("fast", "normal", "slow"), ("high", "low", "normal"),
    )
)  # fmt: skip

_VITS = {
    r"^text_encoder": "enc_p", r"^decoder": "dec", r"^duration_predictor": "dp", r"^posterior_encoder": "enc_q",
    r"^(?=.)": "decoder.", r"^decoder.embed_speaker": "style_embedding", "embed_tokens": "emb", "project": "proj",
    r"layers\.(\d+)\.attention": r"attn_layers.\1", r"(\w)(?:ut)?_proj(?<!conv_proj)": r"conv_\1",
    r"layers\.(\d+)\.layer_norm": r"norm_layers_1.\1", r"layers\.(\d+)\.final_layer_norm": r"norm_layers_2.\1",
    r"layers\.(\d+)\.feed_forward": r"ffn_layers.\1", r"(?<!dec\.)conv_(pre|post|proj)": r"\1", "wavenet": "enc",
    "upsampler": "ups", "conv_dds": "convs", "convs_dilated": "convs_sep", "convs_pointwise": "convs_1x1",
    "translate": "m", "log_scale": "logs", r"(norm.*)weight": r"\1GAMMA", r"(norm.*)bias": r"\1BETA",
    "parametrizations.weight.original0": "weight_g", "parametrizations.weight.original1": "weight_v",
}  # fmt: skip


def vits_name(name: str) -> str:
    """From transformers' name for a tensor. The makers also number the flips between flows, which have no weights."""
    gap = name.startswith("duration")
    name = re.sub(r"(?<=flows\.)\d+", lambda number: str(max(0, 2 * int(number[0]) - gap)), name)
    for ours, theirs in _VITS.items():
        name = re.sub(ours, theirs, name)
    return name


def vits_config(hidden: int, mlp: int, layers: int, channels: int, style: int) -> dict[str, int]:
    """The rest is as in the paper, and so as transformers has it by default."""
    return {
        "vocab_size": FIRST_UNIT + UNITS, "hidden_size": hidden, "flow_size": hidden, "ffn_dim": mlp,
        "num_hidden_layers": layers, "upsample_initial_channel": channels, "speaker_embedding_size": style,
        "num_speakers": len(STYLES), "sampling_rate": 22050,
    }  # fmt: skip
