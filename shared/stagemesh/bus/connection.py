"""One process's link to the broker, and the streams that a mesh needs."""

import asyncio
import logging
import re
import weakref
from collections.abc import Callable
from typing import Any

import nats.errors
from nats.aio.client import Client
from nats.js import api
from nats.js.errors import APIError, NotFoundError
from nats.js.kv import KeyValue

from stagemesh.bus.pool import Pool
from stagemesh.errors import SetupError
from stagemesh.settings import MB, Settings

log = logging.getLogger(__name__)

JOBS, LOGS, BULK, LONG = "SM_JOBS", "SM_LOGS", "SM_BULK", "SM_LONG"
MAX_QUEUED = 100_000
RPC_TIMEOUT = 2.0


class Bus:
    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.nc = Client()
        self.js = self.nc.jetstream()
        self.pool = Pool(self.nc, settings.shm_mb * MB)
        self.doubts: weakref.WeakSet[Callable[[], None]] = weakref.WeakSet()
        """Called when live messages may have been missed."""

    @classmethod
    async def connect(cls, settings: Settings, patience: float = 30, create: bool = True) -> "Bus":
        bus, url = cls(settings), settings.nats_url or "nats://127.0.0.1:4222"
        problem: Exception | None = None
        connected = False

        async def on_error(error: Exception) -> None:
            nonlocal problem
            if connected and repr(error) != repr(problem):
                log.warning("broker: %r", error)
            problem = error

        async def on_reconnect() -> None:
            for doubt in list(bus.doubts):
                doubt()

        connecting = bus.nc.connect(
            url.split(","), error_cb=on_error, reconnected_cb=on_reconnect,
            max_reconnect_attempts=-1, ping_interval=5,
            reconnect_time_wait=0.25,  # type: ignore[arg-type]
        )  # fmt: skip
        try:
            await asyncio.wait_for(connecting, patience)
            if create:
                await bus._create_streams()
        except (TimeoutError, nats.errors.Error) as error:
            where = re.sub(r"[^/,]*@", "", url)
            raise SetupError(f"cannot use NATS JetStream at {where}: {str(problem or error) or 'no answer'}") from None
        connected = True
        await bus.pool.start()
        bus._housekeeping = asyncio.create_task(bus._keep_house())
        return bus

    _housekeeping: asyncio.Task[None]

    async def close(self) -> None:
        self._housekeeping.cancel()
        await self.nc.close()

    async def _keep_house(self) -> None:
        while True:
            await asyncio.sleep(10)
            self.pool.tidy(idle=30)

    async def _create_streams(self) -> None:
        short = self.settings.request_timeout + 60
        age = max(short, self.settings.video_timeout + 60)
        jobs = api.StreamConfig(
            JOBS, subjects=["sm.job.>"], retention=api.RetentionPolicy.WORK_QUEUE, max_age=age, duplicate_window=age,
            discard=api.DiscardPolicy.NEW, max_msgs=MAX_QUEUED, max_bytes=self.settings.log_mb * MB,
        )  # fmt: skip
        logs = [
            api.StreamConfig(
                name, subjects=[f"sm.{name}.>"], max_age=kept, max_bytes=self.settings.log_mb * MB, allow_direct=True,
                republish=api.RePublish(src=f"sm.{name}.>", dest="sm.live.>"),
            )
            for name, kept in ((LOGS, short), (BULK, short), (LONG, age))
        ]  # fmt: skip
        for config in (jobs, *logs):
            await self._ensure(config)

    async def _ensure(self, config: api.StreamConfig) -> None:
        """Creates a stream. Limits only ever grow, so that each process's settings hold whichever starts first."""
        assert config.name and config.max_age and config.max_bytes
        try:
            found = (await self.js.stream_info(config.name)).config
        except NotFoundError:
            try:
                await self.js.add_stream(config)
                return
            except APIError as error:
                if error.err_code != 10058:  # another process has just made it
                    raise
                found = (await self.js.stream_info(config.name)).config
        limits: dict[str, Any] = {
            "max_age": max(config.max_age, found.max_age or 0),
            "max_bytes": max(config.max_bytes, found.max_bytes or 0),
        }
        if config.duplicate_window:
            limits["duplicate_window"] = limits["max_age"]
        if found.evolve(**limits) != found:
            await self.js.update_stream(found.evolve(**limits))

    async def bucket(self, name: str, ttl: float | None = None) -> KeyValue:
        return await self.js.create_key_value(bucket=name, ttl=ttl)
