"""What a model family gives `stagemesh verify`."""

from pathlib import Path
from typing import Any, NamedTuple, Protocol

Json = dict[str, Any]


class Check(NamedTuple):
    cases: dict[str, Json]  # greedy requests, by name
    script: Path  # runs in the reference's environment
    needs: str | None = None  # a module that the script imports, and that cannot be installed beside ours
    least_decibels: float | None = None  # for a codec that is not exact by design
    stray_gap: float = 0  # how far off one choice of a case may be, where both sides need not round alike


Rendering = Any
"""A numpy array: uint8 pixels, or int16 samples."""


class Comparison(Protocol):
    """For a model whose whole output is compared. It is made from the checkpoint's path and the name of a dtype."""

    exact: bool  # whether both sides should round alike

    @property
    def requests(self) -> dict[str, tuple[str, Json]]: ...
    def decode(self, served: bytes) -> Rendering: ...
    def reference(self, name: str) -> Rendering: ...
