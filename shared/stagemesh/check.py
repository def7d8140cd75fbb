"""What a model family gives `stagemesh verify`."""

from pathlib import Path
from typing import Any, NamedTuple

Json = dict[str, Any]


class Check(NamedTuple):
    cases: dict[str, Json]  # greedy requests, by name
    script: Path  # runs in the reference's environment
    needs: str | None = None  # a module that the script imports, and that cannot be installed beside ours
    least_decibels: float | None = None  # for a codec that is not exact by design
