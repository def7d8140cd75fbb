"""Creates streams and buckets, with three copies where the broker is a cluster."""

import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any

from nats.js import JetStreamContext, api
from nats.js.errors import APIError, NotFoundError

from stagemesh.settings import MB, Settings

log = logging.getLogger(__name__)

JOBS, LOGS, BULK, LONG = "SM_JOBS", "SM_LOGS", "SM_BULK", "SM_LONG"
MAX_QUEUED = 100_000
COPIES = 3
_ALREADY_THERE = 10058


async def ensure(js: JetStreamContext, name: str, create: Callable[[int], Awaitable[Any]], **least: float) -> None:
    """`create` takes the number of copies. Limits only grow, so that each process's hold whichever starts first."""
    try:
        found = await js.stream_info(name)
    except NotFoundError:
        with suppress(APIError):
            await create(COPIES)
        try:
            await create(1)
        except APIError as error:
            if error.err_code != _ALREADY_THERE:
                raise
        found = await js.stream_info(name)
    config = found.config.evolve(**{key: max(value, getattr(found.config, key) or 0) for key, value in least.items()})
    if config != found.config:
        await js.update_stream(config)
    if found.cluster and found.cluster.name and (config.num_replicas or 1) < COPIES:
        try:
            await js.update_stream(config.evolve(num_replicas=COPIES))
        except APIError as error:
            log.warning("%s cannot have %d copies, and so depends on each node: %s", name, COPIES, error.description)


async def ensure_stream(js: JetStreamContext, config: api.StreamConfig) -> None:
    assert config.name
    least = {key: value for key in ("max_age", "max_bytes", "duplicate_window") if (value := getattr(config, key))}
    await ensure(js, config.name, lambda copies: js.add_stream(config.evolve(num_replicas=copies)), **least)


async def ensure_all(js: JetStreamContext, settings: Settings) -> None:
    short, size = settings.request_timeout + 60, settings.log_mb * MB
    age = max(short, settings.video_timeout + 60)
    jobs = api.StreamConfig(
        JOBS, subjects=["sm.job.>"], retention=api.RetentionPolicy.WORK_QUEUE, max_age=age, duplicate_window=age,
        discard=api.DiscardPolicy.NEW, max_msgs=MAX_QUEUED, max_bytes=size,
    )  # fmt: skip
    await ensure_stream(js, jobs)
    for name, kept in (LOGS, short), (BULK, short), (LONG, age):
        live = api.RePublish(src=f"sm.{name}.>", dest="sm.live.>")
        config = api.StreamConfig(
            name, subjects=[f"sm.{name}.>"], max_age=kept, max_bytes=size, allow_direct=True, republish=live
        )
        await ensure_stream(js, config)
