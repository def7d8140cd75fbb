"""Mixed requests to real models under seeded faults. `make chaos` runs the long form; CHAOS_SEED varies it."""

import os
import re
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path

import psutil
import pytest

from chaos import Chaos
from chaos_requests import KINDS, PIPER_NAME, differences, send
from harness import PIPER, WHISPER, Cluster, until
from toy_mesh import jetstream

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]

SEED = int(os.environ.get("CHAOS_SEED", 0))


def check(chaos, outcomes, faults):
    print(f"\n{dict(faults)}\n{dict(outcomes)}\n{chaos.refusals} were sent again after a 429")
    assert set(outcomes) <= {"equal", "left", "lost its gateway"}
    assert outcomes["equal"] > 0.7 * outcomes.total()
    chaos.settle()
    until(lambda: not jetstream(chaos.cluster, lambda js: js.stream_info("SM_JOBS")).state.messages)
    ours = {process.pid for process in chaos.cluster.processes if process.poll() is not None}

    def segments_of_the_dead():  # a reader lets go of one after 30 idle seconds
        rows = [line.split() for line in Path("/proc/sysvipc/shm").read_text().splitlines()[1:]]
        return [row for row in rows if int(row[4]) in ours]

    until(lambda: not segments_of_the_dead())


def test_short(cluster, dummy, capfd):
    services = [(dummy("qwen3-omni"), stages) for stages in ("thinker", "talker,code2wav")]
    services += [(dummy("qwen3-tts", "CustomVoice"), None), (dummy("z-image"), None), (dummy("wan2.2"), None)]
    chaos = Chaos(cluster, services)
    check(chaos, *chaos.run(list(KINDS)[:5], requests=100, faults=10, distinct=15, seed=SEED))
    assert not re.search(r"(question|picture|film) 0\.|The number is", capfd.readouterr().err)  # no prompt is logged


@pytest.mark.timed
class TestLong:
    @pytest.fixture(scope="class")
    @staticmethod
    def chaos(tmp_path_factory, dummy):
        split = {
            dummy("qwen3-omni"): ["thinker", "talker", "code2wav"],
            dummy("qwen2.5-omni"): ["thinker,talker", "code2wav"],
            dummy("qwen3-tts", "CustomVoice"): ["talker", "code2wav"],
            dummy("z-image"): ["encode", "denoise", "decode"],
            **{target: [None] for target in (dummy("wan2.2"), dummy("stable-audio"), PIPER, WHISPER)},
        }
        with Cluster(tmp_path_factory.mktemp("chaos")) as cluster:
            yield Chaos(cluster, [(target, stages) for target, groups in split.items() for stages in groups])

    def test_a_thousand_requests_under_a_hundred_faults(self, chaos):
        check(chaos, *chaos.run(list(KINDS), requests=1000, faults=100, distinct=180, seed=SEED))

    @pytest.mark.parametrize(
        ("kind", "model", "stage"),
        [
            ("text", "qwen3-omni", "thinker"), ("voice", "qwen3-omni", "talker"), ("voice", "qwen3-omni", "code2wav"),
            ("voice 2.5", "qwen2.5-omni", "talker"), ("voice 2.5", "qwen2.5-omni", "code2wav"),
            ("speech", "CustomVoice", "talker"), ("speech", "CustomVoice", "code2wav"),
            ("piper", PIPER_NAME, "vocoder"), ("transcript", WHISPER, "asr"), ("image", "z-image", "denoise"),
        ],
    )  # fmt: skip
    def test_with_a_spare_replica_the_pause_is_under_three_seconds(self, chaos, kind, model, stage):
        """The pause is how much longer than undisturbed the longest silence is. The kill comes halfway."""

        def timed():
            times = [time.monotonic()]
            result = send(kind, 0, gateway.client, lambda: times.append(time.monotonic()), scale=12)
            return result, max(b - a for a, b in pairwise(times)), times[-1] - times[0]

        def busy():
            return [one["pid"] for one in gateway.workers(stage) if one["active"] and one["pipeline"] == model]

        chaos.settle()
        gateway = chaos.gateways[0]
        with ThreadPoolExecutor() as pool:
            reply, seen = pool.submit(timed), []
            while not reply.done():
                seen += [time.monotonic()] * bool(busy())
                time.sleep(0.05)
            expected, usual, total = reply.result()
            reply = pool.submit(timed)
            until(busy)
            time.sleep((seen[-1] - seen[0]) * 0.4)
            (victim,) = (worker for worker in chaos.workers if worker.pid in busy())
            victim.kill()
            result, silence, longer = reply.result()
        chaos.replace(victim)
        print(f"\n{model}/{stage}: silence {silence:.2f} s for {usual:.2f}, total {longer:.2f} s for {total:.2f}")
        assert not differences(result, expected) and silence - usual < 3

    def test_memory_is_flat_over_two_thousand_requests(self, chaos):
        def megabytes():
            pids = [one.pid for one in (*chaos.workers, *(gateway.process for gateway in chaos.gateways))]
            return [(info := psutil.Process(pid).memory_info()).rss - info.shared >> 20 for pid in pids]

        chaos.settle()
        sizes, kinds = [], [kind for kind in KINDS if kind != "transcript"]
        for requests in (500, 1000, 1000):
            outcomes, _ = chaos.run(kinds, requests, faults=0, distinct=48, seed=SEED)
            assert set(outcomes) == {"equal"}
            chaos.settle()
            sizes.append(megabytes())
        print("\nMB after 500, 1,500 and 2,500 requests:", *sizes, [sum(some) for some in sizes], sep="\n")
        assert sum(sizes[2]) < 1.03 * sum(sizes[0])
