"""How BAGEL and HunyuanImage-3.0 go from noise to latents: their defaults, their times and their guidance."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor

from stagemesh.canvas import Canvas
from stagemesh.messages import Params, Primed
from stagemesh.nn.unified import bagel, hunyuan


class Start(NamedTuple):
    latents: Tensor
    times: list[float]  # from 1 to 0
    lead: list[int]


def _times(count: int, shift: float | None) -> list[float]:
    even = torch.linspace(1, 0, count)
    times: list[float] = ((shift or 1) * even / (1 + ((shift or 1) - 1) * even)).tolist()
    return times


class Recipe(ABC):
    TRUNK: ClassVar[Any]
    parameters: tuple[str, ...] = ("width", "height", "num_inference_steps", "guidance_scale", "flow_shift")
    canvas: Canvas

    @abstractmethod
    def __init__(self, trunk: Any, generation: dict[str, Any]) -> None: ...

    @abstractmethod
    def start(self, primed: Primed, params: Params, noise: torch.Generator) -> Start: ...

    @abstractmethod
    def branches(self, primed: Primed, params: Params, time: float) -> int:
        """How many of the memories this step needs."""

    @abstractmethod
    def guide(self, primed: Primed, params: Params, velocities: Sequence[Tensor]) -> Tensor: ...


class BagelRecipe(Recipe):
    """The makers' demo has one set of values for new pictures, and one for edits."""

    TRUNK = bagel.Bagel
    parameters = *Recipe.parameters, "guidance_scale_2"

    def __init__(self, trunk: bagel.Bagel, generation: dict[str, Any]) -> None:
        side = trunk.most_pixels
        usual = Params(width=side, height=side, num_inference_steps=50, guidance_scale=4, flow_shift=3)
        self.canvas = Canvas(
            usual, side**2, 200, 1, max_side=side, min_steps=2, images=(0, 3), primed=True,
            extras={"cfg_interval": "number", "cfg_renorm_min": "number"},
        )  # fmt: skip

    def start(self, primed: Primed, params: Params, noise: torch.Generator) -> Start:
        assert params.width and params.height and params.num_inference_steps
        values = torch.randn(params.height // bagel.PIXELS, params.width // bagel.PIXELS, 64, generator=noise)
        return Start(bagel.unpatched(values), _times(params.num_inference_steps, params.flow_shift), primed.marks)

    def _second(self, primed: Primed, params: Params) -> float:
        return (2 if primed.edits else 1.5) if params.guidance_scale_2 is None else params.guidance_scale_2

    def branches(self, primed: Primed, params: Params, time: float) -> int:
        until = torch.tensor((params.extra_params or {}).get("cfg_interval", 0 if primed.edits else 0.4)).item()
        return 1 if time <= until or (params.guidance_scale or 0) <= 1 else 2 + (self._second(primed, params) > 1)

    def guide(self, primed: Primed, params: Params, velocities: Sequence[Tensor]) -> Tensor:
        if len(velocities) == 1:
            return velocities[0]
        whole, wordless, *unseeing = (bagel.patches(one, 2) for one in velocities)

        def no_longer(guided: Tensor, over: tuple[int, ...]) -> Tensor:
            ratio: Tensor = whole.norm(2, over, True) / (guided.norm(2, over, True) + 1e-8)
            return guided * ratio.clamp((params.extra_params or {}).get("cfg_renorm_min", 0), 1)

        guided = wordless + (params.guidance_scale or 0) * (whole - wordless)
        guided = no_longer(guided, (2,)) if primed.edits else guided
        for other in unseeing:
            guided = other + self._second(primed, params) * (guided - other)
        return bagel.unpatched(guided if primed.edits else no_longer(guided, (0, 1, 2)))


class HunyuanRecipe(Recipe):
    """It draws at the nearest shape that it was trained on, and `decode` makes that the size that was asked for."""

    TRUNK = hunyuan.Hunyuan

    def __init__(self, trunk: hunyuan.Hunyuan, generation: dict[str, Any]) -> None:
        usual = Params(
            width=trunk.base, height=trunk.base, num_inference_steps=generation["diff_infer_steps"],
            guidance_scale=generation["diff_guidance_scale"], flow_shift=generation["flow_shift"],
        )  # fmt: skip
        self.canvas, self._sizes = Canvas(usual, 2048**2, 200, 1, images=(0, 3), primed=True), trunk.sizes
        self._channels = trunk.config["vae"]["latent_channels"]

    def start(self, primed: Primed, params: Params, noise: torch.Generator) -> Start:
        assert params.width and params.height and params.num_inference_steps
        index = hunyuan.nearest(self._sizes, params.width, params.height)
        width, height = (side // hunyuan.PIXELS for side in self._sizes[index])
        latents = torch.randn(1, self._channels, height, width, generator=noise)
        times = _times(params.num_inference_steps + 1, params.flow_shift)
        return Start(latents, times, [primed.marks[0], primed.marks[1 + index]])

    def branches(self, primed: Primed, params: Params, time: float) -> int:
        return 1 + ((params.guidance_scale or 0) > 1)

    def guide(self, primed: Primed, params: Params, velocities: Sequence[Tensor]) -> Tensor:
        return velocities[-1] + (params.guidance_scale or 0) * (velocities[0] - velocities[-1])
