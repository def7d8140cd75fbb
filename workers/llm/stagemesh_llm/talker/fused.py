"""The Triton kernels that only a talker needs: its sampler, and the code predictor's attention."""

import triton
import triton.language as tl
from torch import Tensor

from stagemesh.nn.decoder import Norm
from stagemesh.nn.kernels import Fused, overlaps, take_turn
from stagemesh.nn.rotary import Turns
from stagemesh_llm.talker.sampling import Nucleus


@triton.jit
def _floor(bits: tl.tensor, weights: tl.tensor, wanted: tl.tensor, enough: tl.tensor) -> tl.tensor:
    """The highest bits at or above which the weights add up to more than `wanted`. Bits order positive floats.

    The search ends early at a floor where they add up to less than `enough`.
    """
    floor, bit = tl.zeros((), tl.int32), tl.full((), 1 << 29, tl.int32)
    while bit > 0:
        total = tl.sum(tl.where(bits >= floor + bit, weights, 0), 0)
        floor = tl.where(total > wanted, floor + bit, floor)
        bit = tl.where((total > wanted) & (total < enough), 0, bit >> 1)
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
            floor = _floor(bits, tl.full((BLOCK,), 1, tl.float32), top_k - 0.5, top_k + 0.5)
            weights = tl.where(bits >= floor, weights, 0)
        if top_p < 1:
            if NUCLEUS == 0:
                shares = weights
            if NUCLEUS == 2:
                shares = tl.exp(scores - tl.max(scores, 0))
            bits = shares.to(tl.int32, bitcast=True)
            floor = _floor(bits, shares, top_p * tl.sum(shares, 0), 0)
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
def _halves(vector: tl.tensor, DIM: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """As it is, and with its halves swapped."""
    dims = tl.arange(0, DIM)[None, :]
    return tl.load(vector + dims).to(tl.float32), tl.load(vector + (dims + DIM // 2) % DIM).to(tl.float32)


@triton.jit
def _turned(
    token: tl.tensor, head: tl.tensor, gains: tl.tensor, cos: tl.tensor, sin: tl.tensor, DIM: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """With its squares, for the norm."""
    given, rolled = _halves(token + head * DIM, DIM)
    if gains is not None:
        own, other = _halves(gains + head * DIM, DIM)
        cos, sin = cos * own, sin * other
    return given * cos + rolled * sin, given * given


@triton.jit(do_not_specialize=["seen"])
def frame_attention(
    out: tl.tensor, qkv: tl.tensor, cache: tl.tensor, gains: tl.tensor, cosines: tl.tensor, sines: tl.tensor,
    eps: float, seen: int, TOKENS: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr, PLACES: tl.constexpr,
    DIM: tl.constexpr, launch_pdl: tl.constexpr,
) -> None:  # fmt: skip
    """One warp for each head and row. A frame has so few codes that all their keys fit in its registers."""
    take_turn(launch_pdl)
    row, head = tl.program_id(0).to(tl.int64) // (KV_HEADS * GROUP), tl.program_id(0) % (KV_HEADS * GROUP)
    # With four elements for each lane, the keys are laid out as the single vectors are.
    places, dims = tl.arange(0, PLACES)[:, None], tl.max_contiguous(tl.arange(0, DIM), 4)[None, :]
    past = cache + (row * KV_HEADS + head // GROUP) * 2 * PLACES * DIM + dims
    keys = tl.load(past + places * DIM, places < seen, 0)
    values = tl.load(past + (PLACES + places) * DIM, places < seen, 0)
    for index in tl.static_range(TOKENS):
        token, place = qkv + (row * TOKENS + index) * KV_HEADS * (GROUP + 2) * DIM, seen + index
        cos, sin = tl.load(cosines + place * DIM + dims), tl.load(sines + place * DIM + dims)
        value = tl.load(token + (KV_HEADS * (GROUP + 1) + head // GROUP) * DIM + dims)
        key, key_squares = _turned(token, KV_HEADS * GROUP + head // GROUP, gains, cos, sin, DIM)
        query, query_squares = _turned(token, head, gains, cos, sin, DIM)
        tl.debug_barrier()  # or the assembler spreads the loads out, and each is waited for in turn
        if gains is not None:
            key *= tl.rsqrt(tl.sum(key_squares, 1) / DIM + eps)[:, None]
            query *= tl.rsqrt(tl.sum(query_squares, 1) / DIM + eps)[:, None]
        keys, values = tl.where(places == place, key.to(keys.dtype), keys), tl.where(places == place, value, values)
        scores = tl.where(places <= place, tl.sum(keys * query, 1)[:, None] * DIM**-0.5, -float("inf"))
        weights = tl.exp(scores - tl.max(scores, 0)[None, :])
        heard = tl.sum(weights * values, 0)[None, :] / tl.sum(weights, 0)[None, :]
        tl.store(out + ((row * TOKENS + index) * KV_HEADS * GROUP + head) * DIM + dims, heard.to(out.dtype.element_ty))
        tl.store(past + place * DIM, key.to(keys.dtype), head % GROUP == 0)
        tl.store(past + (PLACES + place) * DIM, value, head % GROUP == 0)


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
        frame_attention[(rows * heads,)](
            out, query, self._cache[layer], gains, *self._turns, eps, self._seen,
            tokens // rows, kv_heads, heads // kv_heads, places, dim, launch_pdl=overlaps(out.device), num_warps=1,
        )  # fmt: skip
        return out
