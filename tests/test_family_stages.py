"""The stages of test_families.py, driven by hand: resumed at any point, short of cache, and built as for a GPU."""

import random

import numpy as np
import pytest
import torch

from harness import thorough
from in_process import Run, complete, load_stage, with_saves
from pretend_gpu import PretendGpu, pretend
from stagemesh import clauses
from stagemesh.bus import wire
from stagemesh.messages import Audio, Brief, Codes, Conversation, Message, Part, Picture, Text, Usage, Video
from stagemesh.nn import graphs

pytestmark = pytest.mark.slow

PICTURE = np.random.default_rng(0).integers(0, 256, (60, 64, 3), np.uint8)
SOUND = Audio(np.random.default_rng(0).normal(0, 0.1, 30000).astype(np.float32), 24000)
CLONED, TWO = {"ref_audio": SOUND, "ref_text": "Hi."}, Text("One thing happens, and then another thing does. " * 3)
THOUGHT = {"bot_task": "think", "max_tokens": 3}


def asking(*parts):
    return Conversation([Message("user", [*parts, Part(text="What?")])])


EDIT, HEARD = Brief("a cup", [PICTURE]), asking(Part(audio=SOUND))
CHAINS = {  # the input, and then each stage with its parameters
    "fish-s2": (Text("Hello."), {"voice": CLONED, "talker": {"max_new_tokens": 12}, "code2wav": {}}),
    "cosyvoice3": (Text("Hello."), {"voice": CLONED, "talker": {"max_new_tokens": 70}, "flow": {}, "vocoder": {}}),
    "bagel": (EDIT, {"thinker": THOUGHT, "denoise": {"num_inference_steps": 4}, "decode": {}}),
    "hunyuan-image-3": (EDIT, {"thinker": THOUGHT, "denoise": {"num_inference_steps": 2}, "decode": {}}),
    "dynin-omni speaks": (HEARD, {"token2text": {"max_tokens": 12, "max_new_tokens": 5}, "token2audio": {}}),
    "dynin-omni edits": (EDIT, {"token2text": {"num_inference_steps": 3}, "token2image": {}}),
}  # fmt: skip


def start(stage, chunks, params, readers, history=(), state=None):
    run = Run(stage, chunks, 1, history, state, **params)
    run.job.readers = readers
    return run


def sent(chunks):
    return [wire.unpack(memoryview(b"".join(wire.pack(chunk))), type(chunk)) for chunk in chunks]


def content(chunks):
    """As numbers, however they were cut into chunks."""
    fields = {"Audio": "samples", "Mel": "frames", "Codes": "frames", "Picture": "pixels", "Latents": "values"}
    parts = [getattr(one, fields[type(one).__name__]) for one in chunks if type(one).__name__ in fields]
    parts += [[one.token] for one in chunks if isinstance(one, Text) and one.token is not None]
    parts += [part for one in chunks if type(one).__name__ == "Primed" for part in one.segments]
    return np.concatenate([[], *(np.asarray(part, float).ravel() for part in parts)])


@pytest.mark.parametrize("chain", [thorough(one) if "hunyuan" in one else one for one in CHAINS])
def test_each_stage_resumes_from_any_point(dummy, chain):
    first, steps = CHAINS[chain]
    chunks, names = [first], list(steps)
    for i, name in enumerate(names):
        stage = load_stage(dummy(chain.split()[0]), name)
        given = stage, chunks, steps[name], names[i + 1 : i + 2]
        saves = with_saves(run := start(*given))
        assert stage.saves == bool(saves)
        cuts = [(None, run.chunks[:cut]) for cut in {1, len(run.chunks) // 2, len(run.chunks) - 1, len(run.chunks)}]
        for state, history in cuts + saves[:: 1 + len(saves) // 6] + [(state, run.chunks) for state, _ in saves[:1]]:
            (again,) = complete([start(*given, sent(history), state)])
            np.testing.assert_allclose(content(again), content(run.chunks), atol=2e-3, err_msg=name)
            assert [one for one in again if isinstance(one, Usage)] == [u for u in run.chunks if isinstance(u, Usage)]
        chunks = sent(run.chunks)
    assert content(chunks).std() > 0.01


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a real one")
@pytest.mark.parametrize("chain", CHAINS)
def test_no_stage_mixes_the_devices(dummy, monkeypatch, chain):
    first, steps = CHAINS[chain]
    folder, chunks, names = dummy(chain.split()[0]), [first], list(steps)
    pretend(monkeypatch)
    monkeypatch.setattr(graphs, "wanted", lambda *_: False)
    for i, name in enumerate(names):
        with PretendGpu() as books:
            stage = load_stage(folder, name, dtype="float32")
            (made,) = complete([start(stage, chunks, steps[name], names[i + 1 : i + 2])])
            assert len(books.moved) > 20 or (chain, name) == ("cosyvoice3", "voice")
        chunks = sent(made)
    assert any(isinstance(one, Audio | Picture) for one in chunks)


def test_cosyvoice_speaks_a_long_text_in_pieces_whatever_its_cache(dummy):
    folder, rng = dummy("cosyvoice3"), random.Random(0)
    (heard,) = complete([Run(load_stage(folder, "voice"), [TWO], **CLONED)])
    talker = load_stage(folder, "talker")
    talker.bound = lambda _: 60  # a dummy never stops by itself
    (spoken,) = complete([Run(talker, heard)])
    assert sum(isinstance(one, Usage) for one in spoken) == len(talker.cut(TWO.text)) > 1
    cut = 2 + next(i for i, one in enumerate(spoken) if isinstance(one, Usage))
    assert np.array_equal(content(complete([Run(talker, heard, 0, spoken[:cut])])[0]), content(spoken))
    flow = load_stage(folder, "flow")
    expected = content(complete([Run(flow, spoken)])[0])
    flow._room = 70
    for chunks in complete([Run(flow, spoken) for _ in range(3)], rng):
        np.testing.assert_allclose(content(chunks), expected, atol=2e-3)


def test_dynin_stops_at_a_stop_string_and_speaks_only_what_came_before(dummy):
    stage, question = load_stage(dummy("dynin-omni"), "token2text"), [asking(Part(video=Video([PICTURE] * 2)))]
    asked = {"max_tokens": 8, "temperature": 2, "num_inference_steps": 1}
    words = [one.text for one in complete([start(stage, question, asked, [])])[0] if isinstance(one, Text)]
    words = [word for word in words if word]
    asked |= {"stop": [words[-1]], "max_new_tokens": 3}
    (chunks,) = complete([start(stage, question, asked, ["token2audio"])])
    said = "".join(one.text for one in chunks if isinstance(one, Text))
    assert said and said == "".join(words).partition(words[-1])[0]
    (alone := start(stage, [Text(said)], {"max_new_tokens": 3}, ["token2audio"])).job.task = "speech"
    assert [one for one in complete([alone])[0] if isinstance(one, Codes)] == [
        c for c in chunks if isinstance(c, Codes)
    ]


def test_joining_sentences_loses_no_word():
    rng = random.Random(0)
    for _ in range(200):
        words = [rng.choice(["a", "word", "end.", "so,", "what?", "x" * 30]) for _ in range(rng.randrange(120))]
        pieces = clauses.joined(" ".join(words), len, (60, 100), 80, 0, 0)
        assert " ".join(pieces).split() == words and max(map(len, pieces)) <= 135
