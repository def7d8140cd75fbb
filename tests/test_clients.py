"""Other projects' clients, unchanged, against a mesh with an API key. Their scripts are in tests/clients."""

import json
import os
import subprocess

import pytest
from stagemesh_test_plugin.toys import words

from harness import ROOT
from painting import pixels, same_picture

pytestmark = pytest.mark.slow
CLIENTS, SAID = ROOT / ".clients", "".join(words("hi", 3, 8))


def run(showroom, script):
    program = "node" if script.endswith("js") else CLIENTS / "bin/python"
    env = {"OPENAI_BASE_URL": f"{showroom.keyed.url}/v1", "OPENAI_API_KEY": "sesame"}
    env |= {"NODE_PATH": str(CLIENTS / "node_modules"), "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    command = [program, ROOT / "tests/clients" / script]
    result = subprocess.run(command, env=os.environ | env, capture_output=True, text=True, timeout=300)
    assert not result.returncode, result.stderr[-3000:]
    return json.loads(result.stdout.splitlines()[-1])


def test_openais_node_sdk(showroom):
    got = run(showroom, "node.cjs")
    drawn = showroom.client.images.generate(model="z-image", prompt="a cup", extra_body={"seed": 1}).data[0].b64_json
    assert "morning" in got.pop("heard") and same_picture(pixels(got.pop("image")), pixels(drawn))
    assert got == {"text": SAID, "bytes": 8 * 480, "edited": "64x64", "video": "ftyp", "realtime": "system:hello"}


def test_litellm(showroom):
    got = run(showroom, "with_litellm.py")
    assert got["text"] == got["streamed"] == SAID and "morning" in got["heard"].lower()
    assert pixels(got["image"]).shape == (32, 64, 3)


def test_livekit(showroom):
    got = run(showroom, "with_livekit.py")
    assert "France" in got["heard"] and got["answer"] and got["seconds"] > 0.5 and not got["errors"]
