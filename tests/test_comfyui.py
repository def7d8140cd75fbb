"""The nodes against a mesh, with ComfyUI's tensor layouts.

Its few imports are stood in for. With COMFYUI naming a folder that has ComfyUI and its `.venv`, the example workflow
also runs in ComfyUI itself.
"""

import asyncio
import importlib
import json
import os
import shutil
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import httpx
import numpy as np
import pytest
import torch

from harness import ROOT, until
from painting import frames, photo, pixels, same_picture, upload
from stagemesh.local import broker

pytestmark = pytest.mark.slow
WORKFLOW = json.loads((ROOT / "comfyui/example_workflows/harbour.json").read_text())


class Interrupted(Exception):
    pass


@pytest.fixture
def comfy(monkeypatch, showroom):
    stop, progress = threading.Event(), []

    def check():
        if stop.is_set():
            raise Interrupted

    for name, members in {
        "comfy": {},
        "comfy.model_management": {"throw_exception_if_processing_interrupted": check},
        "comfy.utils": {"ProgressBar": lambda total: SimpleNamespace(update_absolute=progress.append)},
        "comfy_api.input_impl": {"VideoFromFile": lambda file: file},
        "comfy_api.util": {"VideoContainer": SimpleNamespace(MP4="mp4")},
        "comfy_execution.graph_utils": {"ExecutionBlocker": str},
    }.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(**members))
    for name in [name for name in sys.modules if name.startswith("comfyui")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.syspath_prepend(ROOT)
    monkeypatch.setenv("STAGEMESH_URL", showroom.keyed.url)
    monkeypatch.setenv("STAGEMESH_API_KEY", "sesame")
    classes = importlib.import_module("comfyui").NODE_CLASS_MAPPINGS

    def run(name, **given):
        node = classes[f"Stagemesh{name}"]
        widgets = {key: spec[1]["default"] for key, spec in node.INPUT_TYPES()["required"].items() if spec[1:]}
        return asyncio.run(getattr(node(), node.FUNCTION)(**widgets | given))

    return SimpleNamespace(run=run, stop=stop, progress=progress, classes=classes)


def levels(image):
    return (image * 255).round().int().numpy()


def test_images_and_masks(comfy, showroom):
    (images,) = comfy.run("Image", prompt="a cup", width=64, height=32, n=2, seed=3)
    assert (images.shape, images.dtype) == ((2, 32, 64, 3), torch.float32) and 0 <= images.min() < images.max() <= 1
    common = {"model": "z-image", "prompt": "a cup", "extra_body": {"seed": 4}}
    assert same_picture(
        levels(images[1]), pixels(showroom.client.images.generate(size="64x32", **common).data[0].b64_json)
    )

    source = torch.from_numpy(np.array(photo(64, 32)))[None] / 255
    mask, see_through = torch.zeros(1, 32, 64), photo(64, 32).convert("RGBA")
    mask[:, :, :32] = 1
    see_through.paste((0, 0, 0, 0), (0, 0, 32, 32))
    for given, sent in ((mask, {"mask": upload(see_through)}), (torch.zeros(1, 64, 64), {})):
        (edited,) = comfy.run("Edit", prompt="a cup", image=source.repeat(2, 1, 1, 1), mask=given, seed=4)
        expected = showroom.client.images.edit(image=upload(photo(64, 32)), **sent, **common).data[0].b64_json
        assert edited.shape == (2, 32, 64, 3) and same_picture(levels(edited[1]), pixels(expected))


def test_sound_chat_and_video(comfy):
    (audio,) = comfy.run("Speech", input="Good morning.", model="demo", voice="alloy")
    waveform = audio["waveform"]
    assert (waveform.shape[:2], waveform.dtype, audio["sample_rate"]) == ((1, 1), torch.float32, 24000)
    assert 0.05 < waveform.abs().max() <= 1
    stereo = {"waveform": torch.zeros(2, 2, 22050), "sample_rate": 44100}
    text, _ = comfy.run("Chat", model="mirror", prompt="a", system="s", image=torch.rand(1, 32, 48, 4), audio=stereo)
    assert text == "system:s | user:<48px><0.5s><0.5s>a"
    (file,) = comfy.run("Video", prompt="waves", num_frames=5, num_inference_steps=2, image=torch.rand(1, 64, 64, 3))
    assert frames(file.getvalue()).shape == (5, 64, 64, 3) and comfy.progress[-1] == 100
    video = SimpleNamespace(save_to=lambda path, format: path.write(file.getvalue()))
    text, audio = comfy.run("Chat", model="talking", voice="low", max_tokens=3, video=video)
    assert len(text.split()) == 3 and audio["waveform"].shape == (1, 1, 720)


def test_cancelling_errors_and_the_key(comfy, showroom):
    for given, message in [
        ({}, "Set `model` to one of: demo"),
        ({"model": "mirror", "extra": '{"temprature": 1}'}, "Did you mean `temperature`"),
        ({"model": "mirror", "extra": "[1]"}, "JSON object"),
        ({"model": "mirror", "url": f"localhost:{showroom.keyed.port}"}, "leave `url` empty"),
    ]:
        with pytest.raises((RuntimeError, ValueError), match=message):
            comfy.run("Chat", prompt="a", **given)
    threading.Timer(0.5, comfy.stop.set).start()
    with pytest.raises(Interrupted):
        comfy.run("Chat", model="talking", prompt="a", max_tokens=10**6)
    until(showroom.idle, 20)


def test_the_example_workflow_fits_the_nodes(comfy):
    nodes = {node["id"]: node for node in WORKFLOW["nodes"]}
    assert {node["type"] for node in nodes.values()} >= comfy.classes.keys()
    for node in nodes.values():
        if own := comfy.classes.get(node["type"]):
            specs = own.INPUT_TYPES()["required"] | own.INPUT_TYPES()["optional"]
            assert len(node["widgets_values"]) == 1 + sum(len(spec) > 1 for spec in specs.values())  # the seed has two
            assert all(specs[one["name"]][0] == one["type"] for one in node["inputs"])
            assert tuple(one["type"] for one in node["outputs"]) == own.RETURN_TYPES
    for _, source, slot, target, place, kind in WORKFLOW["links"]:
        assert nodes[source]["outputs"][slot]["type"] == nodes[target]["inputs"][place]["type"] == kind


@pytest.mark.skipif("COMFYUI" not in os.environ, reason="it needs a copy of ComfyUI")
def test_the_example_workflow_runs_in_comfyui(showroom, cluster):
    from playwright.sync_api import sync_playwright

    from test_playground import QUIET

    home, port = Path(os.environ["COMFYUI"]), broker.free_port()
    (cluster.folder / "custom_nodes").mkdir()
    (cluster.folder / "custom_nodes/stagemesh").symlink_to(ROOT / "comfyui")
    arguments = ["--cpu", "--port", str(port), "--base-directory", cluster.folder, "--disable-api-nodes"]
    cluster.spawn([home / ".venv/bin/python", home / "main.py", *arguments], url=showroom.url)

    def get(route):
        try:
            return httpx.get(f"http://127.0.0.1:{port}/{route}").json()
        except httpx.TransportError:
            return None

    assert until(lambda: get("workflow_templates"))["stagemesh"] == ["harbour"]
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=QUIET).new_page()
        page.route(lambda url: "127.0.0.1" not in url, lambda route: route.abort())
        page.goto(f"http://127.0.0.1:{port}")
        page.wait_for_function("window.app?.graph?._nodes && !!LiteGraph.registered_node_types.StagemeshChat")
        page.wait_for_timeout(3000)
        prompt = page.evaluate(
            "async (w) => (await app.loadGraphData(w), (await app.graphToPrompt()).output)", WORKFLOW
        )
    for node in ("1", "5"):  # several served models could do these
        prompt[node]["inputs"]["model"] = "demo"
    httpx.post(f"http://127.0.0.1:{port}/prompt", json={"prompt": prompt}).raise_for_status()
    (result,) = until(lambda: get("history"), 300).values()
    assert result["status"]["status_str"] == "success", result["status"]
    assert {file.suffix for file in (cluster.folder / "output").rglob("*.*")} == {".png", ".flac", ".mp4"}
