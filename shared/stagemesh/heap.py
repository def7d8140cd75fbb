"""Heap settings: a worker trades memory for speed, and a gateway stays small."""

import ctypes
import gc
import platform

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -2, -3, -8


def _mallopt(setting: int, value: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(setting, value)


def keep_warm() -> None:
    """Keeps freed activations in the heap. By default glibc returns them, and each step faults them in again."""
    for setting, megabytes in (_MMAP_THRESHOLD, 32), (_TRIM_THRESHOLD, 256), (_TOP_PAD, 64):
        _mallopt(setting, megabytes << 20)


def settle() -> None:
    """Call once everything is loaded. Each full collection would walk the libraries' objects, and stall the streams."""
    gc.collect()
    gc.freeze()
    gc.set_threshold(10_000)


def trim() -> None:
    settled = gc.get_freeze_count()
    gc.unfreeze()
    gc.collect()
    if settled:
        gc.freeze()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def keep_small() -> None:
    """PyAV's filter graphs hold native buffers in reference cycles, so the older generations are collected often."""
    _mallopt(_ARENA_MAX, 1)
    settle()
    gc.set_threshold(10_000, 2, 2)
