"""Fish Speech's two stages in a codec worker."""

import torch
from torch import Tensor

from stagemesh.errors import RequestError
from stagemesh.memory import Claim
from stagemesh.messages import Params, Speaker
from stagemesh.nn import placement
from stagemesh.nn.placement import DeviceOptions, Placement
from stagemesh.stage import Context
from stagemesh_codec.code2wav import Code2Wav
from stagemesh_codec.fish import dac
from stagemesh_codec.listening import VoiceStage


class FishCode2Wav(Code2Wav):
    CODEC = dac.Dac


class FishVoice(VoiceStage):
    RATE = dac.RATE

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        # In float32 unless told otherwise: the codes are nearest neighbours, and rounding would change them.
        place = Placement.choose(self.options.own_device, self.options.dtype, torch.float32)
        with torch.inference_mode():
            self._encoder = dac.DacEncoder(context.model_path(), place)

    @classmethod
    def claim(cls, context: Context) -> Claim | None:
        return placement.claim(context, context.options(DeviceOptions), context.model_path() / dac.FILE, ("",), False)

    def check(self, params: Params) -> None:
        if params.ref_audio and not (params.ref_text or "").strip():
            raise RequestError("This model clones a voice only with `ref_text`: what the recording says.", "ref_text")

    def encode(self, samples: Tensor) -> Speaker:
        return Speaker(self._encoder(samples), None)
