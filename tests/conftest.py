import functools
import subprocess

import hypothesis
import pytest

from harness import Cluster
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


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """A module's tests share a mesh, so they stay in one process. So do those on vLLM, which watch all of /dev/shm."""
    for item in items:
        group = "vllm" if item.path.name == "test_engines.py" or "vllm" in item.name else item.path.stem
        item.add_marker(pytest.mark.xdist_group(group))
