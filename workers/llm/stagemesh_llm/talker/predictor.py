"""The code predictor: a small decoder that fills in the rest of a frame, one code after another, for a whole batch."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stagemesh.nn.decoder import PLAIN, Attend, Decoder, Ops
from stagemesh.nn.linear import Linear
from stagemesh.nn.placement import Placement
from stagemesh.nn.rotary import Rotary
from stagemesh_llm.talker.sampling import Choose


class Predictor:
    def __init__(
        self, decoder: Decoder, config: Mapping[str, Any], place: Placement, tables: Sequence[Tensor],
        heads: Sequence[Linear], narrow: Linear = lambda x: x,
    ) -> None:  # fmt: skip
        """Each later code has a head, and a table for the code before it. `narrow` is for the talker's states."""
        self.vocabulary: int = config["vocab_size"]
        self._decoder, self._tables, self._heads, self._narrow = decoder, tables, heads, narrow
        positions = torch.arange(len(heads) + 1, device=place.device)
        self._cos, self._sin = Rotary.of(config, decoder.shape.head_dim, place)(positions)

    def __call__(self, hidden: Tensor, first: Tensor, choose: Choose, offsets: Tensor, fused: bool) -> Tensor:
        """From the talker's states [rows, hidden] and its codes [rows, 1] to frames [rows, groups]."""
        codes, passes = [first], self._fused_passes(hidden) if fused else self._plain_passes(hidden)
        for group, (offset, (attend, ops)) in enumerate(zip(offsets.split(1, 1), passes, strict=True)):
            x, head = self._tables[group].index_select(0, codes[-1].view(-1)), self._heads[group]
            if group:
                logits = self._decoder(x, (self._cos[group + 1], self._sin[group + 1]), attend, ops, head=head)
            else:  # the first pass has two tokens for each row
                cos, sin = (part[:2].repeat(len(x), 1, 1) for part in (self._cos, self._sin))
                x = torch.stack([self._narrow(hidden), x], 1).flatten(0, 1)
                logits = head(self._decoder(x, (cos, sin), attend, ops)[1::2].contiguous())
            codes.append(choose(logits, offset))
        return torch.cat(codes, 1)

    def _plain_passes(self, hidden: Tensor) -> list[tuple[Attend, Ops]]:
        rows, (layers, _, kv_heads, dim) = len(hidden), self._decoder.shape
        cache = hidden.new_empty(layers, 2, len(self._cos), rows, kv_heads, dim)
        kept = [(keys, values, keys.permute(1, 2, 0, 3), values.permute(1, 2, 0, 3)) for keys, values in cache]

        def attend_two(layer: int, *qkv: Tensor) -> Tensor:
            query, key, value = (part.unflatten(0, (rows, 2)).transpose(1, 2) for part in qkv)
            kept[layer][2][:, :, :2], kept[layer][3][:, :, :2] = key, value
            heard = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
            return heard.transpose(1, 2).reshape(2 * rows, -1)

        def attend(seen: int, layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            keys, values, all_keys, all_values = kept[layer]
            keys[seen - 1], values[seen - 1] = key, value
            grouped = query.view(rows, kv_heads, -1, dim)  # the heads that share a key stand where queries would
            heard = F.scaled_dot_product_attention(grouped, all_keys.narrow(2, 0, seen), all_values.narrow(2, 0, seen))
            return heard.reshape(rows, -1)

        later = (partial(attend, seen) for seen in range(3, len(self._cos) + 1))
        return [(attend_two, PLAIN), *((one, PLAIN) for one in later)]

    def _fused_passes(self, hidden: Tensor) -> list[tuple[Attend, Ops]]:
        from stagemesh_llm.talker.fused import FramePass

        (layers, _, kv_heads, dim), groups = self._decoder.shape, len(self._cos)
        cache = hidden.new_empty(layers, len(hidden), kv_heads, 2, 1 << (groups - 1).bit_length(), dim)
        passes = [FramePass(cache, seen, (self._cos, self._sin)) for seen in (0, *range(2, groups))]
        return [(one.attend, one) for one in passes]
