"""The third stage: latents become a picture, a video file or sound."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import ExitStack

import torch
from torch import Tensor

from stagemesh import memory
from stagemesh.errors import RequestError, SetupError
from stagemesh.graph import Description
from stagemesh.messages import Audio, Chunk, Params, Picture
from stagemesh.nn.placement import budget
from stagemesh.stage import Context, Example, GeneratorStage, Job
from stagemesh_diffusion import tuning
from stagemesh_diffusion.arguments import TASKS
from stagemesh_diffusion.chunks import Latents
from stagemesh_diffusion.clip import ClipWriter
from stagemesh_diffusion.source import Source
from stagemesh_diffusion.vae import speed_up


class DecodeOptions(tuning.ModelOptions):
    vae_tiling: bool = False


def finite(values: Tensor) -> Tensor:
    if not values.sum().isfinite():  # it would be a black picture, or silence
        raise RequestError("The model's output is not finite. Lower the guidance, or use a wider `dtype`.", status=500)
    return values


def pixels(decoded: Tensor) -> Tensor:
    """From [1, 3, (frames,) height, width] between -1 and 1, to uint8 [frames, height, width, 3]."""
    frames = finite(decoded[0] if decoded.ndim == 5 else decoded[0, :, None]).movedim(0, -1)
    return (frames * 0.5 + 0.5).clamp_(0, 1).float().mul_(255).round_().to(torch.uint8).contiguous()


class DecodeStage(GeneratorStage):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        options = self._options = context.options(DecodeOptions)
        budget(context)
        source, place = Source.of(context, ["vae"]), tuning.placement(options)
        self._output, exact = source.family.output, source.family.exact_vae and options.dtype == "auto"
        self._place = place = place._replace(dtype=torch.float32) if exact else place
        self._vae = vae = source.load("vae", place.dtype, place.device)
        tiles = hasattr(vae, "tiled_decode")
        if options.vae_tiling and not tiles:
            raise SetupError(f"option `vae_tiling`: diffusers cannot tile {type(vae).__name__}")
        decoder, vae.encoder, vae.decoder = vae.decoder, torch.nn.Identity(), None
        speed_up(decoder)
        vae.to(place.device).decoder = tuning.tune(decoder, options, place)
        tuning.share_cores(context, options, place, decoder)
        self._run = tuning.Runner(options, place)
        own = ("vae_use_tiling",) * tiles + ("container",) * (self._output == "video")
        self.slots, self.description = options.slots, Description(TASKS[self._output], parameters=own)

    @classmethod
    def claim(cls, context: Context) -> memory.Claim | None:
        return tuning.claim(context, context.options(DecodeOptions), ["vae"], 3)

    def example(self) -> Example:
        config = self._vae.config
        if "z_dim" in config:
            shape: tuple[int, ...] = 1, config.z_dim, 1, 8, 8
        else:
            shape = (
                (1, config.latent_channels, 8, 8)
                if "latent_channels" in config
                else (1, config.decoder_input_channels, 8)
            )
        latents = Latents(torch.ones(shape), Params(num_frames=1, fps=1, audio_length=0.01))
        return Example(self.description.tasks[0], [latents], Params())

    def _decode(self, job: Job, latents: Tensor) -> Tensor:
        tiling = job.params.vae_use_tiling
        self._vae.use_tiling = self._options.vae_tiling if tiling is None else tiling
        finish = finite if self._output == "audio" else pixels
        try:
            return self._run(lambda: finish(self._vae.decode(self._place(latents), return_dict=False)[0]))
        finally:
            vars(self._vae).pop("_feat_map", None)  # what a video VAE keeps between frames, if it failed among them
            tuning.give_back(self._place)

    def _sound(self, job: Job, chunk: Latents) -> Audio:
        """The model always fills its whole window. Only what was asked for is decoded, with what that depends on."""
        rate, hop, seconds = self._vae.config.sampling_rate, int(self._vae.hop_length), chunk.params.audio_start or 0
        start, end = int(seconds * rate), int((seconds + (chunk.params.audio_length or 0)) * rate)
        reach = 6 + 2 * 41 // self._vae.config.downsampling_ratios[-1]  # each block sees 41 samples a side, at its rate
        first = max(0, start // hop - reach)
        decoded = self._decode(job, chunk.values[..., first : end // hop + 1 + reach])
        return Audio(decoded[0, :, start - first * hop : end - first * hop].float().numpy(), rate)

    async def run(self, job: Job, inputs: AsyncIterator[Chunk]) -> AsyncGenerator[Chunk, None]:
        with ExitStack() as stack:
            writer, frames = None, 0
            async for chunk in inputs:
                if not isinstance(chunk, Latents):
                    yield chunk
                    continue
                if self._output == "image":
                    yield Picture(self._decode(job, chunk.values)[0].numpy(), chunk.partial)
                elif self._output == "audio":
                    yield self._sound(job, chunk)
                else:
                    params, decoded = chunk.params, self._decode(job, chunk.values)
                    assert params.fps and params.num_frames
                    writer = writer or stack.enter_context(ClipWriter(job.params.container, params.fps))
                    writer.add(decoded[: params.num_frames - frames].numpy())
                    frames += len(decoded)
            if writer:
                yield writer.finish()
