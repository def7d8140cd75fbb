"""Any other diffusers pipeline, as one stage. What it takes is read from its signature.

Requests run one after another, because nothing says what state such a pipeline keeps on its models.
"""

from collections.abc import AsyncGenerator, AsyncIterator
from typing import Any

import msgspec
import numpy as np
import torch
from diffusers.pipelines import auto_pipeline
from greenlet import getcurrent, greenlet
from msgspec.structs import replace

from stagemesh import memory
from stagemesh.canvas import Canvas
from stagemesh.errors import RequestError, SetupError
from stagemesh.messages import Audio, Brief, Chunk, Params, Picture, Progress, Text
from stagemesh.nn.placement import Positive, budget
from stagemesh.stage import Context, GeneratorStage, Job
from stagemesh_diffusion import arguments, catalog, tuning
from stagemesh_diffusion.clip import ClipWriter
from stagemesh_diffusion.decode import finite
from stagemesh_diffusion.encode import read_brief
from stagemesh_diffusion.families import FRAME_COUNTS, SOUND_LENGTHS, diffusers_class, output_of
from stagemesh_diffusion.lora import Adapters, Listed
from stagemesh_diffusion.script import Bar
from stagemesh_diffusion.source import Folder

_EDITS = auto_pipeline.AUTO_IMAGE2IMAGE_PIPELINES_MAPPING, auto_pipeline.AUTO_INPAINT_PIPELINES_MAPPING
MAX_SECONDS = 600


class WholeOptions(tuning.LinearOptions):
    slots: Any = 1
    defaults: Params = msgspec.field(default_factory=Params)
    limits: arguments.Limits = msgspec.field(default_factory=arguments.Limits)
    loras: Listed = {}  # noqa: RUF012
    vae_tiling: bool = False
    sample_rate: Positive | None = None


class WholeStage(GeneratorStage):
    slots = 1

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        options = context.options(WholeOptions)
        if options.slots != 1:
            raise SetupError("option `slots`: a whole pipeline runs one request at a time; add replicas instead")
        budget(context)
        folder, place = Folder(context.model_path()), tuning.placement(options)
        kind = diffusers_class(str(folder.index.get("_class_name")))
        try:
            self._pipeline = pipeline = kind.from_pretrained(folder.path, dtype=place.dtype, use_safetensors=True)
        except (OSError, ValueError) as error:
            raise SetupError(f"cannot load {folder.path}: {error}") from None
        models = {name: one for name, one in pipeline.components.items() if isinstance(one, torch.nn.Module)}
        self._denoisers = {name: one for name, one in models.items() if name.startswith(("transformer", "unet"))}
        self._adapters = Adapters(kind, self._denoisers, options.loras)
        for name, model in models.items():
            if name in self._denoisers and (options.compile or options.quantize or options.attention):
                tuning.tune(model, options, place)
            elif options.offload:
                tuning.offload(model, place)
            else:
                model.to(place.device)
        if options.vae_tiling:
            if not hasattr(models.get("vae"), "tiled_decode"):
                raise SetupError(f"option `vae_tiling`: diffusers cannot tile the decoder of {kind.__name__}")
            pipeline.vae.enable_tiling()
        self._run = tuning.Runner(replace(options, compile=False), place)
        tuning.share_cores(context, options, place, *models.values())
        self._output = output_of(kind)
        rates = (
            model.config.get("sampling_rate")
            if isinstance(model.config, dict)
            else getattr(model.config, "sampling_rate", None)
            for model in models.values()
        )
        self._rate = options.sample_rate or next(filter(None, rates), 0)
        if self._output == "audio" and not self._rate:
            raise SetupError("this pipeline's configs give no sampling rate; set the option `sample_rate`")
        self._describe(kind, options)

    def _describe(self, kind: Any, options: WholeOptions) -> None:
        own = arguments.takes(kind.__call__)
        edit, masked = (auto_pipeline._get_task_class(mapping, kind.__name__, False) for mapping in _EDITS)
        self._edit, self._masked = kind if "image" in own else edit, kind if "mask_image" in own else masked
        known = {key for one in (kind, self._edit, self._masked) if one for key in arguments.takes(one.__call__)}
        self._names = {"num_frames": FRAME_COUNTS, "audio_length": SOUND_LENGTHS}
        honoured = known & set(arguments.PASSED) | {key for key, names in self._names.items() if known & set(names)}
        defaults = {key: own[key].default for key in honoured & own.keys() if type(own[key].default) in (int, float)}
        defaults.pop("strength", None)
        needs_image = "image" in own and own["image"].default is own["image"].empty
        canvas = replace(
            catalog.canvas(self._output, **defaults, fps=16 if self._output == "video" else None),
            multiple=8, max_steps=max(200, defaults.get("num_inference_steps", 0)), prompted="prompt" in own,
            images=(int(needs_image), int(bool(self._edit))), takes_mask=bool(self._masked),
            switch="true_cfg_scale" if "true_cfg_scale" in own else "guidance_scale",
        )  # fmt: skip
        described = arguments.describe(self._output, canvas, sorted(honoured), options.defaults, options.limits)
        extra = ("lora", "progress", *(("container",) if self._output == "video" else ()))
        self.description = replace(described, parameters=described.parameters + extra, loras=tuple(options.loras))

    @classmethod
    def claim(cls, context: Context) -> memory.Claim | None:
        parts = [path.parent.name for path in context.model_path().glob("*/*.safetensors")]
        return tuning.claim(context, context.options(WholeOptions), sorted(set(parts)), 4)

    def _call(self, job: Job, params: Params, brief: Brief, bar: Bar) -> Any:
        kind = self._masked if brief.mask else self._edit if brief.images else type(self._pipeline)
        pipeline = self._pipeline
        if kind is not type(pipeline):
            pipeline = kind(
                **{key: one for key, one in pipeline.components.items() if key in arguments.takes(kind.__init__)}
            )
        known = arguments.takes(kind.__call__)
        call = arguments.build(params, brief, job.seed, redraws=self._output == "image" and "strength" in known)
        if (params.audio_length or 0) > MAX_SECONDS:
            raise RequestError(f"`audio_length` may be at most {MAX_SECONDS} seconds.", "audio_length")
        for ours, theirs in self._names.items():
            call.pop(ours, None)
            call |= {name: getattr(params, ours) for name in theirs if name in known and getattr(params, ours)}
        for implied in {"prompt", *(("width", "height") if brief.images else ())} - known.keys():
            call.pop(implied, None)
        call |= {"output_type": "np"} if "output_type" in known else {}
        pipeline.progress_bar = bar
        for part in self._denoisers:
            self._adapters.use(part, params.lora)
        try:
            output = self._run(lambda: pipeline(**arguments.conform(kind, call), return_dict=False))
        except ValueError as error:
            raise RequestError(f"The model refused this request: {error}") from None
        if len(output) > 1 and isinstance(output[1], list) and output[1][:1] == [True]:
            raise RequestError(
                "The checkpoint's safety checker withheld this image.", "prompt", code="moderation_blocked"
            )
        return np.asarray(finite(torch.as_tensor(np.asarray(output[0][0], np.float32))))

    async def run(self, job: Job, inputs: AsyncIterator[Chunk]) -> AsyncGenerator[Chunk, None]:
        canvas: Canvas | None = self.description.canvas
        assert canvas
        brief, rewritten = await read_brief(inputs)
        params, bar = canvas.fit(job.params, brief), Bar(lambda: getcurrent().parent.switch())
        fibre, steps = greenlet(self._call), 0
        try:
            yield Progress(0)
            result = fibre.switch(job, params, brief, bar)
            while not fibre.dead:
                steps += 1
                yield Progress(min(1, steps / max(1, bar.total)))
                result = fibre.switch()
        finally:
            fibre.throw()
        if rewritten:
            yield Text(brief.prompt)
        yield self._finish(result, params, job.params)

    def _finish(self, result: Any, params: Params, given: Params) -> Chunk:
        if self._output == "audio":
            return Audio(result, self._rate)
        pixels = (result.clip(0, 1) * 255).round().astype(np.uint8)
        pixels = np.ascontiguousarray(np.broadcast_to(pixels[..., :3], (*pixels.shape[:-1], 3)))
        made = {"width": pixels.shape[-2], "height": pixels.shape[-3], "num_frames": len(pixels)}
        for key, value in made.items():  # pipelines round these with no more than a warning
            if getattr(given, key) not in (None, value):
                raise RequestError(f"This model cannot give that `{key}`; the nearest is {value}.", key)
        if self._output == "image":
            return Picture(pixels)
        with ClipWriter(params.container, params.fps or 16) as writer:
            writer.add(pixels)
            return writer.finish()
