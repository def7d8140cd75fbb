"""Where the Python API's requests run: in this process, or behind a gateway. Both give the stages' own chunks."""

import asyncio
import os
import sys
import types
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, contextmanager, suppress
from typing import Any, Protocol

import msgspec

from stagemesh import frames, plugins
from stagemesh.errors import RequestError, SetupError
from stagemesh.graph import Pipeline
from stagemesh.messages import FORMAT, Event
from stagemesh.observe import logs
from stagemesh.runtime.direct import Direct
from stagemesh.settings import Settings

Json = dict[str, Any]
PATIENCE = 600  # seconds for which a request is tried again while a gateway has no room


class Backend(Protocol):
    async def open(self) -> None: ...

    def events(self, body: Json) -> AsyncGenerator[Event, None]: ...

    async def close(self) -> None: ...


@contextmanager
def _main_hidden() -> Iterator[None]:
    """vLLM spawns its engine's process, which would run the caller's script again unless that has a main guard."""
    main, sys.modules["__main__"] = sys.modules["__main__"], types.ModuleType("__main__")
    sys.modules["__main__"].__getattr__ = lambda name: getattr(main, name if name != "__file__" else "")  # type: ignore[method-assign]
    try:
        yield
    finally:
        sys.modules["__main__"] = main


class Local:
    def __init__(self, pipeline: Pipeline, settings: Settings) -> None:
        self._direct, self._settings = Direct(pipeline, settings), settings

    async def open(self) -> None:
        logs.quiet_libraries()
        planner = plugins.load("services", "planner")  # before the stages' threads, as imports are not thread-safe
        with _main_hidden():
            self._plan = planner(self._settings, await self._direct.load())

    async def events(self, body: Json) -> AsyncGenerator[Event, None]:
        async with aclosing(self._direct.stream(await self._plan(body))) as events:
            async for event in events:
                yield event

    async def close(self) -> None:
        await self._direct.close()


class Remote:
    def __init__(self, url: str, model: str | None, api_key: str | None) -> None:
        self._url = (url if "://" in url else f"http://{url}").strip().rstrip("/").removesuffix("/v1")
        self._model, self._key = model, api_key or os.environ.get("STAGEMESH_API_KEY")

    async def open(self) -> None:
        import aiohttp

        headers = {"Authorization": f"Bearer {self._key}"} if self._key else {}
        timeout, connector = aiohttp.ClientTimeout(connect=30), aiohttp.TCPConnector(limit=0)
        self._session = aiohttp.ClientSession(headers=headers, timeout=timeout, connector=connector)
        self._broken = aiohttp.ClientError, asyncio.IncompleteReadError, TimeoutError
        try:
            async with self._session.get(f"{self._url}/v1/models") as reply:
                if reply.status != 200:
                    raise SetupError(f"{self._url}: {(await self._refusal(reply)).message}")
        except self._broken as error:
            raise SetupError(f"no gateway answers at {self._url}: {error}") from None

    async def _refusal(self, reply: Any) -> RequestError:
        with suppress(ValueError, KeyError, TypeError):
            error = msgspec.json.decode(await reply.read())["error"]
            code = error["code"] if isinstance(error["code"], str) else None
            return RequestError(error["message"], error["param"], reply.status, code)
        return RequestError(f"The server answered {reply.status}, and not as a gateway does.", status=reply.status)

    async def events(self, body: Json) -> AsyncGenerator[Event, None]:
        data, url = msgspec.json.encode({"model": self._model} | body), f"{self._url}/v1/mesh/run?format={FORMAT}"
        try:
            for waited in range(PATIENCE + 1):
                async with self._session.post(url, data=data) as reply:
                    if reply.status == 200:
                        async for event in frames.read(reply.content.readexactly):
                            yield event
                        return
                    if reply.status != 429 or waited == PATIENCE:
                        raise await self._refusal(reply)
                await asyncio.sleep(1)
        except self._broken as error:
            raise RequestError(f"The connection to {self._url} broke: {type(error).__name__}.", status=503) from None

    async def close(self) -> None:
        await self._session.close()
