"""What the mesh itself costs and carries, with stages that compute nothing."""

import argparse
import json
import socket
import statistics
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import yaml

from common import STAGEMESH, running, show
from stagemesh.bench import load, report
from stagemesh.bench.workload import Workload
from stagemesh.local.broker import free_port

ROLES = {"gateway": "gateway", "broker": "nats-server", "workers": "worker"}


def toy(kind, output=None, source="input", process=None, **options):
    stage = {"worker": "toy", "class": kind, "inputs": [source], "options": options}
    return stage | {key: value for key, value in {"output": output, "process": process}.items() if value}


def three_stages(process=None):
    return {
        "thinker": toy("tokens", "text", process=process), "talker": toy("tokens", None, "thinker", process),
        "codec": toy("sound", "audio", "talker", process, frames=1),
    }  # fmt: skip


@contextmanager
def mesh(stages, *arguments):
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder) / "m.yaml").write_text(yaml.safe_dump({"name": "m", "stages": stages}, sort_keys=False))
        command = [*STAGEMESH, "serve", str(file), f"--port={(port := free_port())}", f"--data-dir={folder}/data"]
        env = {"STAGEMESH_MAX_WAITING": "4096", "STAGEMESH_PACE_SPEECH": "0"}
        with running([*command, *arguments], port, env) as (process, url):
            yield psutil.Process(process.pid), load.Server(url)


def measure(server, work, requests, clients, **more):
    summary = report.summarise(load.run(server, work, requests, clients, **more))
    assert not summary["failed"], summary
    return summary


def by_role(serve, value):
    children = [child for child in serve.children() if Path(child.cmdline()[0]).name != "sh"]
    return {
        role: sum(value(one) for one in children if word in [Path(part).name for part in one.cmdline()])
        for role, word in ROLES.items()
    }


def tokens(count):
    return Workload("chat", "m", fields={"max_tokens": count})


def throughput():
    """With few cores the processes slow each other, so each one's own limit is what a second of its CPU carries."""
    cases = {
        "requests of one token": (toy("tokens", "text"), tokens(1), 6000, 32, "requests_per_s"),
        "tokens, 4 streams": (toy("tokens", "text", period=0.0005), tokens(500), 32, 4, "tokens_per_s"),
        "tokens, 256 streams": (toy("tokens", "text", period=0.005), tokens(256), 1024, 256, "tokens_per_s"),
        "audio seconds, 64 streams": (toy("sound", "audio"), Workload("speech", "m"), 1500, 64, "audio_seconds_per_s"),
    }
    for name, (stage, work, requests, clients, unit) in cases.items():
        with mesh({"only": stage}) as (serve, server):
            before = by_role(serve, lambda one: sum(one.cpu_times()[:2]))
            summary = measure(server, work, requests, clients)
            after = by_role(serve, lambda one: sum(one.cpu_times()[:2]))
        total = summary[unit] * summary["seconds"]
        yield name, round(summary[unit]), *(round(total / (after[role] - before[role])) for role in ROLES)


def until_marked(connection, head, body, mark, pause):
    """Seconds until the reply holds `mark`. A bare socket adds next to nothing, where a client library would."""
    start, seen, taken = time.perf_counter(), b"", None
    connection.sendall(b"%b HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n" % head
                       + b"Content-Length: %d\r\n\r\n%b" % (len(body), body))  # fmt: skip
    while not (taken and (not body or seen.endswith(b"0\r\n\r\n"))):
        seen += connection.recv(1 << 16)
        taken = taken or (time.perf_counter() - start if mark in seen else None)
    time.sleep(pause)
    return taken


def first_chunk():
    cases = {
        "`/live`, which needs no broker": ({"only": toy("tokens", "text")}, None, b"}"),
        "one stage": ({"only": toy("tokens", "text")}, "chat", b" word"),
        "three stages, one process": (three_stages("all"), "voice", b'"data":"'),
        "three stages, three processes": (three_stages(), "voice", b'"data":"'),
    }
    for name, (stages, kind, mark) in cases.items():
        head = b"POST /v1/chat/completions" if kind else b"GET /live"
        body = json.dumps(Workload(kind, "m").request(0)[1]["json"]).encode() if kind else b""
        with mesh(stages) as (_, server), socket.create_connection(("127.0.0.1", urlsplit(server.url).port), 9) as link:
            times = [[until_marked(link, head, body, mark, pause) for _ in range(300)] for pause in (0.003, 0.02)]
        yield name, *(1000 * statistics.median(some) for some in times)


def open_streams(count=2000):
    with mesh({"only": toy("tokens", "text", period=0.25)}) as (serve, server):
        summary = measure(server, tokens(60), count, count)
        megabytes = by_role(serve, lambda one: one.memory_info().rss >> 20)
    first, whole = (summary["latency"][name] for name in ("first_token_s", "jct_s"))
    yield summary["completed"], first["p100"], whole["p50"], whole["p100"], *megabytes.values()


def replicas():
    for wait in 0.25, 0.05:
        single = None
        for count in (1, 2, 4, 8, 16):
            with mesh({"wait": toy("words", "text", delay=wait, slots=1)}, f"--replicas=wait={count}") as (_, server):
                time.sleep(count)  # /health answers with the first replica
                rate = measure(server, tokens(1), count * round(10 / wait), 2 * count)["requests_per_s"]
            single = single or rate
            yield wait, count, rate, f"{rate / single / count:.1%}"


PARTS = {
    "throughput": (throughput, ["a second", "all on this machine", *(f"for a core of the {one}" for one in ROLES)]),
    "first-chunk": (first_chunk, ["first chunk, median ms", "after 3 ms idle", "after 20 ms idle"]),
    "streams": (open_streams, ["streams", "last to begin, s", "median, s", "longest, s", *(f"{r}, MB" for r in ROLES)]),
    "replicas": (replicas, ["wait, s", "replicas", "requests/s", "of linear"]),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="+", choices=PARTS)
    for part in parser.parse_args().parts:
        show(PARTS[part][1], list(PARTS[part][0]()))
