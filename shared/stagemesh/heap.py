"""Heap settings: a worker trades memory for speed, and a gateway stays small."""

import asyncio
import atexit
import ctypes
import gc
import os
import platform
from collections.abc import Callable

import psutil

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -2, -3, -8
_YOUNG = 10_000  # new objects between two collections
_SPARE = 256 << 20  # bytes that are not worth giving back
_IDLE = 10  # seconds


def _mallopt(setting: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(setting, value)


def _release_free_pages() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def collect_rarely() -> None:
    """Otherwise a command spends seconds on walking torch's objects, as it imports them and again as it exits."""
    gc.set_threshold(_YOUNG)
    atexit.register(gc.freeze)


def prepare_for_large() -> None:
    """Call it before the first thread and the first tensor. A thread's own arena cannot hold a block of over 64 MB.

    torch's switch gives large tensors huge pages. Without it, tensors of ever new sizes make the heap grow on and on.
    """
    _mallopt(_ARENA_MAX, 1)
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")


def keep_warm() -> None:
    """Keeps freed activations in the heap. By default glibc returns them, and each step faults them in again."""
    for setting, size in (_MMAP_THRESHOLD, 32 << 20), (_TRIM_THRESHOLD, _SPARE), (_TOP_PAD, 64 << 20):
        _mallopt(setting, size)


async def keep_large_while_busy(idle_seconds: Callable[[], float]) -> None:
    """Extends `keep_warm` to blocks of up to 1 GB, and gives their pages back once there is no work.

    The heap is locked while that happens, so it would stall a stream.
    """
    _mallopt(_MMAP_THRESHOLD, 1 << 30)
    _mallopt(_TRIM_THRESHOLD, (1 << 31) - 1)
    memory = psutil.Process().memory_info
    least = memory().rss
    while True:
        await asyncio.sleep(1)
        least = min(least, now := memory().rss)
        if now > least + _SPARE and idle_seconds() > _IDLE:
            _release_free_pages()
            least = memory().rss


def settle() -> None:
    """Call once everything is loaded. Each full collection would walk the libraries' objects, and stall the streams."""
    gc.collect()
    gc.freeze()


def trim() -> None:
    settled = gc.get_freeze_count()
    gc.unfreeze()
    gc.collect()
    if settled:
        gc.freeze()
    _release_free_pages()


def keep_small() -> None:
    """PyAV's filter graphs hold native buffers in reference cycles, so the older generations are collected often."""
    _mallopt(_ARENA_MAX, 1)
    settle()
    gc.set_threshold(_YOUNG, 2, 2)
