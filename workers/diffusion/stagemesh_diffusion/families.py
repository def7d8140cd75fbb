"""Recognises diffusers checkpoints. `serve` imports this, so only an unlisted pipeline makes it import torch."""

import inspect
from typing import Any

from stagemesh.errors import SetupError
from stagemesh.graph import StageSpec
from stagemesh.messages import Modality
from stagemesh_diffusion.catalog import FAMILIES

SOUND_LENGTHS = ("audio_length_in_s", "audio_end_in_s", "audio_duration", "duration")
FRAME_COUNTS = ("num_frames", "video_length")


def diffusers_class(name: str) -> Any:
    try:
        import diffusers
    except ModuleNotFoundError:
        raise SetupError(f"{name} needs diffusers. Install Stagemesh with its extras: pip install '.[all]'") from None
    if not hasattr(diffusers, name):
        raise SetupError(f"diffusers {diffusers.__version__} has no {name}, and a checkpoint's own code is never run")
    return getattr(diffusers, name)


def output_of(pipeline: Any) -> Modality:
    takes = inspect.signature(pipeline.__call__).parameters.keys()
    return "video" if takes & FRAME_COUNTS else "audio" if takes & SOUND_LENGTHS else "image"


def recognise(config: dict[str, Any]) -> dict[str, StageSpec] | None:
    if "Pipeline" not in (name := str(config.get("_class_name"))):
        return None
    if name not in FAMILIES:
        return {"pipeline": StageSpec("diffusion", "pipeline", output=output_of(diffusers_class(name)))}
    return {
        "encode": StageSpec("diffusion", "encode"),
        "denoise": StageSpec("diffusion", "denoise", inputs=["encode"]),
        "decode": StageSpec("diffusion", "decode", inputs=["denoise"], output=FAMILIES[name].output),
    }
