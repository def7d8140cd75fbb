"""What someone who comes from vLLM-Omni brings along: clients, flags and deploy files."""

import base64
import io
import json
import wave
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

import omni_client
from harness import ROOT, pcm, same_sound, user
from stagemesh import platforms
from stagemesh.errors import SetupError
from stagemesh.vllm_omni.launch import Launch

slow = pytest.mark.slow
RECORDED = json.loads((Path(__file__).parent / "omni_shapes.json").read_text())
DEPLOY = {
    "async_chunk": True,
    "dtype": "float32",
    "connectors": {"shm": {"name": "SharedMemoryConnector", "extra": {"codec_chunk_frames": 25}}},
    "stages": [
        {
            "stage_id": 0, "devices": "0", "max_num_seqs": 3, "max_num_batched_tokens": 512, "enforce_eager": True,
            "output_connectors": {"to_stage_1": "shm"}, "env": {"MARK": 7},
            "default_sampling_params": {"temperature": 0.5, "max_tokens": 5, "min_tokens": 2},
            "subtalker_sampling_params": {"do_sample": True, "top_k": 9},
        },
        {"stage_id": 1, "gpu_memory_utilization": 0.3, "default_sampling_params": {"max_tokens": 65536}},
    ],
}  # fmt: skip


@slow
@pytest.mark.parametrize(("kind", "model"), [("speech", "qwen3-tts"), ("chat", "qwen3-omni"), ("image", "z-image")])
def test_its_client_gets_replies_of_the_same_shape(showroom, kind, model):
    """Ours may have more fields. Memory is not measured by the request, and an error here names its `param`."""
    ours = omni_client.shapes(showroom.omni.url, kind, model)
    known = {".choices[].message.content[].peak_memory_mb: number", ".error.param: null"}
    missing = {name: sorted(set(lines) - set(ours[name]) - known) for name, lines in RECORDED[kind].items()}
    assert not any(missing.values()), missing


@slow
def test_the_two_forms_carry_the_same_answer(showroom):
    stages = [{"max_tokens": 5, "seed": 3}, {"max_tokens": 9, "seed": 3, "detokenize": False}, {"temperature": 0}]
    request = {"model": "qwen3-omni", "messages": user("Hello.")}
    theirs = request | {"extra_body": {"sampling_params_list": stages, "speaker": "Ethan"}}
    ours = showroom.client.chat.completions.create(
        **request, seed=3, max_tokens=5, modalities=["text", "audio"], audio={"voice": "ethan", "format": "pcm16"},
        extra_body={"stage_params": {"talker": {"max_new_tokens": 9}}},
    ).choices[0].message.audio  # fmt: skip
    text, sound = "", b""
    for chunk in showroom.omni.client.chat.completions.create(**theirs, stream=True):
        if chunk.modality == "text":
            text += chunk.choices[0].delta.content
        elif chunk.choices[0].delta.content:
            sound += wave.open(io.BytesIO(base64.b64decode(chunk.choices[0].delta.content))).readframes(10**7)  # noqa: SIM115
    assert text == ours.transcript and same_sound(sound, base64.b64decode(ours.data))
    default = showroom.client.chat.completions.create(**request, extra_body={"sampling_params_list": stages})
    assert default.choices[0].message.audio is None and default.choices[0].message.content == text


@slow
def test_its_fields_and_batches_need_no_setting(showroom):
    def post(route, **body):
        return httpx.post(f"{showroom.url}/v1/{route}", json=body, timeout=120)

    speech = {"model": "qwen3-tts", "speaker": "ryan", "seed": 1, "max_new_tokens": 9, "response_format": "pcm"}
    alone = [post("audio/speech", **speech, input=text).content for text in ("One.", "Two.")]
    items = [{"input": "One."}, {"input": ""}, {"input": "Two."}, {"input": "Two.", "voice": "vivian"}] * 8
    batch = post("audio/speech/batch", **speech, items=items).json()
    sounds = [base64.b64decode(one.get("audio_data", "")) for one in batch["results"]]
    assert (batch["succeeded"], batch["failed"]) == (24, 8) and "empty" in batch["results"][1]["error"]
    assert same_sound(sounds[0], alone[0]) and same_sound(sounds[30], alone[1]) and not same_sound(sounds[3], alone[1])
    assert len(pcm(post("audio/speech", **speech, input="One.", sample_rate=8000).content)) == len(pcm(alone[0])) // 3
    events = post("audio/speech", **speech, input="One.", stream=True, initial_codec_chunk_frames=4).text.split("\n\n")
    pieces = [base64.b64decode(json.loads(event[6:]).get("audio", "")) for event in events if event]
    assert len(pieces[0]) >= 4 * 3840 and same_sound(b"".join(pieces), alone[0])
    greedy = [
        post("audio/speech", **speech | {"seed": seed}, input="a", extra_params={"temperature": 0}) for seed in (1, 2)
    ]
    assert same_sound(*(reply.content for reply in greedy))

    chats = post("chat/completions/batch", model="mirror", messages=[user(str(i)) for i in range(100)]).json()
    assert [(one["index"], one["message"]["content"]) for one in chats["choices"]] == [
        (i, f"user:{i}") for i in range(100)
    ]
    assert chats["usage"]["prompt_tokens"] == 100
    timed = post("chat/completions", model="talking", messages=user("a"), return_stage_metrics=True).json()["metrics"]
    assert timed["stage_metrics"]["0"]["stage_name"] == "words" and timed["stage_durations"]["stage_0_gen_ms"] > 0

    chat = {"model": "qwen3-omni", "messages": user("a")}
    for route, body, message in [
        ("chat/completions/batch", {"model": "mirror", "messages": [user("a"), []]}, "Conversation 1"),
        ("chat/completions/batch", {"model": "mirror", "messages": [user("a")], "stream": True}, "not streamed"),
        ("chat/completions", chat | {"sampling_params_list": [{"seed": 1}, {"seed": 2}]}, "seeds that differ"),
        ("chat/completions", chat | {"sampling_params_list": [{"top_kk": 1}]}, "Did you mean `top_k`"),
        ("chat/completions", chat | {"mm_processor_kwargs": {"max_pixels": 1}}, "`max_pixels` is not supported"),
        ("audio/speech", speech | {"input": "a", "word_timestamps": True}, "word_timestamps"),
        ("audio/speech", speech | {"input": "a", "response_format": "opus", "sample_rate": 44100}, "44100"),
        ("embeddings", {}, "pooling"),
        ("omni/sleep", {}, "stagemesh sleep"),
    ]:
        assert message in post(route, **body).json()["error"]["message"]


def launch(checkpoint, *flags, deploy=None, assignments=()):
    if deploy:
        (file := checkpoint.parent / "deploy.yaml").write_text(yaml.safe_dump(deploy))
        flags += ("--deploy-config", str(file))
    started = Launch([str(checkpoint), *flags], ["--port", "--replicas"])
    (pipeline,) = started.resolve(None, assignments, omni=True)
    return started, {name: stage.options for name, stage in pipeline.stages.items()}


@pytest.fixture
def on_cuda(monkeypatch):
    monkeypatch.setattr(platforms, "current", lambda: platforms.CUDA)


@slow
def test_flags_and_files_become_options(dummy, on_cuda, caplog):
    (dummy("qwen3-tts").parent / "base.yaml").write_text(yaml.safe_dump(DEPLOY))
    layers = {
        "base_config": "base.yaml",
        "stages": [{"stage_id": 1, "num_replicas": 2, "devices": "0,1"}],
        "platforms": {"cuda": {"stages": [{"stage_id": 1, "dtype": "half"}]}, "npu": {"dtype": "bf16"}},
    }
    started, options = launch(dummy("qwen3-tts"), '--stage-overrides={"0": {"max_num_seqs": 5}}', deploy=layers)
    defaults = {"temperature": 0.5, "max_new_tokens": 5, "min_tokens": 2, "subtalker_top_k": 9}
    tuning = {"slots": 5, "prefill_tokens": 512, "graphs": False}
    assert options == {
        "talker": {"dtype": "float32", "devices": ["0"], "defaults": defaults} | tuning,
        "code2wav": {"dtype": "float16", "devices": ["0", "1"]},
    }  # fmt: skip
    assert (started.replicas, started.environments) == (["code2wav=2"], {"talker": {"MARK": "7"}})
    assert "codec_chunk_frames, gpu_memory_utilization" in caplog.text

    overrides = '{"0": {"engine_args": {"block_size": 32}}}'
    flags = "--stage-overrides", overrides, "--no-enable-prefix-caching", "--max_num_seqs", "4", "-tp", "2"
    _, options = launch(dummy("qwen3-omni"), *flags, assignments=["talker.slots=9"])
    assert options["thinker"]["vllm"] == {"enable_prefix_caching": False, "tensor_parallel_size": 2, "block_size": 32}
    assert [one["slots"] for one in options.values()] == [4, 9, 4]

    flags = (
        "--num-gpus",
        "4",
        "--usp",
        "2",
        "--cfg-parallel-size=2",
        "--vae-use-tiling",
        "--vae-use-slicing",
        "--ring",
        "1",
    )
    _, options = launch(dummy("z-image"), *flags, "--flow-shift", "5", "--cache-backend", "none")
    assert options == {
        "encode": {"vae_tiling": True, "defaults": {"flow_shift": 5}},
        "denoise": {"context_parallel": 2, "guidance_parallel": 2},
        "decode": {"vae_tiling": True},
    }


@slow
def test_what_is_not_built_is_refused_by_name(dummy, on_cuda):
    def stage(**keys):
        return {"stages": [{"stage_id": 0, **keys}]}

    for flags, deploy, message in [
        (["--use-hsdp"], None, "--use-hsdp is not supported: HSDP"),
        (["--vae-patch-parallel-size", "2"], None, "--vae-patch-parallel-size is not supported: VAE parallelism"),
        (["--worker-backend", "ray"], None, "--worker-backend"),
        (["--stage-id", "0"], None, "stagemesh worker"),
        (["--no-guardrails"], None, "--no-guardrails"),
        (["--num-gpus", "2"], None, "product of --usp"),
        (["-tp", "2"], None, "--tensor-parallel-size is not for"),
        (["--prot", "1"], None, "Did you mean `--port`"),
        (["--default-sampling-params", "3"], None, "takes JSON"),
        ([], stage(default_pooling_params={"a": 1}), "`default_pooling_params` of stage 0 is not supported: pooling"),
        ([], stage(engine_args={"kv_transfer_config": {"a": 1}}), "prefill/decode"),
        ([], stage(max_num_seq=1), "Did you mean `max_num_seqs`"),
        ([], {"stages": [{"stage_id": 1}]}, "no stage 1: 0 is encode, denoise, decode"),
        ([], {"connectors": {"a": {"name": "MooncakeStoreConnector"}}}, "MooncakeStoreConnector"),
        ([], {"base_config": "deploy.yaml"}, "circle"),
    ]:
        with pytest.raises(SetupError, match=message):
            launch(dummy("z-image"), *flags, deploy=deploy)


@slow
@pytest.mark.parametrize(("family", "name"), [("qwen3-tts", "qwen3_tts"), ("qwen3-omni", "qwen3_omni_moe")])
def test_the_deploy_files_of_the_benchmarks_peer_are_read(dummy, family, name):
    if not (file := ROOT.parent / f"shared/peer/deploy/{name}.yaml").exists():
        pytest.skip("they are not part of the project")
    _, options = launch(dummy(family), "--deploy-config", str(file))
    assert options["talker"]["slots"] == 16 and options["talker"]["defaults"]["max_new_tokens"] == 4096


@slow
def test_its_command_line_serves(cluster, dummy):
    (cluster.folder / "deploy.yaml").write_text(yaml.safe_dump(DEPLOY))
    model = str(dummy("qwen3-tts"))
    mesh = cluster.serve(
        model, "--omni", "--trust-remote-code", "--deploy-config", "deploy.yaml", "--init-timeout", "9"
    )
    reply = mesh.client.audio.speech.create(model=model, voice="vivian", input="Hello.").response
    assert reply.content[:4] == b"RIFF" and reply.headers["x-vllm-omni-output-tokens"] == "4"
    (talker,) = mesh.workers("talker")
    assert talker["slots"] == {"talker": 3} and psutil.Process(talker["pid"]).environ()["MARK"] == "7"
