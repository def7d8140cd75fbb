"""The families that are split into three stages, and what is particular to each. No torch.

The sampling itself is not here. Each request runs the family's own diffusers pipeline, as `script.py` describes.
"""

from collections.abc import Mapping
from typing import Any

from msgspec.structs import replace

from stagemesh.canvas import Canvas
from stagemesh.errors import RequestError
from stagemesh.messages import Brief, Modality, Params

Json = dict[str, Any]
FAMILIES: dict[str, type["Family"]] = {}
"""By the `_class_name` of a checkpoint."""


def canvas(output: Modality, **defaults: Any) -> Canvas:
    return Canvas(Params(**defaults), 1920 * 1088 if output == "video" else 2048 * 2048, max_steps=200, max_frames=241)


def _square(steps: int, **defaults: Any) -> Canvas:
    return canvas("image", width=1024, height=1024, num_inference_steps=steps, **defaults)


class Family:
    output: Modality = "image"
    # Its pipelines: from a prompt alone, with an image too, and with a mask as well.
    plain: str | None = None
    edit: str | None = None
    masked: str | None = None
    redraws = True  # `edit` starts from the image with noise added, and does not just refer to it
    encoders: tuple[str, ...] = ("encode_prompt",)  # the pipeline's methods that the first stage runs
    window = 512  # a prompt of this many tokens, with its template, would be cut short
    drops_padding = False  # so the padding of a prompt need not be computed
    shared: tuple[str, ...] = ()  # the transformer's arguments that have no batch dimension
    ragged: str | None = None  # the argument whose length may differ within a batch
    exact_vae = False  # its VAE needs float32
    caches_steps = True

    def __init_subclass__(cls, names: tuple[str, ...]) -> None:
        FAMILIES.update(dict.fromkeys(names, cls))

    def __init__(self, name: str, index: Json, configs: Mapping[str, Any]) -> None:
        self.name, self.index, self.configs = name.lower(), index, configs
        self.dit, self.vae = configs.get("transformer") or configs["transformer_2"], configs["vae"]

    def canvas(self) -> Canvas:
        raise NotImplementedError

    def full_canvas(self) -> Canvas:
        """With the inputs that its pipelines imply, and the smaller defaults that a dummy checkpoint brings."""
        own = self.canvas()
        images = own.images if own.images[1] else (int(not self.plain), int(bool(self.edit)))
        defaults = Params(**own.defaults.given() | self.index.get("_defaults", {}))
        return replace(own, defaults=defaults, images=images, takes_mask=bool(self.masked))

    def blank(self) -> Json:
        """The shapes that `encoders` return without guidance, so that a stage can warm up with no text encoder."""
        raise NotImplementedError

    def adjust(self, arguments: Json, params: Params, brief: Brief) -> None:
        """Changes the usual arguments into this family's."""

    def prepare(self, scheduler: Any) -> None:
        """Corrects the checkpoint's scheduler."""

    def passes(self, params: Params) -> int:
        """How many times it denoises and decodes."""
        return 1


class ZImage(Family, names=("ZImagePipeline",)):
    plain, edit, masked = "ZImagePipeline", "ZImageImg2ImgPipeline", "ZImageInpaintPipeline"
    drops_padding, ragged = True, "cap_feats"

    def canvas(self) -> Canvas:
        turbo = self.configs["scheduler"].shift <= 3  # the one value in which its configs differ from the base model's
        base = _square(8, guidance_scale=0) if turbo else _square(50, guidance_scale=4)
        return replace(base, threshold=0, extras={"cfg_normalization": "boolean", "cfg_truncation": "number"})

    def blank(self) -> Json:
        return {"encode_prompt": [[(32, self.dit.cap_feat_dim)], []]}


class QwenImage(Family, names=("QwenImagePipeline",)):
    plain: str | None = "QwenImagePipeline"
    edit: str | None = "QwenImageImg2ImgPipeline"
    masked: str | None = "QwenImageInpaintPipeline"
    window, ragged = 34 + 512 + 1, "encoder_hidden_states"

    def canvas(self) -> Canvas:
        base = _square(50, true_cfg_scale=4, negative_prompt=" ")
        return replace(base, switch="true_cfg_scale", guided=False, min_steps=2)  # its schedule of one step is 0 / 0

    def blank(self) -> Json:
        return {"encode_prompt": [(1, 32, self.dit.joint_attention_dim), None]}


class QwenEdit(QwenImage, names=("QwenImageEditPipeline",)):
    plain, edit = None, "QwenImageEditPipeline"
    masked: str | None = "QwenImageEditInpaintPipeline"
    redraws, window = False, 4096

    def canvas(self) -> Canvas:
        return replace(super().canvas(), rescales=True)

    def adjust(self, arguments: Json, params: Params, brief: Brief) -> None:
        if brief.mask:
            height, width = brief.images[0].shape[:2]
            size = [round(1024 * ratio**0.5 / 32) * 32 for ratio in (width / height, height / width)]
            if size != [params.width, params.height]:
                raise RequestError("With a mask, this model makes only {}x{} of this image.".format(*size), "size")


class QwenEditPlus(QwenEdit, names=("QwenImageEditPlusPipeline",)):
    edit, masked = "QwenImageEditPlusPipeline", None

    def canvas(self) -> Canvas:
        base = super().canvas()
        return replace(base, defaults=replace(base.defaults, num_inference_steps=40), images=(1, 4))


class Flux(Family, names=("FluxPipeline",)):
    plain, edit, masked = "FluxPipeline", "FluxImg2ImgPipeline", "FluxInpaintPipeline"
    shared = ("txt_ids", "img_ids")

    def canvas(self) -> Canvas:
        dev = self.dit.guidance_embeds
        base = _square(28 if dev else 4, guidance_scale=3.5 if dev else 0, true_cfg_scale=1, negative_prompt="")
        return replace(base, switch="true_cfg_scale", guided=dev)

    def blank(self) -> Json:
        return {
            "encode_prompt": [(1, 512, self.dit.joint_attention_dim), (1, self.dit.pooled_projection_dim), (512, 3)]
        }


class Flux2(Family, names=("Flux2Pipeline",)):
    plain = edit = "Flux2Pipeline"
    redraws, shared = False, ("txt_ids", "img_ids")

    def canvas(self) -> Canvas:
        return replace(_square(50, guidance_scale=4), images=(0, 10))

    def blank(self) -> Json:
        return {"encode_prompt": [(1, 512, self.dit.joint_attention_dim), (1, 512, 4)]}


class Klein(Flux2, names=("Flux2KleinPipeline",)):
    plain = edit = "Flux2KleinPipeline"
    masked = "Flux2KleinInpaintPipeline"

    def canvas(self) -> Canvas:
        if self.index.get("is_distilled"):
            return replace(_square(4, guidance_scale=1), images=(0, 10), guided=False)
        return super().canvas()

    def adjust(self, arguments: Json, params: Params, brief: Brief) -> None:
        if brief.mask and arguments["width"] * arguments["height"] > 1024 * 1024:
            raise RequestError("With a mask, this model makes at most as many pixels as 1024x1024.", "size")


class Sd3(Family, names=("StableDiffusion3Pipeline",)):
    plain, edit = "StableDiffusion3Pipeline", "StableDiffusion3Img2ImgPipeline"
    masked, window = "StableDiffusion3InpaintPipeline", 256
    caches_steps = False  # its last block returns no text states, which diffusers' cache expects

    def canvas(self) -> Canvas:
        turbo = "turbo" in self.name  # nothing in its configs says so
        base = _square(4, guidance_scale=0) if turbo else _square(28, guidance_scale=4.5 if self.dit.qk_norm else 7)
        return replace(base, max_side=16 * self.dit.pos_embed_max_size)

    def blank(self) -> Json:
        text, pooled = (1, 333, self.dit.joint_attention_dim), (1, self.dit.pooled_projection_dim)
        return {"encode_prompt": [text, None, pooled, None]}


class Wan(Family, names=("WanPipeline", "WanImageToVideoPipeline")):
    output: Modality = "video"
    redraws, drops_padding, exact_vae = False, True, True
    encoders = ("encode_prompt", "encode_image")

    def __init__(self, name: str, index: Json, configs: Mapping[str, Any]) -> None:
        super().__init__(name, index, configs)
        self._choose_pipelines()

    def _choose_pipelines(self) -> None:
        from_text = self.index["_class_name"] == "WanPipeline"
        self.plain = "WanPipeline" if from_text else None
        self.edit = "WanImageToVideoPipeline" if self.index.get("expand_timesteps") or not from_text else None

    def canvas(self) -> Canvas:
        usual = {
            "width": 832,
            "height": 480,
            "num_frames": 81,
            "fps": 16,
            "num_inference_steps": 50,
            "guidance_scale": 5,
        }
        own: Json = {}
        if self.index.get("expand_timesteps"):
            own = {"width": 1280, "height": 704, "num_frames": 121, "fps": 24}
        elif self.index.get("boundary_ratio"):
            high, low = (4, 3) if self.plain else (3.5, 3.5)
            own = {"width": 1280, "height": 720, "num_inference_steps": 40, "guidance_scale": high}
            own["guidance_scale_2"] = low
        base = canvas("video", **usual | own)
        base = replace(base, multiple=2 * self.vae.scale_factor_spatial, frame_multiple=4, rescales=True)
        takes_last_frame = not self.plain and (not self.dit.image_dim or self.dit.pos_embed_seq_len)
        return replace(base, images=(1, 2)) if takes_last_frame else base

    def blank(self) -> Json:
        seen = {"encode_image": (1, 257, width)} if (width := self.dit.get("image_dim")) else {}
        return {"encode_prompt": [(1, 512, self.dit.text_dim), None], **seen}

    def adjust(self, arguments: Json, params: Params, brief: Brief) -> None:
        if len(brief.images) == 2:
            arguments["image"], arguments["last_image"] = arguments["image"]


class Vace(Wan, names=("WanVACEPipeline",)):
    shared = ("control_hidden_states_scale",)

    def _choose_pipelines(self) -> None:
        self.plain = self.edit = self.masked = "WanVACEPipeline"

    def canvas(self) -> Canvas:
        extras: Json = {"conditioning_scale": "number"}
        return replace(super().canvas(), images=(0, 4), takes_video=True, rescales=False, extras=extras)

    def adjust(self, arguments: Json, params: Params, brief: Brief) -> None:
        if images := arguments.pop("image", None):
            arguments["reference_images"] = images
        if brief.video:
            arguments["video"] = arguments["video"][: params.num_frames]


class Helios(Wan, names=("HeliosPipeline",)):
    caches_steps = False  # diffusers' cache does not know its blocks

    def _choose_pipelines(self) -> None:
        self.plain = self.edit = self.index["_class_name"]

    def canvas(self) -> Canvas:
        base = canvas("video", width=640, height=384, num_frames=129, fps=24, num_inference_steps=50, guidance_scale=5)
        return replace(base, frame_multiple=4, max_frames=1441, takes_video=True, rescales=True)

    def passes(self, params: Params) -> int:
        return -(-(params.num_frames or 1) // 33)


class HeliosPyramid(Helios, names=("HeliosPyramidPipeline",)):
    """It denoises at a quarter, a half and the whole of the size, with a third of the steps each."""

    def canvas(self) -> Canvas:
        base, distilled = super().canvas(), bool(self.index.get("is_distilled"))
        defaults = replace(base.defaults, num_inference_steps=60)
        if distilled:
            defaults = replace(defaults, num_inference_steps=6, guidance_scale=1)
        extras: Json = {"use_zero_init": "boolean", "zero_steps": "number"}
        extras = {"is_amplify_first_chunk": "boolean"} if distilled else extras
        return replace(base, defaults=defaults, multiple=64, step_multiple=3, guided=not distilled, extras=extras)

    def prepare(self, scheduler: Any) -> None:
        """At exactly a third the noise's covariance is singular, and rounding decides whether it can be factorised."""
        scheduler.register_to_config(gamma=min(scheduler.config.gamma, 0.333333))

    def adjust(self, arguments: Json, params: Params, brief: Brief) -> None:
        arguments["pyramid_num_inference_steps_list"] = [arguments.pop("num_inference_steps") // 3] * 3


class StableAudio(Family, names=("StableAudioPipeline",)):
    output, plain = "audio", "StableAudioPipeline"
    encoders = ("encode_prompt", "encode_duration")
    window, shared, exact_vae, caches_steps = 128, ("rotary_embedding",), True, False

    def canvas(self) -> Canvas:
        samples = self.dit.sample_size
        for ratio in self.vae.downsampling_ratios:
            samples *= ratio
        base = canvas("audio", num_inference_steps=100, guidance_scale=7)
        return replace(base, max_seconds=samples / self.vae.sampling_rate)

    def blank(self) -> Json:
        width = self.dit.cross_attention_input_dim
        return {"encode_prompt": (1, 128, width), "encode_duration": [(1, 1, width)] * 2}

    def adjust(self, arguments: Json, params: Params, brief: Brief) -> None:
        start = arguments["audio_start_in_s"] = params.audio_start or 0
        arguments["audio_end_in_s"] = min(start + (params.audio_length or 0), self.canvas().max_seconds or 0)
