"""Decoding over the paged cache with shapes that never change, so that a CUDA graph can replay it."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stagemesh_llm.native.attention import Cache
from stagemesh_llm.native.scheduler import PAGE


@triton.jit  # type: ignore[untyped-decorator]
def paged_attention(
    out: tl.tensor, queries: tl.tensor, keys: tl.tensor, values: tl.tensor, tables: tl.tensor, positions: tl.tensor,
    width: int, HEADS: tl.constexpr, KV_HEADS: tl.constexpr, DIM: tl.constexpr, PAGE: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each row and head. It walks the row's pages, and rescales its sums when the maximum grows."""
    row, head = tl.program_id(0), tl.program_id(1)
    dims, offsets = tl.arange(0, DIM), tl.arange(0, PAGE)
    own = (row * HEADS + head) * DIM + dims
    query = tl.load(queries + own).to(tl.float32) * DIM**-0.5
    last = tl.load(positions + row)
    peak, total, sums = tl.full((), -float("inf"), tl.float32), tl.zeros((), tl.float32), tl.zeros((DIM,), tl.float32)
    for index in range(last // PAGE + 1):
        page = tl.load(tables + row * width + index)
        base = (page * KV_HEADS + head // (HEADS // KV_HEADS)) * DIM * PAGE
        used = index * PAGE + offsets <= last
        key = tl.load(keys + base + dims[:, None] * PAGE + offsets[None, :]).to(tl.float32)
        value = tl.load(values + base + offsets[:, None] * DIM + dims[None, :], used[:, None], 0).to(tl.float32)
        scores = tl.where(used, tl.sum(query[:, None] * key, 0), -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 0))
        weights, fade = tl.exp(scores - higher), tl.exp(peak - higher)
        total = total * fade + tl.sum(weights, 0)
        sums = sums * fade + tl.sum(weights[:, None] * value, 0)
        peak = higher
    tl.store(out + own, (sums / total).to(out.dtype.element_ty))


@torch.library.custom_op("stagemesh::attend", mutates_args=())
def _attend(query: Tensor, keys: Tensor, values: Tensor, tables: Tensor, positions: Tensor) -> Tensor:
    query = query.contiguous()
    out, (rows, heads, dim) = torch.empty_like(query), query.shape
    paged_attention[rows, heads](
        out, query, keys, values, tables, positions, tables.shape[1], heads, keys.shape[1], dim, PAGE
    )
    return out


class FixedBatch:
    """One new token in each row. `tables` [rows, width] lists each row's pages, and stays on the device."""

    def __init__(self, cache: Cache, tables: Tensor, positions: Tensor) -> None:
        self._cache, self._tables, self._positions = cache, tables, positions.contiguous()
        self._page, self._offset = tables.gather(1, positions[:, None] // PAGE)[:, 0], positions % PAGE

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = self._cache.store(layer, self._page, self._offset, key, value)
        heard: Tensor = _attend(query, keys, values, self._tables, self._positions)
        return heard.flatten(1)
