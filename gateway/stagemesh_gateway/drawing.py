"""The bodies of the routes for images, video and sound. Fields that are not OpenAI's have vLLM-Omni's names."""

import re
from typing import Annotated, Any, Literal

from pydantic import AliasChoices, BeforeValidator, Field, StrictBool, model_validator

from stagemesh.canvas import Canvas
from stagemesh.errors import RequestError
from stagemesh.messages import Lora
from stagemesh_gateway.bodies import Body, ChatBody, Scale, Seed, Staged
from stagemesh_gateway.parsing import from_form

MAX_IMAGES = 10


def _addresses(value: Any) -> Any:
    """A URL, or an object such as {"image_url": URL}, or a list of either."""
    found = []
    given = [from_form(one) for one in (value if isinstance(value, list) else [value])]
    for one in (one for some in given for one in (some if isinstance(some, list) else [some])):
        while isinstance(one, dict):
            if len(one) != 1 or not next(iter(one)).endswith("url"):
                raise ValueError("give a URL or a data: URL; this server keeps no files with ids")
            (one,) = one.values()
        found.append(one)
    return found


Prompt = Annotated[str, Field(max_length=32_000), BeforeValidator(lambda v: _as_typed(v) if isinstance(v, str) else v)]
Whole = Annotated[int, Field(ge=-(2**31), lt=2**31)]  # a model has its own range, which its refusal states
Side = Annotated[int, Field(ge=1, lt=2**31)]
Addresses = Annotated[list[str], BeforeValidator(_addresses), Field(max_length=16)]


def _as_typed(text: str) -> str:
    """A form sends line ends as CRLF. A prompt read from a file brings its last one, and maybe a BOM."""
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    return words if "\n" in text[len(words := text.rstrip()) :] else text


class LoraChoice(Body):
    name: str = Field(max_length=256, validation_alias=AliasChoices("name", "lora_name", "adapter"))
    scale: float = Field(1, ge=-10, le=10, validation_alias=AliasChoices("scale", "lora_scale"))

    @model_validator(mode="before")
    @classmethod
    def _by_name(cls, data: Any) -> Any:
        if isinstance(data := from_form(data), dict) and any(
            data.get(key) for key in ("path", "lora_path", "local_path")
        ):
            raise ValueError("a LoRA is chosen by `name` from those that the server lists, and never by a path")
        return {"name": data} if isinstance(data, str) else data


class Denoising(Body):
    negative_prompt: Prompt | None = None
    num_inference_steps: Whole | None = None
    guidance_scale: Scale | None = None
    guidance_scale_2: Scale | None = None
    true_cfg_scale: Scale | None = None
    flow_shift: float | None = Field(None, ge=0.01, le=100)
    strength: float | None = Field(None, gt=0, le=1)
    quality: Literal["auto", "standard", "high", "hd", "xhigh", "max", "low", "medium", "lossless"] | None = None
    size: str | None = Field(None, max_length=32)
    width: Side | None = None
    height: Side | None = None
    lora: LoraChoice | None = None
    extra_params: Annotated[dict[str, StrictBool | float | bool], BeforeValidator(from_form)] | None = Field(
        None, max_length=16, validation_alias=AliasChoices("extra_params", "extra_args")
    )
    bot_task: str | None = Field(None, max_length=32)
    use_system_prompt: Literal["None", "en_unified", "custom"] | None = None
    system_prompt: Prompt | None = None
    vae_use_tiling: bool | None = None
    vae_use_slicing: bool | None = None  # each result is decoded alone in any case
    generator_device: Literal["cpu"] = "cpu"

    def params(self) -> dict[str, Any]:
        params = super().params()
        if self.size and self.size != "auto":
            if not (size := re.fullmatch(r"\s*0*([1-9]\d{0,8})\s*[xX\u00d7]\s*0*([1-9]\d{0,8})\s*", self.size)):
                raise RequestError("`size` must be `auto`, or a width and a height such as 1024x768.", "size")
            for key, side in zip(("width", "height"), map(int, size.groups()), strict=True):
                if params.setdefault(key, side) != side:
                    raise RequestError(f"`size` and `{key}` differ.", "size")
        if self.quality not in ("low", "medium", "lossless"):  # a model's defaults are already its best
            params.pop("quality", None)
        return params | ({"lora": Lora(self.lora.name, self.lora.scale)} if self.lora else {})


class AnyChatBody(Denoising, ChatBody):
    num_outputs_per_prompt: int = Field(1, ge=1, le=MAX_IMAGES)
    return_stage_metrics: bool = False


class Drawn(Denoising, Staged):
    model: str | None = None
    seed: Seed | None = None
    user: str | None = None
    safety_identifier: str | None = None

    def params(self) -> dict[str, Any]:
        return {key: value for key, value in super().params().items() if key not in ("prompt", "response_format")}


class ImageBody(Drawn):
    prompt: Prompt
    n: int = Field(1, ge=1, le=MAX_IMAGES)
    response_format: Literal["b64_json", "url", "file"] = "b64_json"
    output_format: Literal["png", "jpeg", "webp"] = "png"
    output_compression: int = Field(100, ge=0, le=100)
    background: Literal["auto", "opaque"] = "auto"
    moderation: Literal["auto", "low"] = "auto"
    stream: bool = False
    partial_images: int | None = Field(None, ge=0, le=3)
    return_stage_metrics: bool = False

    def params(self) -> dict[str, Any]:
        if self.partial_images and not self.stream:
            raise RequestError("`partial_images` needs `stream: true`.", "partial_images")
        if self.return_stage_metrics and (self.stream or self.response_format == "file"):
            raise RequestError("`return_stage_metrics` needs a whole reply in JSON.", "return_stage_metrics")
        if self.stream and self.response_format != "b64_json":
            raise RequestError("Streamed images are always `b64_json`.", "response_format")
        return {key: value for key, value in super().params().items() if (key, value) != ("partial_images", 0)}


class EditBody(ImageBody):
    """Each of these may be files instead."""

    image: Addresses = []
    images: Addresses = []
    url: Addresses = []
    reference_image: Addresses = []
    mask: Addresses = []
    mask_image: Addresses = []


class VideoBody(Drawn):
    prompt: Prompt
    seconds: float | None = Field(None, gt=0, le=86400)
    num_frames: Whole | None = None
    fps: float | None = Field(None, ge=1, le=120)
    aspect_ratio: str | None = Field(None, pattern=r"^[1-9]\d?:[1-9]\d?$")
    short_edge: Side | None = None
    boundary_ratio: float | None = Field(None, ge=0, le=1)
    num_outputs_per_prompt: int = Field(1, ge=1, le=1)
    output_format: Literal["mp4", "mkv"] = "mp4"
    return_stage_metrics: Literal[False, "false"] = False
    generate_sound: Literal[False, "false"] = False
    enable_frame_interpolation: Literal[False, "false"] = False
    # Each of these may be files instead.
    input_reference: Addresses = []
    input_references: Addresses = []
    image_reference: Addresses = []
    video_reference: Addresses = []
    source_video: Addresses = []
    control_reference: Addresses = []
    mask: Addresses = []
    video_noise_mask: Addresses = []

    def shaped(self, canvas: Canvas | None) -> dict[str, Any]:
        params = self.params() | {"container": self.output_format, "progress": True}
        if canvas and (self.aspect_ratio or self.short_edge):
            if params.keys() & {"width", "height"}:
                raise RequestError("Give `size`, or `aspect_ratio` and `short_edge`, but not both.", "size")
            usual = canvas.defaults.width or 512, canvas.defaults.height or 512
            ratio = tuple(map(int, self.aspect_ratio.split(":"))) if self.aspect_ratio else usual
            short = self.short_edge or min(usual)
            sides = (short if side == min(ratio) else canvas.round(short * side / min(ratio)) for side in ratio)
            params |= dict(zip(("width", "height"), sides, strict=True))
        return params


class SoundBody(Drawn):
    input: Prompt
    audio_length: float | None = Field(None, ge=0.05, le=86400)
    audio_start: float | None = Field(None, ge=0, le=86400)
    response_format: Literal["wav", "flac", "mp3", "opus", "aac", "pcm"] = "wav"
    speed: float = Field(1, ge=0.25, le=4)
    stream_format: Literal["audio"] = "audio"
    return_stage_metrics: Literal[False] = False


class Paging(Body):
    after: str | None = None
    limit: int = Field(20, ge=0, le=100)
    order: Literal["asc", "desc"] = "desc"


class Download(Body):
    variant: Literal["video", "thumbnail"] = "video"
