"""What a diffusion model can make: its defaults and its limits.

A gateway applies this to refuse a request before any work, and the first stage applies it to fill in the blanks.
"""

from typing import Any, Literal

from msgspec import Struct

from stagemesh.errors import RequestError
from stagemesh.messages import Brief, Params

_SHARE_OF_STEPS = {"low": 0.5, "medium": 0.75}


class Canvas(Struct, frozen=True, omit_defaults=True):
    defaults: Params
    max_pixels: int
    max_steps: int
    max_frames: int
    multiple: int = 16  # of each side
    max_side: int = 4096
    min_steps: int = 1
    step_multiple: int = 1
    frame_multiple: int = 1  # the first frame comes on top of these
    max_seconds: float | None = None  # of sound
    prompted: bool = True
    images: tuple[int, int] = (0, 0)  # the fewest and the most that it starts from
    rescales: bool = False  # it works at its default area, however small the image that it is given
    primed: bool = False  # the stage before it reads the prompt and the images, and proposes the size
    takes_mask: bool = False
    takes_video: bool = False
    switch: Literal["guidance_scale", "true_cfg_scale"] = "guidance_scale"  # what turns the negative branch on
    threshold: float = 1  # when it is above this
    guided: bool = True  # whether `guidance_scale` has any effect
    extras: dict[str, Literal["number", "boolean"]] = {}  # what `extra_params` may hold

    def fit(self, given: Params, brief: Brief) -> Params:
        """`given` with the defaults filled in, and with `seconds` as a number of frames."""
        defaults = self.defaults.given()
        if given.guidance_scale is not None:  # as in diffusers, one scale then serves both experts
            defaults.pop("guidance_scale_2", None)
        params = Params(**defaults | given.given())
        self._check_inputs(brief, given.strength)
        self._fit_size(params, given, brief)
        self._fit_steps(params, given)
        self._fit_frames(params, given, brief)
        self._check_guidance(params, given)
        self._check_extras(params.extra_params or {})
        if self.max_seconds:
            start, length = params.audio_start or 0, params.audio_length
            params.audio_length = length or self.max_seconds - start
            if params.audio_length <= 0 or start + (length or 0) > self.max_seconds:
                most = self.max_seconds // 0.01 / 100
                message = f"`audio_start` and `audio_length` may add up to at most {most:g} seconds."
                raise RequestError(message, "audio_length" if length else "audio_start")
        return params

    def _check_inputs(self, brief: Brief, strength: float | None) -> None:
        if bool(brief.prompt.strip()) != self.prompted:
            raise RequestError("The prompt is empty." if self.prompted else "This model takes no prompt.", "prompt")
        least, most = self.images
        if not least <= len(brief.images) <= most:
            count = f"{least} to {most}" if least < most else most
            raise RequestError(f"This model takes {count} input images, and got {len(brief.images)}.", "image")
        for short, long in (sorted(image.shape[:2]) for image in brief.images):
            if short < 16 or long > 8 * short:
                raise RequestError(
                    "An image must be at least 16x16, and at most 8 times as long as it is wide.", "image"
                )
        if brief.video and not self.takes_video:
            raise RequestError("This model takes no input video.", "video_reference")
        if strength is not None and not brief.images:
            raise RequestError("`strength` needs an image to edit.", "strength")
        if brief.mask:
            source = brief.video.frames if brief.video else [] if self.takes_video else brief.images
            if not self.takes_mask or not source:
                problem = "A mask needs the image or video to edit." if self.takes_mask else "This model takes no mask."
                raise RequestError(problem, "mask")
            if (wanted := source[0].shape[:2]) != brief.mask[0].shape or len(brief.mask) not in (1, len(source)):
                message = f"The mask must be {wanted[1]}x{wanted[0]} and last as long as what it masks, or be a still."
                raise RequestError(message, "mask")

    def round(self, side: float, multiple: int = 0) -> int:
        multiple = max(multiple, self.multiple)
        return max(1, round(side / multiple)) * multiple

    def _fit_size(self, params: Params, given: Params, brief: Brief) -> None:
        source = brief.video.frames if brief.video else [] if self.takes_video and self.images[1] > 1 else brief.images
        if source and not (given.width or given.height or self.primed):
            height, width = source[0].shape[:2]
            area = (params.width or 1024) * (params.height or 1024)
            scale = (area / (width * height)) ** 0.5 if self.rescales or width * height > area else 1
            params.width, params.height = (self.round(side * scale, 32 * self.rescales) for side in (width, height))
        sides = [side for side in (params.width, params.height) if side]
        if any(side % self.multiple or side > self.max_side for side in sides) or (
            sides and sides[0] * sides[-1] > self.max_pixels
        ):
            scale = min(1, self.max_side / max(sides), (self.max_pixels / (sides[0] * sides[-1])) ** 0.5)
            near = "x".join(str(self.round(side * scale // self.multiple * self.multiple)) for side in sides)
            raise RequestError(
                f"The size {'x'.join(map(str, sides))} is not valid. Each side must be a multiple of {self.multiple} "
                f"from {self.multiple} to {self.max_side}, with at most {self.max_pixels:,} pixels in all, "
                f"as in {near}.",
                "size",
            )

    def _fit_steps(self, params: Params, given: Params) -> None:
        unit, least, steps = self.step_multiple, max(self.min_steps, self.step_multiple), params.num_inference_steps
        if steps and (share := _SHARE_OF_STEPS.get(params.quality or "")):
            if given.num_inference_steps:
                raise RequestError("`quality` and `num_inference_steps` both set the steps; give one.", "quality")
            steps = params.num_inference_steps = max(least, round(steps * share / unit) * unit)
        if steps is not None and (steps % unit or not least <= steps <= self.max_steps):
            each = f", and a multiple of {unit}" if unit > 1 else ""
            message = f"`num_inference_steps` must be from {least} to {self.max_steps}{each}."
            raise RequestError(message, "num_inference_steps")

    def _fit_frames(self, params: Params, given: Params, brief: Brief) -> None:
        unit, param = self.frame_multiple, "num_frames"
        if not params.fps:
            return
        if brief.video and self.takes_mask:  # it redraws the video, where other models continue it
            params.fps = given.fps or brief.video.fps or params.fps
        if given.seconds:
            count = round((given.seconds * params.fps - 1) / unit) * unit + 1
            if given.num_frames and abs(given.num_frames - count) > unit:
                raise RequestError(f"`seconds` means {count} frames, and `num_frames` says otherwise.", "seconds")
            params.num_frames, param = (given.num_frames, param) if given.num_frames else (count, "seconds")
        if brief.video and self.takes_mask:
            there = (len(brief.video.frames) - 1) // unit * unit + 1
            if not (given.seconds or given.num_frames):
                params.num_frames = there
            elif (params.num_frames or 0) > there:
                raise RequestError(f"The input video is enough for {there} frames at most.", param)
        frames, most = params.num_frames, (self.max_frames - 1) // unit * unit + 1
        if frames is not None and ((frames - 1) % unit or not 1 <= frames <= most):
            raise RequestError(
                f"A video may have 1, {1 + unit}, {1 + 2 * unit} and so on up to {most} frames, which is "
                f"{most / params.fps:.3g} seconds at {params.fps:g} a second. This one would have {frames}.",
                param,
            )
        if frames is not None and frames <= (needed := unit * (len(brief.images) - 1)):
            raise RequestError(f"With this many images, a video needs at least {needed + 1} frames.", param)

    def _check_guidance(self, params: Params, given: Params) -> None:
        if not self.guided and (given.guidance_scale or 0) > 1:
            instead = "Use `true_cfg_scale`." if self.switch == "true_cfg_scale" else "It is distilled."
            raise RequestError(f"This model has no use for a `guidance_scale` above 1. {instead}", "guidance_scale")
        scale = getattr(params, self.switch)
        if scale is not None and scale <= self.threshold:
            for name, value in (("negative_prompt", (given.negative_prompt or "").strip()),
                                ("guidance_scale_2", (given.guidance_scale_2 or 0) > 1)):  # fmt: skip
                if value:
                    raise RequestError(
                        f"`{name}` has no effect unless `{self.switch}` is above {self.threshold:g}.", name
                    )
            params.negative_prompt = None

    def _check_extras(self, extras: dict[str, Any]) -> None:
        for key, value in extras.items():
            if key not in self.extras:
                known = f"It may hold {', '.join(self.extras)}." if self.extras else "This model takes none."
                raise RequestError(f"`extra_params` cannot hold {key[:100]!r}. {known}", "extra_params")
            is_number = type(value) in (int, float) and 0 <= value <= 1000
            if not (is_number if self.extras[key] == "number" else type(value) is bool):
                wanted = "a number from 0 to 1000" if self.extras[key] == "number" else "true or false"
                raise RequestError(f"`extra_params.{key}` must be {wanted}.", "extra_params")
