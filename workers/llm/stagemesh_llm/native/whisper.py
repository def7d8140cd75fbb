"""Whisper: transformers' encoder, and a decoder that batches across recordings on the pooled cache."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import AutoFeatureExtractor

from stagemesh.nn.decoder import Shape
from stagemesh.nn.linear import fuse, pack_linears
from stagemesh.nn.placement import Placement
from stagemesh_llm.native.attention import Batch
from stagemesh_llm.native.model import CacheSize, PagedModel, Running
from stagemesh_llm.native.scheduler import Span


class _Layer:
    def __init__(self, source: Any, place: Placement) -> None:
        own, cross = source.self_attn, source.encoder_attn
        self._heads, self._activation = (own.num_heads, own.head_dim), source.activation_fn
        self._norms = source.self_attn_layer_norm, source.encoder_attn_layer_norm, source.final_layer_norm
        self._qkv, self._out = fuse(place, own.q_proj, own.k_proj, own.v_proj), fuse(place, own.out_proj)
        self._cross_q, self._cross_out = fuse(place, cross.q_proj), fuse(place, cross.out_proj)
        self._cross_kv = fuse(place, cross.k_proj, cross.v_proj)
        self._up, self._down = fuse(place, source.fc1), fuse(place, source.fc2)

    def memory(self, encoded: Tensor) -> tuple[Tensor, ...]:
        """Keys and values [1, heads, frames, dim]."""
        return (
            self._cross_kv(encoded).view(1, len(encoded), 2, *self._heads).permute(2, 0, 3, 1, 4).contiguous().unbind()
        )

    def __call__(self, x: Tensor, index: int, spans: list[Span[Running]], batch: Batch) -> Tensor:
        query, key, value = self._qkv(self._norms[0](x)).view(len(x), 3, *self._heads).unbind(1)
        x = self._out(batch.attend(index, query, key, value)).add_(x)
        queries = self._cross_q(self._norms[1](x)).view(1, len(x), *self._heads).transpose(1, 2)
        pieces = zip(queries.split_with_sizes([span.end - span.start for span in spans], 2), spans, strict=True)
        heard = torch.cat([F.scaled_dot_product_attention(q, *span.slot.state[index]) for q, span in pieces], 2)
        x = self._cross_out(heard[0].transpose(0, 1).flatten(1)).add_(x)
        return self._down(self._activation(self._up(self._norms[2](x)))).add_(x)


class Whisper(PagedModel):
    def __init__(self, source: Any, path: Path, cache_size: CacheSize, place: Placement) -> None:
        source.to(place.device)
        decoder, config = source.model.decoder, source.config
        self._place, self._features = place, AutoFeatureExtractor.from_pretrained(path, trust_remote_code=False)
        self._encoder = source.model.encoder
        pack_linears(self._encoder, place)
        self._tokens, self._positions = decoder.embed_tokens.weight.detach(), decoder.embed_positions.weight.detach()
        self._layers, self._norm = [_Layer(layer, place) for layer in decoder.layers], decoder.layer_norm
        heads = config.decoder_attention_heads
        shape = Shape(len(self._layers), heads, heads, config.d_model // heads)
        super().__init__(shape, fuse(place, source.proj_out), cache_size, place)
        self.context_length = config.max_target_positions

    def prepare(self, slot: Running) -> None:
        recording = slot.sequence.input.recording
        assert recording
        if recording.encoded is None:
            mel = self._features(recording.samples, sampling_rate=recording.rate, return_tensors="pt").input_features
            encoded = self._encoder(self._place(mel)).last_hidden_state[0]
            recording.encoded = [layer.memory(encoded) for layer in self._layers]
        slot.state = recording.encoded

    def hidden(self, spans: list[Span[Running]]) -> Tensor:
        batch = Batch(self._cache, spans)
        ids = [token for slot, start, end in spans for token in slot.ids[start:end]]
        x = self._tokens[ids] + self._positions[batch.positions]
        for index, layer in enumerate(self._layers):
            x = layer(x, index, spans, batch)
        hidden: Tensor = self._norm(x)
        return hidden
