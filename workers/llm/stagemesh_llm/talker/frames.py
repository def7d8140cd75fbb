"""One step of a talker: the decoder, the first code, and the code predictor, for every stream at once.

On a CUDA device one graph replays all of that. It runs the same code, but for attention that has fixed shapes.
"""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, compress
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from stagemesh.nn.graphs import Recorder, Step
from stagemesh.nn.rotary import Rotary
from stagemesh_llm.native.attention import Batch, Cache
from stagemesh_llm.native.scheduler import PAGE, Slot, Span
from stagemesh_llm.talker.model import Talker
from stagemesh_llm.talker.sampling import Chooser, Rule, noise_offsets, noise_table

log = logging.getLogger(__name__)

NEVER = -1e30
OVERFLOW = -1  # in place of a frame's codes


@dataclass(eq=False, kw_only=True)
class Stream(Slot):
    seat: int
    seed: int
    first: Rule  # for a frame's first code
    rest: Rule
    penalty: float
    frames: list[list[int]]


class Frames:
    def __init__(self, talker: Talker, slots: int, cache_bytes: int, graphs: bool) -> None:
        self._talker, self._device, (_, dtype) = talker, talker.place.device, talker.place
        self.cache = Cache(talker.decoder.shape, cache_bytes, dtype, self._device)
        self.pages = self.cache.pages - 1  # the last page and the last seat are for the rows that pad a batch
        self.context_length: int = min(talker.config["max_position_embeddings"], self.pages * PAGE)
        self._rotary = Rotary.of(talker.config, talker.decoder.shape.head_dim, talker.place)
        self._vocabulary = len(talker.table)
        self._noise = noise_table(self._vocabulary, self._device)
        self._is_end = torch.zeros(self._vocabulary, device=self._device)
        self._is_end[talker.ends] = 1
        self._banned = (
            (torch.arange(self._vocabulary, device=self._device) >= talker.codes) * (1 - self._is_end) * NEVER
        )
        self._seen = torch.zeros(slots + 1, self._vocabulary, dtype=torch.bool, device=self._device)
        greedy = Rule(1, 1, 2)
        self._padding = Stream(
            1, pages=[self.pages], seat=slots, seed=0, first=greedy, rest=greedy, penalty=1, frames=[]
        )
        self._graphs: dict[int, Step] = {}
        if graphs:
            self._tables = torch.full((slots + 1, -(-self.context_length // PAGE)), self.pages, device=self._device)
            self._record(slots)

    def seat(self, stream: Stream) -> None:
        self._seen[stream.seat] = False
        self._seen[stream.seat, self._talker.penalised + [frame[0] for frame in stream.frames]] = True

    def note_pages(self, streams: Sequence[Stream], fresh: list[int]) -> None:
        self.cache.clear(fresh)
        for stream in streams if self._graphs and fresh else ():
            if stream.pages[-1] in fresh:
                self._tables[stream.seat, : len(stream.pages)] = torch.tensor(stream.pages)

    def __call__(self, spans: list[Span[Any]], x: Tensor, positions: Tensor, speaking: list[bool]) -> list[list[int]]:
        """Runs the spans' inputs `x` at `positions` [tokens, 3]. Returns a frame for each span that is `speaking`."""
        rows = [end - 1 for end in compress(accumulate(span.end - span.start for span in spans), speaking)]
        last = list(compress(spans, speaking))
        if not self._graphs:
            hidden = self._plain(spans, x, positions)
            if not rows:
                return []
            widths = max(span.slot.first.top_k for span in last), max(span.slot.rest.top_k for span in last)
            numbers, indices = (part.to(self._device) for part in self._settings(last))
            return self._choose(hidden[rows] if len(rows) < len(x) else hidden, numbers, indices, widths).tolist()
        if len(rows) < len(x):  # a prompt runs plainly up to its last token, which joins the others in the graph
            heads = [
                Span(slot, start, end - speaks) for (slot, start, end), speaks in zip(spans, speaking, strict=True)
            ]
            others = sorted(set(range(len(x))) - set(rows))
            self._plain([span for span in heads if span.end > span.start], x[others], positions[others])
            x, positions = x[rows], positions[rows]
        return self._replay(last, x, positions)[0][: len(last)].tolist() if rows else []

    def _plain(self, spans: list[Span[Any]], x: Tensor, positions: Tensor) -> Tensor:
        return self._talker.decoder(x, self._rotary(positions.to(self._device)), Batch(self.cache, spans).attend)

    def _settings(self, spans: list[Span[Any]]) -> tuple[Tensor, Tensor]:
        streams, least = [span.slot for span in spans], self._talker.least_frames
        numbers = [(*s.first, *s.rest, s.penalty, NEVER * (len(s.frames) < least)) for s in streams]
        offsets = noise_offsets([s.seed for s in streams], [len(s.frames) for s in streams], self._talker.groups)
        where = torch.tensor([(span.slot.seat, span.end - 1) for span in spans])
        return torch.tensor(numbers, dtype=torch.float32), torch.cat([where, offsets], 1)

    def _choose(self, hidden: Tensor, numbers: Tensor, indices: Tensor, widths: tuple[int, int]) -> Tensor:
        first, rest, penalty, end_bias = numbers.split_with_sizes((3, 3, 1, 1), 1)
        seats, offsets = indices[:, 0], indices[:, 2:]
        logits, seen = self._talker.head(hidden).float(), self._seen.index_select(0, seats)
        logits = torch.where(seen, torch.where(logits > 0, logits / penalty, logits * penalty), logits)
        logits.add_(self._banned).addcmul_(end_bias, self._is_end)
        codes = Chooser(first, widths[0], self._noise)(logits, offsets[:, :1])
        self._seen.index_copy_(0, seats, seen.scatter_(1, codes, True))
        if predictor := self._talker.predictor:
            codes = predictor(hidden, codes, Chooser(rest, widths[1], self._noise), offsets[:, 1:])
        return codes.masked_fill_(logits[:, :1].isnan(), OVERFLOW)

    @property
    def _widest(self) -> tuple[int, int]:
        return self._vocabulary, self._talker.predictor.vocabulary if self._talker.predictor else 1

    def fixed_step(self, x: Tensor, positions: Tensor, numbers: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
        from stagemesh_llm.native.fixed import FixedBatch  # only this path needs Triton

        batch = FixedBatch(self.cache, self._tables.index_select(0, indices[:, 0]), indices[:, 1])
        hidden = self._talker.decoder(x, self._rotary(positions), batch.attend)
        return self._choose(hidden, numbers, indices, self._widest), hidden

    def _padded(self, size: int, spans: list[Span[Any]], x: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
        missing = size - len(spans)
        x, positions = (F.pad(part, (0, 0, 0, missing)) for part in (x, positions))
        return x, positions, *self._settings(spans + [Span(self._padding, 0, 1)] * missing)

    def _replay(self, spans: list[Span[Any]], x: Tensor, positions: Tensor) -> tuple[Tensor, ...]:
        size = min(size for size in self._graphs if size >= len(spans))
        return self._graphs[size](*self._padded(size, spans, x, positions))

    def _record(self, slots: int) -> None:
        """Records a graph for each size of batch, and keeps them only if each agrees with the plain step."""
        count, recorder = min(PAGE + 3, self.context_length), Recorder()
        sampled = Rule.of(0.9, 50, 0.9, self._widest[1])
        probe = Stream(count, pages=[1, 0], seat=0, seed=1, first=sampled, rest=sampled, penalty=1, frames=[])
        self._tables[0, :2] = torch.tensor(probe.pages)
        self.cache.clear(probe.pages)
        x = self._talker.embed([[code] * self._talker.groups for code in range(count)])
        positions = torch.arange(float(count))[:, None].expand(-1, 3)
        expected, last = self._plain([Span(probe, 0, count)], x, positions)[-1].float(), [Span(probe, count - 1, count)]
        tolerance = 1e-3 if x.dtype == torch.float32 else 0.1
        sizes = {slots, *(size for size in (1, 2, 4, 8, 16, *range(32, slots, 16)) if size < slots)}
        for size in sorted(sizes, reverse=True):  # the largest first, so that the others fit in its memory
            inputs = [part.to(self._device) for part in self._padded(size, last, x[-1:], positions[-1:])]
            blank = [part.to(self._device) for part in self._padded(size, [], x[:0], positions[:0])]
            self._graphs[size] = recorder(self.fixed_step, *blank)
            codes, hidden = (part.clone() for part in self._graphs[size](*inputs))
            error = float((hidden[0] - expected).norm() / expected.norm())
            if not (error < tolerance and codes[0].equal(self._choose(hidden, inputs[2], inputs[3], self._widest)[0])):
                log.error("the talker's graph for %d streams disagrees with its plain step, so none is used", size)
                return self._graphs.clear()
        return None
