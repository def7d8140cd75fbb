"""The platform layer, `doctor`, and a package that adds to Stagemesh from outside."""

import gzip
import json
import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import create_autospec

import numpy as np
import openai
import pytest
import torch

from harness import ROOT, SMOLLM, UV, pcm, same_sound, toy, until, user, write_pipeline
from pretend_gpu import pretend
from stagemesh import platforms
from stagemesh.errors import SetupError
from stagemesh.nn.graphs import Recorder
from stagemesh.nn.placement import DeviceOptions, find_dtype

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("kind", "hip", "name"),
    [("cuda", None, "cuda"), ("cuda", "7.0", "rocm"), *((kind, None, kind) for kind in ("xpu", "npu", "musa", "hpu"))],
)
def test_each_accelerator_is_detected(monkeypatch, kind, hip, name):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available: SimpleNamespace(type=kind))
    monkeypatch.setattr(torch.version, "hip", hip)
    assert (platforms.current().name, platforms.of(torch.device("cpu")).name) == (name, "cpu")
    monkeypatch.setenv("STAGEMESH_PLATFORM", "cpu")
    assert platforms.current() is platforms.CPU
    monkeypatch.setenv("STAGEMESH_PLATFORM", "cuda" if hip else "rocm")
    with pytest.raises(SetupError, match="finds no such device"):
        platforms.current()


@pytest.mark.parametrize("platform", [platforms.CUDA, platforms.ROCM, platforms.XPU], ids=lambda one: one.name)
def test_what_is_asked_of_a_device_module_fits_torchs_own(monkeypatch, platform):
    names = ["Stream", "stream", "current_stream", "graph", platform.graph, "is_bf16_supported", "get_device_name"]
    names += ["get_device_properties", "memory_reserved", "memory_allocated", "empty_cache"]
    module = SimpleNamespace(**{name: create_autospec(getattr(platform.module, name)) for name in names})
    assert torch.distributed.Backend.default_device_backend_map[platform.device] == platform.collectives
    module.stream.return_value = module.graph.return_value = nullcontext()
    module.current_stream.return_value = module.Stream()
    module.memory_reserved.return_value, module.memory_allocated.return_value = 9, 2
    module.is_bf16_supported.return_value = False
    monkeypatch.setattr(torch, "get_device_module", lambda device: module)
    monkeypatch.setattr(platforms, "of", lambda device: platform)
    Recorder(torch.device("cpu"))(lambda: (torch.zeros(1),))()
    getattr(module, platform.graph).return_value.replay.assert_called_once()
    platform.give_back(above=7), platform.give_back(), platform.describe(0)
    module.empty_cache.assert_called_once()
    assert [find_dtype(None, "auto", one) for one in (torch.bfloat16, torch.half)] == [torch.float32, torch.half]


def test_devices_are_dealt_out_to_replicas(monkeypatch):
    def share(devices, replica=0, width=1, device=None):
        return [str(one) for one in DeviceOptions(devices, replica).share(width, device)]

    with pytest.raises(SetupError, match="no accelerator"):
        share(0)
    pretend(monkeypatch, 4)
    assert [share([3, "cpu"], replica) for replica in range(3)] == [["cuda:3"], ["cpu"], ["cuda:3"]]
    assert share("0, 1, 2, 3", 1, 2) == ["cuda:2", "cuda:3"] and share(None, 1, 2) == ["cuda:0", "cuda:1"]
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,5,6,7")
    for message, wrong in {"VISIBLE_DEVICES=4,5": [4], "list 2": ["1,2,3", 0, 2], "place of": [1, 0, 1, "cpu"]}.items():
        with pytest.raises(SetupError, match=message):
            share(*wrong)


_COUNT_TENSORS = """
import asyncio, gc, sys, torch
from pathlib import Path
from stagemesh import targets
from stagemesh.runtime.cpu import Cores
from stagemesh.runtime.host import Host
from stagemesh.runtime.visit import Meters

def held():
    tensors = [one for one in gc.get_objects() if type(one) in (torch.Tensor, torch.nn.Parameter)]
    return sum(one.nbytes for one in tensors if not one.is_meta)

async def main():
    for target in sys.argv[1:]:
        for name, spec in targets.resolve(target).stages.items():
            await (host := Host(Meters("m", name), spec, Cores(Path()), [])).start()
            awake = held()
            await host.sleep(lambda: None)
            print(Path(target).name, name, awake, held())

asyncio.run(main())
"""


def test_a_stage_that_sleeps_keeps_no_tensor(dummy, tmp_path):
    families = [("qwen3-omni",), ("qwen2.5-omni",), ("qwen3-tts", "Base"), ("z-image",)]
    command = [sys.executable, "-c", _COUNT_TENSORS, "openai/whisper-tiny", *(str(dummy(*one)) for one in families)]
    rows = [line.split() for line in subprocess.check_output(command, text=True, cwd=tmp_path).splitlines()]
    assert len(rows) == 12 and not [row for row in rows if int(row[2]) < 10_000 or int(row[3]) > 1000]


def test_a_model_answers_alike_after_a_sleep_and_shows_its_operators_in_a_profile(cluster, dummy):
    def speak():
        fields = {"voice": "alloy", "response_format": "pcm", "extra_body": {"seed": 1, "max_new_tokens": 20}}
        return gateway.client.audio.speech.create(model="CustomVoice", input="Hello.", **fields).content

    cluster.broker()
    cluster.painter(gateway := cluster.gateway(), dummy("qwen3-tts", "CustomVoice"))
    until(gateway.answers)
    before = speak()
    assert cluster.run("sleep", "talker", "code2wav").stdout.count("asleep") == 2
    assert "asleep" in cluster.run("profile", "talker").stderr and same_sound(speak(), before)
    with ThreadPoolExecutor() as pool:
        profile = pool.submit(cluster.run, "profile", "talker", "--seconds=0.5")
        while not profile.done():
            assert same_sound(speak(), before)
    events = json.loads(gzip.decompress((cluster.folder / profile.result().stdout.strip()).read_bytes()))["traceEvents"]
    assert "aten::embedding_bag" in {event["name"] for event in events}


def test_doctor_names_each_problem_with_its_fix(cluster):
    report = cluster.run("doctor", platform="musa", MUSA_VISIBLE_DEVICES="9", PATH="/nowhere")
    assert report.returncode == 1 and "Check MUSA_VISIBLE_DEVICES='9'" in report.stdout
    assert os.geteuid() or "Fix: Install nats-server" in report.stdout  # other users are helped to /usr/sbin
    cluster.broker()
    wrong = "nats://wrong@" + cluster.env["STAGEMESH_NATS_URL"].partition("@")[2]
    report = cluster.run("doctor", nats_url=wrong)
    assert "Authorization" in report.stdout and "wrong" not in report.stdout
    report = cluster.run("doctor", SMOLLM)
    assert report.returncode == 0 and all(fact in report.stdout for fact in ("ms away", "torch 2.", "workers need"))


def test_the_example_package_adds_a_stage_a_family_a_connector_and_a_platform(cluster, tmp_path):
    source = shutil.copytree(ROOT / "examples/plugin", tmp_path / "plugin")
    subprocess.run(
        [UV, "pip", "install", "-q", "-p", sys.executable, "--target", tmp_path / "site", source], check=True
    )
    (folder := tmp_path / "payloads").mkdir()
    cluster.env |= {"PYTHONPATH": str(tmp_path / "site"), "EXAMPLE_FOLDER": str(folder)}
    slow = write_pipeline(tmp_path, "slow", words=toy("words", output="text"))
    mesh = cluster.serve(str(source / "beeper"), slow, connector="folder", platform="thrifty")

    def beep(text):
        sound = pcm(
            mesh.client.audio.speech.create(model="beeper", voice="alloy", input=text, response_format="pcm").content
        )
        return "".join(" -"[int(loud)] for loud in np.abs(sound).reshape(-1, 1440).max(1) > 1000)

    assert beep("SOS") == "- - -   --- --- ---   - - -       " and beep("sos" * 3).count("---") == 9
    until(mesh.idle)
    assert mesh.metric("transfer_bytes_total", via="connector") > 500_000 and not list(folder.iterdir())
    with pytest.raises(openai.BadRequestError, match="no code for '4'"):
        beep("4")
    assert mesh.client.chat.completions.create(model="slow", messages=user("x" * 10**6)).usage.prompt_tokens == 10**6
    assert "Platform thrifty: bfloat16" in cluster.run("doctor", platform="thrifty").stdout
    stranger = cluster.gateway(nats_url=(tmp_path / "data/run/nats-url").read_text())
    assert not stranger.client.models.list().data  # it could not read their payloads
