"""The talker engine and the codecs, driven by hand: whatever the timing, a stream is what it would be alone."""

import random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import transformers

from in_process import Run, complete, load_stage, with_saves
from stagemesh.messages import Audio, Codes, Prompted, Text, ToolCall, Usage

pytestmark = pytest.mark.slow


def reply(rng, family):
    """A thinker's output."""
    ids, count = [151644, 872, *rng.choices(range(999), k=rng.randint(1, 70)), 151644, 77091, 198], rng.randint(2, 20)
    states = torch.randn(len(ids) + count, 64, generator=torch.Generator().manual_seed(count))
    texts = [Text("a", rng.randrange(999), state=states[i].numpy()) for i in range(count)]
    texts[-1].finish = "stop"
    return [Prompted(ids, states=states[: len(ids)] if family == "qwen2.5-omni" else None), *texts]


def spoken(outputs):
    """The count of tokens read is left out: speech may be cut before the last of them has come."""
    return [[chunk.output_tokens if isinstance(chunk, Usage) else chunk for chunk in chunks] for chunks in outputs]


def requests(stage, family, count=6, longest=50):
    rng = random.Random(0)
    return [
        Run(stage, reply(rng, family), i, max_new_tokens=rng.randint(4, longest), top_k=rng.choice([1, 20, 0]))
        for i in range(count)
    ]


@pytest.mark.parametrize("ahead", [False, True])
@pytest.mark.parametrize("family", ["qwen3-omni", "qwen2.5-omni"])
def test_late_text_a_full_cache_a_resume_and_running_ahead_change_no_code(dummy, family, ahead, monkeypatch):
    monkeypatch.setattr("stagemesh_llm.talker.bundles.MOST", 1)
    stage = load_stage(dummy(family), "talker", dtype="float32", prefill_tokens=16)
    alone = [complete([run])[0] for run in requests(stage, family)]
    expected = spoken(alone)
    stage.runs_ahead = ahead
    del stage._scheduler.free[:-6]  # room for about two of them
    assert spoken(complete(requests(stage, family), random.Random(1))) == expected
    for cut in 1, 3, -2, -1:
        runs = zip(requests(stage, family), alone, strict=True)
        resumed = [Run(stage, r.inputs[:-1], r.job.seed, chunks[:cut], **r.job.params.given()) for r, chunks in runs]
        assert spoken(complete(resumed, random.Random(cut))) == expected
    assert len(stage._scheduler.free) == 6 and len(stage._free) == stage.slots


def test_a_crowds_frames_are_bundled_and_resume_from_any_bundle(dummy, monkeypatch):
    stage = load_stage(dummy("qwen3-omni"), "talker", dtype="float32")

    def frames(outputs):
        return [[frame for chunk in chunks if isinstance(chunk, Codes) for frame in chunk.frames] for chunks in outputs]

    expected = frames(complete(requests(stage, "qwen3-omni", 3)))
    monkeypatch.setattr("stagemesh_llm.talker.bundles.CROWD", 0)
    monkeypatch.setattr("stagemesh_llm.talker.stage.time", SimpleNamespace(monotonic=float))  # far ahead of playback
    bundled = complete(requests(stage, "qwen3-omni", 3), random.Random(0))
    sizes = [len(chunk.frames) for chunks in bundled for chunk in chunks if isinstance(chunk, Codes)]
    assert frames(bundled) == expected and sizes[0] == 1 and max(sizes) > 3
    pairs = zip(requests(stage, "qwen3-omni", 3), bundled, strict=True)
    runs = [Run(stage, run.inputs[:-1], run.job.seed, chunks[:-4], **run.job.params.given()) for run, chunks in pairs]
    assert frames(complete(runs)) == expected


def test_a_talker_starts_on_the_first_token_waits_for_the_next_and_never_speaks_a_call(dummy):
    stage, prompted = load_stage(dummy("qwen3-omni"), "talker"), reply(random.Random(0), "qwen3-omni")[0]
    call = [Text("", 5), Text("", 6, calls=[ToolCall(0, "id", "f")]), Text("", 7, finish="tool_calls")]
    run = Run(stage, [prompted, Text("a", 1), Text("b", 2), *call])
    counts = []
    for _ in range(6):
        run.feed()
        while stage.step():
            pass
        counts.append(len(run.chunks))
    assert counts == [0, 1, 2, 2, 2, 2]


def codes(rng, count, groups=16):
    return [rng.choices(range(2048), k=groups) for _ in range(count)]


def joined(chunks):
    return np.concatenate([chunk.samples for chunk in chunks if isinstance(chunk, Audio)])


def test_code2wav_in_any_pieces_and_after_a_resume_equals_the_one_shot_decode(dummy):
    rng, stage = random.Random(0), load_stage(dummy("qwen3-omni"), "code2wav", device="cpu", slots=5)
    reference = transformers.Qwen3OmniMoeForConditionalGeneration.from_pretrained(dummy("qwen3-omni"), dtype="float32")
    streams = [codes(rng, count) for count in (1, 2, 40, 170, 333)]
    with torch.inference_mode():
        whole = [reference.code2wav(torch.tensor(stream).T[None]).flatten().numpy() for stream in streams]
    histories = [[] for _ in streams]
    for size in 1, 400, 7:
        inputs = [[Codes(stream[i : i + size]) for i in range(0, len(stream), size)] for stream in streams]
        outputs = complete([Run(stage, *pair) for pair in zip(inputs, [0] * 5, histories, strict=True)], rng)
        for chunks, expected in zip(outputs, whole, strict=True):
            np.testing.assert_allclose(joined(chunks), expected, atol=1e-5)
            assert len(chunks[0].samples) == 1920 - 555
        histories = [chunks[: rng.randint(0, len(chunks))] for chunks in outputs]


def test_token2wav_is_within_60_decibels_of_the_one_shot_decode_at_any_length(dummy):
    rng, stage = random.Random(0), load_stage(dummy("qwen2.5-omni"), "code2wav", device="cpu")
    reference = transformers.Qwen2_5OmniForConditionalGeneration.from_pretrained(dummy("qwen2.5-omni"), dtype="float32")
    streams, voice = [codes(rng, count, 1) for count in (1, 12, 13, 36, 37, 205)], reference.speaker_map["Ethan"]
    runs = [Run(stage, [Codes([], voice="Ethan"), *(Codes([one]) for one in frames)], 3) for frames in streams]
    for stream, chunks in zip(streams, complete(runs, rng), strict=True):
        torch.manual_seed(3)
        with torch.inference_mode():
            expected = reference.token2wav(torch.tensor(stream).T, voice["cond"], voice["ref_mel"]).numpy()
        assert np.sum((joined(chunks) - expected) ** 2) < 1e-6 * np.sum(expected**2)


def test_token2wav_resumes_from_a_save(dummy):
    stage = load_stage(dummy("qwen2.5-omni"), "code2wav", device="cpu")
    given = [Codes([], voice="Ethan"), *(Codes([one]) for one in codes(random.Random(0), 150, 1))]
    saves = with_saves(whole := Run(stage, given, 3))
    for i in (0, 2, len(saves) - 1):
        rest = with_saves(run := Run(stage, given, 3, history=whole.chunks[: i + 2], state=saves[i][0]))
        assert len(rest) <= len(saves) - i and np.array_equal(joined(run.chunks), joined(whole.chunks))
