"""Milliseconds for a tensor to go from one stage to the next, against vLLM-Omni's shared-memory connector.

Each figure runs from the producer's call until the consumer holds the tensor.

- connector: ours between two processes, storing a log entry on the way.
- put + get: the peer's two calls back to back in one process, with nothing to wake the consumer.
- polling: the peer between two processes, the consumer retrying every millisecond as its receive loop does.
- workers, one worker: ours from one stage's thread to the next one's, in two processes and in one.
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
  send: {worker: toy, class: blobs, process: a, options: {delay: %s}}
  receive: {worker: toy, class: stopwatch, process: %s, inputs: [send], output: text}
"""
PEER = """
import json, os, sys, time, uuid, torch
from vllm_omni.distributed.omni_connectors.connectors.shm_connector import SharedMemoryConnector
connector, together, apart, run = SharedMemoryConnector({}), [], [], uuid.uuid4().hex
torch.set_num_threads(1)

def put(key, size, pause):
    data = torch.randint(256, (size,), dtype=torch.uint8)
    time.sleep(pause)
    return connector.put("0", "1", key, {"data": data, "sent": time.monotonic()})[2]

def get(key, metadata=None):
    while not (found := connector.get("0", "1", key, metadata)):
        time.sleep(0.001)
    return time.monotonic() - found[0]["sent"]

for size, count, pause in json.loads(sys.argv[1]):
    keys = [f"{run}-{size}-{i}" for i in range(count + 1)]
    together.append([get(key, put(key, size, pause)) for key in keys][1:])
    if not os.fork():
        for key in keys:
            put(key, size, pause if size <= 1 << 20 else 0.5)
        os._exit(0)
    apart.append([get(key) for key in keys][1:])
    os.wait()
print(json.dumps([together, apart]))
"""


def pause(size):
    """Both sides wait this long before each tensor, so that hops do not overlap."""
    return 0.002 if size <= 1 << 20 else 0.05


def between_stages(size, count, process):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "hop.yaml")
        file.write_text(PIPELINE % (pause(size), process))
        with serve(str(file)) as url:
            messages = [{"role": "user", "content": f"{size} " * (count + 1)}]
            for _ in range(3):  # the first requests fault the pool's pages in
                reply = OpenAI(base_url=url, api_key="none").chat.completions.create(model="hop", messages=messages)
    # The first tensor of a request also starts the next stage's job.
    return list(map(float, reply.choices[0].message.content.split()[1:]))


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
                results[-1] += [time.monotonic() - chunk.sent for chunk in chunks]
    await bus.close()
    process.join()
    return [times[1:] for times in results[1::2]]  # the second round of each size finds the pool's pages in memory


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm-omni", metavar="VENV", help="an environment that has vllm-omni")
    args = parser.parse_args()
    with broker() as url:
        rows = {"ours: connector": uvloop.run(consume(url))}
    if args.vllm_omni:
        plan = json.dumps([(size, count, pause(size)) for size, count in SIZES.values()])
        output = subprocess.check_output([f"{args.vllm_omni}/bin/python", "-c", PEER, plan], text=True)
        rows["vLLM-Omni: put + get"], rows["vLLM-Omni: polling"] = json.loads(output.splitlines()[-1])
    for name, process in ("ours: workers", "b"), ("ours: one worker", "a"):
        rows[name] = [between_stages(*size, process) for size in SIZES.values()]
    show(
        ["median ms", *SIZES],
        [[name, *(1000 * statistics.median(times) for times in row)] for name, row in rows.items()],
    )


if __name__ == "__main__":
    main()
