"""Runs a decoder on a step's spans over the paged cache: plainly, or with fused kernels that a graph replays."""

import logging
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from stagemesh.nn import graphs
from stagemesh.nn.decoder import PLAIN, Attend, Decoder, Ops
from stagemesh.nn.rotary import Rotary
from stagemesh_llm.native.attention import Batch, Cache
from stagemesh_llm.native.scheduler import PAGE, Slot, Span

log = logging.getLogger(__name__)

SHORT = 256  # a prompt up to here joins the graph. Each of its rows reads all the keys before it, so a long one may not
Spans = Sequence[Span[Any]]


class Stepper:
    def __init__(self, decoder: Decoder, rotary: Rotary, cache: Cache, tap: int | None = None) -> None:
        """`tap` is the number of layers after which the states are wanted too."""
        self._decoder, self._rotary, self._cache, self._tap = decoder, rotary, cache, tap
        self._device, self._ops = cache.keys.device, PLAIN
        self.graphs: graphs.Graphs | None = None

    def __call__(self, spans: Spans, x: Tensor, positions: Tensor, extra: Sequence[Tensor] = ()) -> graphs.Tensors:
        """From `x` [tokens, hidden] at `positions` [tokens, 3] to the final states and the tapped ones.

        It may use up `x`. `extra` is added to the first layers' outputs.
        """
        if not self.graphs or extra or any(end > max(SHORT, start + 1) for _, start, end in spans):
            return self._run(x, positions.to(self._device), Batch(self._cache, spans).attend, self._ops, extra)
        table: list[int] = []
        where: list[int] = []
        for slot, start, end in spans:
            for position in range(start, end):
                where += len(table), start, position
            table += slot.pages
        self._table[: len(table)].copy_(torch.from_numpy(np.array(table)), non_blocking=True)
        return self.graphs(x, positions, torch.from_numpy(np.array(where, np.int32)).view(-1, 3))

    def _run(
        self, x: Tensor, positions: Tensor, attend: Attend, ops: Ops, extra: Sequence[Tensor] = ()
    ) -> graphs.Tensors:
        tapped = []

        def after(layer: int, out: Tensor) -> Tensor:
            out = out + extra[layer] if layer < len(extra) else out
            if layer + 1 == self._tap:
                tapped.append(out.clone())
            return out

        return self._decoder(x, self._rotary(positions), attend, ops, after if extra or self._tap else None), *tapped

    def record(self, recorder: graphs.Recorder, slots: int, embeddings: Tensor) -> None:
        """Records a graph for each size of step, and keeps them only if each agrees with the plain step."""
        from stagemesh.nn.kernels import FUSED
        from stagemesh_llm.native.fixed import FixedBatch

        def step(x: Tensor, positions: Tensor, where: Tensor) -> graphs.Tensors:
            batch = FixedBatch(self._cache.keys, self._cache.values, self._table, where)
            return self._run(x, positions, batch.attend, FUSED)

        x = embeddings[: min(PAGE + 3, self._cache.pages * PAGE)].to(self._cache.keys)
        probe = Slot(len(x), pages=list(reversed(range(-(-len(x) // PAGE)))))
        positions = torch.arange(float(len(x)))[:, None].expand(-1, 3)
        expected = self([Span(probe, 0, len(x))], x.clone(), positions)[0]
        self._cache.clear(probe.pages)
        self._table = torch.zeros(max(self._cache.pages, slots + SHORT), dtype=torch.int64, device=self._device)
        blank = torch.zeros_like(x[0]), positions[0], torch.tensor([0, 0, -1], dtype=torch.int32)
        self.graphs = graphs.Graphs(recorder, step, blank, graphs.sizes_to(slots + SHORT))
        # The whole probe, and then as many copies of its end as fill each size.
        for count, copies in (len(x), 1), *((min(size, 8), max(1, size // 8)) for size in self.graphs.sizes):
            spans = [Span(probe, len(x) - count, len(x))] * copies
            found = self(spans, x[-count:].repeat(copies, 1), positions[-count:].repeat(copies, 1))[0]
            if not graphs.agree(found, expected[-count:].repeat(copies, 1)):
                log.error("the decoder's graph for %d rows disagrees with its plain step, so none is used", len(found))
                self.graphs = None
                return
        self._ops = FUSED
