"""What the native engine needs of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from stagemesh.nn.decoder import Decoder, Shape
from stagemesh.nn.graphs import Recorder
from stagemesh.nn.linear import Linear
from stagemesh.nn.placement import Placement
from stagemesh.nn.rotary import Rotary
from stagemesh_llm.engine import Sequence
from stagemesh_llm.native.attention import Cache
from stagemesh_llm.native.scheduler import Slot, Span
from stagemesh_llm.native.stepper import Stepper

CacheSize = Callable[[Shape], int]  # in bytes


@dataclass(eq=False, kw_only=True)
class Running(Slot):
    sequence: Sequence
    ids: list[int]  # the prompt and the output
    state: Any = None  # the model's own
    last_state: Tensor | None = None  # set by the model, for a sequence that `keeps_tokens`


class Model(ABC):
    pages: int
    context_length: int

    def clear(self, pages: list[int]) -> None:  # noqa: B027
        """Told of the pages whose tails may hold what an earlier sequence left."""

    @abstractmethod
    def prepare(self, slot: Running) -> None:
        """Runs a sequence's encoder, before its first span. An exception fails that request alone."""

    @abstractmethod
    def forward(self, spans: list[Span[Running]]) -> Tensor:
        """Logits [n, vocabulary] for the n spans that reach the end of their sequence."""


class PagedModel(Model):
    """Runs a step's spans as one batch over the pooled cache."""

    def __init__(self, shape: Shape, head: Linear, cache_size: CacheSize, place: Placement) -> None:
        self._cache, self._head = Cache(shape, cache_size(shape), place.dtype, place.device), head
        self.pages = self._cache.pages

    def clear(self, pages: list[int]) -> None:
        self._cache.clear(pages)

    @abstractmethod
    def hidden(self, spans: list[Span[Running]]) -> Tensor: ...

    def forward(self, spans: list[Span[Running]]) -> Tensor:
        hidden = self.hidden(spans)
        ends = accumulate(span.end - span.start for span in spans)
        rows = [end - 1 for span, end in zip(spans, ends, strict=True) if span.end == span.slot.length]
        return self._head(hidden if len(rows) == len(hidden) else hidden[rows]) if rows else hidden[:0]


class DecoderModel(PagedModel):
    """A model on our decoder, whose steps graphs can replay."""

    def __init__(
        self, decoder: Decoder, rotary: Rotary, table: Tensor, head: Linear, cache_size: CacheSize, place: Placement,
        tap: int | None = None,
    ) -> None:  # fmt: skip
        super().__init__(decoder.shape, head, cache_size, place)
        self._place, self._table = place, table.detach().to(place.device)
        self.stepper = Stepper(decoder, rotary, self._cache, tap)

    def record(self, slots: int) -> None:
        self.stepper.record(Recorder(self._place.device), slots, self._table)

    def _embed(self, ids: list[int]) -> Tensor:
        return self._place(self._table.index_select(0, torch.tensor(ids, device=self._place.device)))
