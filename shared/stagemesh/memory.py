"""How the stages on one accelerator share its memory.

Each works out the same plan from the same facts, the checkpoints' sizes and the device's, and never from what happens
to be free. So the order in which they start changes nothing.
"""

from collections.abc import Sequence
from typing import NamedTuple

from stagemesh.errors import SetupError

GB = 1 << 30
USABLE = 0.98  # the driver keeps the rest


class Claim(NamedTuple):
    """One replica of a stage."""

    stage: str
    devices: Sequence[int]
    weights: int  # bytes on each device
    caches: bool = True  # whether it can use more memory to hold more tokens
    fraction: float | None = None  # of the device, where the user has fixed that
    room: int = 0  # for activations and state that are far larger than those of a language model's few streams

    def least(self, total: int) -> int:
        """Its weights, a process's context, and room for activations and graphs."""
        return int(self.fraction * total if self.fraction else 1.05 * self.weights + 1.5 * GB + self.room)


class Budget(NamedTuple):
    total: int
    cache: int


def plan(own: Claim, claims: Sequence[Claim], total: int) -> Budget:
    """What is left is shared in proportion to the weights, which is roughly the cost of a token in each cache."""
    budgets = []
    for device in own.devices:
        here = [claim for claim in claims if device in claim.devices]
        spare = int(USABLE * total) - sum(claim.least(total) for claim in here)
        if spare <= 0:
            needs = ", ".join(f"{claim.stage} {claim.least(total) / GB:.1f}" for claim in here)
            raise SetupError(
                f"device {device} has {USABLE * total / GB:.1f} GiB, and its stages need more ({needs} GiB). "
                "Move one to another device with its option `devices`, or run fewer replicas"
            )
        sharers = sum(claim.weights for claim in here if claim.caches and not claim.fraction)
        cache = spare * own.weights // sharers if own.caches and not own.fraction else 0
        budgets.append(Budget(own.least(total) + cache, cache))
    return min(budgets)
