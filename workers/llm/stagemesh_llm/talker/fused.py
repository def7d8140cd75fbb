"""`Chooser` as one Triton kernel. In place of a sort, it finds the least weight that top-k and top-p keep."""

import triton
import triton.language as tl
from torch import Tensor

from stagemesh.nn.kernels import overlaps, take_turn


@triton.jit
def _floor(bits: tl.tensor, weights: tl.tensor, wanted: tl.tensor) -> tl.tensor:
    """The highest bits at or above which the weights add up to more than `wanted`. Bits order positive floats."""
    floor, bit = tl.zeros((), tl.int32), tl.full((), 1 << 29, tl.int32)
    for _ in range(30):
        floor = tl.where(tl.sum(tl.where(bits >= floor + bit, weights, 0), 0) > wanted, floor + bit, floor)
        bit = bit >> 1
    return floor


@triton.jit
def choose(
    out: tl.tensor, logits: tl.tensor, rules: tl.tensor, offsets: tl.tensor, noise: tl.tensor, stride: int,
    SIZE: tl.constexpr, BLOCK: tl.constexpr, launch_pdl: tl.constexpr,
) -> None:  # fmt: skip
    take_turn(launch_pdl)
    row, codes = tl.program_id(0), tl.arange(0, BLOCK)
    sharpness, top_k, top_p = tl.load(rules + 3 * row), tl.load(rules + 3 * row + 1), tl.load(rules + 3 * row + 2)
    scores = tl.load(logits + row * SIZE + codes, codes < SIZE, -float("inf")).to(tl.float32)
    if top_k > 1:
        weights = tl.exp((scores - tl.max(scores, 0)) * sharpness)
        bits = weights.to(tl.int32, bitcast=True)
        if top_k < SIZE:  # ties with the last are kept, as in transformers
            weights = tl.where(bits >= _floor(bits, tl.full((BLOCK,), 1, tl.float32), top_k - 0.5), weights, 0)
        if top_p < 1:
            weights = tl.where(bits >= _floor(bits, weights, top_p * tl.sum(weights, 0)), weights, 0)
        scores = weights / tl.load(noise + tl.load(offsets + row * stride) + codes, codes < SIZE, 1)
    tl.store(out + row, tl.argmax(tl.where(scores == scores, scores, -float("inf")), 0))  # NaN too must give a code


class FusedChooser:
    def __init__(self, rules: Tensor, noise: Tensor) -> None:
        self._rules, self._noise = rules.contiguous(), noise

    def __call__(self, logits: Tensor, offsets: Tensor) -> Tensor:
        (rows, size), out = logits.shape, offsets.new_empty(offsets.shape)
        given = logits.contiguous(), self._rules, offsets, self._noise, offsets.stride(0)
        block, warps = triton.next_power_of_2(size), 4 if size <= 4096 else 16
        choose[(rows,)](out, *given, size, block, launch_pdl=overlaps(out.device), num_warps=warps)
        return out
