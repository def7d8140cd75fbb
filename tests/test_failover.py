"""Requests that kill or hang workers, restarts, and the death of a gateway."""

import signal
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import pytest
from stagemesh_test_plugin.toys import DEADLY_SEED, blob, words

from harness import collect, toy, until, user, write_pipeline
from toy_mesh import chain, endless, jetstream, say, speak_through, start

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("prompt", "seed", "process"),
    [
        ("exit", 0, None),
        ("exit later", 0, "one"),
        ("hi", DEADLY_SEED, "one"),
        ("hang", 0, None),
        ("hang the interpreter", 0, None),
    ],
)
def test_a_request_that_kills_workers_is_stopped_and_its_batch_finishes(cluster, capfd, prompt, seed, process):
    stages = {
        "words": toy("words", delay=0.002, process=process),
        "upper": toy("upper", ["words"], "text", process=process),
    }
    mesh = cluster.serve(write_pipeline(cluster.folder, "chain", **stages), ack_wait=0.7, stuck_timeout=1)
    with ThreadPoolExecutor(4) as pool:
        innocent = [pool.submit(say, mesh, f"p{i}", 500) for i in range(4)]
        until(lambda: mesh.workers("words")[0]["active"] == 4)
        with pytest.raises(openai.UnprocessableEntityError, match="kills or hangs the workers") as caught:
            mesh.client.chat.completions.create(model="chain", messages=user(prompt), seed=seed)
        for reply in innocent:
            reply.result()
    assert caught.value.code == "request_kills_workers"
    until(mesh.idle)
    log = capfd.readouterr().err
    assert 3 <= log.count("exited with status") <= 5
    assert ("toys.py" in log) == prompt.startswith("hang")  # the watchdog says where


@pytest.fixture
def gateway(cluster):
    cluster.env["STAGEMESH_ACK_WAIT"] = "0.7"
    cluster.nats = cluster.broker()
    return cluster.gateway()


def test_a_request_that_gets_further_each_time_is_not_blamed(cluster, gateway):
    file = write_pipeline(cluster.folder, "chain", words=toy("words", output="text", delay=0.01))
    workers = start(cluster, gateway, file, "words")
    text, stream = "", endless(gateway, max_tokens=250, seed=3)
    for _ in range(5):
        text += collect(next(stream) for _ in range(10))[0]
        workers[-1].kill()
        workers.append(cluster.worker(file, "words"))
    assert text + collect(stream)[0] == "".join(words("hi", 3, 250))


@pytest.mark.parametrize("damaged", [False, True])
def test_a_long_job_goes_on_from_its_last_save(cluster, gateway, damaged):
    def saved():
        return jetstream(cluster, lambda js: js.stream_info("KV_sm-saves", ">")).state.subjects or {}

    file = write_pipeline(cluster.folder, "m", grind=toy("grind", output="text", delay=0.04))
    (worker,) = start(cluster, gateway, file, "grind")
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(gateway.client.chat.completions.create, model="m", messages=user("hi"), seed=1)
        until(lambda: any(key.endswith("index") for key in saved()))
        worker.kill()
        for piece in [key for key in saved() if damaged and key.endswith(".0")]:
            jetstream(cluster, lambda js, piece=piece: js.publish(piece, b"other"))
        cluster.worker(file, "grind")
        first, result = map(int, reply.result().choices[0].message.content.split())
    assert (first == 0) == damaged and result == zlib.crc32(blob(1, 0, 1_500_000) + np.uint8(100))
    until(lambda: gateway.idle() and not saved())


def test_a_slow_model_is_not_taken_for_a_stuck_one(cluster, gateway):
    """`upper` waits for its input for longer than the limit, and each worker's whole job takes longer too."""
    stages = {
        "words": toy("words", delay=0.3),
        "both": toy("words", ["words"]),
        "upper": toy("upper", ["both"], "text"),
    }
    file = write_pipeline(cluster.folder, "m", **stages)
    workers = start(cluster, gateway, file, "words", "both,upper", stuck_timeout=1)
    assert gateway.client.chat.completions.create(model="m", messages=user("hi"), max_tokens=1).choices
    assert [worker.poll() for worker in workers] == [None, None]


def test_a_rolling_restart_fails_nothing(cluster, gateway):
    """The stream outlasts each worker's drain, and so is handed on five times, which counts as no death."""
    file, groups = chain(cluster), ["words", "upper,tone"]
    old, other = start(cluster, gateway, file, *groups, drain_timeout=0.1), cluster.gateway()

    def restart():
        gateway.process.terminate()
        for i in (0, 1, 0, 0, 0):
            (new,) = start(cluster, other, file, groups[i], drain_timeout=0.1)
            old[i].terminate()
            assert old[i].wait(30) == 0
            old[i] = new
            say(other)

    speak_through(gateway, restart, count=700)
    gateway.process.wait(30)
    until(other.idle)


def test_a_dead_gateways_requests_are_cancelled_running_or_queued(cluster, gateway):
    stages = {"words": toy("words", delay=0.01, slots=3), "upper": toy("upper", ["words"], "text")}
    start(cluster, gateway, write_pipeline(cluster.folder, "chain", **stages), "words", "upper")
    other = cluster.gateway()
    with ThreadPoolExecutor(8) as pool, endless(other) as kept, endless(gateway), endless(gateway):
        large = {"messages": user("x" * 10**6)}  # its input dies with the gateway
        for fields in {}, large, {}, large:
            pool.submit(endless, gateway, **fields)
        until(lambda: other.request("/v1/mesh")[1]["queues"]["chain/words"]["waiting"] == 4)
        gateway.process.kill()
        until(lambda: all(one == {"waiting": 0, "held": 1} for one in other.request("/v1/mesh")[1]["queues"].values()))
        assert len(collect(next(kept) for _ in range(20))[0].split()) >= 19
    until(other.idle)


def test_a_frozen_gateway_is_not_taken_for_dead(cluster, gateway):
    start(cluster, gateway, chain(cluster), "words", "upper,tone")

    def freeze():
        gateway.process.send_signal(signal.SIGSTOP)
        time.sleep(9)
        gateway.process.send_signal(signal.SIGCONT)

    speak_through(gateway, freeze, count=1000)
