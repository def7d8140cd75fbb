"""The Qwen families against their references, by `stagemesh verify`: through HTTP, on tiny random checkpoints."""

import json
import subprocess

import pytest
import torch
import transformers

from harness import REFERENCE_PYTHON, VLLM_ARGS, VLLM_ENV, edited, thorough

pytestmark = pytest.mark.slow

VLLM = VLLM_ARGS | {"max_num_batched_tokens": 256, "max_model_len": 4096, "enable_prefix_caching": True}
ON_VLLM = "--set=thinker.engine=vllm", f"--set=thinker.vllm={json.dumps(VLLM)}"
LOADS_STRICTLY = """
import sys, transformers
from qwen_tts.core import Qwen3TTSTokenizerV2Model as Tokenizer
from qwen_tts.core.models import Qwen3TTSForConditionalGeneration as Model
load = transformers.PreTrainedModel.from_pretrained.__func__
for kind, folder in (Model, sys.argv[1]), (Tokenizer, sys.argv[1] + "/speech_tokenizer"):
    report = load(kind, folder, output_loading_info=True)[1]
    assert not any(report.values()), report
"""


def verify(cluster, checkpoint, *arguments, **settings):
    if (checkpoint / "speech_tokenizer").exists():
        arguments += ("--reference-python", REFERENCE_PYTHON)
    run = cluster.run("verify", str(checkpoint), "--json", "results.json", *arguments, **settings)
    assert (cluster.folder / "results.json").exists(), run.stderr
    results = {result["case"]: result for result in json.loads((cluster.folder / "results.json").read_text())}
    assert run.returncode == (not all(result["passed"] for result in results.values()))
    return results


def assert_equal(results, family):
    for result in results.values():
        assert result["choices"] and not result["different"] and result["passed"], result
        assert result["decibels"] > 60 and (family == "qwen2.5-omni" or result["audio_error"] < 1e-4), result


@pytest.mark.parametrize("kind", [thorough("CustomVoice"), thorough("VoiceDesign"), "Base"])
def test_qwen3_tts_equals_its_reference(cluster, dummy, kind):
    results = verify(cluster, dummy("qwen3-tts", kind))
    assert_equal(results, "qwen3-tts")
    assert results["past 300 frames"]["choices"] == 320 * 16


@pytest.mark.parametrize("engine", ["native", thorough("vllm")])
@pytest.mark.parametrize("family", ["qwen3-omni", "qwen2.5-omni"])
def test_omni_equals_its_reference(cluster, dummy, family, engine):
    arguments, settings = (ON_VLLM, VLLM_ENV) if engine == "vllm" else (["--set=thinker.native.prefill_tokens=50"], {})
    results = verify(cluster, dummy(family), "--dtype=float32", *arguments, **settings)
    assert_equal(results, family)
    assert {"text", "image", "audio", "video", "video with sound", "several turns"} < set(results)
    assert results["past 300 frames"]["choices"] > 60 + 300


@pytest.mark.parametrize(
    ("family", "end"), [("qwen3-tts", 2150), thorough("qwen3-omni", 2150), thorough("qwen2.5-omni", 8294)]
)
def test_text_and_speech_that_end_by_themselves_equal_the_reference(cluster, dummy, tmp_path, family, end):
    def give_ends_weights(tensors):
        for name, row, gain in ("talker.codec_head.weight", end, 2), ("thinker.lm_head.weight", 151645, 2.5):
            if name in tensors:
                tensors[name][row] = tensors[name][7] * gain

    results = verify(cluster, edited(dummy(family), tmp_path, give_ends_weights))
    assert_equal(results, family)
    assert results["past 300 frames"]["choices"] < (321 if family == "qwen2.5-omni" else 320 * 16)


@pytest.mark.thorough
def test_verify_fails_a_server_that_differs(cluster, dummy):
    results = verify(cluster, dummy("qwen3-tts"), "--set=talker.defaults.subtalker_temperature=1")
    assert all(result["different"] > 100 and not result["passed"] for result in results.values())


@pytest.mark.thorough
@pytest.mark.parametrize("fault", [[], ["--set=talker.defaults.subtalker_temperature=1"]])
def test_verify_tells_a_tie_among_experts_from_a_fault_in_bfloat16(cluster, dummy, fault):
    results = verify(cluster, dummy("qwen3-omni"), "--dtype=bfloat16", *fault)
    assert {result["passed"] for result in results.values()} == {not fault}, results


def test_verify_says_how_to_get_the_reference(cluster, dummy):
    assert "pip install qwen-tts" in cluster.run("verify", str(dummy("qwen3-tts"))).stderr


def test_the_references_load_every_dummy_weight(dummy):
    subprocess.run([REFERENCE_PYTHON, "-c", LOADS_STRICTLY, dummy("qwen3-tts", "Base")], check=True)
    for family, kind in ("qwen3-omni", "Qwen3OmniMoe"), ("qwen2.5-omni", "Qwen2_5Omni"):
        model = getattr(transformers, f"{kind}ForConditionalGeneration")
        load = transformers.PreTrainedModel.from_pretrained.__func__
        report = load(model, dummy(family), dtype=torch.float32, output_loading_info=True)[1]
        unexpected = [name for name in report.pop("unexpected_keys") if not name.endswith("inv_freq")]
        assert not unexpected and not any(report.values())
