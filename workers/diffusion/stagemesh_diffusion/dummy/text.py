"""The text encoders of the dummy checkpoints, with tokenizers that read a byte or a character at a time."""

import string
from typing import Any

import transformers
from transformers.convert_slow_tokenizer import bytes_to_unicode

from stagemesh.dummy import pick
from stagemesh_diffusion.dummy.parts import Json, Parts

_BYTES = list(bytes_to_unicode().values())
_QWEN_TOKENS = [
    "<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|vision_pad|>", "<|image_pad|>",
    "<|video_pad|>",
]  # fmt: skip
_QWEN_TEMPLATE = (
    "{% for turn in messages %}<|im_start|>{{ turn.role }}\n{{ turn.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
_MISTRAL_TEMPLATE = (
    "<s>{% for turn in messages %}{% set mark = 'INST' if turn.role == 'user' else 'SYSTEM_PROMPT' %}"
    "[{{ mark }}]{{ turn.content[0].text }}[/{{ mark }}]{% endfor %}"
)


def _bytes_tokenizer(special: list[str], **own: Any) -> Any:
    vocabulary = {piece: i for i, piece in enumerate(_BYTES)}
    return transformers.Qwen2Tokenizer(vocabulary, [], extra_special_tokens=special, **own)


def _qwen_tokenizer() -> Any:
    tokenizer = _bytes_tokenizer(_QWEN_TOKENS, chat_template=_QWEN_TEMPLATE)
    tokenizer.add_tokens(["<think>", "</think>"])
    return tokenizer


def _decoder(parts: Parts, full: tuple[int, ...], layers: int | None = None) -> Json:
    """`full` is the real layers, hidden size, MLP size, heads, key-value heads, head size and vocabulary."""
    keys = "num_hidden_layers hidden_size intermediate_size num_attention_heads num_key_value_heads head_dim vocab_size"
    values = pick(parts.size, (layers or 3, 32, 48, 2, 1, 16, 320), (layers or 4, 256, *full[2:]), full)
    return dict(zip(keys.split(), values, strict=True))


def qwen3(parts: Parts, least_layers: int | None = None) -> int:
    """Each of these returns the encoder's width."""
    config = _decoder(parts, (36, 2560, 9728, 32, 8, 128, 151936), least_layers)
    rope = {"rope_type": "default", "rope_theta": 1e6}
    parts.model("text_encoder", "Qwen3ForCausalLM", **config, rope_parameters=rope, tie_word_embeddings=True)
    parts.add("tokenizer", _qwen_tokenizer())
    return int(config["hidden_size"])


def qwen_vl(parts: Parts, with_processor: bool) -> int:
    text, tokenizer = _decoder(parts, (28, 3584, 18944, 28, 4, 128, 152064)), _qwen_tokenizer()
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1} if parts.size == "small" else {}
    sections = [2, 3, 3] if text.pop("head_dim") == 16 else [16, 24, 24]
    text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": sections}}
    depth, width, mlp, heads = pick(parts.size, (1, 16, 32, 2), (4, 128, 256, 2), (32, 1280, 3420, 16))
    vision: Json = {"depth": depth, "hidden_size": width, "intermediate_size": mlp, "num_heads": heads}
    vision |= {"out_hidden_size": text["hidden_size"], "fullatt_block_indexes": list(range(7, depth, 8))}
    roles = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start", "vision_end": "vision_end"}
    ids = {f"{role}_token_id": tokenizer.convert_tokens_to_ids(f"<|{token}|>") for role, token in roles.items()}
    parts.model("text_encoder", "Qwen2_5_VLForConditionalGeneration", text_config=text, vision_config=vision, **ids)
    parts.add("tokenizer", tokenizer)
    if with_processor:
        images = transformers.Qwen2VLImageProcessor(max_pixels=pick(parts.size, 112 * 112, 12845056, 12845056))
        parts.add("processor", transformers.Qwen2VLProcessor(images, tokenizer, transformers.Qwen2VLVideoProcessor()))
    return int(text["hidden_size"])


def mistral(parts: Parts) -> int:
    text = _decoder(parts, (40, 5120, 32768, 32, 8, 128, 131072), 31)
    text |= {
        "model_type": "mistral",
        "sliding_window": None,
        "rope_parameters": {"rope_type": "default", "rope_theta": 1e9},
    }
    depth, width, heads = pick(parts.size, (1, 16, 1), (1, 64, 1), (24, 1024, 16))
    vision: Json = {"num_hidden_layers": depth, "hidden_size": width, "intermediate_size": 4 * width, "patch_size": 14}
    vision |= {"model_type": "pixtral", "num_attention_heads": heads, "head_dim": width // heads}
    special = ["<s>", "[INST]", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]", "[IMG]", "[IMG_BREAK]", "[IMG_END]"]
    tokenizer = _bytes_tokenizer(special, pad_token="<pad>", eos_token="</s>", unk_token="<unk>")
    parts.model(
        "text_encoder", "Mistral3ForConditionalGeneration", text_config=text, vision_config=vision,
        image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"), tie_word_embeddings=False,
    )  # fmt: skip
    images = transformers.PixtralImageProcessor()
    parts.add("tokenizer", transformers.PixtralProcessor(images, tokenizer, chat_template=_MISTRAL_TEMPLATE))
    return int(text["hidden_size"])


def clip(parts: Parts, suffix: str, kind: str, big: bool = False) -> int:
    layers, width, heads = pick(parts.size, (2, 8, 2), (4, 64, 2), (32, 1280, 20) if big else (12, 768, 12))
    pieces = [*_BYTES, *(f"{piece}</w>" for piece in _BYTES), "<|startoftext|>", "<|endoftext|>"]
    parts.model(
        f"text_encoder{suffix}", kind, num_hidden_layers=layers, hidden_size=width, intermediate_size=4 * width,
        num_attention_heads=heads, projection_dim=width, hidden_act="gelu" if big else "quick_gelu",
        vocab_size=pick(parts.size, len(pieces), 49408, 49408), bos_token_id=0, pad_token_id=1, eos_token_id=2,
    )  # fmt: skip
    tokenizer = transformers.CLIPTokenizer({piece: i for i, piece in enumerate(pieces)}, [], model_max_length=77)
    parts.add(f"tokenizer{suffix}", tokenizer)
    return width


def t5(
    parts: Parts, suffix: str = "", kind: str = "T5EncoderModel", vocabulary: int = 32128, base: bool = False
) -> int:
    real = (12, 768, 3072, 12) if base else (24, 4096, 10240, 64)
    layers, width, mlp, heads = pick(parts.size, (2, 32, 48, 2), (4, 256, 640, 4), real)
    parts.model(
        f"text_encoder{suffix}", kind, num_layers=layers, d_model=width, d_ff=mlp, num_heads=heads,
        d_kv=pick(parts.size, 8, 64, 64), vocab_size=pick(parts.size, 128, vocabulary, vocabulary),
        feed_forward_proj="relu" if base else "gated-gelu",
    )  # fmt: skip
    pieces = ["<pad>", "</s>", "<unk>", "▁", *string.ascii_letters, *string.digits, *string.punctuation]
    tokenizer = transformers.T5Tokenizer(
        [(p, -1.0) for p in pieces], extra_ids=0, model_max_length=128 if base else 512
    )
    parts.add(f"tokenizer{suffix}", tokenizer)
    return width
