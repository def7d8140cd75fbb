"""What `stagemesh verify` asks of a diffusers checkpoint, and the same calls to plain diffusers.

Each case states both calls itself, so that a fault in how a stage builds its arguments is not repeated here.
"""

import base64
import io
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import av
import numpy as np
import PIL.Image
import torch

from stagemesh.check import Json, Rendering
from stagemesh.nn.placement import find_device, find_dtype
from stagemesh_diffusion.arguments import takes
from stagemesh_diffusion.catalog import FAMILIES, Family
from stagemesh_diffusion.clip import ClipWriter
from stagemesh_diffusion.families import diffusers_class, output_of
from stagemesh_diffusion.source import Folder, Source

PROMPTS = "a cup of coffee on the table", "A red fox runs through deep snow at dawn, seen from far above"


class _Case(NamedTuple):
    pipeline: str
    same: Json  # what both sides call by one name
    ours: Json
    theirs: Json


def _photo(width: int, height: int, seed: int) -> PIL.Image.Image:
    blots = np.random.default_rng(seed).integers(0, 256, (6, 6, 3), np.uint8)
    return PIL.Image.fromarray(blots).resize((width, height), PIL.Image.Resampling.BICUBIC)


def _url(media: PIL.Image.Image | list[PIL.Image.Image]) -> str:
    if isinstance(media, list):
        with ClipWriter("mkv", 16) as writer:
            writer.add([np.asarray(frame) for frame in media])
            data = writer.finish().data
    else:
        media.save(file := io.BytesIO(), "PNG")
        data = file.getvalue()
    return f"data:;base64,{base64.b64encode(data).decode()}"


class Comparison:
    def __init__(self, path: Path, dtype: str) -> None:
        self._folder, self._device = Folder(path), find_device(None)
        self._name = self._folder.index["_class_name"]
        self._output = output_of(diffusers_class(self._name))
        self._family = Source(path, path.name).family if self._name in FAMILIES else None
        self._dtype = find_dtype(self._device, dtype, torch.bfloat16)
        self.exact = self._dtype == torch.float32 and self._device.type == "cpu"
        self._cases = dict(self._family_cases(self._family) if self._family else self._any_cases())

    def _any_cases(self) -> Iterator[tuple[str, _Case]]:
        known = takes(diffusers_class(self._name).__call__)
        same = {key: value for key, value in {"prompt": PROMPTS[0], "num_inference_steps": 4}.items() if key in known}
        yield "text", _Case(self._name, same, {} if "prompt" in known else {"prompt": ""}, {})

    def _family_cases(self, family: Family) -> Iterator[tuple[str, _Case]]:
        canvas, own = family.full_canvas(), takes(diffusers_class(self._name).__call__)
        usual = canvas.defaults.given()
        width, height = usual.get("width", 64), usual.get("height", 64)
        same: Json = {key: usual[key] for key in ("width", "height", "guidance_scale") if key in usual}
        same |= {"num_frames": 33 if "Helios" in self._name else 9} if self._output == "video" else {}
        same |= {"prompt": PROMPTS[0], canvas.switch: canvas.threshold}
        steps = (
            {"num_inference_steps": 3}
            if "num_inference_steps" in own
            else {"pyramid_num_inference_steps_list": [1] * 3}
        )
        photos = [_photo(width, height, seed) for seed in range(2)]

        def case(pipeline: str | None, more: Json, ours: Json | None = None, **theirs: Any) -> _Case:
            return _Case(pipeline or "", same | more, {"num_inference_steps": 3} | (ours or {}), steps | theirs)

        def seeing(pipeline: str | None, more: Json, count: int = 1, **theirs: Any) -> _Case:
            urls = {"input_reference" if self._output == "video" else "image": list(map(_url, photos[:count]))}
            if "reference_images" in own:
                return case(pipeline, more, urls, reference_images=photos[:count])
            if count == 2 and "last_image" in own:
                return case(pipeline, more, urls, image=photos[0], last_image=photos[1])
            return case(pipeline, more, urls, image=photos[0] if count == 1 else photos, **theirs)

        def plain(more: Json) -> _Case:
            return case(family.plain, more) if family.plain else seeing(family.edit, more)

        yield "prompt", plain({})
        if canvas.guided or canvas.switch == "true_cfg_scale":
            negative = {"negative_prompt": "blurred, dull"} if "negative_prompt" in own else {}
            yield "guidance", plain({"prompt": PROMPTS[1], canvas.switch: 3.0} | negative)
        if self._output == "audio":
            yield (
                "part",
                case(self._name, {}, {"audio_start": 1, "audio_length": 1}, audio_start_in_s=1, audio_end_in_s=2),
            )
            return
        yield (
            "other size",
            plain(
                {"height": canvas.round(height / 2), "width": canvas.round(width * 1.5 if width < 512 else width / 2)}
            ),
        )
        draws_on_device = "Helios" in self._name and self._device.type != "cpu"  # plain diffusers then refuses the seed
        if family.plain and family.edit and not draws_on_device:
            yield "image", seeing(family.edit, {"strength": 0.7} if family.redraws else {})
        if canvas.images[1] > 1:
            yield "two images", seeing(family.edit, {}, 2)
        mask = PIL.Image.new("L", (width, height))
        mask.paste(255, (0, 0, width // 2, height))
        if canvas.takes_video and not draws_on_device:
            frames = [_photo(width, height, seed) for seed in range(same["num_frames"])]
            ours, theirs = ({"mask": _url(mask)}, {"mask": [mask] * len(frames)}) if family.masked else ({}, {})
            yield "video", case(self._name, {}, {"video_reference": _url(frames)} | ours, video=frames, **theirs)
        elif family.masked:
            if canvas.rescales:  # with a mask it makes no other size
                mask, photos[0] = mask.resize((1024, 1024), PIL.Image.Resampling.NEAREST), _photo(1024, 1024, 0)
            masked = seeing(family.masked, {"strength": 1.0, "width": mask.width, "height": mask.height})
            yield (
                "mask",
                masked._replace(
                    ours=masked.ours | {"mask_image": _url(mask)}, theirs=masked.theirs | {"mask_image": mask}
                ),
            )
        if "Helios" in self._name:
            yield "two chunks", plain({"num_frames": 65})

    @property
    def requests(self) -> dict[str, tuple[str, Json]]:
        """A route and a body for each case. Each asks for a lossless file."""
        found = {}
        for seed, (name, case) in enumerate(self._cases.items()):
            body = case.same | case.ours | {"seed": seed}
            if self._output == "audio":
                found[name] = "audio/generate", {"input": body.pop("prompt"), **body}
            elif self._output == "video":
                found[name] = "videos/sync", body | {"output_format": "mkv"}
            else:
                found[name] = (
                    f"images/{'edits' if 'image' in body else 'generations'}",
                    body | {"response_format": "file"},
                )
        return found

    @cached_property
    def _components(self) -> Json:
        """Loaded by diffusers alone, but for a dummy that has no weight files."""
        folder, kind = self._folder, diffusers_class(self._name)
        drawn = {path.parent.name for path in folder.path.glob("*/random_weights.json")}
        parts = {part: folder.load(part, self._dtype, self._device).cpu() for part in drawn}
        if self._family and self._family.exact_vae and self._output == "video":  # only those cast for their VAE
            parts["vae"] = folder.load("vae", torch.float32, self._device).cpu()
        pipeline = kind.from_pretrained(folder.path, dtype=self._dtype, **parts)
        return dict(pipeline.config) | dict(pipeline.components)

    def pipeline(self, name: str | None = None) -> Any:
        kind = diffusers_class(name or self._name)
        pipeline = kind(**{key: value for key, value in self._components.items() if key in takes(kind.__init__)})
        pipeline.scheduler = pipeline.scheduler.from_config(pipeline.scheduler.config)
        pipeline.set_progress_bar_config(disable=True)
        return pipeline

    def reference(self, name: str) -> Rendering:
        case = self._cases[name]
        pipeline = self.pipeline(case.pipeline)
        if self._device.type != "cpu":
            pipeline.enable_model_cpu_offload()
        seed = torch.Generator("cpu").manual_seed(list(self._cases).index(name))
        output = pipeline(**case.same, **case.theirs, generator=seed, output_type="np", return_dict=False)[0][0]
        if self._output == "audio":
            return np.clip(np.round(np.asarray(output) * 32768), -32768, 32767).astype(np.int16)
        return np.round(output * 255).astype(np.uint8)

    def decode(self, served: bytes) -> Rendering:
        if self._output == "image":
            return np.asarray(PIL.Image.open(io.BytesIO(served)))
        with av.open(io.BytesIO(served), "r") as file:
            if self._output == "video":
                return np.stack([frame.to_ndarray(format="rgb24") for frame in file.decode(video=0)])
            frames = [frame.to_ndarray().reshape(frame.samples, -1) for frame in file.decode(audio=0)]
            return np.concatenate(frames).T
