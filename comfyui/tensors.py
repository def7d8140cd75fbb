"""Between ComfyUI's tensors and files.

IMAGE is float [batch, height, width, channels] from 0 to 1. MASK is [batch, height, width], and 1 where to redraw.
AUDIO has a `waveform` of [batch, channels, samples] and a `sample_rate`.
"""

import base64
import io
import wave
from collections.abc import Sequence
from typing import Any

import numpy as np
import PIL.Image
import torch


def data_url(data: bytes) -> str:
    return f"data:;base64,{base64.b64encode(data).decode()}"


def image_urls(images: torch.Tensor | None) -> list[str]:
    """Also for masks."""
    urls = []
    for one in () if images is None else images:
        pixels = one.float().clamp(0, 1).mul(255).round().to("cpu", torch.uint8).squeeze(-1).numpy()
        PIL.Image.fromarray(pixels).save(file := io.BytesIO(), "PNG", compress_level=1)
        urls.append(data_url(file.getvalue()))
    return urls


def mask_urls(mask: torch.Tensor | None, height: int, width: int) -> list[str]:
    """Load Image gives an empty 64x64 mask for an image that has none. As in ComfyUI, a mask is scaled to fit."""
    if mask is None or not mask.any():
        return []
    layers = mask.reshape(-1, 1, *mask.shape[-2:]).float()
    return image_urls(torch.nn.functional.interpolate(layers, (height, width), mode="bilinear")[:, 0])


def audio_urls(audio: dict[str, Any] | None) -> list[str]:
    urls = []
    for one in audio["waveform"] if audio else ():
        with wave.open(file := io.BytesIO(), "wb") as sound:
            sound.setparams((1, 2, audio["sample_rate"] if audio else 0, 0, "NONE", ""))
            sound.writeframes(
                one.float().mean(0).mul(32768).round().clamp(-32768, 32767).short().cpu().numpy().tobytes()
            )
        urls.append(data_url(file.getvalue()))
    return urls


def video_urls(video: Any) -> list[str]:
    if video is None:
        return []
    from comfy_api.util import VideoContainer

    video.save_to(file := io.BytesIO(), format=VideoContainer.MP4)
    return [data_url(file.getvalue())]


def as_images(encoded: Sequence[str]) -> torch.Tensor:
    pixels = [np.asarray(PIL.Image.open(io.BytesIO(base64.b64decode(one)))) for one in encoded]
    return torch.from_numpy(np.stack(pixels)).float() / 255


def as_audio(wav: bytes) -> dict[str, Any]:
    with wave.open(io.BytesIO(wav)) as sound:
        samples = np.frombuffer(sound.readframes(sound.getnframes()), "<i2").reshape(-1, sound.getnchannels())
        return {"waveform": torch.from_numpy(samples.T / np.float32(32768))[None], "sample_rate": sound.getframerate()}
