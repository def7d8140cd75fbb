"""A dummy Qwen3-TTS, with the dimensions of the 1.7B checkpoints."""

from pathlib import Path

from transformers import Qwen3Config, Qwen3Model, Qwen3OmniMoeCode2Wav
from transformers.models.qwen3_omni_moe.configuration_qwen3_omni_moe import Qwen3OmniMoeCode2WavConfig

from stagemesh.dummy import Layout, Shapes, Size, biased, choose_variant, pick, recipes, write_json
from stagemesh_llm.qwen import cloning, dummy
from stagemesh_llm.qwen.dummy import Json, shapes_of
from stagemesh_llm.qwen.tts import TASK_TYPES

LANGUAGES = {
    "chinese": 2055, "english": 2050, "german": 2053, "italian": 2070, "portuguese": 2071, "spanish": 2054,
    "japanese": 2058, "korean": 2064, "french": 2061, "russian": 2069,
}  # fmt: skip
SPEAKERS = {
    "serena": 3066, "vivian": 3065, "uncle_fu": 3010, "ryan": 3061, "aiden": 2861, "ono_anna": 2873, "sohee": 2864,
    "eric": 2875, "dylan": 2878,
}  # fmt: skip
DIALECTS = {"eric": "sichuan_dialect", "dylan": "beijing_dialect"}
SAMPLING = {
    "do_sample": True, "repetition_penalty": 1.05, "temperature": 0.9, "top_p": 1.0, "top_k": 50,
    "max_new_tokens": 8192,
    "subtalker_dosample": True, "subtalker_temperature": 0.9, "subtalker_top_p": 1.0, "subtalker_top_k": 50,
}  # fmt: skip


def _layers(config: Json, prefix: str) -> Shapes:
    shapes = shapes_of(lambda: Qwen3Model(Qwen3Config(**config | {"rope_scaling": None})), prefix)
    del shapes[f"{prefix}embed_tokens.weight"]
    return shapes


def _talker(config: Json) -> Shapes:
    hidden, text, inner = config["hidden_size"], config["text_hidden_size"], config["code_predictor_config"]
    shapes = _layers(config, "model.") | _layers(inner, "code_predictor.model.")
    shapes |= biased("text_projection.linear_fc1", text, text) | biased("text_projection.linear_fc2", hidden, text)
    shapes |= dict.fromkeys(("model.codec_embedding.weight", "codec_head.weight"), (config["vocab_size"], hidden))
    shapes["model.text_embedding.weight"] = config["text_vocab_size"], text
    for i in range(config["num_code_groups"] - 1):
        shapes[f"code_predictor.model.codec_embedding.{i}.weight"] = inner["vocab_size"], hidden
        shapes[f"code_predictor.lm_head.{i}.weight"] = inner["vocab_size"], inner["hidden_size"]
    if inner["hidden_size"] != hidden:
        shapes |= biased("code_predictor.small_to_mtp_projection", inner["hidden_size"], hidden)
    return {f"talker.{name}": shape for name, shape in shapes.items()}


def _decoder(config: Json) -> Shapes:
    """Qwen3-Omni's decoder, with another quantiser, and a transformer that is narrower than its convolutions."""

    def omni(hidden: int) -> Shapes:
        return shapes_of(lambda: Qwen3OmniMoeCode2Wav(Qwen3OmniMoeCode2WavConfig(**config | {"hidden_size": hidden})))

    hidden, latent, book = config["hidden_size"], config["latent_dim"], config["codebook_dim"]
    shapes = {name: shape for name, shape in omni(latent).items() if name.startswith(("upsample", "decoder"))}
    shapes |= {name: shape for name, shape in omni(hidden).items() if name.startswith("pre_transformer")}
    shapes |= biased("pre_transformer.input_proj", hidden, latent) | biased(
        "pre_transformer.output_proj", latent, hidden
    )
    shapes |= biased("pre_conv.conv", latent, book, 3)
    for part, count in ("quantizer.rvq_first", 1), ("quantizer.rvq_rest", config["num_quantizers"] - 1):
        shapes |= {
            f"{part}.input_proj.weight": (book // 2, book, 1),
            f"{part}.output_proj.weight": (book, book // 2, 1),
        }
        for i in range(count):
            shapes[f"{part}.vq.layers.{i}._codebook.cluster_usage"] = (config["codebook_size"],)
            shapes[f"{part}.vq.layers.{i}._codebook.embedding_sum"] = config["codebook_size"], book // 2
    return {f"decoder.{name}": shape for name, shape in shapes.items()}


def _speech_tokenizer(folder: Path, size: Size) -> Shapes:
    decoder = dummy.codec(size, 512, 1024) | {
        "latent_dim": pick(size, 48, 1024, 1024),
        "head_dim": pick(size, 32, 64, 64),
    }
    hidden, heads, book = pick(size, (32, 2, 16), (512, 8, 256), (512, 8, 256))
    encoder = {
        "hidden_size": hidden, "intermediate_size": 4 * hidden, "upsample_groups": hidden, "num_filters": hidden // 8,
        "num_hidden_layers": heads, "num_attention_heads": heads, "num_key_value_heads": heads,
        "head_dim": hidden // heads,
        "codebook_dim": book, "vector_quantization_hidden_dimension": book, "num_quantizers": 32, "sliding_window": 250,
    }  # fmt: skip
    config = {
        "architectures": ["Qwen3TTSTokenizerV2Model"], "model_type": "qwen3_tts_tokenizer_12hz",
        "encoder_valid_num_quantizers": 16, "input_sample_rate": 24000, "output_sample_rate": 24000,
        "decode_upsample_rate": 1920, "encode_downsample_rate": 1920, "decoder_config": decoder,
        "encoder_config": encoder,
    }  # fmt: skip
    write_json(folder / "config.json", config)
    extractor = {"feature_extractor_type": "EncodecFeatureExtractor", "feature_size": 1, "sampling_rate": 24000}
    write_json(
        folder / "preprocessor_config.json", extractor | {"padding_side": "right", "return_attention_mask": True}
    )
    shapes = shapes_of(lambda: cloning.code_encoder(encoder))
    return _decoder(decoder) | {f"encoder.{cloning.stored_name(name)}": shape for name, shape in shapes.items()}


def qwen3_tts(folder: Path, size: Size, variant: str | None) -> Layout:
    variant = choose_variant(variant, list(TASK_TYPES.values()))
    speakers = SPEAKERS if variant == "CustomVoice" else {}
    talker = dummy.decoder(size, (28, 2048, 6144, 16, 8)) | dummy.interleaved_rope(size) | dummy.CODEC_IDS | {
        "model_type": "qwen3_tts_talker", "vocab_size": 3072, "num_code_groups": 16, "max_position_embeddings": 32768,
        "text_hidden_size": pick(size, 32, 512, 2048), "text_vocab_size": 151936, "position_id_per_seconds": 13,
        "code_predictor_config": dummy.predictor(size, 48) | {"model_type": "qwen3_tts_talker_code_predictor"},
        "codec_think_id": 2154, "spk_id": speakers,
        "spk_is_dialect": {name: DIALECTS.get(name, False) for name in speakers},
        "codec_language_id": LANGUAGES | ({"beijing_dialect": 2074, "sichuan_dialect": 2062} if speakers else {}),
    }  # fmt: skip
    config: Json = dummy.CHAT_IDS | dummy.TTS_IDS | {
        "architectures": ["Qwen3TTSForConditionalGeneration"], "model_type": "qwen3_tts", "tts_model_size": "1b7",
        "tokenizer_type": "qwen3_tts_tokenizer_12hz", "talker_config": talker,
        "tts_model_type": next(key for key, name in TASK_TYPES.items() if name == variant),
    }  # fmt: skip
    shapes = _talker(talker)
    if variant == "Base":
        speaker = config["speaker_encoder_config"] = {"enc_dim": talker["hidden_size"], "sample_rate": 24000}
        speaker |= {"enc_channels": [32, 32, 32, 32, 96]} if size == "tiny" else {}
        shapes |= shapes_of(lambda: cloning.speaker_encoder(speaker), "speaker_encoder.")
    write_json(folder / "config.json", config)
    write_json(folder / "generation_config.json", SAMPLING)
    write_json(folder / "preprocessor_config.json", {"processor_class": "Qwen3TTSProcessor", "padding_side": "left"})
    dummy.write_tokenizer(folder, dummy.QWEN3_TOKENS, dummy.media_tokens(dummy.QWEN3_MEDIA))
    rules: Json = dummy.SPEECH_RULES | {
        "*cluster_usage": {"mean": 1}, "*initialized": {"mean": 1, "std": 0}, "*embedding_sum": {"std": 0.25},
        "*embed_sum": {"std": 0.5}, "encoder.encoder.layers.0.conv.weight": {"gain": 10},
    }  # fmt: skip
    tokenizer = _speech_tokenizer(folder / "speech_tokenizer", size)
    return {".": recipes(shapes, "BF16", rules), "speech_tokenizer": recipes(tokenizer, "F32", rules)}
