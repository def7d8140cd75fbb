"""Replicas that follow the load, and stages that sleep."""

import math
import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import toy, until, write_pipeline
from stagemesh.load import RISE, STATES, Follower, Replica, StageLoad
from toy_mesh import chain, endless, say, speak_through, start

TICK = 0.5


@given(st.integers(0, 3), st.integers(1, 5), st.sampled_from([1, 2, 10]), st.lists(st.floats(0, 9), max_size=60))
def test_the_count_stays_in_range_rises_with_a_lasting_load_and_falls_only_after_a_lull(least, more, patience, loads):
    follower, count, wanted = Follower(least, least + more, patience), max(1, least), []
    for i, load in enumerate([*loads, *[0] * 25]):
        wanted.append(max(least, min(least + more, math.ceil(load))))
        before, count = count, follower.decide(i * TICK, load, count)
        lately, lull = wanted[-1 - int(RISE / TICK) :], wanted[-1 - int(patience / TICK) :]
        assert least <= count <= least + more and (count or not load)
        assert count <= max(before, 1, min(lately)) and count >= min(before, max(lull))
        assert i * TICK <= RISE or count >= min(lately)
        assert count >= before or i * TICK >= patience
    assert count == least


replicas = st.builds(Replica, st.uuids().map(str), st.sampled_from(STATES), st.just(2), *[st.integers(0, 2)] * 3)


@given(st.integers(0, 2), st.integers(0, 6), st.integers(0, 1), st.lists(replicas, max_size=4))
def test_a_sleeper_wakes_only_for_work_that_nobody_else_can_take(waiting, held, wanted, members):
    members = [one._replace(active=0) if one.state != "awake" else one for one in members]
    chosen = StageLoad("m", "s", waiting, held, wanted, members).next_to_wake()
    assert chosen == StageLoad("m", "s", waiting, held, wanted, members[::-1]).next_to_wake()
    coming = any(one.state == "waking" or (one.state == "awake" and one.active < one.slots) for one in members)
    sleepers = [one.id for one in members if one.state == "asleep"]
    if coming or not (waiting or wanted or held > sum(one.held for one in members)):
        assert not chosen
    elif waiting and sleepers:
        assert chosen in sleepers


def states(gateway, stage):
    return sorted(worker["states"][stage] for worker in gateway.workers(stage))


@pytest.mark.slow
def test_replicas_follow_the_load_down_to_none_and_back(cluster):
    ranges = "--replicas=words=0:3,upper=0:1", "--replicas=tone=0:1"
    mesh = cluster.serve(chain(cluster), *ranges, requests_per_replica=2, scale_down_after=3, drain_timeout=1)
    until(lambda: not mesh.workers())
    assert not mesh.answers("/health") and mesh.answers("/ready")
    with ExitStack() as streams:
        for _ in range(9):
            streams.enter_context(endless(mesh))
        until(lambda: len(mesh.workers("words")) == 3)
        assert len(mesh.workers("upper")) == 1 and not mesh.workers("tone")
        speak_through(mesh, streams.close, 900)  # replicas leave under it
    until(lambda: not mesh.workers())
    assert cluster.run("scale", "words=2:3").returncode == 0
    until(lambda: len(mesh.workers("words")) == 2)
    assert "MIN:MAX" in cluster.run("scale", "words=3:2").stderr


@pytest.mark.slow
def test_the_load_that_an_outside_autoscaler_sees(cluster):
    def load(stage):
        return other.request(f"/v1/mesh/load?model=chain&stage={stage}")[1]["load"]

    def stop(workers):
        for worker in workers:
            worker.terminate()
            worker.wait()

    cluster.broker()
    gateway, other, stages = cluster.gateway(), cluster.gateway(), ("words", "upper", "tone")
    assert load("words") == 1 and other.request("/v1/mesh/load?model=chain")[1]["error"]["param"] == "stage"
    stop(start(cluster, gateway, file := chain(cluster), "words,upper,tone"))
    assert list(map(load, stages)) == [0, 0, 0]
    with ThreadPoolExecutor() as pool:
        replies = [pool.submit(say, gateway) for _ in range(3)]
        until(lambda: list(map(load, stages)) == [3, 3, 0])  # before any job has reached the second stage
        workers = start(cluster, gateway, file, "words,upper")
        assert not any(reply.exception() for reply in replies)
        assert load("words") >= 1  # a look may fall between two short requests
        assert "still has workers" in cluster.run("retire", "chain").stderr
        stop(workers)
        until(lambda: not load("words"))

        stranded = pool.submit(say, gateway)
        until(lambda: load("words"))
        newer = {"words": toy("words"), "upper": toy("upper", ["words"], "text"), "tone": toy("tone", output="audio")}
        workers = start(cluster, gateway, file := write_pipeline(cluster.folder, "chain", **newer), "words,upper")
        until(lambda: load("tone") == 1)  # no request needs it, but the new version is not whole without it
        workers += start(cluster, gateway, file, "tone")
        with pytest.raises(openai.InternalServerError, match="replaced"):
            stranded.result()
    say(gateway)
    stop(workers)
    assert cluster.run("retire", "chain").returncode == 0
    until(lambda: not gateway.client.models.list().data)


@pytest.mark.slow
def test_an_idle_stage_sleeps_and_only_those_that_a_request_needs_wake(cluster):
    mesh = cluster.serve(chain(cluster), "--set=tone.sleep_after=0.3", "--replicas=words=2", "--set=words.slots=1")
    until(lambda: states(mesh, "tone") == ["asleep"] and len(mesh.workers("words")) == 2)
    assert cluster.run("sleep", "words", "upper").stdout.count("is asleep") == 3
    assert mesh.answers("/health") and mesh.metric("replicas", state="asleep") == 4
    for _ in range(3):  # a sleeper may see one job both in the queue and at the other replica, and wake for it
        say(mesh)
        if states(mesh, "words") == ["asleep", "awake"]:
            break
        cluster.run("sleep", "words", "upper")
    assert (states(mesh, "words"), states(mesh, "tone")) == (["asleep", "awake"], ["asleep"])
    with endless(mesh):
        speak_through(mesh, lambda: None, 20)  # the first is full, so the second wakes
    assert cluster.run("wake", "upper").returncode == 0


@pytest.mark.slow
def test_a_broker_that_comes_back_empty_strands_neither_a_sleeper_nor_a_stage_at_zero(cluster):
    broker, file = cluster.broker(), chain(cluster)
    _, last = start(cluster, gateway := cluster.gateway(), file, "words,upper", "tone")
    cluster.run("sleep", "words", "upper")
    for process in (last, broker):
        process.terminate()
        process.wait()
    shutil.rmtree(cluster.folder / "broker/store/jetstream")
    cluster.broker()
    until(lambda: gateway.request("/v1/mesh/load?model=chain&stage=tone")[1].get("load"))
    cluster.worker(file, "tone")
    until(gateway.answers)
    speak_through(gateway, lambda: None, 20)


@pytest.mark.slow
def test_a_sleeper_takes_over_from_a_dead_replica_and_an_order_to_sleep_cuts_no_request(cluster):
    cluster.broker()
    start(cluster, gateway := cluster.gateway(), chain(cluster), "words", "words", "upper,tone")
    cluster.run("sleep", "words")
    speak_through(gateway, lambda: gateway.signal_active("words"))
    speak_through(gateway, lambda: cluster.run("sleep", "words", "upper", "tone"), 400)
    until(lambda: [states(gateway, stage) for stage in ("words", "upper", "tone")] == [["asleep"]] * 3)
    speak_through(gateway, lambda: None, 20)
    until(gateway.idle)


@pytest.mark.slow
def test_a_stage_that_has_done_its_part_is_neither_woken_nor_missed(cluster):
    cluster.broker()
    gateway = cluster.gateway(replica_timeout=1)
    stages = {"words": toy("words", sleep_after=0.2), "upper": toy("upper", ["words"], "text", delay=0.05)}
    first, _ = start(cluster, gateway, write_pipeline(cluster.folder, "chain", **stages), "words", "upper")
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(say, gateway, count=160)
        until(lambda: gateway.metric("jobs_total", stage="words") and states(gateway, "words") == ["asleep"])
        assert all(gateway.metric("replicas", state="asleep") for _ in range(15))
        first.terminate()
    reply.result()
