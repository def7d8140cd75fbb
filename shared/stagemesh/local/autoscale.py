"""Keeps the replicas of `serve` in step with the load, where they were given a range."""

import asyncio
import logging
import time
from collections.abc import Mapping
from contextlib import suppress

import nats.errors

from stagemesh.bus.registry import Registry
from stagemesh.load import Follower
from stagemesh.local.service import Service

log = logging.getLogger(__name__)

LOOK = 0.5  # seconds


async def follow(
    registry: Registry, services: Mapping[tuple[str, str], Service], followers: Mapping[Service, Follower], each: int
) -> None:
    """A replica is meant to have `each` requests, or its slots if they are fewer. `followers` may change meanwhile."""
    while True:
        await asyncio.sleep(LOOK)
        if not followers:
            continue
        with suppress(nats.errors.Error):
            loads: dict[Service, float] = {}
            for stage in await registry.stages():
                if service := services.get((stage.model, stage.stage)):
                    share = stage.seen_every(2 * LOOK) / min([each, *(one.slots for one in stage.members)])
                    loads[service] = max(share, loads.get(service, 0))
            for service in loads.keys() & followers.keys():
                count = followers[service].decide(time.monotonic(), loads[service], service.replicas)
                if count != service.replicas:
                    log.info("%s goes from %d replicas to %d", service.name, service.replicas, count)
                    service.scale(count)
