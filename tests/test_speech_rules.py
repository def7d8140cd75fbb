"""Properties of the parts of speech serving that need no model."""

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from harness import video_file
from stagemesh import memory
from stagemesh.errors import SetupError
from stagemesh.playback import Player
from stagemesh.settings import Settings
from stagemesh_codec.pacing import due, frames_to_decode, frames_to_launch
from stagemesh_gateway.media import Decoder
from stagemesh_llm.talker.bundles import Bundler
from stagemesh_llm.talker.sampling import Chooser, Rule, noise_offsets, noise_table


@given(st.integers(0, 200), st.booleans(), st.integers(0, 500), st.floats(-50, 500))
def test_a_codec_holds_frames_back_only_from_a_listener_with_time_to_wait(available, ended, sent, in_hand):
    frames = frames_to_decode(available, ended, sent, in_hand, 32)
    assert 0 <= frames <= min(available, 32, sent + 1)
    if available and not frames:
        assert not ended and sent and in_hand >= 2 * (available + 1)


@given(st.integers(0, 200), st.booleans(), st.booleans(), st.integers(1, 1024), st.floats(-1, 40))
def test_frames_gather_for_a_graph_only_while_the_listener_can_wait(available, started, ended, streams, in_hand):
    frames, wait = frames_to_launch(available, ended, streams, 32), due(0, in_hand, streams, started, ended)
    assert frames in ((1, 2, 4, 8, 16, 32) if available else (0,)) and (ended or frames <= available)
    assert 0 <= wait <= (max(0, in_hand) / 3 if started else 0.11) and not (ended and wait > streams / 9000)


@given(st.integers(1, 1024), st.floats(0.002, 0.04), st.lists(st.floats(1, 2), min_size=100, max_size=100))
def test_bundles_never_leave_a_listener_dry_though_steps_are_uneven(crowd, period, delays):
    bundler, player, sizes, now = Bundler(), Player(), [], 0
    for made, delay in enumerate(delays, 1):
        now += period * delay
        if not bundler.holds(count := made - sum(sizes), crowd, now):
            bundler.sent(0.08 * count, now)
            player.add(0.08 * count, now)
            sizes.append(count)
    assert not player.underruns and max(sizes) <= (16 if crowd > 4 else 1) and sizes[0] <= max(1, crowd // 64)
    assert crowd <= 4 or period > 0.01 or len(sizes) < 15


CLAIMS = st.builds(
    memory.Claim,
    st.just("stage"),
    st.sampled_from([[0], [1], [0, 1]]),
    st.integers(1, 30 * memory.GB),
    st.booleans(),
    st.none(),
)


@given(st.lists(CLAIMS, min_size=1, max_size=5), st.randoms())
def test_a_memory_plan_fits_each_device_in_any_order_or_gives_the_numbers(claims, rng):
    total = 80 * memory.GB
    try:
        budgets = [memory.plan(claim, claims, total) for claim in claims]
    except SetupError as error:
        assert "78.4 GiB" in str(error) and sum(claim.least(total) for claim in claims) >= int(0.98 * total)
        return
    assert budgets == [memory.plan(claim, rng.sample(claims, len(claims)), total) for claim in claims]
    for device in 0, 1:
        assert sum(one.total for one, claim in zip(budgets, claims, strict=True) if device in claim.devices) < total


@pytest.mark.parametrize(("temperature", "top_k", "top_p"), [(0.9, 50, 1), (1, 50, 0.8), (0.5, 0, 0.5), (2, 0, 1)])
def test_codes_are_drawn_as_transformers_would_draw_them(temperature, top_k, top_p):
    logits, count = 2 * torch.randn(1, 200, generator=torch.Generator().manual_seed(0)), 20000
    expected = transformers.TopKLogitsWarper(top_k or 200)(None, logits / temperature)
    expected = transformers.TopPLogitsWarper(top_p)(None, expected).softmax(-1)[0]
    rule = Rule.of(temperature, top_k, top_p, 200)
    choose = Chooser(torch.tensor([rule] * count), rule.top_k, noise_table(200, "cpu"))
    drawn = choose(logits.expand(count, -1), noise_offsets([7] * count, range(count), 1)).flatten()
    shares = drawn.bincount(minlength=200) / count
    assert not shares[expected == 0].any() and ((shares - expected).abs() <= 5 * (expected / count).sqrt() + 1e-4).all()


@pytest.mark.parametrize(
    ("pictures", "fps", "shown"), [(1, 2, [0]), (21, 2, [0, 5, 10, 15, 20]), (90, 0.5, [0, 20, 40, 60, 80])]
)
def test_a_timed_video_is_sampled_by_the_clock_and_halved_to_fit(pictures, fps, shown):
    data = video_file([np.full((32, 32, 3), 2 * i, np.uint8) for i in range(pictures)])  # ten a second
    video = Decoder(Settings(timed_video_frames=8)).timed_video(data, "p", 2, 16000)
    assert video.fps == fps and not video.sound
    np.testing.assert_allclose([frame.mean() / 2 for frame in video.frames], shown, atol=1.6)
