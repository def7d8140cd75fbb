"""Recognises checkpoints by their config. `serve` imports this, so it must not import torch."""

from typing import Any

from stagemesh.graph import StageSpec


def whisper(config: dict[str, Any]) -> dict[str, StageSpec] | None:
    return {"asr": StageSpec("llm", "whisper", output="transcript")} if config.get("model_type") == "whisper" else None


def chat(config: dict[str, Any]) -> dict[str, StageSpec] | None:
    architecture = (config.get("architectures") or [""])[0]
    text = architecture.endswith(("ForCausalLM", "LMHeadModel"))
    vision = architecture.endswith("ForConditionalGeneration") and "vision_config" in config
    return {"llm": StageSpec("llm", "chat", output="text")} if text or vision else None
