"""Every stage of the large families, built as for a GPU and in a GPU's types, on a CPU that only keeps the books."""

from concurrent.futures import Future, ThreadPoolExecutor

import numpy as np
import pytest
import torch

from in_process import Run, complete, load_stage
from pretend_gpu import PretendGpu, pretend
from stagemesh.bus import wire
from stagemesh.messages import Audio, Brief, Conversation, Image, Message, Part, Text, Video
from stagemesh.nn import graphs

pytestmark = [pytest.mark.slow, pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real one")]

SOUND = Audio(np.random.default_rng(0).normal(0, 0.1, 24000).astype(np.float32), 16000)
PICTURE = np.random.default_rng(0).integers(0, 256, (64, 64, 3), np.uint8)
MEDIA = [Part(image=Image(PICTURE)), Part(video=Video([PICTURE] * 2, 2, SOUND)), Part(audio=SOUND), Part(text="Hi")]


def at_once(pool, function, *arguments):
    (future := Future()).set_result(function(*arguments))
    return future


@pytest.mark.parametrize(
    ("family", "variant", "params"),
    [
        ("qwen3-omni", None, {}),
        ("qwen2.5-omni", None, {}),
        ("qwen3-tts", "CustomVoice", {"instructions": "Slowly.", "non_streaming_mode": False}),
        ("qwen3-tts", "Base", {"ref_audio": SOUND, "ref_text": "Hi."}),
        ("qwen3-tts", "Base", {"speaker_embedding": [0.5] * 64}),
    ],
)
def test_no_stage_mixes_the_devices(dummy, monkeypatch, family, variant, params):
    folder, speaks = dummy(family, variant), {"max_new_tokens": 6, **params}
    chunks = [Text("Hello.")] if variant else [Conversation([Message("user", MEDIA)])]
    stages = [] if variant else [("thinker", {"engine": "native"}, {"max_tokens": 4})]
    pretend(monkeypatch)
    monkeypatch.setattr(graphs, "wanted", lambda *_: False)
    monkeypatch.setattr(ThreadPoolExecutor, "submit", at_once)  # the books are kept for one thread
    for name, options, asked in [*stages, ("talker", {}, speaks), ("code2wav", {}, {})]:
        with PretendGpu() as books:
            run = Run(load_stage(folder, name, **options), chunks, **asked)
            run.job.readers = ["next"]
            (sent,) = complete([run])
        assert len(books.moved) > 20
        chunks = [wire.unpack(memoryview(b"".join(wire.pack(chunk))), type(chunk)) for chunk in sent]
    assert np.concatenate([chunk.samples for chunk in chunks if isinstance(chunk, Audio)]).std() > 0.01


@pytest.mark.parametrize(
    ("family", "variant"),
    [
        ("z-image", None), ("qwen-image", None), ("flux", None), ("flux", "2-klein-base"), ("sd3", None),
        ("wan2.2", "I2V-A14B"), ("wan-vace", None), ("helios", None), ("stable-audio", None),
    ],
)  # fmt: skip
def test_no_diffusion_stage_mixes_the_devices(dummy, monkeypatch, family, variant):
    folder, chunks = dummy(family, variant), [Brief("a cup", [PICTURE] * (family != "stable-audio"))]
    asked = {
        "num_inference_steps": 3,
        "true_cfg_scale"
        if "true_cfg_scale" in load_stage(folder, "encode").description.parameters
        else "guidance_scale": 3,
    }
    pretend(monkeypatch)
    for name in "encode", "denoise", "decode":
        with PretendGpu() as books:
            (sent,) = complete([Run(stage := load_stage(folder, name), chunks, **asked)])
            assert len(books.moved) > 20 and stage
        chunks = [wire.unpack(memoryview(b"".join(wire.pack(chunk))), type(chunk)) for chunk in sent]
    assert {type(chunk).__name__ for chunk in chunks} & {"Picture", "Clip", "Audio"}
