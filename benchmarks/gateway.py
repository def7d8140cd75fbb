"""How long a gateway takes to answer /ready, and its memory, idle and after each kind of request."""

import statistics
import tempfile
import time
from pathlib import Path

import psutil
from openai import OpenAI

from common import STAGEMESH, broker, running, serve, show
from stagemesh.bench import load
from stagemesh.bench.workload import Workload
from stagemesh.local.broker import free_port


def main():
    with broker() as nats_url, tempfile.TemporaryDirectory() as folder:
        starts, port = [], free_port()
        command, env = [*STAGEMESH, "gateway", "--port", str(port)], {"STAGEMESH_NATS_URL": nats_url}
        for _ in range(5):
            start = time.monotonic()
            with running(command, port, env, "/ready"):
                starts.append(time.monotonic() - start)
        with running(command, port, env, "/ready") as (process, url):
            idle = psutil.Process(process.pid).memory_info().rss
            with serve("demo", "--nats-url", nats_url):
                speech = OpenAI(base_url=url, api_key="none").audio.speech.create(
                    model="demo", voice="alloy", input="Tell me a story."
                )
                (audio := Path(folder, "question.mp3")).write_bytes(speech.content)
                for work in (
                    Workload("voice", "demo", audio=audio, fields={"max_tokens": 30}),
                    Workload("chat", "demo", fields={"max_tokens": 30}),
                    Workload("speech", "demo", fields={"response_format": "mp3"}),
                ):
                    assert not any(sample.error for sample in load.run(load.Server(url), work, 32, 32))
                used = psutil.Process(process.pid).memory_info().rss
    show(
        ["start, s", "idle RSS, MB", "RSS after 96 requests, 32 at a time, MB"],
        [[statistics.median(starts), idle / 1e6, used / 1e6]],
    )


if __name__ == "__main__":
    main()
