"""Video jobs, on a tiny Wan2.2."""

import asyncio
import io
import json
import signal

import av
import httpx
import nats
import numpy as np
import openai
import psutil
import pytest

from harness import image_file, until, url_part, video_file, write_pipeline
from painting import frames, photo, pixels, plain, same_picture, upload

pytestmark = pytest.mark.slow
SMALL = {"width": 64, "height": 64, "num_frames": 9, "num_inference_steps": 4}
SLOW = {"size": "256x256", "num_frames": 17, "num_inference_steps": 150, "output_format": "mkv"}


@pytest.fixture(scope="module")
def gateway(shared_cluster, dummy):
    shared_cluster.broker()
    gateway = shared_cluster.gateway()
    shared_cluster.painter(gateway, dummy("wan2.2"), "--set=denoise.slots=1")
    until(gateway.answers)
    return gateway


def create(gateway, seed=1, **fields):
    status, job = gateway.request("/v1/videos", {"model": "wan2.2", "prompt": "a wave", "seed": seed, **fields})
    assert status == 200, job
    return job["id"]


def finished(gateway, name):
    job = gateway.client.videos.poll(name, poll_interval_ms=20)
    assert (job.status, job.progress) == ("completed", 100), job
    return gateway.client.videos.download_content(name).content


def under_way(gateway, name):
    until(lambda: gateway.client.videos.retrieve(name).progress > 5)


def stored_keys(cluster):
    async def ask():
        async with await nats.connect(cluster.env["STAGEMESH_NATS_URL"]) as connection:
            return (await connection.jetstream().stream_info("KV_sm-videos", ">")).state.subjects or {}

    return " ".join(asyncio.run(ask()))


def test_a_job_from_the_sdk_gives_an_mp4_for_browsers(gateway, dummy):
    job = gateway.client.videos.create(prompt="a wave", seconds="1", size="64x96", extra_body={"seed": 1})
    assert (job.status, job.progress, job.size, job.seconds, job.num_frames) == ("queued", 0, "64x96", "1", 25)
    data = finished(gateway, job.id)
    job = gateway.client.videos.retrieve(job.id)
    assert job.expires_at - job.completed_at == 24 * 3600 and job.seed == 1
    with av.open(io.BytesIO(data)) as file:
        stream = file.streams.video[0]
        assert (stream.cctx.name, stream.cctx.format.name, stream.average_rate) == ("h264", "yuv420p", 24)
    assert data.index(b"moov") < data.index(b"mdat")
    expected = plain(dummy("wan2.2"), "a wave", 1, width=64, height=96, num_frames=25)
    assert frames(data).shape == expected.shape
    assert np.abs((frames(data) - expected).mean((0, 1, 2))).max() < 2  # the colours have not shifted
    assert np.abs((frames(data) - expected) @ [0.2126, 0.7152, 0.0722]).mean() < 6
    assert pixels(gateway.client.videos.download_content(job.id, variant="thumbnail").content).shape == (96, 64, 3)


def test_ranges(gateway):
    data = finished(gateway, name := create(gateway, **SMALL))
    url, size = f"{gateway.url}/v1/videos/{name}/content", len(data)
    for asked, (start, end) in {
        "0-9": (0, 10),
        "100-": (100, size),
        "-7": (size - 7, size),
        "5-99999999": (5, size),
    }.items():
        reply = httpx.get(url, headers={"Range": f"bytes={asked}"})
        assert (reply.status_code, reply.content) == (206, data[start:end])
        assert reply.headers["content-range"] == f"bytes {start}-{end - 1}/{size}"
    assert httpx.get(url, headers={"Range": f"bytes={size}-"}).status_code == 416
    head = httpx.head(url).headers
    assert (head["content-type"], head["content-length"], head["accept-ranges"]) == ("video/mp4", str(size), "bytes")


def test_json_and_forms_give_one_video(gateway):
    fields = SMALL | {"output_format": "mkv"}
    address = url_part("image", image_file(photo()))["image_url"]["url"]
    expected = frames(finished(gateway, create(gateway, **fields, input_reference={"image_url": address})))
    assert not same_picture(expected, frames(finished(gateway, create(gateway, **fields))))
    for file, field in (upload(photo()), {}), (openai.omit, {"input_reference": {"image_url": address}}):
        job = gateway.client.videos.create(
            prompt="a wave", input_reference=file, extra_body={"seed": 1, **fields, **field}
        )
        assert same_picture(frames(finished(gateway, job.id)), expected)
    form = {"prompt": "a wave", "seed": 1, "image_reference": json.dumps({"image_url": address}), **fields}
    before = len(list(gateway.client.videos.list()))
    assert same_picture(frames(httpx.post(f"{gateway.url}/v1/videos/sync", data=form).content), expected)
    until(lambda: len(list(gateway.client.videos.list())) == before)
    job = gateway.request(
        "/v1/videos", {"prompt": "a wave", "aspect_ratio": "2:1", "short_edge": 32, "fps": 8, "seconds": 1}
    )[1]
    assert (job["size"], job["num_frames"], job["fps"]) == ("64x32", 9, 8)


def test_status_is_true_and_deleting_frees_the_slot(gateway, shared_cluster):
    long = create(gateway, size="512x512", num_frames=33, num_inference_steps=200)
    until(lambda: gateway.client.videos.retrieve(long).progress)
    waiting = create(gateway, **SMALL)
    seen = gateway.client.videos.retrieve(long).progress
    until(lambda: gateway.client.videos.retrieve(long).progress > seen)
    assert [gateway.client.videos.retrieve(name).status for name in (long, waiting)] == ["in_progress", "queued"]
    with pytest.raises(openai.NotFoundError, match="not ready"):
        gateway.client.videos.download_content(long)
    assert gateway.client.videos.delete(long).deleted
    finished(gateway, waiting)
    until(gateway.idle)
    for call in (gateway.client.videos.retrieve, gateway.client.videos.delete):
        with pytest.raises(openai.NotFoundError):
            call(long)
    assert long not in stored_keys(shared_cluster)


def test_listing(gateway):
    names = [create(gateway, **SMALL) for _ in range(3)]
    assert [job.id for job in gateway.client.videos.list(limit=2)][:3] == names[::-1]
    page = gateway.client.videos.list(order="asc", after=names[0], limit=1)
    assert ([job.id for job in page.data], page.has_more) == ([names[1]], True)
    for path in "/v1/videos?limit=101", "/v1/videos?colour=red", f"/v1/videos/{names[0]}/content?variant=spritesheet":
        assert gateway.request(path)[0] == 400
    assert gateway.request("/v1/videos/*")[0] == 404


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"num_frames": 10}, "num_frames", "1, 5, 9 and so on up to 241"),
        ({"num_frames": 245}, "num_frames", "up to 241"),
        ({"num_frames": 0}, "num_frames", "up to 241"),
        ({"seconds": "12"}, "seconds", "10 seconds at 24"),
        ({"seconds": 2, "num_frames": 9}, "seconds", "49 frames"),
        ({"size": "1280x720"}, "size", "multiple of 32"),
        ({"guidance_scale_2": 3}, "guidance_scale_2", "does not support"),
        ({"input_reference": {"file_id": "file-1"}}, "input_reference", "keeps no files"),
        ({"input_reference": "data:,nothing"}, "input_reference", "not a whole"),
        ({"audio_reference": "data:,"}, "audio_reference", "not supported"),
    ],
)
def test_a_wrong_job_is_refused_and_not_stored(gateway, fields, param, words):
    before = len(list(gateway.client.videos.list()))
    status, reply = gateway.request("/v1/videos", {"prompt": "a wave"} | fields)
    assert (status, reply["error"]["param"]) == (400, param) and words in reply["error"]["message"]
    assert len(list(gateway.client.videos.list())) == before


def test_a_failed_job_says_why(gateway):
    job = gateway.client.videos.poll(create(gateway, prompt="x" * 600), poll_interval_ms=20)
    assert (job.status, job.error.code) == ("failed", "context_length_exceeded")
    assert gateway.request(f"/v1/videos/{job.id}/content")[0] == 422


def test_another_gateway_carries_a_job_on_and_jobs_expire(cluster, dummy):
    cluster.broker()
    first = cluster.gateway()
    cluster.painter(first, dummy("wan2.2"))
    until(first.answers)
    large = {"input_reference": url_part("image", image_file(photo(512, 512)))["image_url"]["url"]}  # in its pool
    expected = finished(first, create(first, **SLOW, **large))
    name = create(first, **SLOW, **large)
    under_way(first, name)
    first.process.kill()
    second, progress = cluster.gateway(video_hours=3 / 3600, max_videos=2), []
    assert second.request("/v1/videos", {"prompt": "a wave"})[0] == 429  # before either job can have expired
    until(lambda: progress.append(second.client.videos.retrieve(name).progress) or progress[-1] == 100)
    assert progress == sorted(progress) and progress[0] > 5  # the work went on, and did not start again
    assert same_picture(frames(finished(second, name)), frames(expected))
    until(lambda: name not in stored_keys(cluster))
    assert second.request(f"/v1/videos/{name}")[0] == 404
    until(second.idle)


def test_jobs_outlive_the_whole_mesh(cluster, dummy):
    stages = {"encode": ["input"], "denoise": ["encode"], "decode": ["denoise"]}
    stages = {
        name: {"worker": "diffusion", "class": name, "model": str(dummy("wan2.2")), "inputs": inputs, "process": "all"}
        for name, inputs in stages.items()
    }
    stages["decode"]["output"] = "video"
    target = write_pipeline(cluster.folder, "wan2.2", **stages)
    gateway = cluster.serve(target)
    expected = finished(gateway, done := create(gateway, **SLOW))
    under_way(gateway, cut := create(gateway, **SLOW))
    processes = [psutil.Process(gateway.process.pid), *psutil.Process(gateway.process.pid).children(recursive=True)]
    for process in processes:
        process.kill()
    psutil.wait_procs(processes[:1])
    gateway = cluster.serve(target)
    assert finished(gateway, done) == expected
    assert same_picture(frames(finished(gateway, cut)), frames(expected))


def test_a_job_stored_in_format_1_opens_and_runs(gateway, shared_cluster, dummy):
    """The records are written out here, so that a change to the stored form cannot pass unnoticed."""
    names = [f"video_{i:040x}" for i in (1, 2)]
    common = {
        "format": 1, "model": "wan2.2", "prompt": "a wave", "seed": 1, "stage_params": {}, "created_at": 1,
        "expires_at": 2**40, "fps": 24, "width": 64, "height": 64, "frames": 9, "input_size": 1,
        "params": SMALL | {"container": "mkv", "progress": True},
    }  # fmt: skip
    done = {
        "status": "completed",
        "progress": 100,
        "completed_at": 2,
        "result": "ab",
        "sizes": {"video": 5, "thumbnail": 0},
    }

    async def store():
        async with await nats.connect(shared_cluster.env["STAGEMESH_NATS_URL"]) as connection:
            bucket = await connection.jetstream().key_value("sm-videos")
            await bucket.put(f"{names[0]}.job", json.dumps(common | done | {"id": names[0]}).encode())
            await bucket.put(f"{names[0]}.ab.video.0", b"hello")
            await bucket.put(f"{names[1]}.job", json.dumps(common | {"id": names[1], "status": "queued"}).encode())
            await bucket.put(f"{names[1]}.input.0", b"\x80")
            await connection.jetstream().publish("sm.video", b"\xc4\x2e" + names[1].encode())

    asyncio.run(store())
    assert finished(gateway, names[0]) == b"hello"
    assert same_picture(frames(finished(gateway, names[1])), plain(dummy("wan2.2"), "a wave", 1, **SMALL))


def test_a_redrawn_video_keeps_its_length_and_its_pace(gateway, shared_cluster, dummy):
    worker = shared_cluster.painter(gateway, dummy("wan-vace"))
    until(lambda: gateway.answers("/v1/models/wan-vace"))
    source = [np.asarray(photo(seed=i)) for i in range(14)]
    files = {"source_video": video_file(source), "video_noise_mask": video_file([np.full_like(source[0], 255)] * 14)}
    form = {
        "model": "wan-vace",
        "prompt": "a wave",
        "num_inference_steps": 2,
        "extra_params": '{"conditioning_scale": 0.5}',
    }
    job = httpx.post(f"{gateway.url}/v1/videos", data=form, files=files).json()
    assert (job["num_frames"], job["fps"]) == (13, 10) and frames(finished(gateway, job["id"])).shape == (13, 64, 64, 3)
    reply = httpx.post(f"{gateway.url}/v1/videos", data=form | {"num_frames": 17}, files=files)
    assert "enough for 13 frames" in reply.json()["error"]["message"]
    worker.send_signal(signal.SIGINT)
