"""Chooses codes on the device, with no word from the host.

A frame is 16 choices that each depend on the last, so the text sampler, which reads values back, would not do. This is
the Gumbel-max method too. A choice's noise is a stretch of one fixed table, found by a hash of the seed and the frame.
"""

from collections.abc import Callable, Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from stagemesh_llm.native.sampler import exponential_noise, random_bits

TABLE, RECENT = 1 << 22, 10
Choose = Callable[[Tensor, Tensor], Tensor]
"""From logits [rows, vocabulary] and offsets into the noise [rows, 1] to codes [rows, 1]."""


class Nucleus(IntEnum):
    """What `top_p` is a share of. Each family's makers have their own way."""

    OF_TOP_K = 0  # as in transformers: of what the temperature and `top_k` leave
    OF_ALL = 1  # of all the codes
    WITHIN = 2  # of all the codes at temperature 1, and without the one that would pass it


class Redraw(NamedTuple):
    """Repetition-aware sampling: a first code that is among the last `RECENT` is drawn again, more freely."""

    top_p: float
    other: bool  # whether it is then drawn from all the other codes, or from the same `top_k`
    start: int = 0  # the first frame that counts


class Rule(NamedTuple):
    sharpness: float  # 1 / temperature
    top_k: int
    top_p: float

    @classmethod
    def of(cls, temperature: float, top_k: int, top_p: float, vocabulary: int) -> "Rule":
        if temperature <= 1e-5:
            return cls(1, 1, 2)
        return cls(1 / temperature, min(top_k, vocabulary) if top_k > 0 else vocabulary, top_p if top_p < 1 else 2)


def noise_offsets(seeds: Sequence[int], frames: Sequence[int], count: int) -> Tensor:
    return torch.from_numpy((random_bits(seeds, frames, count) % TABLE).astype(np.int64))


def noise_table(vocabulary: int, device: torch.device) -> Tensor:
    return exponential_noise([0], [0], TABLE + vocabulary)[0].to(device)


def _top(logits: Tensor, count: int) -> tuple[Tensor, Tensor]:
    if not logits.is_cpu or count == logits.shape[1]:
        return logits.topk(count)
    # numpy's selection is vectorised, and four times as fast as torch's.
    codes = torch.from_numpy(logits.numpy().argpartition(-count)[:, -count:])
    best, order = logits.gather(1, codes).sort(descending=True)
    return best, codes.gather(1, order)


class Chooser:
    """For one batch. `rules` [rows, 3] holds a `Rule` for each row, and `width` is at least the largest `top_k`."""

    def __init__(self, rules: Tensor, width: int, noise: Tensor, nucleus: Nucleus = Nucleus.OF_TOP_K) -> None:
        self._sharpness, top_k, self._top_p = rules[:, :, None].unbind(1)
        self._cut = torch.where(torch.arange(width, device=rules.device) < top_k, 0, -torch.inf)
        self._width, self._noise, self._nucleus = width, noise, nucleus

    def __call__(self, logits: Tensor, offsets: Tensor) -> Tensor:
        best, codes = _top(logits := logits.float(), self._width)
        probs = torch.addcmul(self._cut, best, self._sharpness).softmax(-1)
        if self._nucleus is Nucleus.WITHIN:
            mass = logits.softmax(-1).gather(1, codes).cumsum(-1)
            mass[:, 0] = 0
        else:
            shares = (logits * self._sharpness).softmax(-1).gather(1, codes) if self._nucleus else probs
            mass = shares.cumsum(-1).sub_(shares)
        probs.masked_fill_(mass > self._top_p, 0)
        return codes.gather(1, probs.div_(self._noise.take(codes + offsets)).argmax(-1, keepdim=True))
