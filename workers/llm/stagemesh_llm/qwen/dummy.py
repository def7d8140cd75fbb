"""What the Qwen families' dummy checkpoints share: sizes, the tokenizer, and the layout of common parts."""

import string
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import Qwen2Tokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

from stagemesh.dummy import Shapes, Size, pick, write_json

Json = dict[str, Any]

WORDS = 151643  # the special tokens follow
ROLES = {"user": 872, "system": 8948, "assistant": 77091}
CHAT_IDS = {"assistant_token_id": 77091, "im_start_token_id": 151644, "im_end_token_id": 151645}
TTS_IDS = {"tts_pad_token_id": 151671, "tts_bos_token_id": 151672, "tts_eos_token_id": 151673}
CODEC_IDS = {
    "codec_pad_id": 2148, "codec_bos_id": 2149, "codec_eos_token_id": 2150, "codec_nothink_id": 2155,
    "codec_think_bos_id": 2156, "codec_think_eos_id": 2157,
}  # fmt: skip
PLAIN_TOKENS = (
    "<tool_call> </tool_call> <|fim_prefix|> <|fim_middle|> <|fim_suffix|> <|fim_pad|> <|repo_name|> <|file_sep|>"
)
QWEN3_PLAIN_TOKENS = f"{PLAIN_TOKENS} <tool_response> </tool_response> <think> </think>"
QWEN3_TOKENS = (
    "<|endoftext|> <|im_start|> <|im_end|> <|object_ref_start|> <|object_ref_end|> <|box_start|> <|box_end|> "
    "<|quad_start|> <|quad_end|> <|vision_start|> <|vision_end|> <|vision_pad|> <|image_pad|> <|video_pad|> "
    f"{QWEN3_PLAIN_TOKENS} <|audio_start|> <|audio_end|> <tts_pad> <tts_text_bos> <tts_text_eod> "
    "<tts_text_bos_single> <|audio_pad|>"
)
MEDIA_ROLES = "image", "audio", "video", "vision_bos", "vision_eos", "audio_bos", "audio_eos"
QWEN3_MEDIA = "<|image_pad|> <|audio_pad|> <|video_pad|> <|vision_start|> <|vision_end|> <|audio_start|> <|audio_end|>"

# Ids that are not sound have no weights, so a dummy never ends its speech. The codec's gains keep it from clipping.
SPEECH_RULES: dict[str, dict[str, float]] = {
    "*embedding*weight": {"std": 1}, "*embed_tokens.weight": {"std": 1}, "talker.codec_head.weight": {"rows": 2048},
    "*.scale": {"mean": 0.3}, "*.gamma": {"mean": 0.3}, "*.conv2.conv.weight": {"gain": 0.3},
    "*decoder.6.conv.weight": {"gain": 0.15}, "*decoder.6.conv.bias": {"std": 0.01},
}  # fmt: skip


def decoder(size: Size, full: Sequence[int], layers: tuple[int, int] = (2, 8), tiny_hidden: int = 64) -> Json:
    """`full` is the real layers, hidden size, MLP size, heads and key-value heads; `layers` is for tiny and small."""
    keys = "num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads"
    values = pick(size, (layers[0], tiny_hidden, 96, 4, 2), (layers[1], 512, 1536, 4, 2), full)
    return dict(zip(keys, values, strict=True)) | {
        "head_dim": pick(size, 32, 128, 128), "hidden_act": "silu", "rms_norm_eps": 1e-6, "rope_theta": 1000000,
        "attention_bias": False, "use_sliding_window": False, "sliding_window": None, "tie_word_embeddings": False,
    }  # fmt: skip


def interleaved_rope(size: Size) -> Json:
    sections = [6, 5, 5] if size == "tiny" else [24, 20, 20]
    rope = {"interleaved": True, "mrope_interleaved": True, "mrope_section": sections, "rope_type": "default"}
    return {"rope_scaling": rope}


def predictor(size: Size, tiny_hidden: int) -> Json:
    own = {"vocab_size": 2048, "num_code_groups": 16, "max_position_embeddings": 32768}
    return decoder(size, (5, 1024, 3072, 16, 8), (2, 2), tiny_hidden) | own


def codec(size: Size, hidden: int, mlp: int) -> Json:
    heads = pick(size, 2, 16, 16)
    return {
        "hidden_size": pick(size, 32, hidden, hidden), "intermediate_size": pick(size, 48, mlp, mlp),
        "num_hidden_layers": pick(size, 2, 8, 8), "num_attention_heads": heads, "num_key_value_heads": heads,
        "decoder_dim": pick(size, 64, 256, 1536), "codebook_dim": pick(size, 32, 512, 512), "codebook_size": 2048,
        "num_quantizers": 16, "sliding_window": 72, "upsample_rates": [8, 5, 4, 3], "upsampling_ratios": [2, 2],
        "rms_norm_eps": 1e-5, "rope_theta": 10000, "hidden_act": "silu", "attention_bias": False,
        "max_position_embeddings": 8000, "layer_scale_initial_scale": 0.01,
    }  # fmt: skip


def shapes_of(build: Callable[[], nn.Module], prefix: str = "") -> Shapes:
    with torch.device("meta"):
        return {prefix + name: tuple(tensor.shape) for name, tensor in build().state_dict().items()}


def media_tokens(tokens: str) -> dict[str, str]:
    return {f"{role}_token": token for role, token in zip(MEDIA_ROLES, tokens.split(), strict=True)}


def write_tokenizer(folder: Path, added: str, media: Mapping[str, str], words: int = WORDS) -> None:
    """Text is read byte by byte, but for the roles' names. Every other id reads as a word of its own."""
    merges = [(role[:i], role[i]) for role in ROLES for i in range(1, len(role))]
    pieces = [*bytes_to_unicode().values(), *(a + b for a, b in merges if a + b not in ROLES)]
    letters = string.ascii_lowercase
    pieces += ["Ġ" + "".join(letters[i // 26**place % 26] for place in range(4)) for i in range(len(pieces), words)]
    for role, number in ROLES.items():
        pieces[number] = role
    write_json(folder / "vocab.json", {piece: i for i, piece in enumerate(pieces)})
    (folder / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in merges))
    flags = dict.fromkeys(("lstrip", "rstrip", "normalized", "single_word"), False)
    tokens = {
        words + i: {"content": token, "special": token not in QWEN3_PLAIN_TOKENS, **flags}
        for i, token in enumerate(added.split())
    }
    config = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    config |= {"added_tokens_decoder": tokens, "extra_special_tokens": media, **media}  # type: ignore[dict-item]
    write_json(
        folder / "tokenizer_config.json", config | {"unk_token": None, "bos_token": None, "model_max_length": 131072}
    )


def write_one_file_tokenizer(folder: Path, added: Sequence[str], words: int = WORDS, **roles: str) -> None:
    """The first of `added` ends a text."""
    write_tokenizer(folder, " ".join(added), {}, words)
    tokenizer = Qwen2Tokenizer.from_pretrained(folder, eos_token=added[0], pad_token=None)
    tokenizer.backend_tokenizer.save(str(folder / "tokenizer.json"))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "eos_token": added[0]}
    write_json(folder / "tokenizer_config.json", config | roles)
    for file in "vocab.json", "merges.txt":
        (folder / file).unlink()
