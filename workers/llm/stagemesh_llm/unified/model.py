"""A unified model on the native engine. A prompt is read whole up to its last image, and that is put in the pages."""

from abc import abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import PIL.Image
import torch
from torch import Tensor

from stagemesh.messages import Message
from stagemesh.nn.encoder import encoder
from stagemesh.nn.placement import Placement
from stagemesh.nn.unified.trunk import Memory, Trunk
from stagemesh.nn.weights import Weights
from stagemesh_llm.native.model import CacheSize, DecoderModel, Running
from stagemesh_llm.native.scheduler import PAGE, Span
from stagemesh_llm.text import as_text

Piece = list[int] | PIL.Image.Image


class Drawing(NamedTuple):
    system: str | None
    images: list[PIL.Image.Image]
    prompt: str
    task: str  # "image", or what to write first


class Thinking(NamedTuple):
    """What a model writes before it draws."""

    system: Callable[[str], str]  # the usual system prompt for a task
    tasks: tuple[str, ...]  # the first is the default
    most_tokens: int


class Primer(NamedTuple):
    memories: list[Memory]  # with everything, and then the guidance copies
    size: tuple[int, int] | None
    marks: list[int]
    rewritten: str


def siglip(weights: Weights, heads: int, place: Placement) -> Callable[[Tensor, int], Tensor]:
    names = "encoder.layers", "post_layernorm", "layer_norm1", "layer_norm2", "mlp.fc1", "mlp.fc2"
    return encoder(weights, names, heads, 1e-6, "tanh", place)


class Unified[T: Trunk](DecoderModel):
    TRUNK: ClassVar[Any]
    SAMPLING: ClassVar[dict[str, Any]] = {}  # in place of the checkpoint's
    thinking: Thinking
    tokenizer: Any
    end: int  # of a reply

    def __init__(self, path: Path, cache_size: CacheSize, places: Sequence[Placement]) -> None:
        self.weights = weights = Weights.open(path / self.TRUNK.FILE, places[0].device)
        trunk = self.trunk = self._trunk(path, places)
        super().__init__(trunk.reader, trunk.rotary, trunk.table, trunk.head(weights), cache_size, trunk.place)
        self.context_length = trunk.context_length
        self._systems: dict[tuple[int, ...], Memory] = {}

    def _trunk(self, path: Path, places: Sequence[Placement]) -> T:
        trunk: T = self.TRUNK(path, self.weights, places)
        return trunk

    @abstractmethod
    def chat(self, messages: list[Message]) -> list[Piece]: ...

    @abstractmethod
    def opening(self, drawing: Drawing) -> tuple[list[Piece], list[int]]:
        """The prompt for a drawing's thought: up to its last image, and the rest."""

    @abstractmethod
    def endings(self, task: str) -> tuple[int, dict[int, int]]:
        """The token that ends a thought, and those that must follow certain others in it."""

    @abstractmethod
    def prime(self, drawing: Drawing, memory: Memory, thought: list[int]) -> Primer:
        """`memory` is of the first part of the opening."""

    @abstractmethod
    def count(self, image: PIL.Image.Image, drawing: bool) -> int:
        """Of the tokens that `see` adds."""

    @abstractmethod
    def see(self, memory: Memory, image: PIL.Image.Image, noise: torch.Generator, drawing: bool) -> Memory: ...

    def encode(self, text: str) -> list[int]:
        return as_text(self.tokenizer, text)

    def write(self, memory: Memory, ids: list[int]) -> Memory:
        return self.trunk.read(self.trunk.text(memory, ids)) if ids else memory

    def system(self, ids: list[int]) -> Memory:
        """Most drawings begin with the same long prompt, so the last few are kept."""
        key = tuple(ids)
        memory = self._systems[key] = self._systems.pop(key) if key in self._systems else self.write(Memory(), ids)
        if len(self._systems) > 2:
            del self._systems[next(iter(self._systems))]
        return memory

    def remember(self, pieces: list[Piece], noise: torch.Generator, drawing: bool) -> Memory:
        memory = Memory()
        for i, piece in enumerate(pieces):
            if isinstance(piece, list):
                memory = self.system(piece) if drawing and not i else self.write(memory, piece)
            else:
                memory = self.see(memory, piece, noise, drawing)
        return memory

    def prepare(self, slot: Running) -> None:
        media = slot.sequence.input.media
        memory = media["remember"]() if media else Memory()
        slot.state = memory.segments, memory.tokens, memory.position - memory.tokens

    def forward(self, spans: list[Span[Running]]) -> Tensor:
        for slot, start, end in spans:
            if start < slot.state[1]:
                self._store(slot, start, end)
        rest = [Span(slot, max(start, slot.state[1]), end) for slot, start, end in spans if end > slot.state[1]]
        return super().forward(rest) if rest else torch.empty(0)

    def _store(self, slot: Running, start: int, end: int) -> None:
        (segments, tokens, shift), first = slot.state, 0
        for segment in segments:
            if places := range(max(start, first), min(end, first + segment.shape[3])):
                page, offset = self._place.indices([(slot.pages[at // PAGE], at % PAGE) for at in places]).unbind(1)
                for layer, kv in enumerate(
                    segment[:, :, :, places.start - first : places.stop - first].transpose(2, 3)
                ):
                    self._cache.store(layer, page, offset, *kv)
            first += segment.shape[3]
        if end >= tokens:
            slot.state = (), tokens, shift

    def hidden(self, spans: list[Span[Running]]) -> Tensor:
        x = self._embed([token for slot, start, end in spans for token in slot.ids[start:end]])
        positions = torch.tensor([float(at + slot.state[2]) for slot, start, end in spans for at in range(start, end)])
        return self.stepper(spans, x, positions[:, None].expand(-1, 3))[0]
