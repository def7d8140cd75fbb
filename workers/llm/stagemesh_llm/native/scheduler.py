"""Which tokens run next, and which cache pages hold them. No tensors and no I/O."""

from collections import deque
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

PAGE = 32  # tokens


@dataclass(eq=False)
class Slot:
    length: int  # tokens known: the prompt and the output so far
    encodes: bool = False  # its first chunk runs an image or audio encoder, which is a step's worth of work
    computed: int = 0  # tokens whose keys and values are in the cache
    pages: list[int] = field(default_factory=list)


S = TypeVar("S", bound=Slot)


class Span(NamedTuple, Generic[S]):
    slot: S
    start: int
    end: int


class Scheduler(Generic[S]):
    """Every running sequence decodes in every step; prompts share `budget` tokens a step, oldest first.

    When pages run out, the newest sequence gives its pages back and is prefilled again later. The oldest always
    makes progress, provided that no sequence is longer than the whole pool.
    """

    def __init__(self, pages: int, budget: int) -> None:
        self.free = list(reversed(range(pages)))  # a stack, so that pages already in memory are used again
        self.waiting: deque[S] = deque()
        self.running: list[S] = []
        self._budget = budget

    def add(self, slot: S) -> None:
        self.waiting.append(slot)

    def remove(self, slot: S) -> None:
        (self.running if slot.pages else self.waiting).remove(slot)
        self.free += reversed(slot.pages)
        slot.pages, slot.computed = [], 0

    def next(self) -> tuple[list[Span[S]], list[int]]:
        """Returns the step's spans, single tokens first, and the pages that have just changed hands."""
        fresh: list[int] = []
        for slot in self.running:  # it shrinks from the end meanwhile
            while not self._grow(slot, fresh):
                newest = self.running[-1]
                self.remove(newest)
                self.waiting.appendleft(newest)
                if newest is slot:
                    break
        while self.waiting and self._grow(self.waiting[0], fresh):
            self.running.append(self.waiting.popleft())
        spans, budget = [], self._budget
        for slot in self.running:
            if not (count := slot.length - slot.computed):  # a talker that waits for text
                continue
            if count > 1 or not slot.computed:
                if not (count := min(count, budget)):
                    continue
                budget = 0 if slot.encodes and not slot.computed else budget - count
            spans.append(Span(slot, slot.computed, slot.computed + count))
            slot.computed += count
        return sorted(spans, key=lambda span: span.end - span.start > 1), fresh

    def _grow(self, slot: S, fresh: list[int]) -> bool:
        needed = -(-slot.length // PAGE) - len(slot.pages)
        if needed > len(self.free):
            return False
        for _ in range(needed):
            slot.pages.append(self.free.pop())
            fresh.append(slot.pages[-1])
        return True
