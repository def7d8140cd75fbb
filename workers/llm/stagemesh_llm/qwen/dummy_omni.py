"""A dummy Qwen3-Omni and Qwen2.5-Omni, with the dimensions of the 30B-A3B and the 7B checkpoint."""

import re
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, Qwen2_5OmniForConditionalGeneration, Qwen3OmniMoeForConditionalGeneration

from stagemesh.dummy import Layout, Shapes, Size, choose_variant, pick, recipes, write_json
from stagemesh_llm.qwen import dummy
from stagemesh_llm.qwen.dummy import Json
from stagemesh_llm.qwen.thinker import SPEAKING_SYSTEM

QWEN25_TOKENS = (
    "<|endoftext|> <|im_start|> <|im_end|> <|AUDIO|> <|audio_bos|> <|audio_eos|> <|box_end|> <|quad_start|> "
    f"<|quad_end|> <|vision_bos|> <|vision_eos|> <|vision_pad|> <|IMAGE|> <|VIDEO|> {dummy.PLAIN_TOKENS}"
)
QWEN25_MEDIA = "<|IMAGE|> <|AUDIO|> <|VIDEO|> <|vision_bos|> <|vision_eos|> <|audio_bos|> <|audio_eos|>"
RULES = dummy.SPEECH_RULES | {"thinker.lm_head.weight": {"rows": dummy.WORDS}}  # so the text never ends either
TEMPLATE = """\
{% if SYSTEM and messages[0].role != 'system' %}<|im_start|>system\n{{ SYSTEM }}<|im_end|>\n{% endif %}\
{% if tools %}<|im_start|>system\nCall these in <tool_call> tags: {{ tools | tojson }}<|im_end|>\n{% endif %}\
{% for message in messages %}<|im_start|>{{ message.role + '\\n' }}\
{% for part in ([{'text': message.content}] if message.content is string else message.content) %}\
{{ MEDIA[part.type] if part.type in MEDIA else part.text }}{% endfor %}\
{% for call in message.tool_calls %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}\
<|im_end|>\n{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"""


def _write_processor(folder: Path, tokens: str, media: str, system: str, own: Json) -> None:
    roles = dummy.media_tokens(media)
    dummy.write_tokenizer(folder, tokens, roles)
    frames = {"image": "vision", "video": "vision", "audio": "audio"}
    marks = {
        kind: roles[f"{frame}_bos_token"] + roles[f"{kind}_token"] + roles[f"{frame}_eos_token"]
        for kind, frame in frames.items()
    }
    template = f"{{% set MEDIA, SYSTEM = {marks!r}, {system!r} %}}{TEMPLATE}"
    write_json(folder / "chat_template.json", {"chat_template": template})
    shared = {
        "feature_extractor_type": "WhisperFeatureExtractor", "feature_size": 128, "hop_length": 160, "n_fft": 400,
        "sampling_rate": 16000, "n_samples": 4800000, "nb_max_frames": 30000, "return_attention_mask": True,
        "image_processor_type": "Qwen2VLImageProcessor", "min_pixels": 3136, "max_pixels": 12845056, "merge_size": 2,
        "temporal_patch_size": 2,
    }  # fmt: skip
    write_json(folder / "preprocessor_config.json", shared | own)


def stored_shapes(model: Any, folder: Path) -> Shapes:
    """The published files have the thinker's older names, and a tensor for each matrix of each expert."""
    shapes = {}
    for name, shape in dummy.shapes_of(lambda: model(AutoConfig.from_pretrained(folder))).items():
        name = re.sub(r"^thinker\.model\.(?=audio_tower|visual)", "thinker.", name).replace(".language_model", "")
        block, _, fused = name.partition(".experts.")
        if not fused:
            shapes[name] = shape
            continue
        parts = ("gate", "up") if fused == "gate_up_proj" else ("down",)
        for i in range(shape[0]):
            shapes |= {f"{block}.experts.{i}.{part}_proj.weight": (shape[1] // len(parts), shape[2]) for part in parts}
    return shapes


def _audio_encoder(size: Size, outputs: int) -> Json:
    width, layers, heads = pick(size, (64, 2, 2), (256, 4, 4), (1280, 32, 20))
    return {
        "d_model": width, "encoder_ffn_dim": 4 * width, "encoder_layers": layers, "encoder_attention_heads": heads,
        "num_mel_bins": 128, "max_source_positions": 1500, "output_dim": outputs,
    }  # fmt: skip


def _vision_encoder(size: Size, full: tuple[int, int, int, int], outputs: int) -> Json:
    values = pick(size, (3, 64, 96, 2), (4, 256, 1024, 4), full)
    own = dict(zip(("depth", "hidden_size", "intermediate_size", "num_heads"), values, strict=True))
    return own | {"out_hidden_size": outputs, "spatial_merge_size": 2, "temporal_patch_size": 2, "in_channels": 3}


def _experts(size: Size, width: int, active: int) -> Json:
    count, width, active = pick(size, (4, 32, 2), (16, 256, 2), (128, width, active))
    own = {"num_experts": count, "moe_intermediate_size": width, "num_experts_per_tok": active, "norm_topk_prob": True}
    return own | dummy.interleaved_rope(size) | {"max_position_embeddings": 65536, "decoder_sparse_step": 1}


def qwen3_omni(folder: Path, size: Size, variant: str | None) -> Layout:
    choose_variant(variant, ["Instruct"])
    text = dummy.decoder(size, (48, 2048, 768, 32, 4), (4, 8)) | _experts(size, 768, 8) | {"vocab_size": 152064}
    hidden = text["hidden_size"]
    media = {
        "audio_start_token_id": 151669, "audio_end_token_id": 151670, "audio_token_id": 151675,
        "image_token_id": 151655,
        "video_token_id": 151656, "vision_start_token_id": 151652, "position_id_per_seconds": 13,
        "seconds_per_chunk": 2,
    }  # fmt: skip
    thinker = media | {
        "model_type": "qwen3_omni_moe_thinker", "text_config": text, "user_token_id": 872,
        "vision_end_token_id": 151653,
        "audio_config": _audio_encoder(size, hidden) | {
            "downsample_hidden_size": pick(size, 16, 64, 480), "n_window": 50, "n_window_infer": 800,
            "conv_chunksize": 500,
        },
        "vision_config": _vision_encoder(size, (27, 1152, 4304, 16), hidden) | {
            "patch_size": 16, "image_size": 768, "apply_vit_abs_pos_embed": True, "hidden_act": "gelu_pytorch_tanh",
            "deepstack_visual_indexes": pick(size, [0, 1], [0, 1, 2], [8, 16, 24]),
        },
    }  # fmt: skip
    talker = media | dummy.CODEC_IDS | {
        "model_type": "qwen3_omni_moe_talker", "accept_hidden_layer": pick(size, 3, 4, 24),
        "thinker_hidden_size": hidden,
        "text_config": dummy.decoder(size, (20, 1024, 2048, 16, 2), tiny_hidden=48) | _experts(size, 384, 6) | {
            "vocab_size": 3072, "shared_expert_intermediate_size": pick(size, 48, 768, 768),
        },
        "code_predictor_config": dummy.predictor(size, 48), "num_code_groups": 16, "spatial_merge_size": 2,
        "speaker_id": {"chelsie": 2301, "ethan": 2302, "aiden": 2303},
    }  # fmt: skip
    config = dummy.CHAT_IDS | dummy.TTS_IDS | {
        "architectures": ["Qwen3OmniMoeForConditionalGeneration"], "model_type": "qwen3_omni_moe", "dtype": "bfloat16",
        "enable_audio_output": True, "system_token_id": 8948, "user_token_id": 872, "thinker_config": thinker,
        "talker_config": talker, "code2wav_config": dummy.codec(size, 1024, 3072),
    }  # fmt: skip
    write_json(folder / "config.json", config)
    sampling = {"max_new_tokens": 4096, "repetition_penalty": 1.05, "temperature": 0.9, "top_k": 50, "top_p": 1.0}
    write_json(folder / "generation_config.json", {f"talker_{key}": value for key, value in sampling.items()})
    own = {
        "processor_class": "Qwen3OmniMoeProcessor",
        "patch_size": 16,
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    _write_processor(folder, dummy.QWEN3_TOKENS, dummy.QWEN3_MEDIA, "", own)
    return {".": recipes(stored_shapes(Qwen3OmniMoeForConditionalGeneration, folder), "BF16", RULES)}


def qwen25_omni(folder: Path, size: Size, variant: str | None) -> Layout:
    choose_variant(variant, ["7B"])
    rope = {"mrope_section": [4, 6, 6] if size == "tiny" else [16, 24, 24], "rope_type": "default"}
    shared = {"rope_scaling": rope, "max_position_embeddings": 32768}
    text: Json = dummy.decoder(size, (28, 3584, 18944, 28, 4)) | shared | {"vocab_size": 152064}
    text |= {"num_attention_heads": 2, "num_key_value_heads": 1} if size == "tiny" else {}
    hidden = text["hidden_size"]
    media = {
        "audio_token_index": 151646, "audio_start_token_id": 151647, "audio_end_token_id": 151648,
        "vision_start_token_id": 151652, "vision_end_token_id": 151653, "image_token_index": 151655,
        "video_token_index": 151656, "position_id_per_seconds": 25, "seconds_per_chunk": 2,
    }  # fmt: skip
    thinker = media | {
        "model_type": "qwen2_5_omni_thinker", "text_config": text, "eos_token_id": 151645, "pad_token_id": 151643,
        "audio_config": _audio_encoder(size, hidden) | {"n_window": 100},
        "vision_config": _vision_encoder(size, (32, 1280, 3420, 16), hidden) | {
            "patch_size": 14, "fullatt_block_indexes": pick(size, [2], [3], [7, 15, 23, 31]), "tokens_per_second": 25,
        },
    }  # fmt: skip
    talker = dummy.decoder(size, (24, 896, 18944, 12, 4), tiny_hidden=48) | shared | media
    talker |= {"model_type": "qwen2_5_omni_talker", "vocab_size": 8448, "embedding_size": hidden}
    width, heads, layers = pick(size, (32, 2, 4), (256, 4, 8), (1024, 16, 22))
    dit = {
        "hidden_size": width, "num_attention_heads": heads, "head_dim": width // heads, "num_hidden_layers": layers,
        "look_ahead_layers": [layers // 2 - 1], "look_backward_layers": [0, layers - 2], "emb_dim": width // 2,
    }  # fmt: skip
    vocoder = {"upsample_initial_channel": pick(size, 128, 256, 1536)}
    config = {
        "architectures": ["Qwen2_5OmniModel"], "model_type": "qwen2_5_omni", "dtype": "bfloat16",
        "enable_audio_output": True, "thinker_config": thinker, "talker_config": talker,
        "token2wav_config": {"dit_config": dit, "bigvgan_config": vocoder},
    }  # fmt: skip
    write_json(folder / "config.json", config)
    own = {"processor_class": "Qwen2_5OmniProcessor", "patch_size": 14, "chunk_length": 300}
    own |= {"image_mean": [0.48145466, 0.4578275, 0.40821073], "image_std": [0.26862954, 0.26130258, 0.27577711]}
    _write_processor(folder, QWEN25_TOKENS, QWEN25_MEDIA, SPEAKING_SYSTEM, own)
    random = torch.Generator().manual_seed(0)
    voices = {
        name: {
            "bos_token": token,
            "cond": torch.randn(1, 192, generator=random),
            "ref_mel": torch.randn(1, 400, 80, generator=random),
        }
        for name, token in (("Ethan", 151870), ("Chelsie", 151872))
    }
    torch.save(voices, folder / "spk_dict.pt")
    rules: Json = RULES | {
        "talker.codec_head.weight": {"rows": 8192}, "*codec_embed.weight": {"std": 1},
        "*.convs2.*.weight": {"gain": 0.3}, "*conv_pre.weight": {"gain": 3}, "*conv_post.weight": {"gain": 0.1},
    }  # fmt: skip
    shapes = stored_shapes(Qwen2_5OmniForConditionalGeneration, folder)
    sound = {name: shapes.pop(name) for name in list(shapes) if name.startswith("token2wav.")}
    sound["token2wav.code2wav_dit_model.rotary_embed.inv_freq"] = (width // heads // 2,)  # stored, and never read
    return {".": recipes(shapes, "BF16", rules) | recipes(sound, "F32", rules)}
