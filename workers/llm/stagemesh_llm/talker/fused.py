"""The Triton kernels that only a talker needs: its sampler, and the code predictor's attention."""

import triton
import triton.language as tl
from torch import Tensor

from stagemesh.nn.decoder import Norm
from stagemesh.nn.kernels import Fused, overlaps, take_turn
from stagemesh.nn.rotary import Turns
from stagemesh_llm.talker.sampling import Nucleus

WARPS = 2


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
    SIZE: tl.constexpr, BLOCK: tl.constexpr, NUCLEUS: tl.constexpr, launch_pdl: tl.constexpr,
) -> None:  # fmt: skip
    """In place of a sort, it finds the least weight that top-k and top-p keep."""
    take_turn(launch_pdl)
    row, codes = tl.program_id(0), tl.arange(0, BLOCK)
    sharpness, top_k, top_p = tl.load(rules + 3 * row), tl.load(rules + 3 * row + 1), tl.load(rules + 3 * row + 2)
    scores = tl.load(logits + row * SIZE + codes, codes < SIZE, -float("inf")).to(tl.float32)
    if top_k > 1:
        weights = tl.exp((scores - tl.max(scores, 0)) * sharpness)
        bits, shares = weights.to(tl.int32, bitcast=True), weights
        if top_k < SIZE:  # ties with the last are kept, as in transformers
            weights = tl.where(bits >= _floor(bits, tl.full((BLOCK,), 1, tl.float32), top_k - 0.5), weights, 0)
        if top_p < 1:
            if NUCLEUS == 0:
                shares = weights
            if NUCLEUS == 2:
                shares = tl.exp(scores - tl.max(scores, 0))
            bits = shares.to(tl.int32, bitcast=True)
            floor = _floor(bits, shares, top_p * tl.sum(shares, 0))
            if NUCLEUS == 2:
                floor = tl.minimum(floor + 1, tl.max(bits, 0))
            weights = tl.where(bits >= floor, weights, 0)
        scores = weights / tl.load(noise + tl.load(offsets + row * stride) + codes, codes < SIZE, 1)
    tl.store(out + row, tl.argmax(tl.where(scores == scores, scores, -float("inf")), 0))  # NaN too must give a code


class FusedChooser:
    def __init__(self, rules: Tensor, noise: Tensor, nucleus: Nucleus = Nucleus.OF_TOP_K) -> None:
        self._rules, self._noise, self._nucleus = rules.contiguous(), noise, int(nucleus)

    def __call__(self, logits: Tensor, offsets: Tensor) -> Tensor:
        (rows, size), out = logits.shape, offsets.new_empty(offsets.shape)
        given = logits.contiguous(), self._rules, offsets, self._noise, offsets.stride(0)
        block, warps = triton.next_power_of_2(size), 4 if size <= 4096 else 16
        choose[(rows,)](out, *given, size, block, self._nucleus, launch_pdl=overlaps(out.device), num_warps=warps)
        return out


@triton.jit
def _turned(
    token: tl.tensor, head: tl.tensor, gains: tl.tensor, cos: tl.tensor, sin: tl.tensor, eps: float, DIM: tl.constexpr
) -> tl.tensor:
    own, other = head * DIM + tl.arange(0, DIM)[None, :], head * DIM + (tl.arange(0, DIM)[None, :] + DIM // 2) % DIM
    given, rolled = tl.load(token + own).to(tl.float32), tl.load(token + other).to(tl.float32)
    if gains is not None:
        shrink = tl.rsqrt(tl.sum(given * given, 1) / DIM + eps)[:, None]
        given, rolled = given * tl.load(gains + own) * shrink, rolled * tl.load(gains + other) * shrink
    return given * cos + rolled * sin


@triton.jit(do_not_specialize=["seen"])
def frame_attention(
    out: tl.tensor, qkv: tl.tensor, cache: tl.tensor, gains: tl.tensor, cosines: tl.tensor, sines: tl.tensor,
    eps: float, seen: int, TOKENS: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PLACES: tl.constexpr,
    DIM: tl.constexpr, launch_pdl: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each row and key head. A frame has so few codes that all their keys fit in its registers."""
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    places, dims = tl.arange(0, PLACES)[:, None], tl.arange(0, DIM)[None, :]
    past = cache + ((row * KV_HEADS + head) * 2 * PLACES + places) * DIM + dims
    keys, values = tl.load(past, places < seen, 0), tl.load(past + PLACES * DIM, places < seen, 0)
    take_turn(launch_pdl)  # those were stored a whole pass ago
    for index in tl.static_range(TOKENS):
        token, place = qkv + (row * TOKENS + index) * KV_HEADS * (GROUP + 2) * DIM, seen + index
        cos, sin = tl.load(cosines + place * DIM + dims), tl.load(sines + place * DIM + dims)
        key = _turned(token, KV_HEADS * GROUP + head, gains, cos, sin, eps, DIM).to(keys.dtype)
        keys = tl.where(places == place, key, keys)
        values = tl.where(places == place, tl.load(token + (KV_HEADS * (GROUP + 1) + head) * DIM + dims), values)
        for member in tl.static_range(GROUP):
            query = _turned(token, head * GROUP + member, gains, cos, sin, eps, DIM)
            scores = tl.where(places <= place, tl.sum(keys * query, 1)[:, None] * DIM**-0.5, -float("inf"))
            weights = tl.exp(scores - tl.max(scores, 0)[None, :])
            heard = tl.sum(weights * values, 0)[None, :] / tl.sum(weights, 0)[None, :]
            at = (((row * TOKENS + index) * KV_HEADS + head) * GROUP + member) * DIM + dims
            tl.store(out + at, heard.to(out.dtype.element_ty))
    new = (places >= seen) & (places < seen + TOKENS)
    tl.store(past, keys, new)
    tl.store(past + PLACES * DIM, values, new)


class FramePass(Fused):
    """One pass of the code predictor, after `seen` tokens. Its attention also does the work of `turn`.

    `cache` is [layers, rows, key heads, keys and values, places, dim], and `turns` has a row for each place.
    """

    def __init__(self, cache: Tensor, seen: int, turns: Turns) -> None:
        self._cache, self._seen, self._turns = cache, seen, turns

    def turn(self, qk: Tensor, norm: Norm | None, turns: Turns) -> Tensor:
        self._norm = norm
        return qk

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """The three are parts of one product, which begins where `query` does."""
        (tokens, heads, _), (_, rows, kv_heads, _, places, dim) = query.shape, self._cache.shape
        out = query.new_empty(tokens, heads * dim)
        gains, eps = (self._norm.weight, self._norm.eps) if self._norm else (None, 0.0)
        frame_attention[rows, kv_heads](
            out, query, self._cache[layer], gains, *self._turns, eps, self._seen,
            tokens // rows, kv_heads, heads // kv_heads, places, dim, launch_pdl=overlaps(out.device), num_warps=WARPS,
        )  # fmt: skip
        return out
