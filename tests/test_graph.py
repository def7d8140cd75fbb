import codecs
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from harness import toy, write_pipeline
from stagemesh import targets
from stagemesh.errors import RequestError, SetupError
from stagemesh.graph import Description, Model, Node

DEMO = Model("demo", "f", 0, {
    "asr": Node(["input"], "transcript", Description(("chat", "transcription"), ("audio",), "audio", ("temperature",))),
    "llm": Node(["asr"], "text", Description(("chat", "completion"), parameters=("temperature",))),
    "acoustic": Node(["llm"], None, Description(("chat", "speech"), parameters=("voice",))),
    "vocoder": Node(["acoustic"], "audio", Description(("chat", "speech"))),
})  # fmt: skip


@pytest.mark.parametrize(
    ("task", "media", "wanted", "edges"),
    [
        ("chat", set(), ["text"], "input>llm"),
        ("chat", {"audio"}, ["text"], "input>asr asr>llm"),
        ("chat", set(), ["text", "audio"], "input>llm llm>acoustic acoustic>vocoder"),
        ("speech", set(), ["audio"], "input>acoustic acoustic>vocoder"),
        ("transcription", {"audio"}, ["transcript"], "input>asr"),
    ],
)
def test_a_request_runs_only_the_stages_it_needs(task, media, wanted, edges):
    steps = DEMO.plan(task, media, wanted, {}).steps
    assert " ".join(f"{source}>{name}" for name, step in steps.items() for source in step.inputs) == edges


def test_a_parameter_goes_to_one_stage_or_is_refused():
    steps = DEMO.plan("chat", {"audio"}, ["text", "audio"], {"temperature": 1, "voice": "v"}).steps
    assert (steps["asr"].params.temperature, steps["llm"].params.temperature, steps["acoustic"].params.voice) == (
        None,
        1,
        "v",
    )
    with pytest.raises(RequestError, match="`voice`"):
        DEMO.plan("chat", set(), ["text"], {"voice": "v"})
    with pytest.raises(RequestError, match="image"):
        DEMO.plan("chat", {"image"}, ["text"], {})


@given(st.data())
def test_any_plan_is_closed_and_has_no_idle_stage(data):
    names, nodes = [f"s{i}" for i in range(data.draw(st.integers(1, 7)))], {}
    for i, name in enumerate(names):
        inputs = data.draw(st.lists(st.sampled_from(["input", *names[:i]]), min_size=1, unique=True))
        last = name == names[-1]
        nodes[name] = Node(
            inputs, "text" if last else None, Description(("chat",) if last or data.draw(st.booleans()) else ())
        )
    steps = Model("m", "f", 0, nodes).plan("chat", set(), ["text"], {}).steps
    read = {source for step in steps.values() for source in step.inputs}
    assert read == {"input", *steps} - {names[-1]}
    assert all(
        nodes[name].description.tasks and len(set(step.inputs)) == len(step.inputs) for name, step in steps.items()
    )


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ({"a": toy("x", ["b"], "text"), "b": toy("x", ["a"])}, "cycle"),
        ({"a": toy("x", ["nope"], "text")}, "'nope', which is not a stage"),
        ({"a.>": toy("x", output="text")}, "cannot name a stage"),
        ({"a": toy("x")}, "must have an `output`"),
        ({"a": toy("x", output="text"), "b": toy("x")}, "no stage reads it"),
        ({"a": toy("x", output="text") | {"modle": "m"}}, "unknown field `modle`"),
    ],
)
def test_a_wrong_pipeline_file_is_explained(tmp_path, stages, message):
    with pytest.raises(SetupError, match=message):
        targets.resolve(write_pipeline(tmp_path, "p", **stages))


def test_a_repeated_stage_is_not_dropped_silently(tmp_path):
    (tmp_path / "p.yml").write_text("name: p\nstages:\n" + "  a: {worker: w, class: c, output: text}\n" * 2)
    with pytest.raises(SetupError, match="'a' is given twice"):
        targets.resolve(str(tmp_path / "p.yml"))


@pytest.mark.parametrize(("mark", "encoding"), [(codecs.BOM_UTF8, "utf-8"), (codecs.BOM_UTF16_LE, "utf-16-le")])
def test_a_file_saved_on_windows_is_the_same_pipeline(tmp_path, mark, encoding):
    file = Path(write_pipeline(tmp_path, "p", a=toy("x", output="text")))
    clean = targets.resolve(str(file))
    file.write_bytes(mark + file.read_text().replace("\n", "\r\n").encode(encoding))
    assert targets.resolve(str(file)) == clean


def test_the_fingerprint_follows_weights_and_not_options_or_paths(tmp_path):
    def fingerprint(folder, weights, **options):
        (model := tmp_path / folder / "m").mkdir(parents=True)
        (model / "model.safetensors").write_bytes(weights)
        stage = toy("x", output="text", **options) | {"model": "m"}
        return targets.fingerprint(targets.resolve(write_pipeline(model.parent, "p", a=stage)))

    assert fingerprint("one", b"1") == fingerprint("two", b"1", slots=3) != fingerprint("three", b"2")


def test_options_can_be_set_from_the_command_line(tmp_path):
    pipelines = [targets.resolve(write_pipeline(tmp_path, name, a=toy("x", output="text"))) for name in ("p", "q-1.5")]
    targets.override(pipelines, ["q-1.5/a.vllm.tensor_parallel_size=2", "p/a.system=a/b = c"])
    assert [p.stages["a"].options for p in pipelines] == [{"system": "a/b = c"}, {"vllm": {"tensor_parallel_size": 2}}]
    with pytest.raises(SetupError, match="ambiguous"):
        targets.override(pipelines, ["a.slots=1"])
