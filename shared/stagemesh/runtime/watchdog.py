"""Ends a worker whose model is dead or stuck, so that its requests resume elsewhere."""

import asyncio
import faulthandler
import logging
from collections.abc import Mapping

from stagemesh.runtime.host import Host

log = logging.getLogger(__name__)


async def watch(hosts: Mapping[str, Host], limit: float) -> None:
    """The timer is faulthandler's, which needs no interpreter lock, and prints where every thread is."""
    period = min(1, limit / 4)
    pulses, stalled = dict.fromkeys(hosts, -1), dict.fromkeys(hosts, 0.0)
    try:
        while True:
            for name, host in hosts.items():
                stalled[name] = stalled[name] + period if host.owes and host.pulse == pulses[name] else 0
                pulses[name] = host.pulse
            name = max(stalled, key=stalled.__getitem__)
            if (left := limit - stalled[name]) <= 0:
                log.error("stage %s has made no progress for %g s, which is its stuck_timeout", name, limit)
            faulthandler.dump_traceback_later(left + 2 * period if left > 0 else 0.01, exit=True)
            for stopped in (await asyncio.wait([host.stopped for host in hosts.values()], timeout=period))[0]:
                stopped.result()
    finally:
        faulthandler.cancel_dump_traceback_later()
