"""The nodes. A number at its lowest value, or an empty text, leaves the choice to the model."""

import base64
import io
import json
from typing import Any, ClassVar

import torch
from comfy.utils import ProgressBar
from comfy_api.input_impl import VideoFromFile

from . import tensors
from .gateway import Gateway, Json

Inputs = dict[str, tuple[Any, ...]]


def _text(tooltip: str, multiline: bool = False) -> tuple[str, Json]:
    return "STRING", {"default": "", "multiline": multiline, "tooltip": tooltip}


def _number(unset: float, most: float, step: float = 1) -> tuple[str, Json]:
    options = {"default": unset, "min": unset, "max": most, "step": step, "tooltip": f"{unset} is the model's default."}
    return "INT" if isinstance(step, int) else "FLOAT", options


_DRAWING: Inputs = {
    "prompt": _text("", True), "negative_prompt": _text("", True), "width": _number(0, 4096, 16),
    "height": _number(0, 4096, 16), "num_inference_steps": _number(0, 200), "guidance_scale": _number(-1, 50, 0.1),
}  # fmt: skip
_EVERY: Inputs = {
    "seed": ("INT", {"default": 0, "min": 0, "max": 2**64 - 1, "control_after_generate": True}),
    "model": _text("Empty for the one served model that can do this."),
    "url": _text("The gateway. Empty for STAGEMESH_URL, or else http://127.0.0.1:8091."),
    "extra": _text('More fields of the request, as JSON: {"lora": "ink"}'),
}


class _Node:
    CATEGORY, FUNCTION = "Stagemesh", "run"
    TASK: ClassVar[str]
    FIELDS: ClassVar[Inputs]  # widgets, named as the request's fields
    LINKED: ClassVar[Inputs] = {}
    OPTIONAL: ClassVar[Inputs] = {}

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Inputs]:
        return {"required": cls.LINKED | cls.FIELDS | _EVERY, "optional": cls.OPTIONAL}

    async def run(self, seed: int, model: str, url: str, extra: str, **inputs: Any) -> tuple[Any, ...]:
        gateway, widgets = Gateway(url), {name: inputs.pop(name) for name in self.FIELDS}
        body = {name: value for name, value in widgets.items() if value not in ("", self.FIELDS[name][1]["default"])}
        try:
            more = {**json.loads(extra.strip() or "{}")}
        except (ValueError, TypeError):
            raise ValueError('`extra` must be a JSON object, such as {"lora": "ink"}') from None
        body |= {"seed": seed, "model": await gateway.model(model, self.TASK)} | more
        return await self.make(gateway, body, **inputs)

    async def make(self, gateway: Gateway, body: Json, **linked: Any) -> tuple[Any, ...]:
        raise NotImplementedError


async def _images(gateway: Gateway, route: str, body: Json) -> torch.Tensor:
    return tensors.as_images([one["b64_json"] for one in (await gateway.ask(f"images/{route}", body))["data"]])


class Image(_Node):
    TASK, RETURN_TYPES = "image", ("IMAGE",)
    FIELDS = _DRAWING | {"n": ("INT", {"default": 1, "min": 1, "max": 10, "tooltip": "Image i uses seed + i."})}

    async def make(self, gateway: Gateway, body: Json, **linked: Any) -> tuple[Any, ...]:
        return (await _images(gateway, "generations", body),)


class Edit(_Node):
    DESCRIPTION = "Edits each image of the batch. `references` are further inputs, for a model that takes several."
    TASK, RETURN_TYPES = "image", ("IMAGE",)
    FIELDS = _DRAWING | {"strength": _number(0, 1, 0.01)}
    LINKED: ClassVar[Inputs] = {"image": ("IMAGE",)}
    OPTIONAL: ClassVar[Inputs] = {"mask": ("MASK",), "references": ("IMAGE",)}

    async def make(self, gateway: Gateway, body: Json, **linked: Any) -> tuple[Any, ...]:
        images, others = tensors.image_urls(linked["image"]), tensors.image_urls(linked.get("references"))
        masks = tensors.mask_urls(linked.get("mask"), *linked["image"].shape[1:3])
        if len(masks) not in (0, 1, len(images)):
            raise ValueError(f"There are {len(images)} images and {len(masks)} masks.")
        edited = []
        for i, image in enumerate(images):
            own = {"image": [image, *others], "mask_image": masks[i : i + 1] or masks}
            edited.append(await _images(gateway, "edits", body | own))
        return (torch.cat(edited),)


class Video(_Node):
    DESCRIPTION = "`image` is the first frame, or the references. `video` is redrawn or continued."
    TASK, RETURN_TYPES = "video", ("VIDEO",)
    FIELDS = _DRAWING | {"num_frames": _number(0, 1441), "fps": _number(0, 120, 0.5)}
    OPTIONAL: ClassVar[Inputs] = {"image": ("IMAGE",), "video": ("VIDEO",)}

    async def make(self, gateway: Gateway, body: Json, **linked: Any) -> tuple[Any, ...]:
        body["input_reference"] = tensors.image_urls(linked.get("image"))
        body["video_reference"] = tensors.video_urls(linked.get("video"))
        return (VideoFromFile(io.BytesIO(await gateway.video(body, ProgressBar(100).update_absolute))),)


class Speech(_Node):
    DESCRIPTION = "`ref_audio` is a voice to clone, and `ref_text` what is said in it."
    TASK, RETURN_TYPES = "speech", ("AUDIO",)
    FIELDS: ClassVar[Inputs] = {
        "input": _text("The text to speak.", True), "voice": _text("One of /v1/audio/voices."),
        "instructions": _text("The style, or a description of the voice."), "ref_text": _text(""),
        "speed": ("FLOAT", {"default": 1.0, "min": 0.25, "max": 4, "step": 0.05}),
    }  # fmt: skip
    OPTIONAL: ClassVar[Inputs] = {"ref_audio": ("AUDIO",)}

    async def make(self, gateway: Gateway, body: Json, **linked: Any) -> tuple[Any, ...]:
        body |= {"response_format": "wav", "ref_audio": tensors.audio_urls(linked.get("ref_audio")) or None}
        return (tensors.as_audio(await gateway.call("audio/speech", body)),)


class Chat(_Node):
    DESCRIPTION = "With a `voice`, the reply is also spoken."
    TASK, RETURN_TYPES = "chat", ("STRING", "AUDIO")
    FIELDS: ClassVar[Inputs] = {
        "prompt": _text("", True), "system": _text("", True), "voice": _text("Such as alloy. Empty for text alone."),
        "max_tokens": _number(0, 1 << 20), "temperature": _number(-1, 2, 0.05),
    }  # fmt: skip
    OPTIONAL: ClassVar[Inputs] = {"image": ("IMAGE",), "audio": ("AUDIO",), "video": ("VIDEO",)}

    async def make(self, gateway: Gateway, body: Json, **linked: Any) -> tuple[Any, ...]:
        media = {
            "image_url": tensors.image_urls(linked.get("image")), "video_url": tensors.video_urls(linked.get("video")),
            "audio_url": tensors.audio_urls(linked.get("audio")),
        }  # fmt: skip
        parts: list[Json] = [{"type": kind, kind: {"url": url}} for kind, urls in media.items() for url in urls]
        parts += [{"type": "text", "text": body.pop("prompt")}] if "prompt" in body else []
        system = [{"role": "system", "content": body.pop("system")}] if "system" in body else []
        body |= {"messages": [*system, {"role": "user", "content": parts}]}
        body |= {"modalities": ["text", "audio"] if "voice" in body else ["text"]}
        message = (await gateway.ask("chat/completions", body))["choices"][0]["message"]
        if spoken := message.get("audio"):
            return spoken["transcript"], tensors.as_audio(base64.b64decode(spoken["data"]))
        from comfy_execution.graph_utils import ExecutionBlocker

        return message["content"], ExecutionBlocker("Give the Stagemesh Chat node a `voice`, for it to speak.")
