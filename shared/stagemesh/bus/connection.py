"""One process's link to the broker."""

import asyncio
import logging
import math
import re
import signal
import ssl
import time
import uuid
import weakref
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, Literal

import nats.errors
from nats.aio.msg import Msg
from nats.js.errors import APIError
from nats.js.kv import KeyValue
from nats.js.object_store import ObjectStore

from stagemesh import plugins
from stagemesh.bus import streams
from stagemesh.bus.calls import cancellable, persist
from stagemesh.bus.link import Link
from stagemesh.connector import Connector
from stagemesh.errors import SetupError
from stagemesh.settings import Settings

log = logging.getLogger(__name__)

_NO_LEADER_YET = 10008


def _credentials(settings: Settings, url: str) -> dict[str, Any]:
    options: dict[str, Any] = {}
    try:
        if settings.nats_ca or settings.nats_cert:
            if not all(one.startswith("tls://") for one in url.split(",")):
                raise SetupError("with a certificate for NATS, each of its URLs must start with tls://")
            options["tls"] = ssl.create_default_context(cafile=settings.nats_ca)
        if settings.nats_cert:
            options["tls"].load_cert_chain(settings.nats_cert, settings.nats_key)
    except OSError as error:
        raise SetupError(f"cannot load the certificates for NATS: {error}") from None
    if settings.nats_token_file:
        options["token"] = settings.nats_token_file.read_text().strip()
    return options | ({"user_credentials": str(settings.nats_creds)} if settings.nats_creds else {})


class Bus:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.nc = Link()
        self.js = self.nc.jetstream()
        self.id = uuid.uuid4().hex
        self.pool: Connector = plugins.load("connectors", settings.connector)(self)
        self.doubts: weakref.WeakSet[Callable[[], None]] = weakref.WeakSet()
        """Called when live messages may have been missed."""
        self.reconnected_at = -math.inf
        self._reconnected = asyncio.Event()
        self._setups: list[Callable[[], Awaitable[Any]]] = []
        self._open = False

    @classmethod
    async def connect(cls, settings: Settings, patience: float = 30, create: bool = True) -> "Bus":
        bus, url = cls(settings), settings.nats_url or "nats://127.0.0.1:4222"
        problem: Exception | None = None

        async def on_error(error: Exception) -> None:
            nonlocal problem
            if bus._open and repr(error) != repr(problem):
                log.warning("broker: %r", error)
            # A refusal is followed by a reset, which sometimes arrives first and says nothing of the cause.
            if bus._open or not (problem and isinstance(error, ConnectionResetError | BrokenPipeError)):
                problem = error

        connecting = bus.nc.connect(
            url.split(","), error_cb=on_error, reconnected_cb=bus._on_reconnect, closed_cb=bus._on_close,
            max_reconnect_attempts=-1, ping_interval=2, **_credentials(settings, url),
            reconnect_time_wait=0.25,  # type: ignore[arg-type]
        )  # fmt: skip
        try:
            await asyncio.wait_for(connecting, patience)
        except (OSError, nats.errors.Error) as error:
            where = re.sub(r"[^/,]*@", "", url)
            raise SetupError(f"cannot use NATS at {where}: {str(problem or error) or 'no answer'}") from None
        if create:
            await bus.keep(lambda: streams.ensure_all(bus.js, settings))
        await bus.pool.start()
        await bus.nc.subscribe(f"sm.alive.{bus.id}", cb=_answer)
        bus._open, bus._housekeeping = True, asyncio.create_task(bus._keep_house())
        return bus

    _housekeeping: asyncio.Task[None]

    async def close(self) -> None:
        self._open = False
        self._housekeeping.cancel()
        with suppress(OSError):  # what it flushes first has nowhere to go in an outage
            await self.nc.close()

    async def keep(self, setup: Callable[[], Awaitable[Any]]) -> None:
        """Creates something in the broker: now, and after each reconnect, since it may have come back empty."""
        until = time.monotonic() + 30
        while True:
            try:
                await cancellable(setup())
                return self._setups.append(setup)
            except nats.errors.Error as error:
                passing = not isinstance(error, APIError) or error.err_code == _NO_LEADER_YET
                if not passing or time.monotonic() > until:
                    raise SetupError(f"cannot use NATS JetStream: {error}") from None
                await asyncio.sleep(0.25)

    async def bucket(self, name: str, ttl: float | None = None) -> KeyValue:
        def create(copies: int) -> Awaitable[KeyValue]:
            return self.js.create_key_value(bucket=name, ttl=ttl, replicas=copies)

        await self.keep(lambda: streams.ensure(self.js, f"KV_{name}", create, **{"max_age": ttl} if ttl else {}))
        return KeyValue(name, f"KV_{name}", f"$KV.{name}.", self.js, direct=False)  # a follower's answer may be old

    async def objects(self, name: str) -> ObjectStore:
        def create(copies: int) -> Awaitable[ObjectStore]:
            return self.js.create_object_store(name, replicas=copies)

        await self.keep(lambda: streams.ensure(self.js, f"OBJ_{name}", create))
        return ObjectStore(name, f"OBJ_{name}", self.js)

    @property
    def steady_for(self) -> float:
        """Seconds since the last outage. Soon after one, a peer that does not answer may only be late to return."""
        return time.monotonic() - self.reconnected_at if self.nc.is_connected else 0

    async def ping(self, peer: str) -> Literal["alive", "absent", "silent"]:
        """`absent` is the broker's word that no such process is connected."""
        try:
            await cancellable(self.nc.request(f"sm.alive.{peer}", timeout=0.5))
        except nats.errors.NoRespondersError:
            return "absent"
        except nats.errors.Error:
            return "silent"
        return "alive"

    async def _on_reconnect(self) -> None:
        self.reconnected_at = time.monotonic()
        self._reconnected.set()
        for doubt in list(self.doubts):
            doubt()

    async def _on_close(self) -> None:
        if self._open:
            log.error("the broker has closed this connection for good: %s", self.nc.last_error)
            signal.raise_signal(signal.SIGINT)

    async def _keep_house(self) -> None:
        while True:
            with suppress(TimeoutError):
                async with asyncio.timeout(10):
                    await self._reconnected.wait()
                self._reconnected.clear()
                for setup in self._setups:
                    await persist(setup)
            self.pool.tidy(idle=30)


async def _answer(message: Msg) -> None:
    await message.respond(b"")
