"""What the native engine needs of a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

from torch import Tensor

from stagemesh.nn.decoder import Shape
from stagemesh.nn.linear import Linear
from stagemesh.nn.placement import Placement
from stagemesh_llm.engine import Sequence
from stagemesh_llm.native.attention import Batch, Cache
from stagemesh_llm.native.scheduler import Slot, Span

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
        """Told of the pages that have changed hands."""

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
    def hidden(self, spans: list[Span[Running]], batch: Batch) -> Tensor: ...

    def forward(self, spans: list[Span[Running]]) -> Tensor:
        hidden = self.hidden(spans, Batch(self._cache, spans))
        ends = accumulate(span.end - span.start for span in spans)
        rows = [end - 1 for span, end in zip(spans, ends, strict=True) if span.end == span.slot.length]
        return self._head(hidden if len(rows) == len(hidden) else hidden[rows]) if rows else hidden[:0]
