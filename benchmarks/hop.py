"""Milliseconds for a tensor to go from one stage to the next, against vLLM-Omni's shared-memory connector.

Both connectors are timed from the producer's call to the consumer holding the tensor. Ours crosses two processes and
stores a log entry on the way. The peer's `put` and `get` run back to back in one process, with no polling and no
wake-up. The last column is ours inside real workers, from one stage's thread to the next one's.
"""

import argparse
import asyncio
import json
import multiprocessing
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import uvloop
from openai import OpenAI
from stagemesh_test_plugin.toys import Blob, blob

from common import broker, serve, show
from stagemesh.bus.connection import Bus
from stagemesh.bus.logs import Reader, Writer
from stagemesh.messages import End, Request
from stagemesh.settings import Settings

SIZES = {"4 KB": (4 << 10, 200), "64 KB": (64 << 10, 100), "1 MB": (1 << 20, 50), "64 MB": (64 << 20, 5)}
PIPELINE = """
name: hop
stages:
  send: {worker: toy, class: blobs, options: {delay: %s}}
  receive: {worker: toy, class: stopwatch, inputs: [send], output: text}
"""
PEER = """
import json, sys, time, uuid, torch
from vllm_omni.distributed.omni_connectors.connectors.shm_connector import SharedMemoryConnector
connector, results = SharedMemoryConnector({}), []
for size, count, pause in json.loads(sys.argv[1]):
    times = []
    for _ in range(count + 1):
        data, key = {"data": torch.randint(256, (size,), dtype=torch.uint8)}, uuid.uuid4().hex
        time.sleep(pause)
        start = time.monotonic()
        metadata = connector.put("0", "1", key, data)[2]
        received = connector.get("0", "1", key, metadata)[0]["data"]
        arrived = time.monotonic()
        received.numpy().max()
        times.append((arrived - start, time.monotonic() - start))
    results.append(times[1:])
print(json.dumps(results))
"""


def pause(size):
    """Both sides wait this long before each tensor, so that hops do not overlap."""
    return 0.002 if size <= 1 << 20 else 0.05


def between_workers(size, count):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "hop.yaml")
        file.write_text(PIPELINE % pause(size))
        with serve(str(file)) as url:
            messages = [{"role": "user", "content": f"{size} " * (count + 1)}]
            for _ in range(3):  # the first requests fault the pool's pages in
                reply = OpenAI(base_url=url, api_key="none").chat.completions.create(model="hop", messages=messages)
    # The first tensor of a request also starts the next stage's job.
    return [tuple(map(float, pair.split(","))) for pair in reply.choices[0].message.content.split()[1:]]


def rounds():
    return [
        (Request(f"r{i}-{size}", "", "chat", {}, 0, 0), size, count) for size, count in SIZES.values() for i in (0, 1)
    ]


async def produce(url):
    bus = await Bus.connect(Settings(nats_url=url))
    for request, size, count in rounds():
        writer = Writer(bus, request, "send")
        writing = asyncio.create_task(writer.run())
        for index in range(count + 1):
            data = blob(0, index, size)
            await asyncio.sleep(pause(size))
            writer.append((index, Blob(data, time.monotonic())))
            await writer.flushed()
        await asyncio.sleep(0.2)
        writer.append(End("done"))
        await writing
        bus.pool.release(request.id)
    await bus.close()


def producer(url):
    uvloop.run(produce(url))


async def consume(url):
    bus, results = await Bus.connect(Settings(nats_url=url)), []
    process = multiprocessing.get_context("spawn").Process(target=producer, args=(url,))
    process.start()
    for request, _, _ in rounds():
        results.append([])
        async with Reader(bus, request, "send") as reader:
            while chunks := await reader.read():
                for chunk in chunks:
                    arrived = time.monotonic()
                    chunk.data.max()
                    results[-1].append((arrived - chunk.sent, time.monotonic() - chunk.sent))
    await bus.close()
    process.join()
    return [times[1:] for times in results[1::2]]  # the second round of each size finds the pool's pages in memory


def medians(times):
    return [1000 * statistics.median(column) for column in zip(*times, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm-omni", metavar="VENV", help="an environment that has vllm-omni")
    args = parser.parse_args()
    with broker() as url:
        rows = [[name, *medians(times)] for name, times in zip(SIZES, uvloop.run(consume(url)), strict=True)]
    columns = ["ms", "ours", "and read once"]
    if args.vllm_omni:
        plan = json.dumps([(size, count, pause(size)) for size, count in SIZES.values()])
        output = subprocess.check_output([f"{args.vllm_omni}/bin/python", "-c", PEER, plan], text=True)
        columns += ["vLLM-Omni", "and read once", "our lead", "and read once"]
        for row, times in zip(rows, json.loads(output.splitlines()[-1]), strict=True):
            hop, read = medians(times)
            row += [hop, read, hop / row[1], read / row[2]]
    for row, size in zip(rows, SIZES.values(), strict=True):
        row.append(medians(between_workers(*size))[0])
    show([*columns, "ours, stage to stage"], rows)


if __name__ == "__main__":
    main()
