"""Recognises checkpoints by their config. `serve` imports this, so it must not import torch."""

from typing import Any

from stagemesh.graph import StageSpec
from stagemesh.messages import INPUT


def whisper(config: dict[str, Any]) -> dict[str, StageSpec] | None:
    return {"asr": StageSpec("llm", "whisper", output="transcript")} if config.get("model_type") == "whisper" else None


def chat(config: dict[str, Any]) -> dict[str, StageSpec] | None:
    architecture = (config.get("architectures") or [""])[0]
    text = architecture.endswith(("ForCausalLM", "LMHeadModel"))
    vision = architecture.endswith("ForConditionalGeneration") and "vision_config" in config
    return {"llm": StageSpec("llm", "chat", output="text")} if text or vision else None


def _speech(talker: str, codec: str, source: str) -> dict[str, StageSpec]:
    return {
        "talker": StageSpec("llm", talker, inputs=[source]),
        "code2wav": StageSpec("codec", codec, inputs=["talker"], output="audio"),
    }


def qwen3_tts(config: dict[str, Any]) -> dict[str, StageSpec] | None:
    known = config.get("model_type") == "qwen3_tts" and config.get("tokenizer_type") == "qwen3_tts_tokenizer_12hz"
    return _speech("qwen3-tts-talker", "qwen3-code2wav", INPUT) if known else None


def qwen_omni(config: dict[str, Any]) -> dict[str, StageSpec] | None:
    speech = {
        "qwen3_omni_moe": _speech("qwen3-omni-talker", "qwen3-code2wav", "thinker"),
        "qwen2_5_omni": _speech("qwen2.5-omni-talker", "qwen2.5-token2wav", "thinker"),
    }.get(config.get("model_type", ""))
    if not speech:
        return None
    thinker = {"thinker": StageSpec("llm", "thinker", output="text")}
    return thinker | speech if config.get("enable_audio_output", True) else thinker


def fish(config: dict[str, Any]) -> dict[str, StageSpec] | None:
    if config.get("model_type") != "fish_qwen3_omni":
        return None
    return {"voice": StageSpec("codec", "fish-voice")} | _speech("fish-talker", "fish-code2wav", "voice")


def cosyvoice(config: dict[str, Any]) -> dict[str, StageSpec] | None:
    if config.get("model_type") != "cosyvoice3":
        return None
    return {
        "voice": StageSpec("codec", "cosyvoice-voice"),
        "talker": StageSpec("llm", "cosyvoice-talker", inputs=["voice"]),
        "flow": StageSpec("codec", "cosyvoice-flow", inputs=["talker"]),
        "vocoder": StageSpec("codec", "cosyvoice-vocoder", inputs=["flow"], output="audio"),
    }


def unified(config: dict[str, Any]) -> dict[str, StageSpec] | None:
    if not (name := {"bagel": "bagel", "hunyuan_image_3_moe": "hunyuan-image"}.get(config.get("model_type", ""))):
        return None
    return {
        "thinker": StageSpec("llm", f"{name}-thinker", output="text"),
        "denoise": StageSpec("diffusion", f"{name}-denoise", inputs=["thinker"]),
        "decode": StageSpec("diffusion", f"{name}-decode", inputs=["denoise"], output="image"),
    }


def dynin(config: dict[str, Any]) -> dict[str, StageSpec] | None:
    if config.get("model_type") != "dynin_omni":
        return None
    return {
        "token2text": StageSpec("llm", "dynin-token2text", output="text"),
        "token2image": StageSpec("diffusion", "dynin-token2image", inputs=["token2text"], output="image"),
        "token2audio": StageSpec("codec", "dynin-token2audio", inputs=["token2text"], output="audio"),
    }
