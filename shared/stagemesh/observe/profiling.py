"""Records what a stage's thread does."""

import cProfile
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def record(folder: Path) -> Iterator[None]:
    """A model in torch is seen as operators and kernels, and any other as Python's calls."""
    if "torch" in sys.modules:
        import torch

        with torch.profiler.profile(record_shapes=True) as profile:
            yield
        profile.export_chrome_trace(str(folder / "trace.json.gz"))
    else:
        with cProfile.Profile() as calls:
            yield
        calls.dump_stats(folder / "calls.pstats")
