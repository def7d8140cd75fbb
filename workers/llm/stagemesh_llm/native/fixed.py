"""Attention over the paged cache with shapes that never change, so that a graph can replay it."""

import triton
import triton.language as tl
from torch import Tensor

from stagemesh.nn.kernels import overlaps, take_turn


@triton.jit
def _absorb(
    query: tl.tensor, keys: tl.tensor, values: tl.tensor, used: tl.tensor, peak: tl.tensor, total: tl.tensor,
    sums: tl.tensor, SCALE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:  # fmt: skip
    """Adds a page of tokens to a running softmax, whose sums are rescaled when the maximum grows."""
    scores = tl.where(used[None, :], tl.dot(query, keys, input_precision="ieee") * SCALE, -float("inf"))
    higher = tl.maximum(peak, tl.max(scores, 1))
    weights, fade = tl.exp(scores - higher[:, None]), tl.exp(peak - higher)
    sums = tl.dot(weights.to(values.dtype), values, sums * fade[:, None], input_precision="ieee")
    return higher, total * fade + tl.sum(weights, 1), sums


@triton.jit
def paged_attention(
    out: tl.tensor, query: tl.tensor, key: tl.tensor, value: tl.tensor, keys: tl.tensor, values: tl.tensor,
    table: tl.tensor, where: tl.tensor, STRIDE: tl.constexpr, KV_HEADS: tl.constexpr, GROUP: tl.constexpr,
    DIM: tl.constexpr, PAGE: tl.constexpr, GROUP_BLOCK: tl.constexpr, BLOCK: tl.constexpr, launch_pdl: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each token and key head. It stores that key and value, and serves the queries that share them.

    This step's tokens are read from the inputs and not from the cache, which other programs are still writing.
    """
    take_turn(launch_pdl)
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    pages, start, last = table + tl.load(where + 3 * row), tl.load(where + 3 * row + 1), tl.load(where + 3 * row + 2)
    group, dims, offsets = tl.arange(0, GROUP_BLOCK)[:, None], tl.arange(0, BLOCK), tl.arange(0, PAGE)
    across, down = dims[None, :], dims[:, None]
    own, real = (head * GROUP + group) * DIM + across, (group < GROUP) & (across < DIM)
    queries = tl.load(query + row * STRIDE + own, real, 0)
    peak, total = tl.full((GROUP_BLOCK,), -float("inf"), tl.float32), tl.zeros((GROUP_BLOCK,), tl.float32)
    sums = tl.zeros((GROUP_BLOCK, BLOCK), tl.float32)
    for first in range(0, start, PAGE):
        base, used = (tl.load(pages + first // PAGE) * KV_HEADS + head) * DIM * PAGE, first + offsets < start
        k = tl.load(keys + base + down * PAGE + offsets[None, :], down < DIM, 0)
        v = tl.load(values + base + offsets[:, None] * DIM + across, used[:, None] & (across < DIM), 0)
        peak, total, sums = _absorb(queries, k, v, used, peak, total, sums, DIM**-0.5)
    for first in range(start, last + 1, PAGE):
        rows, used = (row - last + first + offsets) * STRIDE + head * DIM, first + offsets <= last
        k = tl.load(key + rows[None, :] + down, used[None, :] & (down < DIM), 0)
        v = tl.load(value + rows[:, None] + across, used[:, None] & (across < DIM), 0)
        peak, total, sums = _absorb(queries, k, v, used, peak, total, sums, DIM**-0.5)
    heard = sums / tl.maximum(total, 1)[:, None]  # only padding has a total under 1
    tl.store(out + row * KV_HEADS * GROUP * DIM + own, heard.to(out.dtype.element_ty), real)
    if last >= 0:
        page, new = (tl.load(pages + last // PAGE) * KV_HEADS + head) * DIM * PAGE, row * STRIDE + head * DIM + dims
        tl.store(keys + page + dims * PAGE + last % PAGE, tl.load(key + new, dims < DIM), dims < DIM)
        tl.store(values + page + last % PAGE * DIM + dims, tl.load(value + new, dims < DIM), dims < DIM)


class FixedBatch:
    """Each token is a row, whether of a prompt or not, and a span's rows are adjacent.

    `keys` and `values` are laid out as a `Cache`'s. `where` [tokens, 3] holds the place in `table` where the token's
    sequence lists its pages, its span's first position, and its own. A row at position -1 is padding.
    """

    def __init__(self, keys: Tensor, values: Tensor, table: Tensor, where: Tensor) -> None:
        self._keys, self._values, self._table, self._where = keys, values, table, where.contiguous()

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        (rows, heads, _), (_, _, kv_heads, dim, page) = query.shape, self._keys.shape
        assert query.stride() == key.stride() == value.stride()  # they are parts of one product
        out, group = query.new_empty(rows, heads * dim), heads // kv_heads
        blocks = (max(16, triton.next_power_of_2(size)) for size in (group, dim))  # the least for a product
        paged_attention[rows, kv_heads](
            out, query, key, value, self._keys[layer], self._values[layer], self._table, self._where,
            query.stride(0), kv_heads, group, dim, page, *blocks, launch_pdl=overlaps(out.device),
        )  # fmt: skip
        return out
