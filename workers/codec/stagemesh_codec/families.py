"""Recognises checkpoints by their config. `serve` imports this, so it must stay light."""

from typing import Any

from stagemesh.graph import StageSpec


def piper(config: dict[str, Any]) -> dict[str, StageSpec] | None:
    if "phoneme_id_map" not in config:
        return None
    return {
        "acoustic": StageSpec("codec", "piper-acoustic"),
        "vocoder": StageSpec("codec", "piper-vocoder", inputs=["acoustic"], output="audio"),
    }
