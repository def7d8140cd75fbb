"""Reads a recording as CosyVoice3 does: speech tokens, a speaker vector and a mel spectrogram."""

import numpy as np
import onnx
import torch
import torchaudio
from torch import Tensor
from transformers import WhisperFeatureExtractor

from stagemesh.errors import RequestError, SetupError
from stagemesh.messages import Params, Speaker
from stagemesh.nn.mel import LogMel
from stagemesh.stage import Context
from stagemesh_codec.listening import VoiceStage
from stagemesh_codec.piper_graph import Piece

LOW = 16000  # the rate of both encoders


class CosyVoiceVoice(VoiceStage):
    RATE = 24000

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        options, path = self.options, context.model_path()
        if (
            options.devices is not None
            or options.device not in (None, "cpu")
            or options.dtype not in ("auto", "float32")
        ):
            raise SetupError(f"stage {context.name!r} runs in ONNX Runtime, in float32 on the CPU")
        files = "speech_tokenizer_v3.onnx", "campplus.onnx"
        self._tokens, self._vector = (Piece(onnx.load(path / one), options.threads or context.cores()) for one in files)
        self._mel, self._whisper = LogMel(self.RATE, 1920, 480, 80, torch.device("cpu")), WhisperFeatureExtractor(128)

    def check(self, params: Params) -> None:
        if not params.ref_audio:
            raise RequestError("This model has no voice: send `ref_audio`, or name an uploaded `voice`.", "ref_audio")

    def encode(self, samples: Tensor) -> Speaker:
        low = torchaudio.functional.resample(samples, self.RATE, LOW)
        heard = self._whisper(low.numpy(), sampling_rate=LOW, padding="longest").input_features
        given = np.asarray(heard, np.float32), np.array([heard[0].shape[1]], np.int32)
        (tokens,) = self._tokens(dict(zip(self._tokens.inputs, given, strict=True))).values()
        bands = torchaudio.compliance.kaldi.fbank(low[None], num_mel_bins=80)
        (vector,) = self._vector({self._vector.inputs[0]: (bands - bands.mean(0))[None].numpy()}).values()
        mel = self._mel(samples[None])[0].numpy()
        frames = tokens.reshape(-1, 1)[: len(mel) // 2].tolist()
        return Speaker(frames, None, mel[: 2 * len(frames)], vector.ravel())
