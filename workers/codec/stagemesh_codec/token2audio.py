"""Dynin-Omni's units become speech, a piece at a time, through EMOVA's VITS. Its styles are the voices."""

from collections.abc import AsyncGenerator, AsyncIterator
from functools import partial

import torch
from torch import Tensor
from transformers import VitsConfig, VitsModel

from stagemesh.checkpoint import read_json
from stagemesh.errors import RequestError
from stagemesh.graph import Description
from stagemesh.memory import GB, Claim
from stagemesh.messages import Audio, Chunk, Codes, Cutoff, Params, Usage
from stagemesh.nn import placement
from stagemesh.nn.dynin import EMOVA, FIRST_UNIT, STYLES, vits_config, vits_name
from stagemesh.nn.placement import DeviceOptions, Placement
from stagemesh.nn.weights import Weights
from stagemesh.stage import Context, Example, GeneratorStage, Job


def _load(stored: Weights) -> VitsModel:
    weights = stored.unnormed()
    mlp, hidden, _ = weights["decoder.enc_p.encoder.ffn_layers.0.conv_1.weight"].shape
    channels, style, _ = weights["decoder.dec.cond.weight"].shape
    layers = (weights / "decoder.enc_p.encoder.ffn_layers").count("conv_1.bias")
    with torch.device("meta"):
        model = VitsModel(VitsConfig(**vits_config(hidden, mlp, layers, channels, style)))
    del model.posterior_encoder

    def flat(name: str) -> Tensor:
        return stored[name][..., 0]

    attention = (name for name in weights if "attn_layers" in name and name.endswith("weight"))
    return weights.derive({name: partial(flat, name) for name in attention}).fill(model, vits_name)


class Token2Audio(GeneratorStage):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        options, path = context.options(DeviceOptions), context.companion(EMOVA)
        placement.budget(context)
        place = Placement.choose(options.own_device, options.dtype, torch.float32)
        self._model = _load(Weights.open(path, place.device)).to(place.device, place.dtype)
        self._styles = read_json(path / "config.json").get("u2s_style2idx") or {one: i for i, one in enumerate(STYLES)}
        self.slots, self._share_cores = options.slots, placement.thread_sharer(context.cores, options.threads)
        # OpenAI's names are dealt out from the start, so the plain styles come first.
        voices = sorted(self._styles, key=lambda one: [word not in one for word in ("neutral", "speed-n", "pitch-n")])
        self.description = Description(("speech", "chat"), parameters=("voice",), voices=tuple(voices))

    @classmethod
    def claim(cls, context: Context) -> Claim | None:
        return placement.claim(
            context, context.options(DeviceOptions), context.companion(EMOVA), ("decoder",), False, GB
        )

    def example(self) -> Example:
        return Example("speech", [Codes([[0], [1]])], Params())

    @torch.inference_mode()
    def _speak(self, codes: Codes, style: int, seed: int) -> Audio:
        self._share_cores()
        torch.manual_seed(seed)  # the model takes no generator
        ids = torch.tensor(codes.frames, device=self._model.device).T + FIRST_UNIT
        return Audio(
            self._model(ids, speaker_id=style).waveform[0].float().cpu().numpy(), self._model.config.sampling_rate
        )

    async def run(self, job: Job, inputs: AsyncIterator[Chunk]) -> AsyncGenerator[Chunk, None]:
        if (voice := job.params.voice or self.description.voices[0]) not in self._styles:
            raise RequestError(f"Unknown voice {voice[:100]!r}; /v1/audio/voices lists them.", "voice")
        async for chunk in inputs:
            if isinstance(chunk, Codes) and chunk.frames:
                yield self._speak(chunk, self._styles[voice], job.seed)
            elif isinstance(chunk, Cutoff) or (isinstance(chunk, Usage) and job.task == "speech"):
                yield chunk
