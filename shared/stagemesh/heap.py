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


def trim() -> None:
    gc.collect()
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def keep_small() -> None:
    """Call once everything is imported. PyAV's filter graphs hold native buffers in reference cycles, which only
    full collections free. With the modules' objects frozen, those are cheap enough to make often."""
    _mallopt(_ARENA_MAX, 1)
    gc.freeze()
    gc.collect()
    gc.set_threshold(700, 2, 2)
