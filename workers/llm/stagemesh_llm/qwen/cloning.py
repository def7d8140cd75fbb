"""From a recording to what Qwen3-TTS needs to speak in its voice: a speaker vector, and the recording's codes."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import MimiConfig
from transformers.audio_utils import mel_filter_bank
from transformers.initialization import no_init_weights
from transformers.models.mimi.modeling_mimi import MimiEncoderModel, MimiSplitResidualVectorQuantizer
from transformers.models.qwen2_5_omni.modeling_qwen2_5_omni import ECAPA_TimeDelayNet

from stagemesh.errors import RequestError
from stagemesh.messages import Params
from stagemesh.nn.weights import Weights
from stagemesh_llm.qwen.common import read_json

FFT, HOP, REMEMBERED = 1024, 256, 256
SPEAKER_ENCODER: dict[str, Any] = {
    "mel_dim": 128, "enc_dim": 1024, "enc_channels": [512, 512, 512, 512, 1536], "enc_kernel_sizes": [5, 3, 3, 3, 1],
    "enc_dilations": [1, 2, 3, 4, 1], "enc_attention_channels": 128, "enc_res2net_scale": 8, "enc_se_channels": 128,
    "sample_rate": 24000,
}  # fmt: skip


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


class Cloner:
    """It computes in float32: the codes are nearest neighbours, and rounding would change them."""

    def __init__(self, path: Path, weights: Weights, config: Mapping[str, Any], device: torch.device) -> None:
        folder, settings = path / "speech_tokenizer", SPEAKER_ENCODER | dict(config)
        tokenizer, others = read_json(folder / "config.json"), Weights.open(folder, device)
        with no_init_weights():
            self._speaker = weights.fill(speaker_encoder(config)).to(device, torch.float32)
            encoder = code_encoder(tokenizer["encoder_config"])
        self._encoder = (others / "encoder").fill(encoder, stored_name).to(device, torch.float32)
        others.finish("decoder.*")
        rate, self._size, self._groups = (
            settings["sample_rate"],
            settings["enc_dim"],
            tokenizer["encoder_valid_num_quantizers"],
        )
        bank = mel_filter_bank(FFT // 2 + 1, settings["mel_dim"], 0, rate / 2, rate, "slaney", "slaney")
        self._bank, self._window = (
            torch.tensor(bank, dtype=torch.float32, device=device),
            torch.hann_window(FFT, device=device),
        )
        self._known: dict[tuple[bytes, bool], tuple[Tensor, list[list[int]]]] = {}

    def __call__(self, params: Params) -> tuple[Tensor, list[list[int]]]:
        """The vector, and the frames if the speech is to continue the recording, which needs its words."""
        continues = bool(params.ref_text) and not params.x_vector_only_mode
        if params.x_vector_only_mode is False and not (params.ref_audio and params.ref_text):
            raise RequestError("`x_vector_only_mode: false` needs `ref_audio` and `ref_text`.", "x_vector_only_mode")
        if params.speaker_embedding is not None:
            if params.ref_audio or params.ref_text:
                raise RequestError(
                    "`speaker_embedding` takes the place of `ref_audio` and `ref_text`.", "speaker_embedding"
                )
            if len(params.speaker_embedding) != self._size:
                message = f"The vector has {len(params.speaker_embedding)} values, and this model needs {self._size}."
                raise RequestError(message, "speaker_embedding")
            return torch.tensor(params.speaker_embedding), []
        if not params.ref_audio:
            raise RequestError(
                "This model has no voice of its own: send `ref_audio`, or name an uploaded `voice`.", "ref_audio"
            )
        key = hashlib.sha256(params.ref_audio.samples).digest(), continues
        if not (found := self._known.pop(key, None)):
            samples = torch.tensor(params.ref_audio.samples, device=self._bank.device)[None]
            found = self._vector(samples), self._frames(samples) if continues else []
        self._known[key] = found
        if len(self._known) > REMEMBERED:
            del self._known[next(iter(self._known))]
        return found

    def _vector(self, samples: Tensor) -> Tensor:
        padded = F.pad(samples, ((FFT - HOP) // 2,) * 2, "reflect")
        spectrum = torch.stft(padded, FFT, HOP, window=self._window, center=False, return_complex=True)
        magnitude = (torch.view_as_real(spectrum).square().sum(-1) + 1e-9).sqrt()
        vector: Tensor = self._speaker((magnitude.transpose(1, 2) @ self._bank).clamp(min=1e-5).log())[0]
        return vector

    def _frames(self, samples: Tensor) -> list[list[int]]:
        quantizer: Any = self._encoder["quantizer"]
        codes = quantizer.encode(self._encoder["model"](samples[None]).latents, self._groups)
        frames: list[list[int]] = codes[:, 0].T.tolist()
        return frames
