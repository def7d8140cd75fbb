"""`stagemesh serve`, `ps` and `scale`."""

import asyncio
import os
import signal
import socket
from pathlib import Path

import httpx
import nats
import psutil
import pytest
from stagemesh_test_plugin.toys import words

from harness import alive, collect, toy, until, user, write_pipeline
from stagemesh.local.broker import free_port


@pytest.fixture
def file(cluster):
    stages = {"words": toy("words", delay=0.01, process="one"), "upper": toy("upper", ["words"], "text", process="one")}
    return write_pipeline(cluster.folder, "m", **stages)


def segments_of(processes):
    rows = [line.split() for line in Path("/proc/sysvipc/shm").read_text().splitlines()[1:]]
    return [row for row in rows if int(row[4]) in {process.pid for process in processes}]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_nothing_is_left_behind(cluster, file, number):
    mesh = cluster.serve(file)
    mesh.client.chat.completions.create(model="m", messages=user("x" * 10**6))
    family = psutil.Process(mesh.process.pid).children(recursive=True)
    assert "nats-server" in [process.name() for process in family] and segments_of(family)
    # Other tests' files come and go there meanwhile, so it asks what these processes hold.
    held = [one.path for process in family for one in (*process.memory_maps(), *process.open_files())]
    assert not [path for path in held if path.startswith("/dev/shm")]
    mesh.process.send_signal(number)
    assert mesh.process.wait(60) == (-9 if number == signal.SIGKILL else 0)

    until(lambda: not any(map(alive, family)) and not segments_of(family), 30)


def test_a_killed_worker_is_restarted_and_finishes_the_request(cluster, file):
    mesh = cluster.serve(file)
    stream = mesh.client.chat.completions.create(model="m", messages=user("hi"), seed=1, max_tokens=150, stream=True)
    family = psutil.Process(mesh.process.pid).children()
    pid = mesh.signal_active("words")
    assert collect(stream)[0] == "".join(words("hi", 1, 150)).upper()
    assert [process.pid for process in family if not alive(process)][:1] == [pid]
    assert sum(not alive(process) for process in family) == 2  # with its watcher; nothing else restarts


def test_replicas_ps_and_scale(cluster, file):
    mesh = cluster.serve(file, "--replicas", "m/words=2")
    until(lambda: len(mesh.workers()) == 2)
    assert [line.split()[:2] for line in cluster.run("ps").stdout.splitlines()[1:3]] == [
        ["m/words", "2"],
        ["m/upper", "2"],
    ]
    for count in (0, 1):
        assert cluster.run("scale", f"upper={count}").returncode == 0
        until(lambda count=count: len(mesh.workers()) == count and mesh.answers() == bool(count))
    assert "'nope' is not a stage" in cluster.run("scale", "nope=1").stderr
    assert "its own --data-dir" in cluster.run("serve", file, "--port", str(free_port())).stderr


def test_several_gateways_share_one_port_and_outlive_each_other(cluster, file):
    mesh = cluster.serve(file, "--gateways", "2")

    def listening():
        found = psutil.net_connections("tcp")
        return [one.pid for one in found if one.status == "LISTEN" and one.laddr.port == mesh.port]

    def answer():
        return mesh.request("/v1/chat/completions", {"model": "m", "messages": user("hi"), "max_tokens": 1})[0]

    until(lambda: len(listening()) == 2 and all(mesh.answers() for _ in range(20)))
    assert {answer() for _ in range(30)} == {200}
    page = httpx.get(f"{mesh.url}/metrics").text
    assert len([line for line in page.splitlines() if "requests_total" in line and "/v1/chat" in line]) == 2
    os.kill(killed := listening()[0], signal.SIGKILL)
    until(lambda: killed not in listening())
    assert answer() == 200
    until(lambda: len(listening()) == 2)


def test_the_broker_is_private_and_forgets_the_last_runs_models(cluster, file):
    (cluster.folder / "data").mkdir(0o755)
    mesh = cluster.serve(file)
    family = psutil.Process(mesh.process.pid).children(recursive=True)
    assert {row[2][-3:] for row in segments_of(family)} == {"600"}
    token, address = (cluster.folder / "data/run/nats-url").read_text().removeprefix("nats://").split("@")
    assert {c.laddr.ip for p in family for c in p.net_connections() if c.status == "LISTEN"} == {"127.0.0.1"}
    assert not any(token in " ".join(process.cmdline()) for process in family)
    assert (cluster.folder / "data").stat().st_mode & 0o077 == 0
    with pytest.raises(nats.errors.Error, match="Authorization"):
        asyncio.run(nats.connect(f"nats://{address}", allow_reconnect=False))
    mesh.process.terminate()
    mesh.process.wait()
    other = cluster.serve(write_pipeline(cluster.folder, "other", words=toy("words", output="text")))
    assert [model.id for model in other.client.models.list()] == ["other"]


@pytest.mark.parametrize(
    ("arguments", "settings", "message"),
    [
        ([], {"PATH": "/nonexistent"}, "apt-get install nats-server"),
        (["--host", "192.0.2.1"], {}, "--api-key"),
        (["--replicas", "words=many"], {}, "STAGE=N"),
        (["--set", "words.colour=red"], {}, "unknown field `colour`"),
        (["nowhere"], {}, "not a preset"),
        ([], {"shm_mb": "lots"}, "shm_mb"),
    ],
)
def test_a_wrong_start_says_what_to_change(cluster, file, arguments, settings, message):
    if "PATH" in settings and os.geteuid():
        pytest.skip("for other users than root, /usr/sbin is searched too")
    result = cluster.run("serve", file, "--port", str(free_port()), *arguments, **settings)
    assert result.returncode == 1 and message in result.stderr and "Traceback" not in result.stderr


def test_a_taken_port_is_reported(cluster, file):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "choose another --port" in cluster.run("serve", file, "--port", str(taken.getsockname()[1])).stderr


def test_a_free_port_is_not_given_twice_and_can_be_listened_on():
    ports = [free_port() for _ in range(400)]
    assert len(set(ports)) == len(ports)
    socket.create_server(("127.0.0.1", ports[0])).close()
