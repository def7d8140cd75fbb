"""Wrappers for calls to the broker."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import TypeVar

import nats.errors

T = TypeVar("T")


async def cancellable(call: Awaitable[T]) -> T:
    """nats-py waits with `asyncio.wait_for`, which on Python 3.11 drops a cancellation that meets the reply."""
    task = asyncio.current_task()
    assert task
    before = task.cancelling()
    try:
        return await call
    finally:
        if task.cancelling() > before:
            raise asyncio.CancelledError


async def persist(call: Callable[[], Awaitable[T]]) -> T:
    """Repeats a call until the broker answers it. The request's deadline bounds the wait."""
    while True:
        try:
            return await cancellable(call())
        except nats.errors.ConnectionClosedError:
            raise
        except nats.errors.Error:
            await asyncio.sleep(0.1)
