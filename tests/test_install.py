"""What a user installs works outside the checkout."""

import base64
import shutil
import subprocess
import sys

import httpx
import pytest

from harness import ROOT, UV, Cluster, audio_part, user

pytestmark = pytest.mark.slow


def install(folder, requirement):
    subprocess.run([UV, "venv", "--quiet", "--python", sys.executable, folder / "venv"], check=True)
    command = [
        UV,
        "pip",
        "install",
        "--quiet",
        "--python",
        folder / "venv/bin/python",
        "--constraint",
        ROOT / "constraints.txt",
    ]
    subprocess.run([*command, requirement], check=True, cwd=folder)
    return [str(folder / "venv/bin/stagemesh")]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    subprocess.run([UV, "build", "--quiet", "--out-dir", folder, ROOT], check=True)  # by way of the sdist
    return next(folder.glob("*.whl"))


def test_an_install_answers_a_spoken_question(tmp_path, wheel):
    command = install(tmp_path, f"stagemesh[all] @ {wheel.as_uri()}")
    with Cluster(tmp_path, command) as cluster:
        client = cluster.serve("demo").client
        question = client.audio.speech.create(
            model="demo", voice="alloy", input="What is the capital of France?", extra_body={"seed": 1}
        ).content
        spoken = {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "wav"}}
        reply = client.chat.completions.create(
            model="demo", messages=user(audio_part(question, "mp3")), seed=0, **spoken
        )
        heard = client.audio.transcriptions.create(
            model="demo", file=base64.b64decode(reply.choices[0].message.audio.data)
        )
        assert "Paris" in reply.choices[0].message.audio.transcript and "Paris" in heard.text
    shutil.rmtree(tmp_path / "venv")


def test_the_base_install_runs_the_gateway_with_no_torch(tmp_path):
    with Cluster(tmp_path, install(tmp_path, f"stagemesh @ git+{ROOT.as_uri()}")) as cluster:
        (packages,) = tmp_path.glob("venv/lib/*/site-packages")
        assert not {"torch", "shared", "workers", "gateway", "tests"} & {path.name for path in packages.iterdir()}
        cluster.broker()
        assert (gateway := cluster.gateway()).client.models.list().data == []
        assert "export" in httpx.get(f"{gateway.url}/playground/api.js").text
        assert "with its extras" in cluster.run("worker", "demo", "--stage", "llm").stderr
        assert "with its extras" in cluster.run("doctor", "demo").stdout
        assert "vocoder" in cluster.run("export", "compose", "demo").stdout
