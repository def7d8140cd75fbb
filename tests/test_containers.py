"""The real compose files on a real Docker engine. `make containers` gives it its inputs and a network namespace."""

import base64
import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import psutil
import pytest

from harness import COMPOSE, ROOT, SPOKEN, Gateway, audio_file, audio_part, collect, same_sound, until, user

pytestmark = [pytest.mark.containers, pytest.mark.timeout(3600)]

INPUTS, BRIDGE = ROOT / ".tools/containers", "172.30.0.1"


class Engine:
    def __init__(self, folder):
        self.clone = folder / "clone"
        self.env = {"PATH": os.environ["PATH"], "HOME": str(folder), "DOCKER_HOST": f"unix://{folder}/sock"}
        self.gateway = Gateway(SimpleNamespace(poll=lambda: None), 8091)

    def run(self, *command):
        return subprocess.check_output(command, cwd=self.clone, env=self.env, text=True).strip()

    def docker(self, *arguments):
        return self.run(shutil.which("docker", path=f"/usr/bin:{os.environ['PATH']}"), *arguments)

    def compose(self, *arguments):
        started, output = time.monotonic(), self.run(*COMPOSE, "--progress=quiet", *arguments)
        print(f"\ncompose {' '.join(arguments)}: {time.monotonic() - started:.0f} s", end="")
        return output


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    assert list(psutil.net_if_addrs()) == ["lo"], "the engine changes the firewall, so it needs its own namespace"
    engine = Engine(folder := tmp_path_factory.mktemp("docker"))
    for name in subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard"], cwd=ROOT, text=True).split():
        (engine.clone / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(ROOT / name, engine.clone / name, follow_symlinks=False)
    subprocess.run(["chown", "-R", "10001", shutil.copytree(INPUTS / "models", folder / "models", True)], check=True)
    (engine.clone / ".env").write_text(
        f"BASE_IMAGE=base:local\nNATS_IMAGE=base:local\nSTAGEMESH_MODELS={folder}/models\nHF_HUB_OFFLINE=1\n"
        f"PIP_NO_INDEX=1\nPIP_FIND_LINKS=http://{BRIDGE}:8000/\nPIP_TRUSTED_HOST={BRIDGE}\n"
    )
    places = [f"--data-root={folder}/root", f"--exec-root={folder}/exec", f"--pidfile={folder}/pid"]
    with (folder / "log").open("w") as log:
        daemon = ["dockerd", *places, f"--host=unix://{folder}/sock", f"--bip={BRIDGE}/24"]
        index = [sys.executable, "-m", "http.server", "--directory", INPUTS / "wheels", "8000"]
        processes = [subprocess.Popen(command, stdout=log, stderr=log) for command in (daemon, index)]
    try:
        until((folder / "sock").exists)
        engine.docker("import", str(INPUTS / "base.tar"), "base:local")
        engine.compose("build", "llm")  # first, since an old engine would build the same layers for each stage at once
        yield engine
    finally:
        for process in processes:
            process.terminate()
            process.wait()
        shutil.rmtree(folder / "root", ignore_errors=True)


def test_the_demo(engine):
    def story(after=lambda text, audio: None):
        fields = {"model": "demo", "seed": 1, "max_tokens": 120, "temperature": 0, "stream": True, **SPOKEN}
        return collect(client.chat.completions.create(messages=user("Tell me a long story."), **fields), after)

    def kill_in_mid_stream(text, audio):
        if audio and not killed:
            (victim,) = (worker["host"] for worker in gateway.workers("llm") if worker["active"])
            killed.append(engine.docker("kill", victim))

    gateway, client, killed = engine.gateway, engine.gateway.client, []
    engine.compose("up", "--wait")
    containers = json.loads(engine.docker("inspect", *engine.compose("ps", "--quiet").split()))
    assert [(one["Config"]["User"], one["State"]["Health"]["Status"]) for one in containers] == [
        ("10001", "healthy")
    ] * 7
    published = [
        port for one in containers for ports in one["NetworkSettings"]["Ports"].values() for port in ports or ()
    ]
    assert published == [{"HostIp": "127.0.0.1", "HostPort": "8091"}]
    assert "torch" not in engine.compose("exec", "gateway", "pip", "list")
    print("\n" + engine.docker("images", "--format={{.Repository}} {{.Size}}", "stagemesh-*"))

    words = {"input": "What is the capital of France?", "extra_body": {"seed": 1}}
    question = user(audio_part(client.audio.speech.create(model="demo", voice="alloy", **words).content, "mp3"))
    spoken = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "wav"}}
    answer = client.chat.completions.create(model="demo", messages=question, seed=0, **spoken).choices[0].message.audio
    assert "Paris" in client.audio.transcriptions.create(model="demo", file=base64.b64decode(answer.data)).text

    text, audio = story()
    engine.compose("up", "--wait", "--scale", "llm=2")
    with ThreadPoolExecutor() as pool:
        stories = [pool.submit(story) for _ in range(4)]
        until(lambda: [bool(worker["active"]) for worker in gateway.workers("llm")] == [True, True], 30)
    assert [one.result()[0] for one in stories] == [text] * 4
    resumed = story(kill_in_mid_stream)
    assert resumed[0] == text and same_sound(resumed[1], audio) and gateway.metric("failovers_total", stage="llm") == 1
    assert "demo/llm" in engine.compose("exec", "gateway", "stagemesh", "ps")

    with ThreadPoolExecutor() as pool:
        last = pool.submit(story)
        until(lambda: any(worker["active"] for worker in gateway.workers("llm")))
        engine.compose("down")
    assert last.result()[0] == text
    engine.compose("up", "--wait")
    turns = [*user("Hi"), {"role": "assistant", "audio": {"id": answer.id}}, *user("Thanks")]
    assert client.chat.completions.create(model="demo", messages=turns, max_tokens=3).usage.completion_tokens
    engine.compose("down")


def test_an_exported_file_shares_memory_and_keeps_voices_and_videos(engine, dummy):
    def speak():
        fields = {"response_format": "pcm", "extra_body": {"seed": 1, "max_new_tokens": 10}}
        return client.audio.speech.create(model="Base", voice="mine", input="Hello.", **fields).content

    gateway, client = engine.gateway, engine.gateway.client
    folders = str(dummy("qwen3-tts", "Base")), str(dummy("wan2.2"))
    subprocess.run(["chmod", "-R", "a+rX", *folders], check=True)
    (engine.clone / "mine.yaml").write_text(
        engine.run(sys.executable, "-m", "stagemesh", "export", "compose", *folders)
    )
    engine.compose("--file=mine.yaml", "up", "--wait")
    sample = audio_file(np.random.default_rng(0).normal(0, 3000, 72000))
    client.audio.voices.create(name="mine", consent="c1", audio_sample=("a.wav", sample))
    job = client.videos.create_and_poll(model="wan2.2", prompt="a wave", size="256x256", seconds="2")
    sound, video = speak(), client.videos.download_content(job.id).content
    assert gateway.metric("transfer_bytes_total", via="connector") > 0 == gateway.metric("pulled_bytes_total")
    engine.compose("--file=mine.yaml", "down")
    engine.compose("--file=mine.yaml", "up", "--wait")
    assert same_sound(speak(), sound) and client.videos.download_content(job.id).content == video
    engine.compose("--file=mine.yaml", "down")
