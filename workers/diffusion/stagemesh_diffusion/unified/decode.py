"""Latents or codes become a picture, through an autoencoder that is stored under its original names."""

from abc import abstractmethod
from collections.abc import AsyncGenerator, AsyncIterator
from pathlib import Path
from typing import ClassVar

import numpy as np
import PIL.Image
import PIL.ImageOps
import torch
from torch import Tensor

from stagemesh.checkpoint import read_json
from stagemesh.graph import Description
from stagemesh.memory import GB, Claim
from stagemesh.messages import Chunk, Params, Picture
from stagemesh.nn import autoencoder, placement
from stagemesh.nn.autoencoder import Layer
from stagemesh.nn.placement import DeviceOptions, Placement
from stagemesh.nn.unified import bagel
from stagemesh.nn.weights import Weights
from stagemesh.stage import Context, Example, GeneratorStage, Job
from stagemesh_diffusion import tuning
from stagemesh_diffusion.chunks import Latents
from stagemesh_diffusion.decode import pixels


class PlainDecode(GeneratorStage):
    description = Description(("image", "chat"))
    FILE: ClassVar[str] = ""
    PREFIX: ClassVar[str] = "decoder"
    CHANNELS: ClassVar[int]

    @abstractmethod
    def load(self, path: Path, weights: Weights, place: Placement) -> Layer: ...

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        options, path = context.options(DeviceOptions), self.folder(context)
        placement.budget(context)
        self._place = place = Placement.choose(options.own_device, options.dtype, torch.bfloat16)
        with torch.inference_mode():
            self._decoder = self.load(path, Weights.open(path / self.FILE, place.device) / self.PREFIX, place)
        self.slots, self._share_cores = options.slots, placement.thread_sharer(context.cores, options.threads)
        self._run = tuning.Runner(tuning.ModelOptions(), place)

    @classmethod
    def folder(cls, context: Context) -> Path:
        return context.model_path()

    @classmethod
    def claim(cls, context: Context) -> Claim | None:
        path = cls.folder(context) / cls.FILE
        return placement.claim(context, context.options(DeviceOptions), path, (cls.PREFIX,), False, room=6 * GB)

    def example(self) -> Example:
        return Example("image", [Latents(torch.ones(1, self.CHANNELS, 2, 2), Params(width=16, height=16))], Params())

    @torch.inference_mode()
    def picture(self, values: Tensor, size: tuple[int, int], partial: bool = False) -> Picture:
        self._share_cores()
        image = self._run(lambda: pixels(self._decoder(values)))[0].numpy()
        tuning.give_back(self._place)
        if image.shape[1::-1] != size:
            image = np.array(PIL.ImageOps.fit(PIL.Image.fromarray(image), size, PIL.Image.Resampling.LANCZOS))
        return Picture(image, partial)

    async def run(self, job: Job, inputs: AsyncIterator[Chunk]) -> AsyncGenerator[Chunk, None]:
        async for chunk in inputs:
            if isinstance(chunk, Latents):
                yield self.picture(chunk.values, (chunk.params.width or 0, chunk.params.height or 0), chunk.partial)
            else:
                yield chunk


class BagelDecode(PlainDecode):
    FILE, CHANNELS = bagel.VAE_FILE, 16

    def load(self, path: Path, weights: Weights, place: Placement) -> Layer:
        return autoencoder.chain(lambda x: x / bagel.SCALE + bagel.SHIFT, autoencoder.decoder(weights, place))


class HunyuanDecode(PlainDecode):
    PREFIX, CHANNELS = "vae.decoder", 32

    def load(self, path: Path, weights: Weights, place: Placement) -> Layer:
        scale = read_json(path / "config.json")["vae"]["scaling_factor"]
        return autoencoder.chain(lambda x: x / scale, autoencoder.decoder(weights, place, timed=True))
