import functools
import subprocess

import hypothesis
import pytest

from harness import Cluster, toy, until, write_pipeline
from stagemesh.dummy import write

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
hypothesis.settings.load_profile("seeded")


@pytest.fixture
def cluster(tmp_path):
    with Cluster(tmp_path) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("mesh")) as cluster:
        yield cluster


@pytest.fixture(scope="session")
def elsewhere():
    """A command prefix that gives a process shared memory of its own, as on another host."""
    prefix = ["unshare", "--user", "--map-root-user", "--ipc"]
    if subprocess.run(["sh", "-c", " ".join([*prefix, "true"])], capture_output=True).returncode:
        return ["env", "STAGEMESH_SHM_MB=0"]  # with no namespaces here, at least nobody can map what it sends
    return prefix


@pytest.fixture(scope="session")
def dummy(tmp_path_factory):
    """The folder of a tiny checkpoint, named after its variant or its family."""

    @functools.cache
    def make(family, variant=None):
        folder = tmp_path_factory.mktemp("dummy") / (
            variant if family == "qwen3-tts" and variant else "-".join(filter(None, [family, variant]))
        )
        write(family, folder, "tiny", variant, 0, True)
        return folder

    return make


@pytest.fixture(scope="session")
def showroom(tmp_path_factory, dummy):
    """One model of each kind. The gateway has two siblings: `keyed` wants an API key, and `omni` has that setting."""
    with Cluster(tmp_path_factory.mktemp("showroom")) as cluster:
        cluster.broker()
        gateway = cluster.gateway()
        for family in ("qwen3-tts", "qwen3-omni", "z-image", "wan2.2", "stable-audio"):
            cluster.forked(dummy(family))
        cluster.forked("demo")
        talking = {"words": toy("senses", output="text", delay=0.005), "tone": toy("tone", ["words"], "audio")}
        for name, stages in {"talking": talking, "mirror": {"mirror": toy("mirror", output="text")}}.items():
            cluster.forked(write_pipeline(cluster.folder, name, **stages))
        gateway.keyed, gateway.omni = cluster.gateway(api_key="sesame"), cluster.gateway(omni=1)
        gateway.keyed.key, gateway.cluster = "sesame", cluster
        for one in (gateway, gateway.keyed, gateway.omni):
            until(lambda one=one: len(one.request("/v1/models")[1]["data"]) == 8, 400)
        yield gateway


@pytest.fixture(scope="session")
def question(showroom):
    """Spoken, as 16-bit samples at 24 kHz."""
    words = "Can you tell me the capital of France?"
    return showroom.client.audio.speech.create(
        model="demo", voice="alloy", input=words, response_format="pcm", extra_body={"seed": 1}
    ).content


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A module's tests share a mesh, so they stay in one process. So do those on vLLM, which watch all of /dev/shm."""
    for item in items:
        group = "vllm" if item.path.name == "test_engines.py" or "vllm" in item.name else item.path.stem
        is_shown = "showroom" in item.fixturenames or item.name.endswith("[remote]")
        item.add_marker(pytest.mark.xdist_group("showroom" if is_shown else group))
