"""The fused kernels and the graphs, against the plain steps: on a GPU if there is one, else in Triton's interpreter."""

import os
import random
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tape
from harness import thorough
from in_process import Run, complete, load_stage
from pretend_gpu import PretendGpu, pretend
from stagemesh.errors import SetupError
from stagemesh.messages import Codes, Conversation, Image, Message, Part, Prompted, Text
from stagemesh.nn.placement import Placement
from stagemesh.platforms import Platform
from stagemesh_llm.engine import EngineOptions, NativeOptions
from stagemesh_llm.native.engine import NativeEngine
from stagemesh_llm.talker.sampling import Chooser, Nucleus, Rule, noise_offsets, noise_table
from test_native import checkpoint, finish, submit
from test_talker import codes, joined, requests, spoken

pytestmark = pytest.mark.slow

GPU = torch.cuda.is_available()
DIRECT = bool(GPU or os.environ.get("TRITON_INTERPRET"))
direct = pytest.mark.skipif(not DIRECT, reason="test_in_tritons_interpreter runs it")


@pytest.fixture
def accelerate(monkeypatch):
    """After the call, stages are built as for an accelerator. The interpreter can afford only a few small graphs."""

    def switch():
        if not GPU:
            monkeypatch.setattr(Placement, "is_cpu", False)
            monkeypatch.setattr("stagemesh.nn.graphs.sizes_to", lambda most: [2, 16] if most > 16 else [most])
            monkeypatch.setattr("stagemesh_codec.qwen3_codec.Qwen3Codec.longest", 2)
            monkeypatch.setattr("stagemesh.nn.kernels.FLAT", 1 << 17)
            monkeypatch.setattr("stagemesh_codec.fused.FLAT", 1 << 17)
            monkeypatch.setattr("stagemesh_codec.fused._tiles", lambda *_: (2048, 32, 128, 4, 3))
            tape.install(monkeypatch)

    return switch


@direct
@pytest.mark.parametrize(("family", "frames"), [("qwen3-omni", 4), thorough("qwen2.5-omni", 8)])
def test_a_talkers_graphs_give_the_plain_codes(dummy, accelerate, family, frames):
    plain = load_stage(dummy(family), "talker", dtype="float32", graphs=False)
    expected = spoken(complete(requests(plain, family, 2, frames)))
    accelerate()
    stage = load_stage(dummy(family), "talker", dtype="float32", graphs=True, slots=2, prefill_tokens=40)
    assert stage.frames.graphs and stage.frames.stepper.graphs
    assert spoken(complete(requests(stage, family, 2, frames), random.Random(0))) == expected


@direct
@pytest.mark.thorough
def test_a_text_models_graphs_equal_transformers_in_a_crowded_batch(tmp_path, accelerate, monkeypatch):
    reference, rng = checkpoint(tmp_path, "qwen2_moe"), random.Random(0)
    accelerate()
    monkeypatch.setattr("stagemesh_llm.native.stepper.SHORT", 40)  # the longest prompt ends outside the graphs
    options = EngineOptions(dtype="float32", slots=3, native=NativeOptions(graphs=True, prefill_tokens=14, cache_mb=2))
    engine = NativeEngine(tmp_path, options, lambda: 1)
    assert engine._model.stepper.graphs
    sequences = [submit(engine, rng.choices(range(300), k=length), 4, temperature=0) for length in (1, 30, 45)]
    finish(engine)
    for sequence in sequences:
        logits = reference(torch.tensor([sequence.input.ids + sequence.output])).logits[0, -5:-1]
        assert sequence.output == logits.argmax(-1).tolist()


@direct
@pytest.mark.thorough
def test_a_thinkers_graphs_give_the_plain_tokens_and_states(dummy, accelerate):
    picture = Image(np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8))

    def answer(graphs):
        native = {"graphs": graphs}
        stage = load_stage(dummy("qwen3-omni"), "thinker", engine="native", dtype="float32", slots=1, native=native)
        run = Run(stage, [Conversation([Message("user", [Part(image=picture)])])], max_tokens=3, temperature=0)
        run.job.readers = ["talker"]
        (chunks,) = complete([run])
        assert bool(stage.engine._model.stepper.graphs) == graphs
        return [c.token for c in chunks if isinstance(c, Text)], next(c.states for c in chunks if type(c) is Prompted)

    tokens, states = answer(False)
    accelerate()
    found = answer(True)
    assert found[0] == tokens and torch.allclose(found[1], states, atol=1e-3)


@direct
@pytest.mark.parametrize("family", [thorough("qwen3-omni"), "qwen3-tts"])
def test_a_codecs_graphs_give_the_plain_sound(dummy, accelerate, family):
    streams = [codes(random.Random(count), count) for count in (1, 6, 4)]

    def sound(graphs):
        stage = load_stage(dummy(family), "code2wav", dtype="float32", graphs=graphs, slots=3)
        assert bool(stage.graphs) == graphs
        return [joined(chunks) for chunks in complete([Run(stage, [Codes(stream)]) for stream in streams])]

    expected = sound(False)
    accelerate()
    for found, plain in zip(sound(True), expected, strict=True):
        np.testing.assert_allclose(found, plain, atol=1e-2 if GPU else 1e-5)


@direct
@pytest.mark.thorough
@pytest.mark.parametrize("family", ["fish-s2", "cosyvoice3"])
def test_a_reading_talkers_graphs_give_the_plain_codes(dummy, accelerate, family):
    def speak(graphs):
        stage = load_stage(dummy(family), "talker", dtype="float32", graphs=graphs, slots=2)
        assert bool(stage.frames.graphs) == graphs
        return spoken(complete([Run(stage, [Text("Hi.")], seed, max_new_tokens=4) for seed in range(2)]))

    expected = speak(False)
    accelerate()
    assert speak(True) == expected


@direct
def test_the_kernel_chooses_what_the_plain_sampler_does():
    from stagemesh_llm.talker.fused import FusedChooser

    rng, device = random.Random(0), torch.device("cuda" if GPU else "cpu")
    rules = [
        Rule.of(rng.choice([0, 0.3, 1, 5]), rng.choice([0, 2, 50]), rng.choice([0.01, 0.8, 1]), 300) for _ in range(60)
    ]
    rules, noise = torch.tensor(rules, device=device), noise_table(300, device)
    logits = (torch.randn(60, 300, generator=torch.Generator().manual_seed(0)) * 3).to(device)
    given = logits, noise_offsets(range(60), range(60), 2).to(device)[:, 1:]
    for nucleus in Nucleus:
        assert FusedChooser(rules, noise, nucleus)(*given).equal(Chooser(rules, 300, noise, nucleus)(*given))
    assert set(FusedChooser(rules[:4], noise)(logits[:4] * torch.nan, given[1][:4]).flatten().tolist()) <= set(
        range(300)
    )


@direct
@pytest.mark.thorough
def test_graphs_that_disagree_are_not_used(dummy, accelerate, monkeypatch, caplog):
    accelerate()
    monkeypatch.setattr("stagemesh.nn.kernels.Fused.gate", lambda _, gate_up: gate_up.chunk(2, 1)[1].contiguous())
    monkeypatch.setattr("stagemesh.nn.kernels.FEW", 0)
    monkeypatch.setattr("stagemesh_codec.fused.joined", lambda old, seats, x, _: torch.cat([old[seats], x], 1))
    talker, codec = (load_stage(dummy("qwen3-omni"), name, graphs=True, slots=1) for name in ("talker", "code2wav"))
    assert not (talker.frames.graphs or talker.frames.stepper.graphs or codec.graphs)
    assert caplog.text.count("disagrees") == 3 and complete(requests(talker, "qwen3-omni", 1))[0]


@pytest.mark.skipif(DIRECT, reason="those tests run directly")
@pytest.mark.parametrize(("which", "count"), [("not thorough", 3), thorough("thorough", 7)])
def test_in_tritons_interpreter(which, count):
    """Triton reads that switch once, when it is imported."""
    command = [sys.executable, "-m", "pytest", "-q", "-m", which, __file__]
    run = subprocess.run(command, env=os.environ | {"TRITON_INTERPRET": "1"}, capture_output=True, text=True)
    assert not run.returncode and f"{count} passed" in run.stdout, run.stdout


@pytest.mark.skipif(DIRECT, reason="it needs Triton's compiler, and no GPU")
def test_every_kernel_compiles_for_an_h100_and_gets_tensors_of_that_device(dummy, monkeypatch):
    """No kernel runs, so the graphs are kept whatever they give."""
    import triton
    from triton.backends.compiler import GPUTarget

    from stagemesh_llm.talker import frames, fused

    with pytest.raises(SetupError, match="needs an accelerator"):
        load_stage(folder := dummy("qwen3-omni"), "talker", graphs=True)
    h100, launch, follows, compiled = GPUTarget("cuda", 90, 32), triton.JITFunction.run, frames.Frames._follows, {}
    driver = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: h100)

    def compile_once(kernel, *args, warmup, **kwargs):
        assert all(arg in books.moved for arg in args if isinstance(arg, torch.Tensor)), kernel
        if kernel.__name__ not in compiled:
            compiled[kernel.__name__] = launch(kernel, *args, warmup=True, **kwargs).asm["cubin"]
        args[0].zero_()

    pretend(monkeypatch)
    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(triton.JITFunction, "run", compile_once)
    monkeypatch.setattr("stagemesh.platforms.of", lambda _: Platform("cuda", "cuda", graphs_by_default=True))
    monkeypatch.setattr("stagemesh.nn.graphs.sizes_to", lambda most: [2, 16])
    monkeypatch.setattr("stagemesh.nn.graphs.agree", lambda *_: True)
    for module in "stagemesh.nn.kernels", "stagemesh_llm.native.fixed", "stagemesh_llm.talker.fused":
        monkeypatch.setattr(f"{module}.overlaps", lambda _: True)
    monkeypatch.setattr("stagemesh_codec.qwen3_codec.Qwen3Codec.longest", 2)
    monkeypatch.setattr(frames, "Chooser", lambda rules, _, *rest: fused.FusedChooser(rules, *rest))
    monkeypatch.setattr(frames.Frames, "_follows", lambda *given: follows(*given) or True)
    with PretendGpu() as books:
        talker, codec = (load_stage(folder, name, slots=2) for name in ("talker", "code2wav"))
        assert talker.frames.graphs and talker.frames.stepper.graphs and codec.graphs
        sound = complete([Run(codec, chunks) for chunks in complete(requests(talker, "qwen3-omni", 2, 6))])
    assert len(joined(sound[0])) and len(compiled) == 9 and all(compiled.values())
