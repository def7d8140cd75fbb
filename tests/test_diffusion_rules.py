"""The denoiser's schedule, a model's limits and what is downloaded, with no tensors."""

import re

from huggingface_hub.utils import filter_repo_objects
from hypothesis import given
from hypothesis import strategies as st

from stagemesh.canvas import Canvas
from stagemesh.checkpoint import Checkpoint
from stagemesh.errors import RequestError
from stagemesh.messages import Brief, Params
from stagemesh_diffusion.schedule import Waiting, next_batch

VIDEO = Canvas(Params(width=832, height=480, num_frames=81, fps=16), 1280 * 720, 200, 241, frame_multiple=4)


def simulate(jobs, most_tokens):
    """Each job is (arrival, tokens, steps), and a step takes a unit of time for each token. Returns when each ends."""
    now, left, ends = 0, [steps for _, _, steps in jobs], {}
    while len(ends) < len(jobs):
        here = [i for i, job in enumerate(jobs) if job[0] <= now and left[i]]
        waiting = [Waiting(jobs[i][1], jobs[i][1], jobs[i][2], left[i], now - jobs[i][0]) for i in here]
        batch = [here[i] for i in next_batch(waiting, most_tokens)]
        assert bool(batch) == bool(here) and len({jobs[i][1] for i in batch}) <= 1 and len(set(batch)) == len(batch)
        assert len(batch) <= 1 or sum(jobs[i][1] for i in batch) <= most_tokens
        now = now + sum(jobs[i][1] for i in batch) if batch else min(job[0] for job in jobs if job[0] > now)
        for i in batch:
            left[i] -= 1
            ends |= {} if left[i] else {i: now}
    return [ends[i] for i in range(len(jobs))]


@given(
    st.lists(st.tuples(st.integers(0, 300), st.sampled_from([1, 4, 16]), st.integers(1, 30)), min_size=1, max_size=10)
)
def test_every_job_ends_and_no_time_is_wasted(jobs):
    assert max(simulate(jobs, 16)) <= max(job[0] for job in jobs) + sum(tokens * steps for _, tokens, steps in jobs)


@given(st.lists(st.integers(0, 100), min_size=2, max_size=8, unique=True))
def test_jobs_of_one_size_end_in_the_order_in_which_they_came(arrivals):
    ends = simulate([(arrival, 4, 10) for arrival in sorted(arrivals)], 8)
    assert ends == sorted(ends)


@given(st.integers(1, 20), st.sampled_from([4, 64]))
def test_a_short_job_takes_under_a_quarter_of_a_first_come_queue(steps_done, long_tokens):
    arrival = steps_done * long_tokens
    short = simulate([(0, long_tokens, 50), (arrival, 4, 4)], 16)[1] - arrival
    assert short < (50 * long_tokens - arrival + 16) / 4


def test_a_long_job_is_not_starved_by_short_ones_that_would_fill_the_device():
    ends = simulate([(0, 16, 10), *((8 * i, 4, 2) for i in range(600))], 4)
    assert ends[0] < max(ends) / 2


@given(st.integers(1, 10_000), st.integers(1, 10_000))
def test_the_size_that_a_refusal_suggests_is_accepted(width, height):
    try:
        VIDEO.fit(Params(width=width, height=height), Brief("a wave"))
    except RequestError as error:
        width, height = map(int, re.search(r"as in (\d+)x(\d+)", error.message).groups())
        VIDEO.fit(Params(width=width, height=height), Brief("a wave"))
    assert width % 16 == height % 16 == 0 and width * height <= 1280 * 720


@given(st.floats(0.01, 15))
def test_seconds_become_the_nearest_valid_number_of_frames(seconds):
    frames = VIDEO.fit(Params(seconds=seconds), Brief("a wave")).num_frames
    assert frames % 4 == 1 and abs(frames - seconds * 16) <= 2


def test_a_stage_fetches_its_own_weights_and_no_copies(monkeypatch, tmp_path):
    hub = [
        "model_index.json", "flux1-dev.safetensors", "pipeline.py", "tokenizer/spiece.model", "vae/config.json",
        "vae/diffusion_pytorch_model.safetensors", "vae/diffusion_pytorch_model.fp16.safetensors",
        "vae/diffusion_pytorch_model.bin", "transformer/config.json", "transformer/diffusion_pytorch_model.safetensors",
    ]  # fmt: skip
    fetched = []

    def snapshot(repo, allow_patterns, ignore_patterns, **_):
        fetched[:] = filter_repo_objects(hub, allow_patterns=allow_patterns, ignore_patterns=ignore_patterns)
        return tmp_path

    (tmp_path / "model_index.json").write_text('{"_class_name": "FluxPipeline"}')
    monkeypatch.setattr("huggingface_hub.hf_hub_download", lambda repo, file, **_: tmp_path / file)
    monkeypatch.setattr("huggingface_hub.snapshot_download", snapshot)
    Checkpoint("maker/painter").download(["vae"])
    assert fetched == [hub[i] for i in (0, 3, 4, 5, 8)]
    Checkpoint("maker/painter").download()
    assert fetched == [hub[i] for i in (0, 3, 4, 5, 8, 9)]
