"""Helpers for the tests of diffusion models."""

import base64
import functools
import io

import av
import numpy as np
import PIL.Image

from harness import image_file


def pixels(data):
    data = base64.b64decode(data.rpartition(",")[2]) if isinstance(data, str) else data
    return np.asarray(PIL.Image.open(io.BytesIO(data))).astype(int)


def frames(data):
    with av.open(io.BytesIO(data)) as file:
        return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)]).astype(int)


def same_picture(a, b):
    return a.shape == b.shape and np.abs(a - b).max() <= 1 and a.std() > 5


def photo(width=64, height=64, seed=0):
    blots = np.random.default_rng(seed).integers(0, 256, (4, 4, 3), np.uint8)
    return PIL.Image.fromarray(blots).resize((width, height))


def upload(image, kind="PNG", **options):
    return f"picture.{kind.lower()}", image_file(image, kind, **options)


@functools.cache
def _pipeline(checkpoint):
    from diffusers import DiffusionPipeline

    return DiffusionPipeline.from_pretrained(checkpoint)


def plain(checkpoint, prompt, seed, lora=None, scale=1, **arguments):
    """What diffusers itself makes."""
    import torch

    pipeline = _pipeline(checkpoint)
    pipeline.set_progress_bar_config(disable=True)
    if lora:
        pipeline.load_lora_weights(lora, adapter_name="a")
        pipeline.set_adapters("a", scale)
    generator = torch.Generator("cpu").manual_seed(seed)
    made = pipeline(prompt=prompt, generator=generator, output_type="np", return_dict=False, **arguments)[0][0]
    if lora:
        pipeline.unload_lora_weights()
    return np.round(made * 255).astype(int)


def write_lora(checkpoint, file, seed, part="transformer"):
    import safetensors.torch
    import torch

    stored = safetensors.torch.load_file(checkpoint / part / "diffusion_pytorch_model.safetensors")
    noise, tensors = torch.Generator().manual_seed(seed), {}
    for name, weight in stored.items():
        if name.endswith(("to_q.weight", "to_v.weight")):
            layer = f"{part.removesuffix('_2')}.{name.removesuffix('.weight')}"
            tensors[f"{layer}.lora_A.weight"] = torch.randn(2, weight.shape[1], generator=noise) / 4
            tensors[f"{layer}.lora_B.weight"] = torch.randn(weight.shape[0], 2, generator=noise)
    safetensors.torch.save_file(tensors, file)
    return str(file)
