"""Sends a workload from several processes, in a closed or an open loop."""

import asyncio
import base64
import itertools
import multiprocessing
import random
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from threading import Barrier
from typing import Any

import aiohttp
import msgspec
import uvloop

from stagemesh import connections
from stagemesh.bench.report import Sample
from stagemesh.bench.workload import Workload
from stagemesh.errors import SetupError


@dataclass(frozen=True)
class Server:
    url: str
    api_key: str | None = None

    def session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(sock_read=900), read_bufsize=1 << 24,
            headers={"Authorization": f"Bearer {self.api_key}"} if self.api_key else None,
        )  # fmt: skip

    def first_model(self) -> str:
        async def ask() -> str:
            async with self.session() as session, session.get(f"{self.url}/models", raise_for_status=True) as response:
                return str((await response.json())["data"][0]["id"])

        try:
            return uvloop.run(ask())
        except (aiohttp.ClientError, LookupError) as error:
            raise SetupError(f"found no model at {self.url}/models: {error}") from None


async def _send(
    session: aiohttp.ClientSession, server: Server, work: Workload, number: int, due: float | None
) -> Sample:
    """An open loop counts from when a request was due, so that a late client cannot hide a slow server."""
    path, arguments = work.request(number)
    await asyncio.sleep(due - time.monotonic() if due else 0)
    sample = Sample(due or time.monotonic())
    try:
        async with session.post(server.url + path, **arguments) as response:
            if response.status != 200:
                raise ValueError(f"HTTP {response.status}: {(await response.text())[:200]}")
            if response.content_type == "text/event-stream":
                async for line in response.content:
                    if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                        _take_event(sample, msgspec.json.decode(line[5:]), time.monotonic())
            elif work.kind == "speech":
                async for data in response.content.iter_any():
                    sample.hear(data, time.monotonic())
            else:
                await response.read()
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        sample.error = str(error) or type(error).__name__
    sample.end = time.monotonic()
    return sample


def _take_event(sample: Sample, event: dict[str, Any], now: float) -> None:
    if event.get("error"):
        raise ValueError(str(event["error"])[:200])
    sample.tokens = (event.get("usage") or {}).get("completion_tokens", sample.tokens)
    if event.get("type") == "speech.audio.delta":
        sample.hear(base64.b64decode(event["audio"]), now)
    for choice in event.get("choices", ()):
        delta = choice.get("delta") or {}
        audio: Any = {"data": delta.get("content")} if event.get("modality") == "audio" else delta.get("audio") or {}
        if audio.get("data"):  # `modality` marks vLLM-Omni's way of sending it
            sample.hear(base64.b64decode(audio["data"]), now)
        elif choice.get("text") or delta.get("content") or audio.get("transcript"):
            sample.first_token = sample.first_token or now


async def _drive(
    server: Server, work: Workload, numbers: range, lanes: int, offsets: list[float] | None
) -> list[Sample]:
    async with server.session() as session:
        if offsets is not None:
            begin, sends = time.monotonic(), []
            for number in numbers:
                await asyncio.sleep(begin + offsets[number] - time.monotonic() - 0.01)
                sends.append(asyncio.create_task(_send(session, server, work, number, begin + offsets[number])))
            return await asyncio.gather(*sends)

        async def lane(queue: Iterator[int]) -> list[Sample]:
            return [await _send(session, server, work, number, None) for number in queue]

        queue = iter(numbers)
        return [sample for samples in await asyncio.gather(*(lane(queue) for _ in range(lanes))) for sample in samples]


def _process(barrier: Barrier, *share: Any) -> list[Sample]:
    barrier.wait()
    return uvloop.run(_drive(*share))


def run(
    server: Server,
    work: Workload,
    requests: int,
    concurrency: int,
    rate: float | None = None,
    processes: int = 1,
    warmup: int = 1,
) -> list[Sample]:
    connections.allow_many()
    for sample in uvloop.run(_drive(server, work, range(requests, requests + warmup), concurrency, None)):
        if sample.error:
            raise SetupError(f"the warm-up request failed: {sample.error}")
    rng = random.Random(work.seed)
    offsets = (
        list(itertools.accumulate((rng.expovariate(rate) for _ in range(requests)), initial=0.0)) if rate else None
    )
    count = min(processes, requests, requests if rate else concurrency)
    shares = [
        (server, work, range(i, requests, count), len(range(i, concurrency, count)), offsets) for i in range(count)
    ]
    if count == 1:
        return uvloop.run(_drive(*shares[0]))
    context = multiprocessing.get_context("spawn")
    with context.Manager() as manager, ProcessPoolExecutor(count, context) as pool:
        barrier = manager.Barrier(count)
        futures = [pool.submit(_process, barrier, *share) for share in shares]
        return [sample for future in futures for sample in future.result()]
