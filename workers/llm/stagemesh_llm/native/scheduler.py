"""Which tokens run next, and which cache pages hold them. No tensors and no I/O."""

from array import array
from collections import Counter, deque
from dataclasses import dataclass, field
from hashlib import blake2b
from itertools import islice
from typing import NamedTuple

PAGE = 32  # tokens


@dataclass(eq=False)
class Slot:
    length: int  # tokens known: the prompt and the output so far
    encodes: bool = False  # its first chunk runs an image or audio encoder, which is a step's worth of work
    computed: int = 0  # tokens whose keys and values are in the cache
    pages: list[int] = field(default_factory=list)
    text: list[int] | None = None  # its tokens, if they alone decide its pages, which others may then share
    digests: list[bytes] = field(default_factory=list)

    def digest(self, page: int) -> bytes:
        """Of its tokens up to the end of that page."""
        assert self.text
        while (count := len(self.digests)) <= page:
            tokens = array("q", self.text[count * PAGE : (count + 1) * PAGE]).tobytes()
            self.digests.append(blake2b(b"".join(self.digests[-1:]) + tokens, digest_size=32).digest())
        return self.digests[page]


class Span[S: Slot](NamedTuple):
    slot: S
    start: int
    end: int


class Scheduler[S: Slot]:
    """Every running sequence decodes in every step; prompts share `budget` tokens a step, oldest first.

    When pages run out, the newest sequence gives its pages back and is prefilled again later. The oldest always
    makes progress, provided that no sequence is longer than the whole pool.

    Sequences that begin alike share their whole pages, and up to `kept` of those outlast their last user.
    """

    def __init__(self, pages: int, budget: int, kept: int = 0) -> None:
        self.free = list(reversed(range(pages)))  # a stack, so that pages already in memory are used again
        self.waiting: deque[S] = deque()
        self.running: list[S] = []
        self.idle: dict[int, None] = {}  # shared pages with no user, the least recently used first
        self._budget, self._kept = budget, kept
        self._shared: dict[bytes, int] = {}
        self._digests: dict[int, bytes] = {}
        self._users = Counter[int]()  # of each shared page

    def add(self, slot: S) -> None:
        self.waiting.append(slot)

    def remove(self, slot: S) -> None:
        (self.running if slot.pages else self.waiting).remove(slot)
        for page in reversed(slot.pages):
            if page not in self._digests:
                self.free.append(page)
            elif self._users[page] > 1:
                self._users[page] -= 1
            else:
                self._users[page], self.idle[page] = 0, None
        slot.pages, slot.computed = [], 0
        self._evict(len(self.idle) - self._kept)

    def share(self, spans: list[Span[S]]) -> None:
        """Call once the spans have been computed."""
        for slot, start, end in spans:
            for index in range(start // PAGE, end // PAGE) if slot.text else ():
                if (digest := slot.digest(index)) not in self._shared:
                    page = self._shared[digest] = slot.pages[index]
                    self._digests[page], self._users[page] = digest, 1

    def _reuse(self, slot: S) -> None:
        """Swaps the next of its pages for shared ones. The last token is always computed, for its logits."""
        while slot.text and (index := slot.computed // PAGE) < (slot.length - 1) // PAGE:
            if (page := self._shared.get(slot.digest(index))) is None:
                return
            self.free.append(slot.pages[index])
            self.idle.pop(page, None)
            self._users[page] += 1
            slot.pages[index], slot.computed = page, (index + 1) * PAGE

    def _evict(self, count: int) -> None:
        for page in list(islice(self.idle, max(0, count))):
            del self.idle[page], self._shared[self._digests.pop(page)], self._users[page]
            self.free.append(page)

    def next(self) -> tuple[list[Span[S]], list[int]]:
        """Returns the step's spans, single tokens first, and the pages that they begin and do not fill."""
        for slot in self.running:  # it shrinks from the end meanwhile
            while not self._grow(slot):
                newest = self.running[-1]
                self.remove(newest)
                self.waiting.appendleft(newest)
                if newest is slot:
                    break
        while self.waiting and self._grow(self.waiting[0]):
            self.running.append(self.waiting.popleft())
        spans, budget = [], self._budget
        for slot in self.running:
            if not (count := slot.length - slot.computed):  # a talker that waits for text
                continue
            if count > 1 or not slot.computed:
                if not budget:
                    continue
                self._reuse(slot)
                count = min(slot.length - slot.computed, budget)
                budget = 0 if slot.encodes and not slot.computed else budget - count
            spans.append(Span(slot, slot.computed, slot.computed + count))
            slot.computed += count
        fresh = [slot.pages[end // PAGE] for slot, start, end in spans if 0 < end % PAGE <= end - start]
        return sorted(spans, key=lambda span: span.end - span.start > 1), fresh

    def _grow(self, slot: S) -> bool:
        needed = -(-slot.length // PAGE) - len(slot.pages)
        if needed > len(self.free):
            if needed > len(self.free) + len(self.idle):
                return False
            self._evict(needed - len(self.free))
        slot.pages += (self.free.pop() for _ in range(needed))
        return True
