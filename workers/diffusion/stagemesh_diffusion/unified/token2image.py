"""Dynin-Omni's codes become a picture, through MAGVIT-v2."""

from collections.abc import AsyncGenerator, AsyncIterator
from pathlib import Path

import torch

from stagemesh.canvas import Canvas
from stagemesh.graph import Description
from stagemesh.messages import Chunk, Codes, Params, Usage
from stagemesh.nn import autoencoder
from stagemesh.nn.autoencoder import Layer
from stagemesh.nn.dynin import BITS, MAGVIT, MAGVIT_FILE
from stagemesh.nn.placement import Placement
from stagemesh.nn.weights import Weights
from stagemesh.stage import Context, Example, Job
from stagemesh_diffusion.unified.decode import PlainDecode


class Token2Image(PlainDecode):
    FILE = MAGVIT_FILE
    description = Description(
        ("image", "chat"), parameters=("width", "height"),
        canvas=Canvas(Params(), 2048**2, 1, 1, images=(0, 1), primed=True),
    )  # fmt: skip

    @classmethod
    def folder(cls, context: Context) -> Path:
        return context.companion(MAGVIT)

    def load(self, path: Path, weights: Weights, place: Placement) -> Layer:
        return autoencoder.decoder(weights, place)

    def example(self) -> Example:
        return Example("image", [Codes([[0, 1], [2, 3]])], Params())

    async def run(self, job: Job, inputs: AsyncIterator[Chunk]) -> AsyncGenerator[Chunk, None]:
        async for chunk in inputs:
            if isinstance(chunk, Codes):
                bits = torch.tensor(chunk.frames) >> torch.arange(BITS).flip(0)[:, None, None] & 1
                side = 16 * len(chunk.frames)
                yield self.picture(bits[None] * 2.0 - 1, (job.params.width or side, job.params.height or side))
            elif isinstance(chunk, Usage):
                yield chunk
