"""The transformer itself, run on whole passages over what it remembers of earlier ones."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from pathlib import Path
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stagemesh.nn.decoder import PLAIN, Decoder
from stagemesh.nn.linear import Linear, stored
from stagemesh.nn.placement import Placement
from stagemesh.nn.rotary import Rotary
from stagemesh.nn.weights import Weights


class Memory(NamedTuple):
    """Guidance copies that begin alike share those segments."""

    segments: tuple[Tensor, ...] = ()  # each [layers, keys and values, heads, tokens, dim]
    position: int = 0  # of the next token

    @property
    def tokens(self) -> int:
        return sum(segment.shape[3] for segment in self.segments)


class Passage(NamedTuple):
    """Some tokens, and then an image's, which see the whole passage and go through the drawing weights."""

    memory: Memory
    lead: Tensor  # [tokens, hidden]
    image: Tensor
    positions: Tensor  # [tokens of both, 3]
    after: int  # the position that follows
    causal: bool = True  # whether a token of the lead sees only those before it


def clock(weights: Weights, activation: Callable[[Tensor], Tensor], place: Placement) -> Callable[[float], Tensor]:
    first, second = (stored(weights, place, f"mlp.{i}", biased=True) for i in (0, 2))
    frequencies = torch.exp(-math.log(10000) * torch.arange(128.0) / 128)[None]

    def embed(time: float) -> Tensor:
        return second(activation(first(place(torch.cat([(time * frequencies).cos(), (time * frequencies).sin()], 1)))))

    return embed


def _attend(query: Tensor, kv: Tensor, causal: bool) -> Tensor:
    count, seen, mask = len(query), kv.shape[2], None
    if causal and 1 < count < seen:
        mask = torch.ones(count, seen, dtype=torch.bool, device=kv.device).tril_(seen - count)
    heard = F.scaled_dot_product_attention(
        query.transpose(0, 1)[None], kv[:1], kv[1:], mask, is_causal=causal and count == seen, enable_gqa=True
    )
    return heard[0].transpose(0, 1).flatten(1)


class Trunk(ABC):
    FILE: ClassVar[str] = ""  # of its weights, where they are not simply those of the checkpoint's folder
    reader: Decoder
    drawer: Decoder
    rotary: Rotary
    table: Tensor
    context_length: int

    def __init__(self, path: Path, weights: Weights, places: Sequence[Placement]) -> None:
        """The layers are dealt out over `places`. All else is on the first."""
        self.place = places[0]

    @abstractmethod
    def head(self, weights: Weights) -> Linear: ...

    @abstractmethod
    def noisy(self, memory: Memory, latents: Tensor, time: float, lead: Sequence[int]) -> Passage:
        """`latents` [1, channels, height, width] at a `time` from 1 to 0, after the tokens `lead`."""

    @abstractmethod
    def velocity(self, states: Tensor, like: Tensor, time: float) -> Tensor:
        """From the last layer's output for an image's tokens."""

    def embed(self, ids: Sequence[int]) -> Tensor:
        return self.place(self.place.rows(self.table, ids))

    def text(self, memory: Memory, ids: Sequence[int]) -> Passage:
        x, after = self.embed(ids), memory.position + len(ids)
        return Passage(memory, x, x[:0], torch.arange(float(memory.position), after)[:, None].expand(-1, 3), after)

    def read(self, passage: Passage) -> Memory:
        layers, _, heads, dim = self.reader.shape
        kept = passage.lead.new_empty(layers, 2, heads, len(passage.positions), dim)
        self.run([passage], kept)
        return Memory((*passage.memory.segments, kept), passage.after)

    def run(self, passages: Sequence[Passage], kept: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """The last layer's output for all leads, and for all images. Or one passage's keys and values go to `kept`."""
        groups = [[one.lead for one in passages], [one.image for one in passages]]
        ends = list(accumulate((len(part) for group in groups for part in group), initial=0))
        rows, edge = [slice(*pair) for pair in pairwise(ends)], ends[len(passages)]
        positions = [one.positions[: len(one.lead)] for one in passages]
        positions += [one.positions[len(one.lead) :] for one in passages]
        cos, sin = self.rotary(torch.cat(positions).to(self.place.device))
        xs, sides = [torch.cat(group) for group in groups], (slice(edge), slice(edge, None))
        used = [side for side, x in enumerate(xs) if len(x)]
        for index, pair in enumerate(zip(self.reader.layers, self.drawer.layers, strict=True)):
            parts = [pair[side].project(xs[side], (cos[sides[side]], sin[sides[side]]), PLAIN) for side in used]
            query = torch.cat([part[0] for part in parts])
            kv = torch.cat([torch.stack(part[1:]) for part in parts], 1).transpose(1, 2)
            if kept is not None:
                kept[index] = kv
                if index == len(kept) - 1:
                    break
            heard = query.new_empty(len(query), query[0].numel())
            for one, lead, image in zip(passages, rows, rows[len(passages) :], strict=False):
                seen = torch.cat([*(past[index] for past in one.memory.segments), kv[:, :, lead], kv[:, :, image]], 2)
                if len(one.lead):
                    reach = seen.shape[2] - len(one.image) * one.causal
                    heard[lead] = _attend(query[lead], seen[:, :, :reach], one.causal)
                if len(one.image):
                    heard[image] = _attend(query[image], seen, False)
            for side in used:
                xs[side] = pair[side].complete(xs[side], heard[sides[side]], PLAIN)
        return xs[0], xs[1]
