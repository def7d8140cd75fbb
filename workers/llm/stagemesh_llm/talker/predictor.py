"""The code predictor: a small decoder that fills in the rest of a frame, one code after another, for a whole batch."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stagemesh.nn.decoder import HEAD_NORMS, Decoder
from stagemesh.nn.linear import Linear, stored
from stagemesh.nn.placement import Placement
from stagemesh.nn.rotary import Rotary
from stagemesh.nn.weights import Weights
from stagemesh_llm.talker.sampling import Chooser


class Predictor:
    def __init__(self, weights: Weights, config: Mapping[str, Any], first_table: Tensor, place: Placement) -> None:
        later = range(config["num_code_groups"] - 1)
        self.vocabulary: int = config["vocab_size"]
        self.table = torch.cat([first_table, *(place(weights[f"model.codec_embedding.{i}.weight"]) for i in later)])
        self.offsets = [0, *(len(first_table) + i * self.vocabulary for i in later)]
        self._decoder = Decoder(weights / "model", config, place, HEAD_NORMS)
        self._heads = [stored(weights, place, f"lm_head.{i}") for i in later]
        self._narrow: Linear = lambda x: x
        if first_table.shape[1] != config["hidden_size"]:
            self._narrow = stored(weights, place, "small_to_mtp_projection", biased=True)
        self._tables = self._narrow(self.table).tensor_split(self.offsets[1:])
        positions = torch.arange(len(self.offsets), device=place.device)
        self._cos, self._sin = Rotary.of(config, self._decoder.shape.head_dim, place)(positions)

    def __call__(self, hidden: Tensor, first: Tensor, choose: Chooser, offsets: Tensor) -> Tensor:
        """From the talker's states [rows, hidden] and its codes [rows, 1] to frames [rows, groups]."""
        rows, (layers, _, kv_heads, dim) = len(hidden), self._decoder.shape
        cache = hidden.new_empty(layers, 2, len(self.offsets), rows, kv_heads, dim)
        kept = [(keys, values, keys.permute(1, 2, 0, 3), values.permute(1, 2, 0, 3)) for keys, values in cache]

        def attend_two(layer: int, *qkv: Tensor) -> Tensor:
            query, key, value = (part.unflatten(0, (2, rows)) for part in qkv)
            kept[layer][0][:2], kept[layer][1][:2] = key, value
            query, key, value = (part.permute(1, 2, 0, 3) for part in (query, key, value))
            heard = F.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
            return heard.permute(2, 0, 1, 3).reshape(2 * rows, -1)

        def attend(layer: int, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
            keys, values, all_keys, all_values = kept[layer]
            keys[len(codes)], values[len(codes)] = key, value
            seen = len(codes) + 1  # the heads that share a key stand where a sequence's queries would
            grouped = query.view(rows, kv_heads, -1, dim)
            heard = F.scaled_dot_product_attention(grouped, all_keys.narrow(2, 0, seen), all_values.narrow(2, 0, seen))
            return heard.reshape(rows, -1)

        codes = [first]
        for group, offset in enumerate(offsets.split(1, 1)):
            x = self._tables[group].index_select(0, codes[-1].view(-1))
            if group:
                x = self._decoder(x, (self._cos[group + 1], self._sin[group + 1]), attend)
            else:
                cos, sin = (part[:2, None].expand(2, rows, 1, dim).flatten(0, 1) for part in (self._cos, self._sin))
                x = self._decoder(torch.cat([self._narrow(hidden), x]), (cos, sin), attend_two)[rows:]
            codes.append(choose(self._heads[group](x).float(), offset))
        return torch.cat(codes, 1)
