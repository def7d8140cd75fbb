"""The two Piper stages against the voice's uncut graph."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest
from onnx import helper, numpy_helper
from piper_tts import PiperVoice

from harness import PIPER, thorough
from stagemesh.checkpoint import Checkpoint
from stagemesh.graph import StageSpec
from stagemesh.messages import Audio, End, Params, Request, Step, Text
from stagemesh.stage import Context, Job
from stagemesh_codec.piper_acoustic import PiperAcoustic
from stagemesh_codec.piper_graph import PiperLatents
from stagemesh_codec.piper_vocoder import PiperVocoder

pytestmark = pytest.mark.slow

SENTENCE = "Unquestionably extraordinary responsibilities characterise internationalisation."  # one long utterance


def stages_of(path):
    context = Context("s", StageSpec("codec", "", str(path)), lambda: None, lambda: 2)
    return PiperAcoustic(context), PiperVocoder(context)


def run(stage, inputs, history=(), voice=None):
    outputs = []
    request = Request("r", "", "speech", {"s": Step(["in"], Params(voice=voice))}, 5, 0)
    stage.admit(job := Job(request, "s", history, lambda _, output: outputs.append(output)))
    for chunk in (*inputs, None):
        stage.feed(job, "in", chunk)
        while stage.step():
            pass
    stage.drop(job)
    assert outputs.pop() == End("done")
    return [chunk for _, chunk in outputs]


def waveform(chunks):
    return np.concatenate([chunk.samples for chunk in chunks if isinstance(chunk, Audio)])


def decibels_apart(signal, other):
    return 20 * np.log10(np.linalg.norm(signal) / np.linalg.norm(signal - other))


def uncut(path, frames, **extra):
    """The voice's own graph, with only its two random nodes replaced by the noise that the seed gives."""
    voice, model, random = PiperVoice.load(path), onnx.load(path), np.random.default_rng([5, 0])
    ids = voice.phonemes_to_ids(*voice.phonemize(SENTENCE))
    nodes = [node for node in model.graph.node if node.op_type == "RandomNormalLike"]
    for node, shape in zip(nodes, [(1, 2, len(ids)), (1, 192, frames)], strict=True):
        noise = numpy_helper.from_array(random.standard_normal(shape, np.float32))
        node.CopyFrom(helper.make_node("Constant", [], node.output, value=noise))
    scales = np.array([voice.config.noise_scale, voice.config.length_scale, voice.config.noise_w_scale], np.float32)
    inputs = {"input": np.array([ids]), "input_lengths": np.array([len(ids)]), "scales": scales, **extra}
    return onnxruntime.InferenceSession(model.SerializeToString()).run(None, inputs)[0].ravel()


@pytest.mark.parametrize("model", [PIPER, thorough("rhasspy/piper-voices/en/en_GB/cori/high/en_GB-cori-high.onnx")])
def test_chunks_equal_the_one_shot_decode_from_any_resume(model):
    path = Checkpoint(model).download()
    acoustic, vocoder = stages_of(path)
    latents = run(acoustic, [Text(SENTENCE)])
    chunks = run(vocoder, latents)
    whole = waveform(chunks)
    assert len(latents) > 2 and len(chunks) > 3 and np.abs(whole).max() > 0.1
    assert decibels_apart(whole, uncut(path, len(whole) // 256)) > 75  # the decoder magnifies the flow's rounding
    frames = np.hstack([chunk.frames for chunk in latents[:-1]])
    assert np.abs(whole - vocoder._decode(PiperLatents(frames, True, {}), 0, frames.shape[1])).max() < 2e-6
    for delivered in (1, 3, len(chunks) - 1, len(chunks)):
        resumed = chunks[:delivered] + run(vocoder, latents, chunks[:delivered])
        assert np.abs(waveform(resumed) - whole).max() < 2e-6 and resumed[-1] == chunks[-1]


def test_a_voice_with_several_speakers(tmp_path):
    """Made from the one-speaker voice, with a speaker vector added to the decoder where VITS adds it."""
    source, path = Checkpoint(PIPER).download(), tmp_path / "two.onnx"
    model = onnx.load(source)
    graph = model.graph
    next(weight for weight in graph.initializer if weight.name == "sid").name = "misnamed"  # an accident of its export
    for node in graph.node:
        node.input[:] = ["misnamed" if name == "sid" else name for name in node.input]
    at, first = next((i, node) for i, node in enumerate(graph.node) if "dec.conv_pre.weight" in node.input)
    graph.node.insert(at + 1, helper.make_node("Add", ["unconditioned", "speaker"], list(first.output)))
    first.output[0] = "unconditioned"
    graph.node.insert(0, helper.make_node("Gather", ["speakers", "sid"], ["speaker"]))
    graph.initializer.append(
        numpy_helper.from_array(np.random.default_rng(0).normal(0, 0.1, (2, 256, 1)).astype("f"), "speakers")
    )
    graph.input.append(helper.make_tensor_value_info("sid", onnx.TensorProto.INT64, [1]))
    onnx.save(model, path)
    config = json.loads(source.with_suffix(".onnx.json").read_text()) | {
        "num_speakers": 2,
        "speaker_id_map": {"a": 0, "b": 1},
    }
    path.with_suffix(".onnx.json").write_text(json.dumps(config))

    acoustic, vocoder = stages_of(path)
    a, b = (waveform(run(vocoder, run(acoustic, [Text(SENTENCE)], voice=name))) for name in acoustic.description.voices)
    assert decibels_apart(b, uncut(path, len(b) // 256, sid=np.array([1]))) > 75 and decibels_apart(a, b) < 50
