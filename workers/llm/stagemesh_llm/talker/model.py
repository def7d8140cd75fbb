"""What a family gives the talker engine: its networks, and for each request what to say."""

from collections.abc import Mapping, Sequence
from dataclasses import InitVar, dataclass, field
from itertools import accumulate
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stagemesh.messages import Codes
from stagemesh.nn.decoder import Decoder
from stagemesh.nn.linear import Linear, stored
from stagemesh.nn.placement import Placement
from stagemesh.nn.weights import Weights
from stagemesh_llm.talker.predictor import Predictor
from stagemesh_llm.talker.sampling import Nucleus, Redraw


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
    tables: InitVar[Sequence[Tensor]]  # the embeddings of each code of a frame
    predictor: Predictor | None
    codes: int  # higher ids are not sound, and only `ends` may be chosen among them
    ends: list[int]
    frame_rate: float
    defaults: dict[str, Any]  # for each sampling parameter
    project: Linear = lambda rows: rows  # from rows of text to inputs
    filler: Tensor | None = None  # the row for every frame after the text; none if the prompt holds it all
    least_frames: int = 0
    penalised: list[int] = field(default_factory=list)  # counted as repeats from the start
    nucleus: Nucleus = Nucleus.OF_TOP_K
    redraw: Redraw | None = None

    def __post_init__(self, tables: Sequence[Tensor]) -> None:
        self._every, self.groups = torch.cat([self.place(table) for table in tables]), len(tables)
        self._offsets = self.place.indices([0, *accumulate(map(len, tables[:-1]))])
        self.table = self._every[: len(tables[0])]

    def embed(self, frames: Tensor) -> Tensor:
        if not self.predictor:
            return F.embedding(frames[:, 0], self.table)
        return F.embedding(frames + self._offsets, self._every).sum(1)


@dataclass(eq=False)
class Script:
    """Filled in as a request's input arrives. Speech starts once there is a prompt, and waits whenever text is late."""

    prompt: Tensor | None = None  # [tokens, hidden]
    positions: Tensor | None = None  # [tokens, 3], where they are not simply 0, 1, 2 and so on
    text: list[Tensor] = field(default_factory=list)  # one row for each frame
    tokens: int = 0  # how many are to be spoken, wherever they stand
    least_frames: int = 0
    opening: Codes | None = None  # what the codec needs before the first frame
