"""Real processes for tests: a broker, gateways and workers by hand, or `stagemesh serve`."""

import base64
import io
import json
import multiprocessing
import os
import shutil
import signal
import subprocess
import sys
import time
import urllib.error
import urllib.request
from pathlib import Path

import av
import numpy as np
import psutil
import pytest
import yaml
from openai import OpenAI
from prometheus_client.parser import text_string_to_metric_families

from stagemesh.local import broker

STAGEMESH = [sys.executable, "-m", "stagemesh"]
SMOLLM, SMOLVLM = "HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolVLM-256M-Instruct"
WHISPER = "openai/whisper-tiny"
PIPER = "rhasspy/piper-voices/en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"
SPOKEN = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "pcm16"}}

ROOT = Path(__file__).parents[1]
UV = shutil.which("uv", path=ROOT / ".tools/bin") or "uv"
COMPOSE = ["docker-compose"] if shutil.which("docker-compose") else ["docker", "compose"]
REFERENCE_PYTHON = str(ROOT / ".reference/bin/python")
# The official vLLM wheel starts on a CPU with these, and with the operators in tests/plugin.
VLLM_ENV = {
    "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1", "VLLM_TARGET_DEVICE": "cpu", "VLLM_CPU_KVCACHE_SPACE": "1",
    "VLLM_CPU_OMP_THREADS_BIND": "nobind", "GLOO_SOCKET_IFNAME": "lo",
}  # fmt: skip
VLLM_ARGS = {
    "enforce_eager": True,
    "compilation_config": {"custom_ops": ["none"]},
    "kernel_config": {"enable_jit_warmup": False},
}


def until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.05)
    return result


def alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def write_pipeline(folder, name, **stages):
    file = Path(folder, f"{name}.yaml")
    file.write_text(yaml.safe_dump({"name": name, "stages": stages}, sort_keys=False))
    return str(file)


def toy(kind, inputs=("input",), output=None, process=None, **options):
    return {
        "worker": "toy",
        "class": kind,
        "inputs": list(inputs),
        "output": output,
        "process": process,
        "options": options,
    }


def user(*content):
    parts = [{"type": "text", "text": part} if isinstance(part, str) else part for part in content]
    return [{"role": "user", "content": parts}]


def audio_part(data, kind="wav"):
    return {"type": "input_audio", "input_audio": {"data": base64.b64encode(data).decode(), "format": kind}}


def url_part(kind, data):
    return {"type": f"{kind}_url", f"{kind}_url": {"url": f"data:{kind}/*;base64,{base64.b64encode(data).decode()}"}}


def image_file(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def audio_file(samples, container="wav", codec="pcm_s16le", rate=24000, out_rate=None, layout="mono"):
    with av.open(file := io.BytesIO(), "w", container) as output:
        stream = output.add_stream(codec, out_rate or rate, layout=layout)
        frame = av.AudioFrame.from_ndarray(np.asarray(samples, np.int16)[None], "s16", "mono")
        frame.sample_rate, frame.pts = rate, 0
        output.mux(stream.encode(frame) + stream.encode(None))
    return file.getvalue()


def video_file(pictures, container="mp4", codec="mpeg4"):
    with av.open(file := io.BytesIO(), "w", container) as output:
        stream = output.add_stream(codec, 10, width=pictures[0].shape[1], height=pictures[0].shape[0])
        for picture in pictures:
            output.mux(stream.encode(av.VideoFrame.from_ndarray(picture, "rgb24")))
        output.mux(stream.encode(None))
    return file.getvalue()


def edited(checkpoint, folder, edit, part="."):
    """A copy of a checkpoint, after `edit` has changed its tensors."""
    import safetensors.torch

    copy = shutil.copytree(checkpoint, folder / checkpoint.name)
    tensors = safetensors.torch.load_file(checkpoint / part / "model.safetensors")
    edit(tensors := {name: tensor.clone() for name, tensor in tensors.items()})
    safetensors.torch.save_file(tensors, copy / part / "model.safetensors", {"format": "pt"})
    return copy


def same_sound(a, b):
    """Within one step of 16 bits, and not silence."""
    a, b = pcm(a), pcm(b)
    return len(a) == len(b) and np.abs(a - b).max() <= 1 and a.std() > 300


def pcm(data):
    return np.frombuffer(data, "<i2").astype(int)


def collect(stream, after=lambda text, audio: None):
    """The text and the audio of a streamed chat. `after` sees them grow."""
    text, audio = "", b""
    for chunk in stream:
        delta = chunk.choices[0].delta
        text += delta.content or (delta.audio and delta.audio.transcript) or ""
        audio += base64.b64decode((delta.audio and delta.audio.data) or "")
        after(text, audio)
    return text, audio


class Gateway:
    def __init__(self, process, port, key="none"):
        self.process, self.port, self.key, self.url = process, port, key, f"http://127.0.0.1:{port}"
        self.client = OpenAI(base_url=f"{self.url}/v1", api_key=key, max_retries=0, timeout=300)

    def request(self, path, body=None, headers=None):
        """The status and the JSON, for what the SDK will not send."""
        data = body if body is None or isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"Content-Type": "application/json", "Authorization": f"Bearer {self.key}"} | (headers or {})
        try:
            with urllib.request.urlopen(urllib.request.Request(self.url + path, data, headers), timeout=60) as response:
                return response.status, json.load(response)
        except urllib.error.HTTPError as error:
            with error:
                return error.code, json.load(error)

    def answers(self, path="/health"):
        assert self.process.poll() is None, "the server has exited"
        try:
            return self.request(path)[0] == 200
        except OSError:
            return False

    def workers(self, stage=None):
        return [w for w in self.request("/v1/mesh")[1].get("workers", ()) if stage is None or stage in w["stages"]]

    def signal_active(self, stage, number=signal.SIGKILL):
        (pid,) = until(lambda: [worker["pid"] for worker in self.workers(stage) if worker["active"]])
        assert psutil.Process() in psutil.Process(pid).parents()
        os.kill(pid, number)
        return pid

    def metric(self, name, **labels):
        """The sum of the series that have these labels."""
        request = urllib.request.Request(f"{self.url}/metrics", headers={"Authorization": f"Bearer {self.key}"})
        with urllib.request.urlopen(request, timeout=60) as response:
            samples = [
                one for family in text_string_to_metric_families(response.read().decode()) for one in family.samples
            ]
        return sum(
            one.value for one in samples if one.name == f"stagemesh_{name}" and labels.items() <= one.labels.items()
        )

    def idle(self):
        """No job, slot, cache page or shared memory is in use."""
        status, mesh = self.request("/v1/mesh")
        return (
            status == 200
            and not any(w["free_slots"] != w["slots"] or w["cache_pages"] or w["pool_bytes"] for w in mesh["workers"])
            and not any(sum(queue.values()) for queue in mesh["queues"].values())
        )


def thorough(*values):
    return pytest.param(*values, marks=pytest.mark.thorough)


def _forked_main(arguments, env, folder):
    from stagemesh.cli import main

    os.environ.update(env)
    os.chdir(folder)
    sys.argv[1:] = arguments
    main()


class Forked:
    """A `stagemesh` process that is forked from one with its libraries imported, which saves each seven seconds."""

    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(
        [
            "harness",
            "diffusers.loaders.lora_pipeline",
            "stagemesh_diffusion.whole",
            "stagemesh_llm.native.engine",
            "stagemesh_llm.qwen.thinker",
            "stagemesh_codec.token2wav",
            "stagemesh.cli",
            "stagemesh.runtime.worker",
        ]
    )

    def __init__(self, arguments, env, folder):
        self._process = self.context.Process(target=_forked_main, args=(arguments, env, folder))
        self._process.start()
        self.pid, self.kill = self._process.pid, self._process.kill

    def poll(self):
        return self._process.exitcode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if self.poll() is None:
            raise subprocess.TimeoutExpired("stagemesh", timeout)


class Cluster:
    """Owns every process that it starts."""

    def __init__(self, folder, command=STAGEMESH, **settings):
        self.folder, self.command, self.processes = Path(folder), command, []
        self.env = os.environ | {"STAGEMESH_DATA_DIR": str(self.folder / "data")} | self._env(settings)

    @staticmethod
    def _env(settings):
        return {key if key.isupper() else f"STAGEMESH_{key.upper()}": str(value) for key, value in settings.items()}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        for process in reversed(self.processes):
            process.send_signal(signal.SIGCONT)
            process.send_signal(signal.SIGINT)
        for process in self.processes:
            try:
                process.wait(10)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()

    def spawn(self, command, **settings):
        self.processes.append(subprocess.Popen(command, env=self.env | self._env(settings), cwd=self.folder))
        return self.processes[-1]

    def run(self, *arguments, **settings):
        env = self.env | self._env(settings)
        return subprocess.run([*self.command, *arguments], env=env, cwd=self.folder, capture_output=True, text=True)

    def broker(self, edit=None):
        """The same one each time. `edit` changes its configuration."""
        if "STAGEMESH_NATS_URL" not in self.env:
            self._broker, self.env["STAGEMESH_NATS_URL"] = broker.configure(broker.claim(self.folder / "broker"))
        if edit:
            edit(config := json.loads((file := Path(self._broker[-1])).read_text()))
            file.write_text(json.dumps(config))
        return self.spawn(self._broker)

    def broker_nodes(self):
        """Starts a cluster of three."""
        routes, nodes, urls = [f"127.0.0.1:{broker.free_port()}" for _ in range(3)], [], []
        for i, route in enumerate(routes):
            command, url = broker.configure(broker.claim(self.folder / f"node{i}"))
            config = json.loads((file := Path(command[-1])).read_text()) | {"server_name": f"n{i}"}
            cluster = {"name": "test", "listen": route, "routes": [f"nats://{one}" for one in routes if one != route]}
            file.write_text(json.dumps(config | {"cluster": cluster, "authorization": {"token": "shared"}}))
            nodes.append(self.spawn(command))
            urls.append("nats://shared@" + url.partition("@")[2])
        self.env["STAGEMESH_NATS_URL"] = ",".join(urls)
        return nodes

    def gateway(self, prefix=(), port=None, **settings):
        port = port or broker.free_port()
        gateway = Gateway(self.spawn([*prefix, *self.command, "gateway"], port=port, **settings), port)
        until(lambda: gateway.answers("/ready"))
        return gateway

    def worker(self, target, stages, *arguments, prefix=(), **settings):
        return self.spawn([*prefix, *self.command, "worker", target, "--stage", stages, *arguments], **settings)

    def forked(self, target, *arguments, stages=None, **settings):
        arguments = ["worker", str(target), *(["--stage", stages] if stages else []), *arguments]
        self.processes.append(Forked(arguments, self.env | self._env(settings), self.folder))
        return self.processes[-1]

    def painter(self, gateway, target, *arguments, **settings):
        """A forked worker, once the gateway has heard of it."""
        worker = self.forked(target, *arguments, **settings)
        until(lambda: worker.poll() is not None or any(one["pid"] == worker.pid for one in gateway.workers()))
        assert worker.poll() is None, "the worker has exited"
        return worker

    def serve(self, *arguments, key="none", **settings):
        port = broker.free_port()
        gateway = Gateway(self.spawn([*self.command, "serve", *arguments, "--port", str(port)], **settings), port, key)
        until(gateway.answers, 500)
        return gateway
