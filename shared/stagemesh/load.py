"""A stage's load, and what follows from it: how many replicas it should have, and which sleeper should wake. No I/O."""

import math
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

State = Literal["awake", "waking", "asleep"]
STATES: tuple[State, ...] = ("awake", "waking", "asleep")
RISE = 2.0  # seconds for which a load has to last, before it is worth another replica


class Replica(NamedTuple):
    id: str
    state: State
    slots: int
    active: int
    held: int
    idle: float  # seconds since it last had a job


@dataclass(frozen=True)
class StageLoad:
    model: str
    stage: str
    waiting: int
    held: int  # a job is held until no later stage can need it again, which may be long after its slot is free
    wanted: int  # requests that need the stage and are not in its queue yet
    members: Sequence[Replica]

    @property
    def replicas(self) -> Mapping[State, int]:
        return {state: sum(one.state == state for one in self.members) for state in STATES}

    @property
    def active(self) -> int:
        return sum(one.active for one in self.members)

    @property
    def slots(self) -> int:
        return sum(one.slots for one in self.members if one.state == "awake")

    @property
    def load(self) -> int:
        return max(self.waiting + self.active, min(1, self.held), self.wanted)

    def seen_every(self, seconds: float) -> int:
        """The load, for one who looks that seldom and would miss short requests."""
        return max(self.load, int(any(one.idle < seconds for one in self.members)))

    def next_to_wake(self) -> str | None:
        """Every sleeper works this out alike, so one wakes at a time."""
        unserved = self.waiting or self.wanted or self.held > sum(one.held for one in self.members)
        needed = self.waiting and self.active >= self.slots if self.replicas["awake"] else unserved
        sleepers = [one.id for one in self.members if one.state == "asleep"]
        return min(sleepers) if needed and sleepers and not self.replicas["waking"] else None


@dataclass
class Follower:
    """Keeps a count of replicas in a range. It rises with a load that lasts, and falls after `patience` seconds."""

    least: int
    most: int
    patience: float
    _seen: deque[tuple[float, int]] = field(default_factory=deque)

    def decide(self, now: float, load: float, current: int) -> int:
        """`load` is in replicas' worth."""
        wanted = max(self.least, min(self.most, math.ceil(load)))
        if not self._seen:
            self._seen.append((now, current))
        self._seen.append((now, wanted))
        while self._seen[1][0] <= now - max(RISE, self.patience):
            self._seen.popleft()
        floor, ceiling = min(self._since(now - RISE)), max(self._since(now - self.patience))
        return max(self.least, min(self.most, max(floor, min(current, ceiling), min(1, wanted))))

    def _since(self, start: float) -> list[int]:
        """With the last look before then, which held at that moment."""
        before = [count for at, count in self._seen if at <= start][-1:]
        return before + [count for at, count in self._seen if at > start]
