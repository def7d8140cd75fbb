"""How throughput grows with replicas, and where one gateway and one broker stop. The stages have no model."""

import argparse
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import yaml

from common import STAGEMESH, running, show
from stagemesh.bench import load, report
from stagemesh.bench.workload import Workload
from stagemesh.local.broker import free_port

ROLES = {"gateway": "gateway", "broker": "nats-server", "workers": "worker"}


def mesh(stack, stages, *arguments):
    folder, port = Path(stack.enter_context(tempfile.TemporaryDirectory())), free_port()
    (file := folder / "m.yaml").write_text(yaml.safe_dump({"name": "m", "stages": stages}))
    command = [*STAGEMESH, "serve", str(file), f"--port={port}", f"--data-dir={folder}/data", *arguments]
    env = {"STAGEMESH_MAX_WAITING": "1000", "STAGEMESH_PACE_SPEECH": "0"}
    process, url = stack.enter_context(running(command, port, env))
    return psutil.Process(process.pid), load.Server(url)


def toy(kind, output, inputs=("input",), **options):
    return {"worker": "toy", "class": kind, "inputs": list(inputs), "output": output, "options": options}


def measure(server, work, requests, clients):
    summary = report.summarise(load.run(server, work, requests, clients))
    assert not summary["failed"], summary
    return summary


def replicas(waits):
    for wait in waits:
        single = None
        for count in (1, 2, 4, 8, 16):
            with ExitStack() as stack:
                _, server = mesh(stack, {"wait": toy("words", "text", delay=wait, slots=1)}, f"--replicas=wait={count}")
                time.sleep(count)  # /health answers with the first replica
                work, requests = Workload("chat", "m", fields={"max_tokens": 1}), count * round(10 / wait)
                rate = requests / measure(server, work, requests, 2 * count)["seconds"]
            single = single or rate
            yield wait, count, rate, f"{rate / single / count:.1%}"


def seconds_used(serve):
    children = [child for child in serve.children() if Path(child.cmdline()[0]).name != "sh"]
    return {
        role: sum(sum(one.cpu_times()[:2]) for one in children if word in [Path(part).name for part in one.cmdline()])
        for role, word in ROLES.items()
    }


def limits():
    """With few cores the processes slow each other, so each one's own limit is what a second of its CPU carries."""
    text, tone = {"words": toy("words", "text")}, toy("tone", "audio", ["words"])
    cases = {
        "requests of one token": (text, "chat", 1, 4000, 32, 1),
        "tokens, one in each message": ({"words": toy("words", "text", delay=0.0005)}, "chat", 500, 32, 4, 500),
        "tokens, in 64 streams": (text, "chat", 500, 512, 64, 500),
        "chunks of audio, in 64 streams": (text | {"tone": tone}, "voice", 200, 256, 64, 200),
    }
    for name, (stages, kind, tokens, requests, clients, units) in cases.items():
        with ExitStack() as stack:
            serve, server = mesh(stack, stages)
            before = seconds_used(serve)
            summary = measure(server, Workload(kind, "m", fields={"max_tokens": tokens}), requests, clients)
            used = {role: seconds - before[role] for role, seconds in seconds_used(serve).items()}
        total = requests * units
        yield name, round(total / summary["seconds"]), *(round(total / seconds) for seconds in used.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["replicas", "limits"])
    if parser.parse_args().part == "replicas":
        show(["wait, s", "replicas", "requests/s", "of linear"], list(replicas([0.25, 0.05])))
    else:
        show(["a second", "all on this machine", *(f"for a core of the {role}" for role in ROLES)], list(limits()))
