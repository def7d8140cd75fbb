"""How the stages on one machine share its cores.

A pool of compute threads waits at a barrier after every operation, so it crawls when another process takes one of
its cores. Each stage therefore says on a shared board when it is computing, and sizes its pool by how many are.
"""

import math
import mmap
import os
import random
import time
from contextlib import suppress
from pathlib import Path

import numpy as np

PLACES = 512
LONGEST_STEP = 2.0  # seconds for which a stage that was killed in a step still counts


def spin_briefly() -> None:
    """For stages that keep taking cores from each other. Call it before torch is imported.

    By default a thread that waits at a barrier spins for milliseconds, on the core that the awaited one needs.
    """
    os.environ.setdefault("GOMP_SPINCOUNT", "1000")


def available() -> int:
    """A container sees all of its machine's cores, even where it may use the time of only a few."""
    cores = len(os.sched_getaffinity(0))
    with suppress(OSError, ValueError):
        quota, period = Path("/sys/fs/cgroup/cpu.max").read_text().split()
        return min(cores, math.ceil(int(quota) / int(period)))
    return cores


class Cores:
    """One stage's place on the board, which holds for each place the time until which its stage is busy."""

    def __init__(self, data_dir: Path) -> None:
        self._total = available()
        self._board, self._place = np.zeros(PLACES), random.randrange(PLACES)
        with suppress(OSError):  # with nowhere to write, a stage takes itself to be alone
            data_dir.mkdir(0o700, parents=True, exist_ok=True)
            machine = Path("/proc/sys/kernel/random/boot_id").read_text()[:8]  # its containers have it in common
            path = data_dir / f"cores-{machine}"
            path.touch(0o600)
            with path.open("a+b") as file:
                file.truncate(self._board.nbytes)
                self._board = np.frombuffer(mmap.mmap(file.fileno(), 0))

    def mark(self, busy: bool) -> None:
        self._board[self._place] = time.time() + LONGEST_STEP if busy else 0

    def share(self) -> int:
        """How many threads to use for the next piece of work."""
        return max(1, self._total // max(1, int(np.count_nonzero(self._board > time.time()))))
