"""Verifies a model of images, video or sound. Each case is served alone, and then with all the others at once."""

import asyncio
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import aiohttp
import numpy as np

from stagemesh.check import Comparison, Json
from stagemesh.verify.server import post, serving

HEADINGS = "Case", "Error alone, in 8-bit levels", "In a batch", "SNR, dB"
LEAST_DECIBELS = 15  # where the two sides round differently; another seed gives about 0


class Result(NamedTuple):
    case: str
    error_alone: float | None  # None if the sizes differ
    error_batched: float | None
    decibels: float | None
    passed: bool


async def collect(session: aiohttp.ClientSession, requests: dict[str, tuple[str, Json]]) -> dict[str, list[bytes]]:
    alone = [await post(session, name, *request) for name, request in requests.items()]
    batched = await asyncio.gather(*(post(session, name, *request) for name, request in requests.items()))
    return {name: pair for name, *pair in zip(requests, alone, batched, strict=True)}


def judge(comparison: Comparison, name: str, served: list[bytes]) -> Result:
    theirs, ours = comparison.reference(name), [comparison.decode(data) for data in served]
    if any(one.shape != theirs.shape for one in ours):
        return Result(name, None, None, None, False)
    level = 256 ** (theirs.itemsize - 1)
    errors = [np.abs(one.astype(np.float32) - theirs) / level for one in ours]
    noise = max(float(np.mean(error**2)) for error in errors)
    alone, batched = (float(error.max()) for error in errors)
    decibels = float(10 * np.log10(theirs.var() / level**2 / noise)) if noise else None
    passed = max(alone, batched) <= 1 or (not comparison.exact and (decibels or 0) >= LEAST_DECIBELS)
    return Result(name, alone, batched, decibels, passed)


def verify(comparison: Comparison, arguments: Sequence[str]) -> list[Result]:
    async def serve(folder: Path) -> dict[str, list[bytes]]:
        async with serving(arguments, folder) as (session, _):
            return await collect(session, comparison.requests)

    with tempfile.TemporaryDirectory() as folder:
        served = asyncio.run(serve(Path(folder)))
    return [judge(comparison, name, files) for name, files in served.items()]
