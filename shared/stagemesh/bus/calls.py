"""Wrappers for calls to the broker."""

import asyncio
import time
from collections.abc import Awaitable, Callable

import nats.errors
from nats.js.errors import APIError, KeyWrongLastSequenceError, NotFoundError

from stagemesh.errors import RequestError

PATIENCE = 30  # seconds
_FULL = (10002, 10023, 10077)  # JetStream's codes for an account, a server and a stream with no room


async def cancellable[T](call: Awaitable[T]) -> T:
    """nats-py swallows a cancellation that comes while it waits to flush."""
    task = asyncio.current_task()
    assert task
    before = task.cancelling()
    try:
        return await call
    finally:
        if task.cancelling() > before:
            raise asyncio.CancelledError


async def persist[T](call: Callable[[], Awaitable[T]]) -> T:
    """Repeats a call until the broker answers it. The request's deadline bounds the wait."""
    while True:
        try:
            return await cancellable(call())
        except nats.errors.ConnectionClosedError:
            raise
        except nats.errors.Error:
            await asyncio.sleep(0.1)


def is_full(error: Exception) -> bool:
    return isinstance(error, APIError) and error.err_code in _FULL


def unreachable() -> RequestError:
    return RequestError("The broker cannot be reached.", status=503)


def store_full() -> RequestError:
    return RequestError("The broker's store is full. Delete videos or voices, or give it more room.", status=507)


async def ride_out[T](call: Callable[[], Awaitable[T]]) -> T:
    """For stored data, which no deadline guards: repeats a call through a short outage, and no longer."""
    until = time.monotonic() + PATIENCE

    async def attempt() -> T | APIError:
        try:
            return await call()
        except (NotFoundError, KeyWrongLastSequenceError) as answer:
            return answer
        except nats.errors.Error as error:
            if is_full(error):
                raise store_full() from None
            if time.monotonic() > until:
                raise unreachable() from None
            raise

    if isinstance(result := await persist(attempt), APIError):
        raise result
    return result
