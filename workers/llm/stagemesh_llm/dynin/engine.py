"""LLaDA, which reads a whole sequence at each step, with no cache. The sequences of all jobs share a pass."""

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stagemesh.nn.decoder import Decoder
from stagemesh.nn.layouts import from_llada
from stagemesh.nn.placement import Placement
from stagemesh.nn.rotary import Rotary
from stagemesh.nn.weights import Weights
from stagemesh.stage import Job
from stagemesh_llm.engine import Engine, Sequence


class Row(NamedTuple):
    ids: Tensor
    positions: Tensor  # these skip where the makers pad
    wanted: Tensor  # indices into `ids`; negative ones count from its end


type Program[T] = Generator[list[Row], list[Tensor], T]
"""It asks for passes, and is given the final states [wanted, hidden] of each."""


@dataclass
class _Running:
    program: Program[None]
    rows: list[Row]


class Unmasker(Engine):
    write: Callable[[Sequence], Program[None]]

    def __init__(self, weights: Weights, given: Mapping[str, Any], place: Placement, share: Callable[[], None]) -> None:
        own, config = from_llada(weights / "model.transformer", given)
        self._decoder, self._table = Decoder(own, config, place), own["wte.weight"].to(place.device)
        self._rotary = Rotary.of(config, self._decoder.shape.head_dim, place)
        self.context_length, self.vocab_size = given["max_sequence_length"], len(self._table)
        self._place, self._share_cores, self._most_tokens = place, share, 2048 if place.is_cpu else 16384
        self._running: dict[Job, _Running] = {}  # the one that has waited longest first

    def run(self, job: Job, program: Program[None]) -> None:
        """In place of any that the job has, which may be the caller."""
        self._running[job] = _Running(program, [])

    def stop(self, job: Job) -> None:
        self._running.pop(job, None)

    def submit(self, sequence: Sequence) -> None:
        self.run(sequence.job, self.write(sequence))

    def abort(self, sequence: Sequence) -> None:
        self.stop(sequence.job)

    def _resume(self, job: Job, running: _Running, states: Any) -> None:
        self._running[job], running.rows = self._running.pop(job), []
        with job.guard():
            try:
                running.rows = running.program.send(states)
            except StopIteration:
                if self._running.get(job) is running:
                    job.finish()

    @torch.inference_mode()
    def step(self) -> bool:
        self._share_cores()
        for job, running in list(self._running.items()):
            if not (running.rows or job.ended):
                self._resume(job, running, None)
        batch, tokens = dict[Job, _Running](), 0
        for job, running in self._running.items():
            if running.rows and not job.ended:
                if (tokens := tokens + sum(len(row.ids) for row in running.rows)) > self._most_tokens and batch:
                    break
                batch[job] = running
        states = iter(self._read([row for running in batch.values() for row in running.rows]) if batch else ())
        for job, running in batch.items():
            self._resume(job, running, [next(states) for _ in running.rows])
        return any(not job.ended for job in self._running)

    def _read(self, rows: list[Row]) -> list[Tensor]:
        lengths, device = [len(row.ids) for row in rows], self._place.device

        def attend(_: int, *parts: Tensor) -> Tensor:
            each = zip(*(part.transpose(0, 1)[None].split_with_sizes(lengths, 2) for part in parts), strict=True)
            heard = (F.scaled_dot_product_attention(q, k, v, enable_gqa=True) for q, k, v in each)
            return torch.cat([one[0].transpose(0, 1) for one in heard]).flatten(1)

        x = self._place(self._table[torch.cat([row.ids for row in rows]).to(device)])
        states = self._decoder(x, self._rotary(torch.cat([row.positions for row in rows]).to(device)), attend)
        return [own[row.wanted.to(device)] for row, own in zip(rows, states.split_with_sizes(lengths), strict=True)]
