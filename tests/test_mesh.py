"""Graphs, replicas and failures, on stages whose output is known."""

import signal
import zlib
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from stagemesh_test_plugin.toys import blob, words

from harness import collect, toy, until, user, write_pipeline
from stagemesh.bus.streams import JOBS
from toy_mesh import chain, jetstream, speak_through, start


@pytest.fixture
def gateway(cluster):
    cluster.env["STAGEMESH_ACK_WAIT"] = "1"
    cluster.nats = cluster.broker()
    return cluster.gateway()


@pytest.mark.parametrize(
    ("groups", "victim"),
    [
        (["words", "upper", "tone"], "words"),
        (["words", "upper", "tone"], "tone"),
        (["words,upper,tone"], "upper"),
        (["words", "upper,tone"], "tone"),
    ],
)
def test_another_replica_finishes_for_a_killed_one(cluster, gateway, groups, victim):
    start(cluster, gateway, chain(cluster), *groups, *(group for group in groups if victim in group))
    speak_through(gateway, lambda: gateway.signal_active(victim))
    until(gateway.idle)


def test_stages_in_one_process_need_no_job_of_their_own(cluster, gateway):
    start(cluster, gateway, chain(cluster), "words,upper,tone")
    seen = []
    speak_through(gateway, lambda: seen.append(gateway.request("/v1/mesh")[1]["queues"]), count=300)
    assert {name: queue["held"] for name, queue in seen[0].items()} == {
        "chain/words": 1,
        "chain/upper": 0,
        "chain/tone": 0,
    }


def test_a_frozen_worker_that_wakes_cannot_disturb_the_stream(cluster, gateway):
    workers = start(cluster, gateway, chain(cluster), "words", "words", "upper,tone")

    def freeze():
        pid = gateway.signal_active("words", signal.SIGSTOP)
        until(lambda: any(worker["active"] for worker in gateway.workers("words")))
        next(worker for worker in workers if worker.pid == pid).send_signal(signal.SIGCONT)

    speak_through(gateway, freeze, count=400)
    until(gateway.idle)
    assert len(gateway.workers()) == 3


def test_sigterm_drains(cluster, gateway):
    (worker,) = start(cluster, gateway, chain(cluster), "words,upper,tone")
    speak_through(gateway, worker.terminate)
    assert worker.wait(30) == 0
    assert not gateway.answers("/health") and gateway.answers("/ready")


def test_a_stream_outlives_the_broker(cluster, gateway):
    start(cluster, gateway, chain(cluster), "words", "upper", "tone")

    def restart():
        cluster.nats.kill()
        cluster.nats.wait()
        cluster.broker()

    speak_through(gateway, restart)
    speak_through(gateway, lambda: None, count=5)
    start(cluster, gateway, write_pipeline(cluster.folder, "later", words=toy("words", output="text")), "words")
    until(lambda: len(gateway.client.models.list().data) == 2)


def test_fan_out_and_join(cluster, gateway):
    stages = {
        "join": toy("upper", ["slow", "fast"], "text"),
        "slow": toy("upper", ["words"], delay=0.02),
        "fast": toy("words", ["words", "input"]),
        "words": toy("words"),
    }
    start(cluster, gateway, write_pipeline(cluster.folder, "dag", **stages), "words,slow", "fast,join")
    first = "".join(words("hi", 1, 8))
    reply = gateway.client.chat.completions.create(model="dag", messages=user("hi"), seed=1)
    assert reply.choices[0].message.content == (first + "".join(words(first + "hi", 1, 8))).upper()


def blob_pipeline(cluster):
    return write_pipeline(cluster.folder, "blobs", send=toy("blobs"), digest=toy("digest", ["send"], "text"))


def digests(gateway, sizes):
    stream = gateway.client.chat.completions.create(
        model="blobs", messages=user(" ".join(map(str, sizes))), seed=0, stream=True
    )
    assert collect(stream)[0].split() == [str(zlib.crc32(blob(0, i, size))) for i, size in enumerate(sizes)]


@pytest.mark.parametrize("where", ["same host", "other host", "full pool"])
def test_tensors_of_any_size_cross(cluster, gateway, elsewhere, where):
    file = blob_pipeline(cluster)
    start(
        cluster,
        gateway,
        file,
        "send",
        prefix=elsewhere * (where == "other host"),
        shm_mb=2 if where == "full pool" else 256,
    )
    start(cluster, gateway, file, "digest")
    digests(gateway, [0, 4096, 262_000, 262_145, 1 << 20, 20 << 20, 7] + [250_000] * 12)
    until(gateway.idle)


def test_what_died_with_a_finished_producer_is_sent_again(cluster, gateway):
    file = blob_pipeline(cluster)
    producer, consumer = start(cluster, gateway, file, "send", "digest")
    consumer.terminate()
    consumer.wait()
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(digests, gateway, [1 << 20, 10, 2 << 20])
        queues = lambda: gateway.request("/v1/mesh")[1]["queues"]  # noqa: E731
        until(lambda: queues()["blobs/digest"]["waiting"] and not gateway.workers("send")[0]["active"])
        assert queues()["blobs/send"]["held"] == 1
        producer.kill()
        producer.wait()
        start(cluster, gateway, file, "digest")
        until(lambda: gateway.workers("digest")[0]["active"])
        cluster.worker(file, "send")
        reply.result()
    until(gateway.idle)


def test_a_request_ends_when_its_stage_or_its_time_is_gone(cluster, gateway):
    (worker,) = start(cluster, gateway, chain(cluster), "words,upper,tone")
    request = {"model": "chain", "messages": user("hi"), "max_tokens": 10**6}
    with pytest.raises(openai.InternalServerError, match="deadline") as caught:
        cluster.gateway(request_timeout=0.5).client.chat.completions.create(**request)
    assert caught.value.status_code == 504
    until(gateway.idle)
    worker.terminate()
    worker.wait()
    with pytest.raises(openai.InternalServerError, match="no replica") as caught:
        cluster.gateway(replica_timeout=0.5).client.chat.completions.create(**request)
    assert caught.value.status_code == 503


def test_a_full_queue_refuses_new_requests_and_loses_none(cluster, gateway):
    def limit_queue(jobs):
        config = jetstream(cluster, lambda js: js.stream_info(JOBS)).config
        jetstream(cluster, lambda js: js.update_stream(config.evolve(max_msgs=jobs)))

    start(cluster, gateway, chain(cluster), "words", "upper", "tone")
    limit_queue(1)
    with ThreadPoolExecutor() as pool:
        accepted = pool.submit(speak_through, gateway, lambda: None, 20)  # its later stages find the queue full
        until(lambda: gateway.request("/v1/mesh")[1]["queues"]["chain/words"]["held"])
        with pytest.raises(openai.RateLimitError) as caught:
            gateway.client.chat.completions.create(model="chain", messages=user("hi"))
        assert caught.value.response.headers["retry-after"] == "1"
        limit_queue(100)
        accepted.result()


def test_a_new_version_takes_over_once_all_its_stages_are_up(cluster, gateway):
    def answer():
        return (
            gateway.client.chat.completions.create(model="m", messages=user("hi"), max_tokens=1)
            .choices[0]
            .message.content[0]
        )

    start(cluster, gateway, write_pipeline(cluster.folder, "m", words=toy("words", output="text")), "words")
    file = write_pipeline(cluster.folder, "m", words=toy("words"), upper=toy("upper", ["words"], "text"))
    start(cluster, gateway, file, "words")
    assert [answer() for _ in range(4)] == ["w"] * 4
    start(cluster, gateway, file, "upper")
    assert [answer() for _ in range(4)] == ["W"] * 4
