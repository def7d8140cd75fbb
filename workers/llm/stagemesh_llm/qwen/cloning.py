"""From a recording to what Qwen3-TTS needs to speak in its voice: a speaker vector, and the recording's codes."""

import hashlib
import math
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import MimiConfig
from transformers.initialization import no_init_weights
from transformers.models.mimi.modeling_mimi import MimiEncoderModel, MimiSplitResidualVectorQuantizer
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import ECAPA_TimeDelayNet

from stagemesh.checkpoint import read_json
from stagemesh.errors import RequestError
from stagemesh.messages import Params
from stagemesh.nn.mel import LogMel
from stagemesh.nn.placement import thread_sharer
from stagemesh.nn.weights import Weights

FFT, HOP, REMEMBERED = 1024, 256, 256
PIECE, OVERLAP = 64, 6  # steps of 40 ms. The convolutions see back less than four
SPEAKER_ENCODER: dict[str, Any] = {
    "mel_dim": 128, "enc_dim": 1024, "enc_channels": [512, 512, 512, 512, 1536], "enc_kernel_sizes": [5, 3, 3, 3, 1],
    "enc_dilations": [1, 2, 3, 4, 1], "enc_attention_channels": 128, "enc_res2net_scale": 8, "enc_se_channels": 128,
    "sample_rate": 24000,
}  # fmt: skip


class Clone(NamedTuple):
    vector: Tensor
    frames: list[list[int]]  # only if the speech is to continue the recording, which needs its words


def speaker_encoder(config: Mapping[str, Any]) -> nn.Module:
    module: nn.Module = ECAPA_TimeDelayNet(SimpleNamespace(**SPEAKER_ENCODER | dict(config)))
    return module


def code_encoder(config: Mapping[str, Any]) -> nn.ModuleDict:
    # The reference's attention has no window, unless it is run with FlashAttention.
    mimi = MimiConfig(**{**config, "sliding_window": 1 << 20}, attn_implementation="sdpa")
    return nn.ModuleDict(
        {"model": MimiEncoderModel(mimi.encoder_config), "quantizer": MimiSplitResidualVectorQuantizer(mimi)}
    )


def stored_name(name: str) -> str:
    return name.removeprefix("model.").replace("encoder_seanet.", "encoder.")


def _check(params: Params, size: int) -> None:
    if params.x_vector_only_mode is False and not (params.ref_audio and params.ref_text):
        raise RequestError("`x_vector_only_mode: false` needs `ref_audio` and `ref_text`.", "x_vector_only_mode")
    if (vector := params.speaker_embedding) is None:
        if not params.ref_audio:
            raise RequestError("This model has no voice: send `ref_audio`, or name an uploaded `voice`.", "ref_audio")
    elif params.ref_audio or params.ref_text:
        raise RequestError("`speaker_embedding` takes the place of `ref_audio` and `ref_text`.", "speaker_embedding")
    elif len(vector) != size:
        raise RequestError(f"The vector has {len(vector)} values, and this model needs {size}.", "speaker_embedding")


class Cloner:
    """It works on a thread of its own, since a long recording takes as long as many frames of other streams.

    It computes in float32: the codes are nearest neighbours, and rounding would change them.
    """

    def __init__(
        self, path: Path, weights: Weights, config: Mapping[str, Any], device: torch.device, cores: Callable[[], int]
    ) -> None:
        folder, settings = path / "speech_tokenizer", SPEAKER_ENCODER | dict(config)
        tokenizer, others = read_json(folder / "config.json"), Weights.open(folder, device)
        with no_init_weights():
            self._speaker = weights.fill(speaker_encoder(config)).to(device, torch.float32)
            encoder = code_encoder(tokenizer["encoder_config"])
        self._encoder: Any = (others / "encoder").fill(encoder, stored_name).to(device, torch.float32)
        others.finish("decoder.*")
        self._size, self._groups = settings["enc_dim"], tokenizer["encoder_valid_num_quantizers"]
        self._device, self._mel = device, LogMel(settings["sample_rate"], FFT, HOP, settings["mel_dim"], device)
        self._thread, self._share_cores = ThreadPoolExecutor(1), thread_sharer(cores, None)
        self._known: dict[tuple[bytes, bool], Future[Clone]] = {}

    def __call__(self, params: Params) -> Future[Clone]:
        """Requests with the same recording get the same future."""
        _check(params, self._size)
        if not params.ref_audio:
            (given := Future[Clone]()).set_result(Clone(torch.tensor(params.speaker_embedding), []))
            return given
        continues = bool(params.ref_text) and not params.x_vector_only_mode
        key = hashlib.sha256(params.ref_audio.samples).digest(), continues
        found = self._known.pop(key, None)
        if not found or found.cancelled() or (found.done() and found.exception()):
            found = self._thread.submit(self._encode, torch.tensor(params.ref_audio.samples), continues)
        self._known[key] = found
        if len(self._known) > REMEMBERED:
            del self._known[next(iter(self._known))]
        return found

    @torch.inference_mode()
    def _encode(self, samples: Tensor, continues: bool) -> Clone:
        self._share_cores(spare=1)
        samples = samples.to(self._device)[None]
        return Clone(self._speaker(self._mel(samples))[0], self._frames(samples) if continues else [])

    def _frames(self, samples: Tensor) -> list[list[int]]:
        model = self._encoder["model"]
        # The convolutions are causal, so overlapping pieces give the same result from far less memory.
        hop, pieces = math.prod(model.config.upsampling_ratios), []
        for start in range(0, samples.shape[1], PIECE * hop):
            before = min(start, OVERLAP * hop)
            pieces.append(
                model.encoder_seanet(samples[None, :, start - before : start + PIECE * hop])[..., before // hop :]
            )
        hidden = model.encoder_transformer(torch.cat(pieces, 2).transpose(1, 2), use_cache=False).last_hidden_state
        codes = self._encoder["quantizer"].encode(model.downsample(hidden.transpose(1, 2)), self._groups)
        frames: list[list[int]] = codes[:, 0].T.tolist()
        return frames
