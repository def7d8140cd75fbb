"""The native engine against transformers, on tiny random checkpoints of each architecture."""

import gc
import random
from unittest import mock

import numpy as np
import pytest
import safetensors.torch
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from in_process import Run, complete, load_stage
from stagemesh.errors import SetupError
from stagemesh.messages import Audio, Conversation, Message, Params, Part, Request, Step
from stagemesh.stage import Job
from stagemesh_llm.engine import EngineOptions, Input, NativeOptions, Sequence
from stagemesh_llm.native import causal, sampler
from stagemesh_llm.native.engine import NativeEngine

SHAPE = {
    "vocab_size": 300, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 4,
    "num_key_value_heads": 2, "head_dim": 128, "max_position_embeddings": 512,
}  # fmt: skip
MOE = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
LLAMA3 = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 1e4}
ARCHITECTURES = {
    "llama": {
        "attention_bias": True,
        "mlp_bias": True,
        "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 64},
    },
    "mistral": {"sliding_window": None},
    "qwen2": {"tie_word_embeddings": True},
    "qwen3": {},
    "qwen2_moe": MOE | {"shared_expert_intermediate_size": 48},
    "qwen3_moe": MOE | {"norm_topk_prob": True, "mlp_only_layers": [1]},
    "gemma2": {"sliding_window": 16},  # not covered, so it runs on transformers' code
}


def checkpoint(path, name, stored=torch.bfloat16):
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(name, **SHAPE, **ARCHITECTURES[name])
    )
    for weight in model.parameters():  # by fan-in, so that every weight matters
        weight.data = (
            torch.randn_like(weight) / weight.shape[-1] ** 0.5 if weight.ndim > 1 else torch.rand_like(weight) + 0.5
        )
    model.to(stored).save_pretrained(path)
    return transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32, attn_implementation="eager")


def engine_for(path, dtype="auto", **native):
    return NativeEngine(path, EngineOptions(dtype=dtype, native=NativeOptions(device="cpu", **native)), lambda: 1)


def submit(engine, prompt, count, seed=0, output=(), embeds=None, media=(), **params):
    tokens, ends = [], []
    job = Job(
        Request("r", "", "completion", {"s": Step([], Params())}, seed, 0), "s", [], lambda _, end: ends.append(end)
    )
    sequence = Sequence(
        job, Input(prompt, embeds, dict(media)), Params(**params), count, frozenset(), tokens.append, list(output)
    )
    sequence.tokens, sequence.ends = tokens, ends
    engine.submit(sequence)
    return sequence


def finish(engine):
    while engine.step():
        pass


@pytest.mark.parametrize(
    ("name", "stored"), [*((name, torch.bfloat16) for name in ARCHITECTURES), ("llama", torch.float32)]
)
def test_a_crowded_batch_equals_transformers(tmp_path, name, stored):
    """Staggered arrivals, chunked prefill, and a pool so small that sequences are preempted."""
    reference, rng = checkpoint(tmp_path, name, stored), random.Random(0)
    assert causal.is_paged(reference.config) == (name != "gemma2")
    engine, sequences = engine_for(tmp_path, cache_mb=1, prefill_tokens=24), []
    for length in (1, 30, 2, 97, 33, 64):
        sequences.append(submit(engine, [rng.randrange(300) for _ in range(length)], 40, temperature=0, logprobs=0))
        engine.step()
    finish(engine)
    for sequence in sequences:
        logits = reference(torch.tensor([sequence.input.ids + sequence.output])).logits[0, -41:-1].detach()
        assert sequence.output == logits.argmax(-1).tolist()
        assert [token.logprobs[0][1] for token in sequence.tokens] == pytest.approx(
            logits.log_softmax(-1).amax(-1).tolist(), abs=1e-4
        )


def test_an_uncovered_vision_model_keeps_each_sequences_positions_apart(tmp_path):
    torch.manual_seed(0)
    rope = {"rope_type": "default", "mrope_section": [2, 3, 3], "rope_theta": 100.0}
    config = transformers.Qwen2VLConfig(
        text_config={key: value for key, value in SHAPE.items() if key != "head_dim"}
        | {"rope_parameters": rope, "initializer_range": 0.2, "bos_token_id": None, "eos_token_id": None},
        vision_config={"depth": 1, "embed_dim": 32, "hidden_size": 64, "num_heads": 2},
        image_token_id=299, vision_start_token_id=298,
    )  # fmt: skip
    (reference := transformers.Qwen2VLForConditionalGeneration(config).eval()).save_pretrained(tmp_path)
    engine, sequences = engine_for(tmp_path), []
    for side in (4, 12):
        ids = [5, 298, *[299] * (side * side // 4), 6, 7]
        media = {"pixel_values": torch.randn(side * side, 1176), "image_grid_thw": torch.tensor([[1, side, side]])}
        media["mm_token_type_ids"] = (torch.tensor([ids]) == 299).int()
        sequences.append(submit(engine, ids, 12, media=media, temperature=0))
    sequences.append(submit(engine, [1, 2, 3], 12, temperature=0))
    finish(engine)
    for sequence in sequences:
        ids, reference.model.rope_deltas = torch.tensor([sequence.input.ids]), None
        assert sequence.output == reference.generate(ids, **sequence.input.media, max_new_tokens=12)[0, -12:].tolist()


@pytest.fixture(scope="module")
def qwen(tmp_path_factory):
    checkpoint(path := tmp_path_factory.mktemp("qwen"), "qwen3")
    return path


def test_a_seeded_sample_is_the_same_alone_batched_and_resumed(qwen):
    engine = engine_for(qwen)
    params = {
        "temperature": 1.2,
        "top_p": 0.9,
        "frequency_penalty": 0.5,
        "presence_penalty": 0.3,
        "repetition_penalty": 1.2,
    }
    alone = submit(engine, [5, 6, 7], 50, 1, **params)
    finish(engine)
    batch = [
        submit(engine, [5, 6, 7], 50, seed, alone.output[:done], **params) for seed, done in [(1, 0), (1, 20), (2, 0)]
    ]
    finish(engine)
    assert [sequence.output == alone.output for sequence in batch] == [True, True, False]


def test_an_input_that_overflows_fails_alone_and_poisons_no_page(qwen):
    engine = engine_for(qwen)
    good = submit(engine, [1, 2], 8, top_p=0.5)
    bad = submit(engine, [0] * 20, 8, embeds=torch.full((20, 64), torch.inf).numpy(), top_p=0.5)
    engine.step()
    engine.abort(bad)
    after = submit(engine, [1, 2], 8, top_p=0.5)
    finish(engine)
    assert "NaN" in bad.ends[0].message and len(good.output) == 8 and after.output == good.output


def test_prompts_that_begin_alike_are_computed_once_and_get_the_same_answers(qwen, monkeypatch):
    start, results = random.Random(0).choices(range(300), k=100), []
    for kept in 0, 1000:
        engine = engine_for(qwen, prefill_tokens=64, prefix_tokens=kept)
        monkeypatch.setattr(engine._model, "forward", forward := mock.Mock(wraps=engine._model.forward))
        choices = [submit(engine, start, 30, seed) for seed in range(3)]
        finish(engine)
        later = [submit(engine, start + choices[0].output + [7], 5), submit(engine, [1, *start[1:]], 5)]
        finish(engine)
        computed = sum(end - first for call in forward.call_args_list for _, first, end in call.args[0])
        results.append(([sequence.output for sequence in choices + later], computed))
        assert engine.cache_pages == 0
    assert results[0][0] == results[1][0] and results[0][1] - results[1][1] >= 64 + 96 + 128


def test_bfloat16_is_close(qwen):
    logprobs = []
    for dtype in ("float32", "bfloat16"):
        engine = engine_for(qwen, dtype)
        sequence = submit(engine, list(range(40)), 4, logit_bias={9: 100}, logprobs=0)
        finish(engine)
        logprobs.append([token.logprobs[0][1] for token in sequence.tokens])
    assert logprobs[0] != logprobs[1] and logprobs[0] == pytest.approx(logprobs[1], abs=0.15)


def test_a_missing_weight_is_named(tmp_path):
    checkpoint(tmp_path, "qwen3")
    weights = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    del weights["model.norm.weight"]
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors")
    with pytest.raises(SetupError, match=r"model\.norm\.weight"):
        engine_for(tmp_path)


@pytest.mark.parametrize("varied", ["seeds", "positions"])
def test_samples_follow_the_distribution(varied):
    probs, count = torch.zeros(700), 20_000
    probs[[0, 3, 255, 256, 699]] = torch.tensor([0.1, 0.2, 0.05, 0.4, 0.25])
    keys = {"seeds": [7] * count, "positions": [7] * count} | {varied: list(range(count))}
    shares = sampler.draw(probs.expand(count, -1), **keys).bincount(minlength=700) / count
    assert (shares - probs).abs().max() < 0.012 and not shares[probs == 0].any()


@given(st.integers(0, 1000), st.floats(0.1, 30), st.integers(0, 600), st.floats(0, 0.999))
def test_top_k_and_top_p_keep_what_transformers_keeps(seed, spread, top_k, top_p):
    logits = torch.randn(1, 500, generator=torch.Generator().manual_seed(seed)) * spread
    probs = logits[0].softmax(-1)
    sampler.truncate(probs, Params(top_k=top_k, top_p=top_p))
    kept = transformers.TopPLogitsWarper(top_p)(None, transformers.TopKLogitsWarper(top_k or 500)(None, logits))
    assert torch.equal(probs > 0, kept[0].isfinite())
    together = logits.softmax(-1).repeat(3, 1)
    sampler.truncate_together(together, [Params(top_k=top_k, top_p=top_p), Params(top_k=-1), Params(top_k=1)])
    assert torch.equal(together[0], probs) and together[1].equal(logits[0].softmax(-1))
    assert together[2].count_nonzero() == 1


@pytest.mark.slow
def test_a_requests_media_are_freed_without_a_garbage_collection(dummy):
    sound = Audio(np.random.default_rng(0).normal(0, 0.1, 16000).astype(np.float32), 16000)
    thinker = load_stage(dummy("qwen3-omni"), "thinker", engine="native")
    runs = [
        Run(thinker, [Conversation([Message("user", [Part(audio=sound)])])], max_tokens=2),
        Run(load_stage("openai/whisper-tiny", "asr", engine="native"), [sound], language="en", temperature=0),
    ]
    gc.collect()
    gc.disable()
    try:
        for run in runs:
            complete([run])
            assert not [one for one in gc.get_objects() if type(one) is Sequence and one.job is run.job]
    finally:
        gc.enable()
