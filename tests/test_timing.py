"""Promises about time, on small random checkpoints."""

import statistics
import time
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from chaos_requests import send
from harness import toy, write_pipeline
from stagemesh.bench import load, report, workload
from stagemesh.dummy import write
from toy_mesh import say

pytestmark = pytest.mark.timed


def seconds(call, *arguments, **keywords):
    started = time.monotonic()
    call(*arguments, **keywords)
    return time.monotonic() - started


@pytest.mark.parametrize(
    ("kind", "family"), [("voice", ["qwen3-omni"]), ("speech", ["qwen3-tts", "CustomVoice"]), ("image", ["z-image"])]
)
def test_the_first_request_after_health_takes_under_twice_the_steady_time(cluster, dummy, kind, family):
    mesh = cluster.serve(str(dummy(*family)))
    assert (
        mesh.client.models.list() and mesh.client.chat.completions and mesh.client.images and mesh.client.audio.speech
    )
    first, *later = (seconds(send, kind, 0, mesh.client) for _ in range(6))
    print(f"\n{kind}: first {first:.3f} s, steady {statistics.median(later):.3f} s")
    assert first < 2 * statistics.median(later)


def test_a_dropped_image_job_leaves_no_work_behind_whether_running_or_queued(cluster, dummy):
    def leave():
        with pytest.raises(httpx.ReadTimeout):
            long = {"prompt": "a cup", "size": "1024x1024", "num_inference_steps": 200, "n": 2}
            httpx.post(f"{mesh.url}/v1/images/generations", json=long, timeout=3)

    mesh = cluster.serve(str(dummy("z-image")), "--set", "denoise.slots=1")
    idle = statistics.median(seconds(send, "image", 0, mesh.client) for _ in range(5))
    leave()  # one of its two images was running, and one queued
    first, second = (seconds(send, "image", 0, mesh.client) for _ in range(2))
    print(f"\nidle {idle:.3f} s; after a dropped job {first:.3f} s, with the rest of its step, and then {second:.3f} s")
    assert first < idle + 1 and second < 2 * idle


def test_status_answers_in_250_ms_during_the_largest_video_job(cluster, dummy):
    mesh = cluster.serve(str(dummy("wan2.2")))
    canvas = mesh.request("/v1/models/wan2.2")[1]["canvas"]
    body = {"prompt": "a river", "size": "640x352", "num_frames": canvas["max_frames"], "num_inference_steps": 1}
    with ThreadPoolExecutor() as pool, httpx.Client(base_url=mesh.url, timeout=900) as client:
        job, times = pool.submit(client.post, "/v1/videos/sync", json=body), []
        while not job.done():
            times.append(seconds(client.get, "/v1/models"))
            time.sleep(0.05)
    print(f"\n{len(job.result().content):,} bytes of video; /v1/models took at most {max(times):.3f} s")
    assert job.result().is_success and max(times) < 0.25


def test_a_refusal_is_quick(cluster):
    def refusal(_):
        started = time.monotonic()
        try:
            say(mesh, count=20)
        except openai.RateLimitError:
            return time.monotonic() - started
        return None

    file = write_pipeline(cluster.folder, "chain", words=toy("words", output="text", delay=0.01, slots=8))
    mesh = cluster.serve(file)
    with ThreadPoolExecutor(160) as pool:
        times = list(filter(None, pool.map(refusal, range(160))))
    print(f"\n{len(times)} of 160 were refused, in at most {max(times):.2f} s")
    assert len(times) > 80 and max(times) < 1


@pytest.mark.parametrize("paced", [True, False])
def test_accepted_speech_hardly_stutters_at_four_times_the_capacity(cluster, paced):
    """The same load with `pace_speech` off shows that it is an overload."""
    write("qwen3-tts", cluster.folder / "tts", "small", None, 0, True)
    mesh = cluster.serve("tts", pace_speech=paced)
    server, work = load.Server(f"{mesh.url}/v1"), workload.Workload("speech", "tts", fields={"max_new_tokens": 126})
    assert not report.summarise(load.run(server, work, 1, 1))["underruns"]
    rate = 4 * report.summarise(load.run(server, work, 4, 4, warmup=0))["requests_per_s"]
    summary = report.summarise(load.run(server, work, round(rate * 25), 1, rate=rate, warmup=0))
    print(
        f"\npaced={paced}:", {key: summary[key] for key in ("completed", "failed", "underruns", "audio_seconds_per_s")}
    )
    assert (summary["failed"] and summary["underruns"] < summary["completed"]) if paced else summary["underruns"] > 100
