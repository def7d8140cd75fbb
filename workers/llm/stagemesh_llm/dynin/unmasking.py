"""The two ways in which masks become tokens. The noise is a hash of the seed, the progress and the place."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from stagemesh.messages import Chunk
from stagemesh.nn.linear import Linear
from stagemesh.stage import Job
from stagemesh_llm.dynin.engine import Program, Row
from stagemesh_llm.native.sampler import draw, exponential_noise

MASK, PAD, OPEN = 126336, 126093, -1
ROWS = 128  # of logits at a time; each is half a megabyte


class Unmasked(Chunk):
    """What the stage saves."""

    part: int  # of the request: its text or its picture is 0, and its pieces of speech follow
    steps: int
    chosen: list[int]


class Head(NamedTuple):
    logits: Linear
    ids: Tensor  # of its columns


@dataclass
class Sheet:
    """A sequence with a run of masks in it."""

    job: Job
    part: int
    head: Head
    before: list[int]
    length: int
    after: list[int]
    temperature: float

    def __post_init__(self) -> None:
        saved = self.job.state if isinstance(self.job.state, Unmasked) and self.job.state.part == self.part else None
        self.chosen = torch.tensor(saved.chosen if saved else [OPEN] * self.length)  # columns of the head
        self.steps, self.seed = saved.steps if saved else 0, self.job.seed_of(self.part)
        self._ids = torch.tensor([*self.before, *[MASK] * self.length, *self.after])

    def row(self, places: Tensor, before: list[int] | None = None, edge: int = 0) -> Row:
        """With the pads of another `before`, and its tokens up to `edge`, where there are also no choices yet."""
        ids, start = self._ids.clone(), len(self.before)
        ids[start : start + self.length] = torch.where(self.chosen == OPEN, MASK, self.head.ids[self.chosen])
        other = torch.cat([torch.tensor(before), self._ids[start:]]) if before else self._ids
        ids[:edge] = other[:edge]
        kept = (other != PAD).nonzero()[:, 0]
        return Row(ids[kept], kept, places - self.length - len(self.after))

    def choose(self, states: Tensor, places: Tensor, key: int, temperature: float, raw: bool) -> tuple[Tensor, Tensor]:
        """A column for each place, and its probability: `raw`, or else after the temperature."""
        columns, chances = [], []
        for own, at in zip(states.split(ROWS), places.split(ROWS), strict=True):
            logits = self.head.logits(own).float()
            if temperature > 1e-5:
                probs = (logits if temperature == 1 else logits / temperature).softmax(-1)
                columns.append(draw(probs, [self.seed] * len(own), ((key << 16) + at).tolist()))
                probs = logits.softmax(-1) if raw and temperature != 1 else probs
                chances.append(probs.gather(1, columns[-1][:, None])[:, 0])
            else:
                best = logits.max(-1)
                columns.append(best.indices)
                chances.append(1 / logits.sub_(best.values[:, None]).exp_().sum(-1))
        return torch.cat(columns).cpu(), torch.cat(chances).cpu()

    def count_step(self) -> None:
        self.steps += 1
        self.job.state = Unmasked(self.part, self.steps, self.chosen.tolist())


def _guided(states: Tensor, without: Tensor, scale: float) -> Tensor:
    """The head is linear, so it need only see the mixture."""
    return torch.lerp(without.float(), states.float(), scale + 1).to(states.dtype)


def schedule(length: int, block: int, steps: int) -> Iterator[tuple[int, int]]:
    """For each step, where its block ends and how many tokens it settles."""
    each = max(1, steps // -(-length // block))
    for start in range(0, length, block):
        size = min(block, length - start)
        yield from ((start + size, size // each + (i < size % each)) for i in range(min(each, size)))


def in_blocks(
    sheet: Sheet, block: int, steps: int, settled: Callable[[list[int]], bool], known: list[int], guidance: float | None
) -> Program[None]:
    """LLaDA's way: block by block, and the surest first. `settled` is given what precedes the first mask, and may end
    it there. `known` is what an earlier replica gave out, which stands even if this one would round otherwise."""
    if guidance:  # the copy with no guidance has only masks, so one pass serves every step
        (blank,) = yield [sheet.row(torch.arange(sheet.length), edge=len(sheet.before) + sheet.length)]
    for end, count in list(schedule(sheet.length, block, steps))[sheet.steps :]:
        places = (sheet.chosen[:end] == OPEN).nonzero()[:, 0]
        (states,) = yield [sheet.row(places)]
        states = _guided(states, blank[places], guidance) if guidance else states
        columns, chances = sheet.choose(states, places, end - len(places), sheet.temperature, raw=guidance is None)
        given = int((places < len(known)).sum())
        columns[:given] = torch.tensor(known, dtype=torch.long)[places[:given]]
        surest = chances.topk(count).indices
        sheet.chosen[places[surest]] = columns[surest]
        chosen = [*sheet.chosen.tolist(), OPEN]
        if settled(chosen[: chosen.index(OPEN)]) or chosen.index(OPEN) == sheet.length:
            return
        sheet.count_step()


def by_cosine(sheet: Sheet, steps: int, guidance: float, empty: list[int], edge: int) -> Program[None]:
    """MaskGIT's way: all is drawn at each step, and a shrinking share of the least sure is masked again."""
    while (step := sheet.steps) < steps:
        places = (sheet.chosen == OPEN).nonzero()[:, 0]
        states, *others = yield [sheet.row(places), *([sheet.row(places, empty, edge)] if guidance else [])]
        states = _guided(states, others[0], guidance) if guidance else states
        sheet.chosen[places], chances = sheet.choose(states, places, step, 1, raw=True)
        if step + 1 < steps:
            heat = sheet.temperature * math.prod(1 - i / steps for i in range(1, step + 2))
            sure = chances.log() - heat * exponential_noise([sheet.seed], [2**40 + step], sheet.length)[0, places].log()
            again = int(sheet.length * torch.cos(torch.tensor((step + 1) / steps) * math.pi * 0.5))
            sheet.chosen[places[sure.argsort()[: max(1, min(len(places) - 1, again))]]] = OPEN
        sheet.count_step()
