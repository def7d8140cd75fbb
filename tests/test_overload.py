"""More work than fits: admission, the pace of speech, and the gateway's memory."""

import random
import socket
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest

from harness import toy, until, user, write_pipeline
from stagemesh.errors import RequestError
from stagemesh_gateway.pace import SHORT_WAIT, Pace, Speech
from toy_mesh import endless, say, start


def test_four_times_the_capacity_is_refused_at_any_gateway_while_the_rest_wait_their_turn(cluster):
    cluster.env["STAGEMESH_MAX_WAITING"] = "4"
    cluster.broker()
    gateway, other = cluster.gateway(), cluster.gateway()
    stages = {"words": toy("words", delay=0.005, slots=4), "upper": toy("upper", ["words"], "text")}
    start(cluster, gateway, write_pipeline(cluster.folder, "chain", **stages), "words", "upper")
    with ThreadPoolExecutor(32) as pool:
        with endless(gateway), endless(gateway), endless(gateway), endless(gateway):
            replies = [pool.submit(say, gateway, f"p{i}") for i in range(28)]
            until(lambda: sum(reply.done() for reply in replies) >= 24)  # before any slot is free
            with pytest.raises(openai.RateLimitError, match="waiting for stage 'words'"):
                say(other)
        refusals = list(filter(None, (reply.exception() for reply in replies)))
    assert 24 <= len(refusals) < 28
    assert {(error.status_code, error.response.headers["retry-after"]) for error in refusals} == {(429, "1")}
    say(other)


def simulate(total_speed, arrivals, seconds, live=True):
    """Speeches share `total_speed(n)` evenly. Returns when each stutter began, each wait, and how many were refused."""
    now, step, waits, stutters, refused = 0.0, 0.05, [], [], 0
    pace, waiting, running, arrivals, made = Pace(0, lambda: now), {}, [], sorted(arrivals), Counter()
    while arrivals or waiting or running:
        while arrivals and arrivals[0] <= now:
            try:
                waiting[speech] = pace.ask(speech := Speech(live)), arrivals[0]
            except RequestError:
                refused += 1
            del arrivals[0]
        for speech in [speech for speech, (turn, _) in waiting.items() if turn.is_set()]:
            waits.append(now - waiting.pop(speech)[1])
            running.append(speech)
        now, share = now + step, step * total_speed(len(running)) / max(1, len(running))
        for speech in list(running):
            pace.heard(speech, share)
            made[speech] += share
            if made[speech] + 0.1 < now - speech.first_sound:
                stutters.append(speech.started)
            if made[speech] >= seconds:
                running.remove(speech)
                pace.leave(speech)
    return stutters, waits, refused


@pytest.mark.parametrize("seed", range(8))
def test_speech_is_held_back_before_it_stutters(seed):
    """The load climbs to four times what can be played in time."""
    rng, now, arrivals = random.Random(seed), 0, []
    capacity, seconds = rng.uniform(8, 30), rng.uniform(10, 30)
    while now < 200:
        arrivals.append(now := now + rng.uniform(0.5, 1.5) * seconds / capacity / min(4, 0.5 + now / 60))
    stutters, waits, refused = simulate(lambda _: capacity, arrivals, seconds)
    assert not stutters and refused and max(waits) < 2.5 * SHORT_WAIT
    assert len(waits) * seconds > 0.75 * capacity * 200


def test_a_failover_is_not_taken_for_a_load():
    now = 0
    pace, speeches = Pace(0, lambda: now), [Speech(True) for _ in range(4)]
    for speech in speeches:
        pace.ask(speech)
    for now in (0, 0.1, 2.3, 2.4):  # noqa: B007
        for speech in speeches:
            pace.heard(speech, 0.3)
    assert pace.ask(Speech(True)).is_set()


def test_a_crowd_that_is_too_slow_still_raises_a_limit_that_its_slow_start_set():
    now = 0
    pace, speeches = Pace(0, lambda: now), [Speech(True) for _ in range(8)]
    for speech in speeches:
        pace.ask(speech)
    limits = []
    for tick in range(30):
        now = tick / 10
        for speech in speeches:
            pace.heard(speech, 0.02 if tick <= 5 else 0.11)
        limits.append(pace.limit)
    assert limits[5] < 2 and 4 < limits[-1] < 8


def test_bursts_stutter_only_until_the_limit_is_learnt():
    stutters, waits, _ = simulate(lambda n: 4 * n**0.3, [0] * 30 + [100] * 30 + [200] * 30, 5)
    assert stutters and max(stutters) < 200 and len(waits) > 50


@pytest.mark.parametrize(("growth", "least"), [(0, 2), (0.7, 4)])
def test_a_limit_of_one_speech_rises_as_far_as_batches_allow(growth, least):
    """The first speeches are slow, which sets that limit. One alone is then too slow to make room for a second."""
    slow = iter([2.4] * 30 + [1.6] * 20)
    stutters, waits, _ = simulate(lambda n: next(slow, 2.4 * n**growth), [0, 1.5, *range(10, 210)], 5)
    assert len(waits) * 5 > least * 200 and max(stutters, default=0) < 10


@pytest.mark.parametrize(
    ("total_speed", "live"), [(lambda n: 1.2 * n, True), (lambda n: 0.5, True), (lambda n: 4, False)]
)
def test_nothing_is_held_back_where_that_would_gain_nothing(total_speed, live):
    """Batches are free; or even one speech is too slow; or nobody listens until the end."""
    _, waits, refused = simulate(total_speed, [0] + [20] * 20 + [25] * 20, 4, live)
    assert not refused and max(waits) < 0.1


@pytest.mark.slow
def test_a_gateway_refuses_speech_that_would_make_its_streams_stutter(cluster):
    mesh = cluster.serve(
        write_pipeline(cluster.folder, "m", tone=toy("tone", output="audio", delay=0.003)), max_waiting=0
    )
    request = {"model": "m", "voice": "low", "input": "a " * 2000, "response_format": "pcm"}
    over = threading.Event()

    def listen():
        with mesh.client.audio.speech.with_streaming_response.create(**request) as reply:
            for _ in reply.iter_bytes():
                if over.is_set():
                    break

    with ThreadPoolExecutor(60) as pool:
        replies = []
        while len(replies) < 60 and not any(reply.done() and reply.exception() for reply in replies):  # it has 64 slots
            replies.append(pool.submit(listen))
            time.sleep(0.4)
        over.set()
    errors = [reply.exception() for reply in replies if reply.exception()]
    assert errors and all(error.status_code == 429 and "stutter" in error.message for error in errors)
    until(mesh.idle)


@pytest.mark.slow
@pytest.mark.thorough
def test_memory_returns_to_its_baseline_after_aborts_kills_and_two_thousand_requests(cluster):
    def call(number):
        if number % 10:
            return say(gateway, "x" * 300_000 if number % 50 == 1 else f"p{number}", 5)
        with endless(gateway) as stream:
            return next(stream)

    def private_memory():
        until(gateway.idle)
        infos = [psutil.Process(process.pid).memory_info() for process in (gateway.process, upper)]
        return [info.rss - info.shared for info in infos]

    cluster.broker()
    gateway, stages = cluster.gateway(), {"words": toy("words", delay=1e-4), "upper": toy("upper", ["words"], "text")}
    words, _, upper = start(
        cluster, gateway, write_pipeline(cluster.folder, "chain", **stages), "words", "words", "upper"
    )
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(call, range(500)))
        before, replies = private_memory(), [pool.submit(call, number) for number in range(2000)]
        replies[500].result()
        words.kill()
        for reply in replies:
            reply.result()
    assert all(now < then + (8 << 20) for now, then in zip(private_memory(), before, strict=True))


@pytest.mark.slow
def test_a_diffusion_worker_reuses_large_blocks_and_gives_them_back_when_idle(cluster):
    cluster.broker()
    stage = toy("churn", output="text") | {"worker": "diffusion"}
    gateway, file = cluster.gateway(), write_pipeline(cluster.folder, "chain", churn=stage)
    memory = psutil.Process(start(cluster, gateway, file, "churn")[0].pid).memory_info
    before = memory().rss
    for _ in range(2):
        reply = gateway.client.chat.completions.create(model="chain", messages=user("500 500 100 400"))
        first, *later = map(int, reply.choices[0].message.content.split())
        assert max(later) < first / 10
        until(lambda: memory().rss < before + (50 << 20))


def post(port, path, body, length=None):
    connection = socket.socket()
    connection.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    connection.settimeout(60)
    connection.connect(("127.0.0.1", port))
    connection.sendall(
        f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {length or len(body)}\r\n\r\n".encode() + body
    )
    return connection


@pytest.mark.slow
def test_a_client_that_stops_reading_costs_little_and_is_dropped_at_its_deadline(cluster):
    cluster.broker()
    gateway = cluster.gateway(request_timeout=8)
    file = write_pipeline(cluster.folder, "m", words=toy("words", output="text"), tone=toy("tone", ["words"], "audio"))
    start(cluster, gateway, file, "words", "tone")
    say(gateway, model="m")
    process = psutil.Process(gateway.process.pid)
    before, peak = process.memory_info().rss, [0]
    body = b'{"messages":[{"role":"user","content":"hi"}],"max_tokens":200000,"stream":true,"modalities":["audio"]}'
    with post(gateway.port, "/v1/chat/completions", body) as connection:  # over 100 MB, if it were read
        port = connection.getsockname()[1]

        def connected():
            peak.append(process.memory_info().rss)
            return any(one.raddr and one.raddr.port == port for one in process.net_connections())

        until(connected)
        say(gateway, model="m")
        until(lambda: not connected(), 60)
    assert max(peak) < before + (40 << 20)
    until(gateway.idle)


def test_large_bodies_together_are_bounded_and_small_ones_still_pass(cluster):
    cluster.broker()
    gateway = cluster.gateway(gateway_mb=30)
    start(cluster, gateway, write_pipeline(cluster.folder, "chain", words=toy("words", output="text")), "words")
    large = {"model": "chain", "messages": user("x" * 10**6)}
    with post(gateway.port, "/v1/completions", bytes(20 << 20), length=21 << 20):  # alone, it may pass the limit
        until(lambda: gateway.request("/v1/chat/completions", large)[0] == 429)
        say(gateway)
    until(lambda: gateway.request("/v1/chat/completions", large)[0] == 200)
