"""Milliseconds for a tensor to go from one stage to the next, against vLLM-Omni's shared-memory connector.

Ours is from a stage's emit to the next stage's receipt, in another process, with the log entry stored on the way.
The peer's is its `put` and `get` back to back in one process, so it pays for no polling and no wake-up.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from pathlib import Path

from openai import OpenAI

from common import serve, show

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


def ours(size, count):
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "hop.yaml")
        file.write_text(PIPELINE % pause(size))
        with serve(str(file)) as url:
            messages = [{"role": "user", "content": f"{size} " * (count + 1)}]
            for _ in range(3):  # the first requests fault the pool's pages in
                reply = OpenAI(base_url=url, api_key="none").chat.completions.create(model="hop", messages=messages)
    # The first tensor of a request also starts the next stage's job.
    return [tuple(map(float, pair.split(","))) for pair in reply.choices[0].message.content.split()[1:]]


def medians(times):
    return [1000 * statistics.median(column) for column in zip(*times, strict=True)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vllm-omni", metavar="VENV", help="an environment that has vllm-omni")
    args = parser.parse_args()
    rows = [[name, *medians(ours(*size))] for name, size in SIZES.items()]
    columns = ["ms", "ours", "and read once"]
    if args.vllm_omni:
        plan = json.dumps([(size, count, pause(size)) for size, count in SIZES.values()])
        output = subprocess.check_output([f"{args.vllm_omni}/bin/python", "-c", PEER, plan], text=True)
        columns += ["vLLM-Omni", "and read once", "our lead", "and read once"]
        for row, times in zip(rows, json.loads(output.splitlines()[-1]), strict=True):
            hop, read = medians(times)
            row += [hop, read, hop / row[1], read / row[2]]
    show(columns, rows)


if __name__ == "__main__":
    main()
