"""A connector: large payloads as files, in a folder that every process has. A killed process leaves its files there."""

import itertools
import os
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from stagemesh.bus.connection import Bus
from stagemesh.connector import Connector, Handle, Stale
from stagemesh.errors import SetupError


class Folder(Connector):
    def __init__(self, bus: Bus) -> None:
        self._owner, self._folder = bus.id, Path(os.environ.get("EXAMPLE_FOLDER") or os.devnull)
        if not self._folder.is_dir():
            raise SetupError("set EXAMPLE_FOLDER to a private folder that every process of the mesh has")
        self._generations = itertools.count()
        self._handles: defaultdict[str, list[Handle]] = defaultdict(list)

    def _file(self, handle: Handle) -> Path:
        return self._folder / f"{handle.owner}-{handle.generation}"

    def put(self, request: str, parts: Sequence[memoryview]) -> Handle:
        handle = Handle(self._owner, next(self._generations), sum(part.nbytes for part in parts))
        self._file(handle).write_bytes(b"".join(parts))
        self._handles[request].append(handle)
        return handle

    async def get(self, handle: Handle, copy: bool) -> memoryview:
        try:
            return memoryview(self._file(handle).read_bytes())
        except FileNotFoundError:
            raise Stale from None

    def holds(self, request: str) -> bool:
        return request in self._handles

    def release(self, request: str) -> None:
        for handle in self._handles.pop(request, ()):
            self._file(handle).unlink(missing_ok=True)

    @property
    def held_bytes(self) -> int:
        return sum(handle.size for handles in self._handles.values() for handle in handles)
