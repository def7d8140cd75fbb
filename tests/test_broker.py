"""The broker goes away, loses a node, loses its data, or fills up."""

import os
import shutil
import signal
import subprocess
import time
import zlib
from concurrent.futures import ThreadPoolExecutor

import httpx
import msgspec
import openai
import pytest
from stagemesh_test_plugin.toys import blob

from harness import collect, toy, until, user, write_pipeline
from stagemesh.bus.streams import JOBS, LOGS
from toy_mesh import chain, endless, jetstream, say, speak_through, start

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGSTOP])
def test_a_long_outage_is_not_taken_for_a_death(cluster, how):
    """It lasts longer than a gateway may be absent, and several times `ack_wait`."""
    broker, gateway = cluster.broker(), cluster.gateway()
    workers = start(cluster, gateway, chain(cluster), "words", "words", "upper,tone")
    with ThreadPoolExecutor() as pool:
        late = []

        def outage():
            broker.send_signal(how)
            late.append(pool.submit(say, gateway))
            time.sleep(8)
            cluster.broker() if how == signal.SIGKILL else broker.send_signal(signal.SIGCONT)

        speak_through(gateway, outage, count=1100)
        late[0].result()
    until(gateway.idle)
    assert not any(worker.poll() for worker in workers)


def test_jobs_that_a_killed_broker_half_acked_are_cleared_away(cluster):
    broker, gateway = cluster.broker(), cluster.gateway()
    start(cluster, gateway, chain(cluster), "words", "upper")
    start(cluster, gateway, chain(cluster), "tone")
    with ThreadPoolExecutor(6) as pool:
        for _ in range(3):
            replies = [pool.submit(say, gateway, f"p{i}", 1) for i in range(40)]
            replies[20].result()
            broker.kill()
            broker.wait()
            broker = cluster.broker()
            for reply in replies:
                reply.result()
    until(lambda: gateway.idle() and not jetstream(cluster, lambda js: js.stream_info(JOBS)).state.messages)


def test_a_cluster_loses_each_node_in_turn(cluster):
    nodes, gateway = cluster.broker_nodes(), cluster.gateway()
    start(cluster, gateway, chain(cluster), "words", "upper", "tone")
    voice = {"name": "mine", "consent": "c", "speaker_embedding": "[1, 2]"}
    httpx.post(f"{gateway.url}/v1/audio/voices", data=voice, timeout=60).raise_for_status()

    def whole():
        streams = jetstream(cluster, lambda js: js.streams_info())
        return all([peer.current for peer in info.cluster.replicas or ()] == [True, True] for info in streams)

    for node in nodes:
        until(whole)
        with ThreadPoolExecutor() as pool:
            others = [pool.submit(say, gateway, f"p{i}", 60) for i in range(3)]
            speak_through(gateway, node.kill)
            for other in others:
                other.result()
        speak_through(gateway, lambda: None, count=5)
        assert "mine" in gateway.request("/v1/audio/voices")[1]["voices"]
        cluster.spawn(node.args)
    until(gateway.idle)


def test_a_broker_that_comes_back_empty_gives_one_error_and_serves_again(cluster):
    broker, gateway = cluster.broker(), cluster.gateway()
    file = write_pipeline(cluster.folder, "chain", words=toy("words", output="text", delay=0.01, slots=1))
    start(cluster, gateway, file, "words")
    with ThreadPoolExecutor() as pool, endless(gateway) as running:
        queued = pool.submit(say, gateway)
        until(lambda: gateway.request("/v1/mesh")[1]["queues"]["chain/words"]["waiting"])
        broker.kill()
        broker.wait()
        shutil.rmtree(cluster.folder / "broker/store/jetstream")
        cluster.broker()
        for wait in lambda: collect(running), queued.result:
            with pytest.raises(openai.APIError, match="The broker has lost"):
                wait()
    say(cluster.gateway())
    until(gateway.idle)


def test_a_queued_request_whose_input_is_pushed_out_gets_an_error(cluster):
    cluster.broker()
    gateway, file = cluster.gateway(), write_pipeline(cluster.folder, "chain", words=toy("words", output="text"))
    start(cluster, gateway, file, "words")[0].terminate()
    until(lambda: not gateway.workers())
    with ThreadPoolExecutor() as pool:
        queued = pool.submit(say, gateway)
        until(lambda: jetstream(cluster, lambda js: js.stream_info(LOGS)).state.messages)
        jetstream(cluster, lambda js: js.purge_stream(LOGS))
        cluster.worker(file, "words")
        with pytest.raises(openai.InternalServerError, match="STAGEMESH_LOG_MB"):
            queued.result()
    until(gateway.idle)


def test_a_full_store_refuses_new_work_and_loses_none(cluster):
    cluster.broker(lambda config: config["jetstream"].update(max_file_store=40 << 20))
    cluster.env["STAGEMESH_LOG_MB"] = "8"
    gateway = cluster.gateway()
    start(cluster, gateway, chain(cluster), "words", "upper,tone")

    async def fill(js):
        await js.add_stream(name="filler")
        with pytest.raises(Exception, match="insufficient resources"):
            while True:
                await js.publish("filler", bytes(1 << 19))
                await js.publish("filler", b"")

    def squeeze():
        jetstream(cluster, fill)
        with pytest.raises(openai.InternalServerError, match="store is full") as caught:
            say(gateway)
        assert caught.value.status_code == 507
        voice = {"name": "mine", "consent": "c", "speaker_embedding": "[1]"}
        assert httpx.post(f"{gateway.url}/v1/audio/voices", data=voice).status_code == 507
        jetstream(cluster, lambda js: js.delete_stream("filler"))

    speak_through(gateway, squeeze, count=300)
    say(gateway)
    until(gateway.idle)


def test_with_no_shared_memory_at_all_tensors_take_the_slow_path(cluster):
    no_room = "mount -t tmpfs -o size=4k none /dev/shm && head -c 4096 /dev/zero >/dev/shm/x"
    script = f'{no_room} && echo 0 >/proc/sys/kernel/shmall && exec "$@"'
    prefix = [
        "unshare",
        *["--user", "--map-root-user"] * bool(os.geteuid()),
        "--ipc",
        "--mount",
        "sh",
        "-c",
        script,
        "sh",
    ]
    if subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("this machine gives no namespaces")
    cluster.broker()
    gateway, sizes = cluster.gateway(prefix), [3 << 20, 5]
    file = write_pipeline(cluster.folder, "blobs", send=toy("blobs"), digest=toy("digest", ["send"], "text"))
    start(cluster, gateway, file, "send", "digest", prefix=prefix)
    reply = gateway.client.chat.completions.create(model="blobs", messages=user("3145728 5" + " " * 10**6), seed=0)
    assert reply.choices[0].message.content.split() == [str(zlib.crc32(blob(0, *one))) for one in enumerate(sizes)]
    until(gateway.idle)


def test_records_of_a_later_format_are_passed_over(cluster):
    cluster.broker()
    gateway = cluster.gateway()

    async def plant(js):
        await (await js.key_value("sm-models")).put("f.s", msgspec.msgpack.encode({"format": 2, "node": 7}))
        subject = (await js.consumers_info("SM_JOBS"))[0].config.filter_subject
        await js.publish(subject, msgspec.msgpack.encode({"format": 2}))

    start(cluster, gateway, chain(cluster), "words,upper,tone")
    jetstream(cluster, plant)
    say(cluster.gateway())
    until(gateway.idle)
