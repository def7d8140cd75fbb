"""From a request's parameters to the arguments of a diffusers pipeline, and the description of what it takes."""

import inspect
from collections.abc import Collection, Mapping
from functools import cache
from typing import Any

import msgspec
import PIL.Image
import torch
from msgspec.structs import replace

from stagemesh.canvas import Canvas
from stagemesh.errors import RequestError, SetupError
from stagemesh.graph import Description
from stagemesh.messages import Brief, Modality, Params, Task, Tensor
from stagemesh.nn.placement import Positive
from stagemesh.stage import Options

Json = dict[str, Any]
TASKS: dict[Modality, tuple[Task, ...]] = {"image": ("image", "chat"), "video": ("video",), "audio": ("sound",)}
# These have the same name in every pipeline that takes them.
PASSED = (
    "negative_prompt", "width", "height", "num_frames", "num_inference_steps", "guidance_scale", "guidance_scale_2",
    "true_cfg_scale", "strength",
)  # fmt: skip


class Limits(Options):
    max_pixels: Positive | None = None
    max_steps: Positive | None = None
    max_frames: Positive | None = None


@cache
def takes(function: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def shift_key(scheduler: Any) -> str | None:
    """Where `flow_shift` goes. A scheduler that works the shift out from the size would ignore it."""
    config = scheduler.config
    if config.get("use_dynamic_shifting"):
        return None
    return (
        "flow_shift"
        if config.get("use_flow_sigmas") and "flow_shift" in config
        else "shift"
        if "shift" in config
        else None
    )


def describe(
    output: Modality, canvas: Canvas, parameters: Collection[str], defaults: Params, limits: Limits
) -> Description:
    own = {"image": ["quality"], "video": ["quality", "fps", "seconds"], "audio": []}[output]
    honoured = (*parameters, *own, "extra_params")
    if unknown := defaults.given().keys() - set(honoured):
        raise SetupError(f"this model cannot honour these `defaults`: {', '.join(sorted(unknown))}")
    chosen = {key: value for key, value in msgspec.structs.asdict(limits).items() if value}
    canvas = replace(canvas, defaults=Params(**canvas.defaults.given() | defaults.given()), **chosen)
    try:
        canvas.fit(Params(width=canvas.defaults.width, height=canvas.defaults.height), sample_brief(canvas))
    except RequestError as error:
        raise SetupError(f"the `defaults` do not fit this model and its `limits`. {error.message}") from None
    accepts: tuple[Modality, ...] = ("image",) if canvas.images[1] else ()
    return Description(TASKS[output], accepts, parameters=honoured, canvas=canvas)


def sample_brief(canvas: Canvas) -> Brief:
    return Brief("a cup" * canvas.prompted, [torch.zeros(64, 64, 3, dtype=torch.uint8).numpy()] * canvas.images[0])


def least(canvas: Canvas) -> Params:
    """A small request with no guidance, for a warm-up."""
    side, frames = (None if canvas.max_seconds else canvas.round(64)), 1 if canvas.defaults.fps else None
    params = Params(width=side, height=side, num_frames=frames, num_inference_steps=2 * canvas.step_multiple)
    setattr(params, canvas.switch, canvas.threshold)
    return params


def _picture(pixels: Tensor, size: tuple[int | None, int | None] = (None, None)) -> PIL.Image.Image:
    image = PIL.Image.fromarray(pixels)
    return image.resize((size[0], size[1]), PIL.Image.Resampling.LANCZOS) if size[0] and size[1] else image


def build(params: Params, brief: Brief, seed: int, redraws: bool) -> Json:
    """What is redrawn is first brought to the size of the result, which some pipelines do and others forget."""
    arguments = {key: value for key, value in params.given().items() if key in PASSED} | (params.extra_params or {})
    arguments |= {"prompt": brief.prompt, "generator": torch.Generator("cpu").manual_seed(seed)}
    size = params.width, params.height
    if images := [_picture(one, size) if redraws else _picture(one) for one in brief.images]:
        arguments["image"] = images if len(images) > 1 else images[0]
    if brief.video:
        arguments["video"] = [_picture(frame, size) for frame in brief.video.frames]
    if brief.mask and brief.video:
        masks = [_picture(one, size) for one in brief.mask]
        arguments["mask"] = (masks * len(brief.video.frames))[: params.num_frames]
    elif brief.mask:
        if len(images) > 1:
            raise RequestError("With a mask, this model takes one image.", "image")
        arguments["mask_image"] = _picture(brief.mask[0], size)
    return arguments


def conform(pipeline: Any, arguments: Json) -> Json:
    """Refuses what this pipeline has no argument for, though another of its family may."""
    known = takes(pipeline.__call__)
    for key in arguments.keys() - known.keys():
        raise RequestError(f"This model has no use for `{key}` with these inputs.", key, code="unsupported_parameter")
    if "mask_image" in arguments and "strength" in known:
        arguments.setdefault("strength", 1.0)  # what a mask marks is replaced, where pipelines differ on how much
    return arguments
