"""The core of Stagemesh: messages, graph, bus, worker runtime, Python API and command line."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stagemesh.api import AsyncOmni, BatchError, Omni, Output, RequestError, SetupError

__all__ = ["AsyncOmni", "BatchError", "Omni", "Output", "RequestError", "SetupError"]


def __getattr__(name: str) -> Any:
    """On first use, since every command and every stage imports this package."""
    if name not in __all__:
        raise AttributeError(f"module 'stagemesh' has no attribute {name!r}")
    from stagemesh import api

    return getattr(api, name)
