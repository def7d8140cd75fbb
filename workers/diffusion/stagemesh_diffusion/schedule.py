"""Which requests take the next step. No tensors and no clock."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

FAR_LONGER = 4  # a request this many times as long as the one whose turn it is would slow that one by riding along


class Waiting(NamedTuple):
    """One guidance branch of one request."""

    kind: Hashable  # branches of one kind can be computed together
    tokens: int
    steps: int  # of its whole request, counting each branch
    steps_left: int
    age: float


def next_batch(waiting: Sequence[Waiting], most_tokens: int, least: int = 1) -> list[int]:
    """The request that has lived longest for the work that it has left goes next, with whatever fits beside it,
    and at `least` that many branches if there are.

    So a short request overtakes a long one, requests of one size finish in the order in which they came, and none
    starves, because its claim grows as it waits.
    """
    order = sorted(range(len(waiting)), key=lambda i: -waiting[i].age / (waiting[i].steps_left * waiting[i].tokens))
    if not order:
        return []
    first = waiting[order[0]]
    alike = [i for i in order if waiting[i].kind == first.kind and waiting[i].steps <= FAR_LONGER * first.steps]
    return alike[: max(least, most_tokens // first.tokens)]
