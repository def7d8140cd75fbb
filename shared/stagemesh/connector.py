"""How a payload that is too large for a message gets from one process to another."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING

from msgspec import Struct

if TYPE_CHECKING:
    from stagemesh.bus.connection import Bus


class Stale(Exception):
    """The payload is gone: its producer has released it, or does not answer."""


class Handle(Struct, array_like=True):
    """What travels in the payload's place."""

    owner: str  # the `bus.id` of the producer
    generation: int  # never the same twice for one owner
    size: int
    segment: int | None = None  # these three are the connector's own
    offset: int = 0
    address: bytes = b""


class Connector(ABC):
    """Each payload belongs to a request, and stays unchanged until that request is released.

    Register a subclass under the entry point `stagemesh.connectors`. Every method is called on the event loop.
    """

    @abstractmethod
    def __init__(self, bus: "Bus") -> None:
        """The bus has its `id` and `settings`, and is connected by the time of `start`."""

    async def start(self) -> None:  # noqa: B027
        pass

    @abstractmethod
    def put(self, request: str, parts: Sequence[memoryview]) -> Handle: ...

    @abstractmethod
    async def get(self, handle: Handle, copy: bool) -> memoryview:
        """Raises Stale if it is gone. With `copy`, what is returned must stay valid after the request is released."""

    @abstractmethod
    def holds(self, request: str) -> bool: ...

    @abstractmethod
    def release(self, request: str) -> None: ...

    @property
    @abstractmethod
    def held_bytes(self) -> int: ...

    def tidy(self, idle: float) -> None:  # noqa: B027
        """Called every few seconds, to free what has not been used for `idle` seconds."""
