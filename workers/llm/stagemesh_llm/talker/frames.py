"""One step of a talker: the decoder, the first code, and the code predictor, for every stream at once.

With `graphs`, one graph replays the decoder and another all the rest, and the host waits only for the frames.
Each stream's last frame stays on the device, so the next step can be under way before the host has seen it.
"""

import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, compress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagemesh.nn import graphs
from stagemesh.nn.rotary import Rotary
from stagemesh_llm.native.attention import Cache
from stagemesh_llm.native.scheduler import PAGE, Slot, Span
from stagemesh_llm.native.stepper import Stepper
from stagemesh_llm.talker.model import Talker
from stagemesh_llm.talker.sampling import RECENT, Choose, Chooser, Rule, noise_offsets, noise_table

log = logging.getLogger(__name__)

NEVER = -1e30
OVERFLOW = -1  # in place of a frame's codes


@dataclass(eq=False, kw_only=True)
class Stream(Slot):
    seat: int
    seed: int
    first: Rule  # for a frame's first code
    rest: Rule
    again: Rule | None = None  # for a first code that repeats, if it is to be drawn again
    penalty: float
    least_frames: int = 0
    frames: list[list[int]]
    begun: int = 0  # frames, with any that the device is still making


class Frames:
    def __init__(self, talker: Talker, slots: int, cache_bytes: int, recorded: bool) -> None:
        self._talker, self._device, (_, dtype) = talker, talker.place.device, talker.place
        self.cache = Cache(talker.decoder.shape, cache_bytes, dtype, self._device)
        self.context_length: int = min(talker.config["max_position_embeddings"], self.cache.pages * PAGE)
        rotary = Rotary.of(talker.config, talker.decoder.shape.head_dim, talker.place)
        self.stepper, vocabulary = Stepper(talker.decoder, rotary, self.cache), len(talker.table)
        self._noise = noise_table(vocabulary, self._device)
        self._is_end = torch.zeros(vocabulary, device=self._device)
        self._is_end[talker.ends] = 1
        self._banned = (torch.arange(vocabulary, device=self._device) >= talker.codes) * (1 - self._is_end) * NEVER
        # The last seat is for the rows that pad a batch.
        self._seen = torch.zeros(slots + 1, vocabulary, dtype=torch.bool, device=self._device)
        self._last = torch.zeros(slots + 1, talker.groups, dtype=torch.int64, device=self._device)
        self._recent = torch.full((slots + 1, RECENT), -1, device=self._device)
        self.graphs: graphs.Graphs | None = None
        if recorded:
            self.stepper.record(recorder := graphs.Recorder(self._device), slots, talker.table)
            self._record(recorder, slots)

    def seat(self, stream: Stream) -> None:
        self._seen[stream.seat].zero_()
        if earlier := self._talker.penalised + [frame[0] for frame in stream.frames]:
            self._seen[stream.seat, earlier] = True
        if stream.frames:
            self._last[stream.seat] = self._talker.place.indices(stream.frames[-1])
        if redraw := self._talker.redraw:
            recent = [-1] * RECENT + [frame[0] for frame in stream.frames[redraw.start :] if stream.again]
            self._recent[stream.seat] = self._talker.place.indices(recent[-RECENT:])

    def embed(self, frames: Sequence[tuple[Stream, int]]) -> Tensor:
        """Of streams' frames, by their number."""
        place = self._talker.place
        codes = place.rows(self._last, [stream.seat for stream, _ in frames])
        if earlier := {row: stream.frames[k] for row, (stream, k) in enumerate(frames) if k < stream.begun - 1}:
            codes.index_copy_(0, place.indices([*earlier]), place.indices([*earlier.values()]))
        return self._talker.embed(codes)

    def __call__(
        self, spans: list[Span[Any]], x: Tensor, positions: Tensor, speaking: list[bool]
    ) -> Callable[[], Tensor]:
        """Runs the spans' inputs `x` at `positions` [tokens, 3]. The result gives the `speaking` ones' frames."""
        (hidden,) = self.stepper(spans, x, positions)
        rows = [end - 1 for end in compress(accumulate(span.end - span.start for span in spans), speaking)]
        if not (streams := [span.slot for span in compress(spans, speaking)]):
            return lambda: torch.empty(0)
        settings = self._settings(streams)  # an accelerator is at work meanwhile
        hidden = self._talker.place.rows(hidden, rows) if len(rows) < len(x) else hidden
        if self.graphs:
            return graphs.later(self.graphs(hidden, *settings)[0])
        numbers, indices = (part.to(self._device) for part in settings)
        kinds = zip(*((s.first, s.rest, s.again or s.first) for s in streams), strict=True)
        choosers = [
            Chooser(columns, max(rule.top_k for rule in rules), self._noise, self._talker.nucleus)
            for columns, rules in zip(self._rules(numbers), kinds, strict=False)
        ]
        return self._choose(hidden, numbers, indices, choosers).cpu

    def _settings(self, streams: list[Stream]) -> tuple[Tensor, Tensor]:
        start = self._talker.redraw.start if self._talker.redraw else 0
        numbers = [
            (s.penalty, NEVER * (s.begun < s.least_frames), bool(s.again) and s.begun >= start, *s.first, *s.rest,
             *(s.again or s.first))
            for s in streams
        ]  # fmt: skip
        offsets = noise_offsets([s.seed for s in streams], [s.begun for s in streams], self._talker.groups + 1)
        seats = torch.tensor([stream.seat for stream in streams])
        return torch.from_numpy(np.array(numbers, np.float32)), torch.cat([seats[:, None], offsets], 1)

    def _rules(self, numbers: Tensor) -> Sequence[Tensor]:
        """For a frame's first code, for the rest, and for a second draw."""
        return [numbers[:, at : at + 3] for at in range(3, 12 if self._talker.redraw else 9, 3)]

    def _choose(
        self, hidden: Tensor, numbers: Tensor, indices: Tensor, choosers: Sequence[Choose], fused: bool = False
    ) -> Tensor:
        penalty, end_bias, seats = numbers[:, :1], numbers[:, 1:2], indices[:, 0]
        logits, seen = self._talker.head(hidden).float(), self._seen.index_select(0, seats)
        logits = torch.where(seen, torch.where(logits > 0, logits / penalty, logits * penalty), logits)
        codes = choosers[0](logits.add_(self._banned).addcmul_(end_bias, self._is_end), indices[:, 1:2])
        if redraw := self._talker.redraw:
            recent = self._recent.index_select(0, seats)
            repeats = (recent == codes).any(1, True)
            if fused or repeats.any():
                again = choosers[2](logits.scatter(1, codes, NEVER) if redraw.other else logits, indices[:, -1:])
                codes = torch.where(repeats, again, codes)
            counted = torch.where(numbers[:, 2:3] > 0, codes, -1)
            self._recent.index_copy_(0, seats, torch.cat([recent[:, 1:], counted], 1))
        self._seen.index_copy_(0, seats, seen.scatter_(1, codes, True))
        if predictor := self._talker.predictor:
            codes = predictor(hidden, codes, choosers[1], indices[:, 2:-1], fused)
        self._last.index_copy_(0, seats, codes)
        return codes.masked_fill_(logits[:, :1].isnan(), OVERFLOW)

    def _record(self, recorder: graphs.Recorder, slots: int) -> None:
        """Records a graph for each size of batch, and keeps them only if each agrees with the plain step."""
        from stagemesh_llm.talker.fused import FusedChooser

        nucleus = self._talker.nucleus

        def step(hidden: Tensor, numbers: Tensor, indices: Tensor) -> graphs.Tensors:
            choosers = [FusedChooser(rules, self._noise, nucleus) for rules in self._rules(numbers)]
            return (self._choose(hidden, numbers, indices, choosers, fused=True),)

        greedy, generator = Rule(1, 1, 2), torch.Generator().manual_seed(0)
        hidden = self._talker.place(torch.randn(slots, self._talker.table.shape[1], generator=generator))
        padding = Stream(1, seat=slots, seed=0, first=greedy, rest=greedy, penalty=1, frames=[])
        given = hidden, *(part.to(self._device) for part in self._settings([padding] * slots))
        recorded = graphs.Graphs(recorder, step, [part[0] for part in given], graphs.sizes_to(slots))

        rules = torch.tensor([greedy, Rule(1.1, 50, 2), Rule(0.7, 2048, 0.8), Rule(2, 20, 0.5)], device=self._device)
        logits = torch.randn(4, 2048, generator=generator).to(self._device)
        drawn = logits, noise_offsets(range(4), range(4), 1).to(self._device)
        expected = Chooser(rules, 2048, self._noise, nucleus)(*drawn)
        if FusedChooser(rules, self._noise, nucleus)(*drawn).equal(expected) and all(
            self._follows(recorded, *(part[:size] for part in given)) for size in recorded.sizes
        ):
            self.graphs = recorded
        else:
            log.error("a graph of the talker's choices disagrees with its plain step, so none is used")

    def _follows(self, recorded: graphs.Graphs, *given: Tensor) -> bool:
        """Leads the plain step through a graph's greedy codes. Rounding may change one, but only on a near-tie."""
        columns, gaps = iter(recorded(*given)[0].split(1, 1)), []

        def follow(logits: Tensor, _: Tensor) -> Tensor:
            codes: Tensor = next(columns)
            logits = logits.float()
            spread = logits[:, : self._talker.codes].std()
            gaps.append((logits.amax(1, True) - logits.gather(1, codes.clamp_(min=0))).mean() / spread)
            return codes

        self._choose(given[0], given[1], given[2], [follow] * 2)
        return bool(torch.stack(gaps).mean() < (1e-3 if given[0].dtype == torch.float32 else 0.05))
