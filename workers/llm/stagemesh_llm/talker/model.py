"""What a family gives the talker engine: its networks, and for each request what to say."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch.nn.functional as F
from torch import Tensor

from stagemesh.messages import Codes
from stagemesh.nn.decoder import Decoder
from stagemesh.nn.linear import Linear, stored
from stagemesh.nn.placement import Placement
from stagemesh.nn.weights import Weights
from stagemesh_llm.talker.predictor import Predictor


def text_projection(weights: Weights, place: Placement) -> Linear:
    first, second = (stored(weights, place, name, biased=True) for name in ("linear_fc1", "linear_fc2"))
    return lambda x: second(F.silu(first(place(x))))


@dataclass
class Talker:
    """After the prompt, each input is the embeddings of the last frame, summed, plus the next row of text."""

    place: Placement
    config: Mapping[str, Any]  # the decoder's
    decoder: Decoder
    head: Linear
    table: Tensor  # of the first code of a frame
    project: Linear  # from rows of text to inputs
    filler: Tensor  # the row for every frame after the text
    predictor: Predictor | None
    codes: int  # higher ids are not sound, and only `ends` may be chosen among them
    ends: list[int]
    frame_rate: float
    defaults: dict[str, Any]  # for each sampling parameter
    least_frames: int = 0
    penalised: list[int] = field(default_factory=list)  # counted as repeats from the start

    @property
    def groups(self) -> int:
        return len(self.predictor.offsets) if self.predictor else 1

    def embed(self, frames: Tensor) -> Tensor:
        if not self.predictor:
            return F.embedding(frames[:, 0], self.table)
        return F.embedding(frames + self.predictor.offsets, self.predictor.table).sum(1)


@dataclass(eq=False)
class Script:
    """Filled in as a request's input arrives. Speech starts once there is a prompt, and waits whenever text is late."""

    prompt: Tensor | None = None  # [tokens, hidden]
    positions: Tensor | None = None  # [tokens, 3], where they are not simply 0, 1, 2 and so on
    text: list[Tensor] = field(default_factory=list)  # one row for each frame
    tokens: int = 0  # how many are to be spoken, wherever they stand
    opening: Codes | None = None  # what the codec needs before the first frame
