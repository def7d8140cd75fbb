"""What a model's sleep gives back, and how long the next request takes, against a start from no replicas."""

import subprocess
import sys
import tempfile
import time

import psutil
import torch

from common import STAGEMESH, running, show, timed
from stagemesh import platforms, targets
from stagemesh.bench import load
from stagemesh.bench.workload import Workload
from stagemesh.local.broker import free_port

COLUMNS = ["Model", "Memory of", "Awake, MB", "Asleep, MB", "A request, s", "Asleep, s", "From no replicas, s"]


def used(serve):
    if (platform := platforms.current()).device != "cpu":
        free, total = torch.accelerator.get_memory_info()
        return platform.name, (total - free) >> 20
    workers = [child for child in psutil.Process(serve.pid).children() if "worker" in child.cmdline()]
    return "the workers", sum(worker.memory_full_info().pss for worker in workers) >> 20


def measure(target, kind, fields):
    def command(*arguments):
        subprocess.run([*STAGEMESH, *arguments, "--data-dir", data], check=True, stdout=subprocess.DEVNULL)

    def request():
        assert not load.run(load.Server(url), Workload(kind, pipeline.name, fields=fields), 1, 1, warmup=0)[0].error

    pipeline, port = targets.resolve(target), free_port()
    with (
        tempfile.TemporaryDirectory() as data,
        running([*STAGEMESH, "serve", target, f"--port={port}", "--data-dir", data], port) as (serve, url),
    ):
        request()
        warm, (where, awake) = timed(request), used(serve)
        command("sleep", *pipeline.stages)
        asleep, waking = used(serve)[1], timed(request)
        command("scale", *(f"{stage}=0" for stage in pipeline.stages))
        time.sleep(20)  # until they have gone, and the autoscaler has forgotten them
        command("scale", *(f"{stage}=0:1" for stage in pipeline.stages))
        return pipeline.name, where, awake, asleep, warm, waking, timed(request)


if __name__ == "__main__":
    show(COLUMNS, [measure(sys.argv[1] if sys.argv[1:] else "demo", "voice", {"max_tokens": 8})])
