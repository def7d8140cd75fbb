"""Bounds the memory that all exchanges together hold: bodies, downloads, decoded media and replies."""

import asyncio
import contextvars
import gc
import os
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from stagemesh.errors import overloaded
from stagemesh.settings import MB, Settings

SMALL = 64 << 10  # an exchange that holds no more is never refused, so that status and short texts get through
LARGE = 64 * MB


@dataclass
class _Account:
    limit: int
    held: int = 0
    closed: bool = False


_account: contextvars.ContextVar[_Account] = contextvars.ContextVar("account")
_lock, _total = threading.Lock(), 0
# Apart from the loop's own threads, which encode the audio of streams that are playing.
_decoders = ThreadPoolExecutor(max(2, len(os.sched_getaffinity(0))), "decoder")


@contextmanager
def account(settings: Settings) -> Iterator[None]:
    """What is charged within this block, by its tasks and threads too, is given back at its end."""
    global _total
    token = _account.set(own := _Account(settings.gateway_mb * MB))
    try:
        yield
    finally:
        _account.reset(token)
        with _lock:
            _total, own.closed = _total - own.held, True
        if own.held > LARGE:  # a form's parser and an error's frames keep it in cycles
            asyncio.get_running_loop().call_later(0.01, gc.collect)


def charge(size: int, refuse: bool = True) -> None:
    """One exchange alone is never refused: its own limits bound it. For a thread whose client has left, this raises."""
    global _total
    if own := _account.get(None):
        with _lock:
            crowded = _total + size > own.limit and own.held + size > SMALL and _total - own.held > own.limit // 16
            if own.closed or (refuse and crowded):
                raise overloaded("The gateway holds too many large requests.")
            _total, own.held = _total + size, own.held + size


async def decode[T](function: Callable[..., T], *args: Any) -> T:
    context = contextvars.copy_context()
    return await asyncio.get_running_loop().run_in_executor(_decoders, lambda: context.run(function, *args))
