"""Records what a stage's thread does."""

import cProfile
import gzip
import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

Save = Callable[[Path], object]
Recording = AbstractContextManager[Save]
"""It is entered and left on the stage's thread. What it gives then writes the files into a folder, on another."""


@contextmanager
def record() -> Iterator[Save]:
    """A model in torch is seen as operators and kernels, and any other as Python's calls."""
    if "torch" not in sys.modules:
        with cProfile.Profile() as calls:
            yield lambda folder: calls.dump_stats(folder / "calls.pstats")
        return
    import torch

    def save(folder: Path) -> None:
        profile.export_chrome_trace(str(plain := folder / "trace.json"))
        with (
            plain.open("rb") as source,
            gzip.open(f"{plain}.gz", "wb", 1) as packed,
        ):  # torch's own is slow
            shutil.copyfileobj(source, packed, 1 << 20)
        plain.unlink()

    with torch.profiler.profile() as profile:
        yield save
