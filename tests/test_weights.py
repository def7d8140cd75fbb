"""Dummy checkpoints, and what each stage does with a checkpoint's tensors."""

import hashlib
import json
import shutil

import pytest
import torch
import transformers

from harness import edited
from in_process import Run, complete, load_stage
from pretend_gpu import pretend
from stagemesh import dummy as dummies
from stagemesh import memory, targets
from stagemesh.errors import SetupError
from stagemesh.local.broker import free_port
from stagemesh.messages import Text
from stagemesh.nn import placement, weights
from stagemesh.ops import fit
from stagemesh.stage import Context
from stagemesh.tensors import list_tensors
from stagemesh_llm.qwen.dummy_omni import stored_shapes

pytestmark = pytest.mark.slow

# Of model.safetensors.index.json in Qwen/Qwen3-Omni-30B-A3B-Instruct: the SHA-256 of its 28,010 names, sorted and
# joined by newlines, and its `total_parameters`.
REAL_NAMES, REAL_PARAMETERS = "e25540b427070f9588d69d8ef82bfb1ec790bfc9e7f72197cfb5bd1dc063fd73", 35_259_818_545


def digest(names):
    return hashlib.sha256("\n".join(sorted(names)).encode()).hexdigest()


@pytest.fixture(scope="module")
def full(tmp_path_factory):
    dummies.write("qwen3-omni", folder := tmp_path_factory.mktemp("full"), "full", None, 0, False)
    return folder


def test_the_full_dummy_is_the_published_qwen3_omni(full):
    entries = list_tensors(full)
    assert digest(entries) == REAL_NAMES and sum(entry.count for entry in entries.values()) == REAL_PARAMETERS


def test_each_published_tensor_is_read_by_its_own_stage(dummy, full, tmp_path, monkeypatch):
    """The checkpoint is as deep as the real one, with as many experts, and as narrow as the tiny one."""

    def deepen(tiny, real):
        counts = "num_hidden_layers", "num_experts", "encoder_layers", "depth", "deepstack_visual_indexes"
        return {
            k: deepen(v, real[k]) if isinstance(v, dict) else real[k] if k in counts else v for k, v in tiny.items()
        }

    folder = shutil.copytree(dummy("qwen3-omni"), tmp_path / "deep", ignore=shutil.ignore_patterns("*.safetensors"))
    configs = (json.loads((one / "config.json").read_text()) for one in (folder, full))
    dummies.write_json(folder / "config.json", deepen(*configs))
    shapes = stored_shapes(transformers.Qwen3OmniMoeForConditionalGeneration, folder)
    assert digest(shapes) == REAL_NAMES
    monkeypatch.setattr(dummies, "SHARD", 20 << 20)
    dummies.save(folder, dummies.recipes(shapes, "BF16", {}), True)
    assert len(list(folder.glob("model-*.safetensors"))) > 3

    read, original = set(), weights.Weights.__getitem__
    monkeypatch.setattr(weights.Weights, "__getitem__", lambda w, name: read.add(w._prefix + name) or original(w, name))
    for stage, borrowed in ("thinker", set()), ("talker", {"thinker.model.embed_tokens.weight"}), ("code2wav", set()):
        read.clear()
        load_stage(folder, stage)
        assert read == {name for name in shapes if name.startswith(stage)} | borrowed


@pytest.mark.parametrize(
    ("family", "stage", "name"),
    [
        ("qwen3-omni", "thinker", "thinker.visual.merger_list.1.ln_q.bias"),
        ("qwen3-omni", "thinker", "thinker.model.layers.2.mlp.experts.3.up_proj.weight"),
        ("qwen3-omni", "talker", "talker.model.layers.1.self_attn.q_norm.weight"),
        ("qwen3-omni", "talker", "talker.model.layers.0.mlp.shared_expert_gate.weight"),
        ("qwen3-omni", "code2wav", "code2wav.pre_transformer.layers.1.mlp_layer_scale.scale"),
        ("qwen2.5-omni", "talker", "talker.model.layers.0.self_attn.k_proj.bias"),
        ("qwen2.5-omni", "code2wav", "token2wav.code2wav_dit_model.proj_out.bias"),
        ("qwen3-tts", "talker", "talker.text_projection.linear_fc1.bias"),
        ("qwen3-tts", "code2wav", "decoder.pre_conv.conv.bias"),
    ],
)
def test_a_missing_or_unexpected_weight_is_named(dummy, tmp_path, family, stage, name):
    part = "speech_tokenizer" if name.startswith("decoder") else "."
    missing = edited(dummy(family), tmp_path / "a", lambda tensors: tensors.pop(name), part)
    with pytest.raises(SetupError, match=f"lacks these weights: {name}$"):
        load_stage(missing, stage)
    extra = edited(dummy(family), tmp_path / "b", lambda tensors: tensors.update({f"{name}2": torch.ones(1)}), part)
    with pytest.raises(SetupError, match=f"no place for: {name}2$"):
        load_stage(extra, stage)


def test_a_stray_weight_or_a_cut_file_stops_serve(cluster, dummy, tmp_path):
    broken = edited(dummy("qwen3-tts"), tmp_path, lambda tensors: tensors.update(stray=torch.ones(1)))
    run = cluster.run("serve", str(broken), "--port", str(free_port()))
    assert run.returncode and "no place for: stray" in run.stderr
    with (broken / "model.safetensors").open("r+b") as file:
        file.truncate(1 << 20)
    with pytest.raises(SetupError, match=r"cannot read .*model\.safetensors"):
        load_stage(broken, "talker")


def test_dummy_is_seeded_needs_no_weight_files_and_overwrites_nothing(cluster, dummy, tmp_path):
    assert not cluster.run("dummy", "qwen3-tts", "drawn", "--no-weights").returncode
    assert "not empty" in cluster.run("dummy", "qwen3-tts", "drawn").stderr
    assert not list(tmp_path.rglob("*.safetensors"))
    dummies.write("qwen3-tts", tmp_path / "other", "tiny", None, 1, False)
    stages = [
        load_stage(one, "talker", device="cpu") for one in (dummy("qwen3-tts"), tmp_path / "drawn", tmp_path / "other")
    ]
    stored, drawn, other = (complete([Run(stage, [Text("Hi.")], max_new_tokens=5)]) for stage in stages)
    assert stored == drawn != other


def test_the_published_qwen3_omni_is_planned_onto_one_h100_and_refused_by_a_smaller_card(full, monkeypatch):
    stages, total = targets.resolve(str(full)).stages, 81_079 << 20

    def budget(name):
        others = [pair for pair in stages.items() if pair[0] != name]
        return placement.budget(Context(name, stages[name], None, None, others))

    pretend(monkeypatch, 2)
    monkeypatch.setattr(placement, "device_memory", lambda index: total)
    budgets = {name: budget(name) for name in stages}
    assert 0.97 * total < sum(one.total for one in budgets.values()) < total
    assert budgets["thinker"].cache > 32768 * 2 * 48 * 4 * 128 * 2 and budgets["talker"].cache > 16384 * 20480
    total = 48 * memory.GB
    with pytest.raises(SetupError, match=r"47\.0 GiB.*thinker 63\.5"):
        budget("talker")
    stages["talker"].options = stages["code2wav"].options = {"device": "cuda:1"}
    assert budget("thinker") is None and budget("talker").cache > 30 * memory.GB


def test_doctor_makes_the_workers_plan_for_each_replica(full, monkeypatch):
    def report(options, counts=()):
        pipelines = targets.resolve_all([str(full)], None, options)
        return list(fit.check(targets.replicas(pipelines, targets.count_replicas(pipelines, counts))))

    assert "Use a GPU" in report([], ["thinker=64"])[0].fix
    pretend(monkeypatch, 3)
    monkeypatch.setattr(placement, "device_memory", lambda index: 81_079 << 20)
    assert [finding.fix for finding in report([])] == [None] * 3
    assert "need more" in report([], ["thinker=1:2"])[0].text
    spread = report(["thinker.devices=1,2"], ["thinker=1:2"])
    assert [finding.text.split(":")[0][-1] for finding in spread if finding.fix is None] == list("1200")
