"""The paged key-value cache, and attention over it.

Decoding reads the pages where they lie. Both of its products are weighted sums of rows of the pool, which is what
`embedding_bag` computes: a page's scores are its key rows (stored transposed) weighted by the query, and the output
is the value rows weighted by the probabilities. Nothing is gathered, and no page is read for padding.
"""

from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stagemesh.memory import Budget
from stagemesh.nn.decoder import Shape
from stagemesh.nn.placement import Placement
from stagemesh.settings import MB
from stagemesh_llm.native.scheduler import PAGE, Span


def cache_size(shape: Shape, place: Placement, slots: int, megabytes: int | None, budget: Budget | None) -> int:
    """The user's figure; or the stage's share of its accelerator, but no more than 2,048 tokens for each slot."""
    if megabytes or not budget:
        return (megabytes or 2048) * MB
    return min(budget.cache, max(2048 * MB, slots * 2048 * _token_bytes(shape, place.dtype)))


def _token_bytes(shape: Shape, dtype: torch.dtype) -> int:
    return 2 * shape.layers * shape.kv_heads * shape.head_dim * dtype.itemsize


class Cache:
    def __init__(self, shape: Shape, size: int, dtype: torch.dtype, device: torch.device) -> None:
        """Takes at most `size` bytes. On a CPU a page takes memory only once it is used."""
        self.shape = shape
        layers, _, kv_heads, dim = shape
        self.pages = max(1, size // (PAGE * _token_bytes(shape, dtype)))
        self.keys = torch.empty(layers, self.pages, kv_heads, dim, PAGE, dtype=dtype, device=device)
        self.values = torch.empty(layers, self.pages, kv_heads, PAGE, dim, dtype=dtype, device=device)
        self.layers = [
            (keys, values, keys.view(-1, PAGE), values.view(-1, dim))
            for keys, values in zip(self.keys, self.values, strict=True)
        ]

    def store(self, layer: int, page: Tensor, offset: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        keys, values, _, _ = self.layers[layer]
        keys[page, :, :, offset], values[page, :, offset] = key, value
        return keys, values

    def clear(self, pages: list[int]) -> None:
        """A page's unused tail gets a weight of zero, which would not hide a NaN left there."""
        if pages:
            chosen = torch.tensor(pages).to(self.keys.device, non_blocking=True)
            self.keys.index_fill_(1, chosen, 0)
            self.values.index_fill_(1, chosen, 0)


class Batch:
    """One step's tokens, packed in the order of `spans`. Its indices are built once and serve every layer."""

    def __init__(self, cache: Cache, spans: Sequence[Span[Any]]) -> None:
        self._cache, self._device = cache, cache.keys.device
        positions = [position for span in spans for position in range(span.start, span.end)]
        self.positions = self._tensor(positions)
        self._page = self._tensor([s.slot.pages[at // PAGE] for s in spans for at in range(s.start, s.end)])
        self._offset = self.positions % PAGE
        self._singles = sum(1 for _ in takewhile(lambda span: span.end - span.start == 1, spans))
        if self._singles:
            self._index_singles(spans[: self._singles])
        self._prompts = []
        row = self._singles
        for slot, start, end in spans[self._singles :]:
            past = None
            if start:
                visible = torch.ones(end - start, end, dtype=torch.bool, device=self._device).tril_(start)
                past = self._tensor(slot.pages[: -(-end // PAGE)]), torch.where(visible, 0, -torch.inf).to(cache.keys)
            self._prompts.append((slice(row, row := row + end - start), past))

    def _tensor(self, data: Any, dtype: type = np.int64) -> Tensor:
        return torch.from_numpy(np.asarray(data, dtype)).to(self._device)

    def _index_singles(self, spans: Sequence[Span[Any]]) -> None:
        _, heads, kv_heads, dim = self._cache.shape
        lengths = np.array([span.end for span in spans])
        width = -(-int(lengths.max()) // PAGE)
        table = np.full((len(spans), 1, width), -1, np.int32)
        for row, (slot, _, end) in enumerate(spans):
            table[row, 0, : -(-end // PAGE)] = slot.pages[: -(-end // PAGE)]
        # A block is one page of one query head. `used` tells the real blocks from those that pad a short sequence.
        blocks = table * kv_heads + (np.arange(heads, dtype=np.int32) // (heads // kv_heads))[:, None]
        used = blocks >= 0
        real, (cells,) = blocks[used][:, None], used.ravel().nonzero()
        before = used.cumsum(dtype=np.int32) - used.ravel()
        self._cells = None if used.all() else self._tensor(cells)
        self._query_rows = self._tensor(cells // width)
        self._key_rows = self._tensor((real * dim + np.arange(dim, dtype=np.int32)).ravel(), np.int32)
        self._key_bags = self._tensor(before * dim, np.int32)
        self._value_rows = self._tensor((real * PAGE + np.arange(PAGE, dtype=np.int32)).ravel(), np.int32)
        self._value_bags = self._tensor(before[::width] * PAGE, np.int32)
        mask = np.where(np.arange(width * PAGE) < lengths[:, None, None], 0, -np.inf)
        self._mask = self._tensor(mask, np.float32).to(self._cache.keys.dtype)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Stores the keys and values. Each argument is [tokens, heads, dim], and the result [tokens, heads * dim]."""
        keys, values = self._cache.store(layer, self._page, self._offset, key, value)
        _, _, key_rows, value_rows = self._cache.layers[layer]
        if not self._prompts:
            return self._attend_singles(query, key_rows, value_rows)
        outputs = [self._attend_singles(query[: self._singles], key_rows, value_rows)] if self._singles else []
        for rows, past in self._prompts:
            if past:
                pages, mask = past
                k = keys[pages].permute(1, 0, 3, 2).flatten(1, 2)[:, : mask.shape[1]]
                v = values[pages].transpose(0, 1).flatten(1, 2)[:, : mask.shape[1]]
            else:
                k, v, mask = key[rows].transpose(0, 1), value[rows].transpose(0, 1), None
            q = query[rows].transpose(0, 1)
            out = F.scaled_dot_product_attention(q[None], k[None], v[None], mask, is_causal=not past, enable_gqa=True)
            outputs.append(out[0].transpose(0, 1).flatten(1))
        return torch.cat(outputs)

    def _attend_singles(self, query: Tensor, key_rows: Tensor, value_rows: Tensor) -> Tensor:
        count, heads, dim = query.shape
        weights = query.reshape(-1, dim).index_select(0, self._query_rows).view(-1)
        scores = torch.embedding_bag(key_rows, self._key_rows, self._key_bags, per_sample_weights=weights)[0]
        weights = torch.add(self._mask, scores.view(count, heads, -1), alpha=dim**-0.5).softmax(-1)
        if self._cells is not None:
            weights = weights.view(-1, PAGE).index_select(0, self._cells)
        out = torch.embedding_bag(value_rows, self._value_rows, self._value_bags, per_sample_weights=weights.view(-1))
        return out[0].view(count, -1)
