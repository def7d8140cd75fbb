"""Each option of the diffusion stages does what it says, or start-up says that it cannot."""

import shutil

import psutil
import pytest
import torch

from harness import alive, thorough, until
from in_process import Run, complete, load_stage
from painting import frames, pixels, plain, same_picture, write_lora
from stagemesh.dummy import write
from stagemesh.errors import SetupError
from stagemesh.messages import Brief, Lora

pytestmark = pytest.mark.slow
GUIDED = {"guidance_scale": 3, "num_inference_steps": 12}


def conditioning(checkpoint, prompt="a cup", seed=0, **params):
    return complete([Run(load_stage(checkpoint, "encode"), [Brief(prompt)], seed, **params)])[0]


def latents(stage, *inputs, **params):
    runs = [Run(stage, given, **params) for given in inputs]
    for i, run in enumerate(runs):
        run.job.id = f"request{i}"
    return [chunks[0].values for chunks in complete(runs)]


def distance(a, b):
    return float((a - b).norm() / b.norm())


@pytest.fixture(scope="module")
def gateway(shared_cluster):
    shared_cluster.broker()
    return shared_cluster.gateway()


def test_each_stage_needs_only_its_own_weights(dummy, tmp_path):
    chunks = [Brief("a cup")]
    for stage, own in {"encode": "text_encoder vae", "denoise": "transformer", "decode": "vae"}.items():
        copy = shutil.copytree(dummy("z-image"), tmp_path / stage)
        for file in copy.glob("*/*.safetensors"):
            if file.parent.name not in own.split():
                file.unlink()
        (chunks,) = complete([Run(load_stage(copy, stage), chunks)])
    expected = plain(dummy("z-image"), "a cup", 0, width=64, height=64, num_inference_steps=8, guidance_scale=0)
    assert same_picture(chunks[0].pixels.astype(int), expected)
    with pytest.raises(SetupError, match=r"cannot load .*transformer"):
        load_stage(copy, "denoise")


@pytest.mark.parametrize("family", ["qwen-image", "flux", "wan2.2", "stable-audio"])
def test_weights_drawn_at_start_equal_weights_from_files(dummy, tmp_path, family):
    write(family, tmp_path / family, "tiny", None, 0, False)
    files, drawn = (
        latents(load_stage(folder, "denoise"), conditioning(folder, num_inference_steps=2))[0]
        for folder in (dummy(family), tmp_path / family)
    )
    assert distance(drawn, files) < 1e-5


def test_a_prompt_is_encoded_once_within_the_caches_size(dummy):
    for megabytes, expected in (1, 2), (0, 3):
        stage, calls = load_stage(dummy("z-image"), "encode", cache_mb=megabytes), []
        stage._encoders.parts["text_encoder"].register_forward_hook(lambda *_, calls=calls: calls.append(1))
        first, other, again = (complete([Run(stage, [Brief(text)], i)])[0][0] for i, text in enumerate("aba"))
        assert len(calls) == expected and first.answers[0][0][0].equal(again.answers[0][0][0])
        assert not first.answers[0][0][0].equal(other.answers[0][0][0])


def test_defaults_and_limits_are_the_operators(dummy):
    own = {"defaults": {"num_inference_steps": 2, "width": 32}, "limits": {"max_steps": 3}}
    stage = load_stage(dummy("z-image"), "encode", **own)
    params = complete([Run(stage, [Brief("a cup")])])[0][0].params
    assert (params.num_inference_steps, params.width, stage.description.canvas.max_steps) == (2, 32, 3)
    steps = {("z-image", "Base"): 50, ("flux", "1-schnell"): 4, ("flux", "2-klein"): 4, ("helios", "Distilled"): 6}
    for checkpoint, count in steps.items():
        defaults = load_stage(dummy(*checkpoint), "encode").description.canvas.defaults
        assert defaults.num_inference_steps == count and (defaults.guidance_scale > 1) == (count == 50)


@pytest.mark.parametrize("family", ["z-image", "qwen-image", "flux", "wan2.2", "wan-vace"])
def test_a_step_cache_skips_work_and_is_each_requests_own(dummy, family):
    fields = {"true_cfg_scale": 3, "num_inference_steps": 12} if family in ("qwen-image", "flux") else GUIDED
    exact, cached = load_stage(dummy(family), "denoise"), load_stage(dummy(family), "denoise", step_cache=1.2)
    inputs = [conditioning(dummy(family), prompt, **fields) for prompt in ("a cup", "a fox in the snow")]
    alone = [latents(cached, given)[0] for given in inputs]
    (whole,) = latents(exact, inputs[0])
    assert 1e-4 < distance(alone[0], whole) < 1
    assert all(a.equal(b) for a, b in zip(alone, latents(cached, *inputs), strict=True))
    assert distance(latents(cached, conditioning(dummy(family), **fields, quality="lossless"))[0], whole) < 1e-5
    assert not any(cached._denoiser._memos)


@pytest.mark.parametrize("scheme", ["int8", "int8-dynamic", "fp8"])
def test_quantised_models_are_close_and_take_a_lora(dummy, tmp_path, scheme):
    checkpoint, loras = dummy("z-image"), {"ink": write_lora(dummy("z-image"), tmp_path / "ink.safetensors", 0)}
    exact, rounded = (load_stage(checkpoint, "denoise", loras=loras, **own) for own in ({}, {"quantize": scheme}))
    given = conditioning(checkpoint)
    for lora in None, Lora("ink"):
        assert 1e-4 < distance(*(latents(stage, given, lora=lora)[0] for stage in (rounded, exact))) < 0.1
    (encoded,) = complete([Run(load_stage(checkpoint, "encode", quantize=scheme), [Brief("a cup")])])[0]
    assert 1e-4 < distance(encoded.answers[0][0][0], given[0].answers[0][0][0]) < 0.1


@pytest.mark.parametrize("family", ["z-image", "qwen-image", "flux", "sd3", "wan2.2", "wan-vace", "helios"])
def test_a_lora_equals_diffusers(dummy, tmp_path, family):
    checkpoint, file = dummy(family), write_lora(dummy(family), tmp_path / "ink.safetensors", 0)
    fields = {"width": 32, "height": 32, "num_inference_steps": 2}
    fields |= {"true_cfg_scale": 1} if family == "qwen-image" else {"guidance_scale": 2}
    fields |= {"num_frames": 33 if family == "helios" else 5} if family in ("wan2.2", "wan-vace", "helios") else {}
    denoise, decode = load_stage(checkpoint, "denoise", loras={"ink": file}), load_stage(checkpoint, "decode")
    given = conditioning(checkpoint, **fields)
    made = []
    for chunks in complete([Run(denoise, given, lora=lora) for lora in (Lora("ink", 0.7), None)]):
        (result,) = complete([Run(decode, chunks[:1], container="mkv")])[0]
        made.append(frames(result.data) if "num_frames" in fields else result.pixels.astype(int))
    assert same_picture(made[0], plain(checkpoint, "a cup", 0, file, 0.7, **fields))
    assert same_picture(made[1], plain(checkpoint, "a cup", 0, **fields)) and not same_picture(*made)


def test_bfloat16_another_attention_and_offload_hooks(dummy, monkeypatch):
    from stagemesh_diffusion import tuning

    checkpoint, given = dummy("wan2.2"), conditioning(dummy("wan2.2"), **GUIDED)
    (exact,) = latents(load_stage(checkpoint, "denoise"), given)
    assert 1e-4 < distance(latents(load_stage(checkpoint, "denoise", dtype="bfloat16"), given)[0], exact) < 0.1
    assert distance(latents(load_stage(checkpoint, "denoise", attention="_native_math"), given)[0], exact) < 1e-4
    # With no accelerator the weights go from the CPU to the CPU, which still shows that every stage takes the hooks.
    monkeypatch.setattr(
        tuning, "placement", lambda options, device=None: tuning.Placement.choose(torch.device("cpu"), "auto", None)
    )
    chunks = {False: [Brief("a cup")], True: [Brief("a cup")]}
    for stage in ("encode", "denoise", "decode"):
        for offload, inputs in chunks.items():
            runs = [Run(load_stage(checkpoint, stage, offload=offload), inputs, num_inference_steps=2, container="mkv")]
            chunks[offload] = complete(runs)[0]
    assert same_picture(*(frames(made[-1].data) for made in chunks.values()))


def test_compiled_code_is_checked_against_plain_code(dummy):
    import torch

    given = conditioning(dummy("z-image"), num_inference_steps=2)
    (exact,) = latents(load_stage(dummy("z-image"), "denoise"), given)
    graphs = []

    def backend(graph, inputs, **_):  # Inductor itself would take a minute here
        graphs.append(graph)
        return lambda *arguments: [output * (1 + fault) for output in graph(*arguments)]

    with torch.compiler.set_stance(force_backend=backend):
        fault, stage = 0, load_stage(dummy("z-image"), "denoise", compile=True)
        assert distance(latents(stage, given)[0], exact) < 1e-4 and graphs
        fault, stage._denoiser._run._unchecked = 0.5, True
        run = Run(stage, given)
        run.feed()
        stage.step()
    assert "disagrees" in run.end.message


def test_a_batch_that_does_not_fit_is_split_and_only_what_never_fits_fails(dummy):
    import torch

    stage = load_stage(dummy("z-image"), "denoise")
    small, large = (conditioning(dummy("z-image"), width=side, height=side) for side in (64, 192))
    (expected,) = latents(stage, small)

    def run_out(module, arguments):
        if arguments[0].shape[0] * arguments[0].shape[1] > 120:
            raise torch.OutOfMemoryError

    stage._denoiser.models["transformer"].layers[0].register_forward_pre_hook(run_out)
    runs = [Run(stage, given) for given in (small, large, small, small)]
    for run in runs:
        run.feed()
    while stage.step():
        pass
    assert [run.end.code for run in runs] == [None, "out_of_memory", None, None]
    assert all(distance(runs[i].chunks[0].values, expected) < 1e-5 for i in (0, 2, 3))


@pytest.mark.parametrize(
    ("family", "stage", "options", "words"),
    [
        ("sd3", "denoise", {"context_parallel": 2}, "cannot split SD3"),
        ("wan-vace", "denoise", {"context_parallel": 2}, "cannot split WanVACE"),
        ("sd3", "denoise", {"attention": "flash"}, "only PyTorch's own"),
        ("flux", "denoise", {"attention": "fastest"}, "must be one of"),
        ("helios", "denoise", {"step_cache": 0.1}, "cannot cache"),
        ("flux", "denoise", {"step_cache": 0.1, "guidance_parallel": 2}, "several devices"),
        ("flux", "denoise", {"devices": ["cpu"], "context_parallel": 2}, "must list 2"),
        ("flux", "denoise", {"offload": True, "device": "cpu"}, "runs on the CPU"),
        ("flux", "denoise", {"quantize": "fp8-dynamic", "device": "cpu"}, "NVIDIA"),
        ("flux", "denoise", {"loras": {"ink": "/nowhere/ink.safetensors"}}, "not a preset, a file"),
        ("stable-audio", "denoise", {"loras": {"ink": "ink.safetensors"}}, "no LoRA for StableAudio"),
        ("stable-audio", "decode", {"vae_tiling": True}, "cannot tile"),
        ("flux", "decode", {"quantize": "int8"}, "unknown field"),
        ("flux", "encode", {"defaults": {"width": 100}}, "multiple of 16"),
        ("flux", "encode", {"defaults": {"num_frames": 5}}, "cannot honour"),
    ],
)
def test_start_up_says_what_cannot_be_done(dummy, family, stage, options, words):
    with pytest.raises(SetupError, match=words):
        load_stage(dummy(family), stage, **options)


def test_a_lora_for_another_model_is_refused(dummy, tmp_path):
    file = write_lora(dummy("flux"), tmp_path / "ink.safetensors", 0)
    with pytest.raises(SetupError, match="only adapters for layers of the transformer"):
        load_stage(dummy("sd3"), "denoise", loras={"ink": file})


@pytest.mark.parametrize(
    ("family", "option"),
    [
        ("z-image", "context_parallel"),
        thorough("qwen-image", "context_parallel"),
        thorough("wan2.2", "context_parallel"),
        ("flux", "guidance_parallel"),
        thorough("flux", "context_parallel"),
        thorough("helios", "context_parallel"),
    ],
)
def test_two_processes_equal_one(shared_cluster, gateway, dummy, family, option):
    checkpoint, video = dummy(family), family in ("wan2.2", "helios")
    worker = shared_cluster.painter(gateway, checkpoint, f"--set=denoise.{option}=2")
    until(lambda: gateway.answers(f"/v1/models/{family}"))
    members = psutil.Process(worker.pid).children()
    assert len(members) == 2
    scale = "true_cfg_scale" if family in ("qwen-image", "flux") else "guidance_scale"
    for width, height in (96, 32), (96, 96) if video else (48, 48):  # odd numbers of tokens
        fields = {"width": width, "height": height, "num_inference_steps": 3, scale: 3, "negative_prompt": "dull"}
        if video:
            job = gateway.client.videos.create_and_poll(
                model=family,
                prompt="a cup",
                extra_body=fields | {"seed": 1, "output_format": "mkv"},
                poll_interval_ms=20,
            )
            made, fields = (
                frames(gateway.client.videos.download_content(job.id).content),
                fields | {"num_frames": job.num_frames},
            )
        else:
            reply = gateway.client.images.generate(model=family, prompt="a cup", extra_body=fields | {"seed": 1})
            made = pixels(reply.data[0].b64_json)
        assert same_picture(made, plain(checkpoint, "a cup", 1, **fields))
    worker.kill()
    until(lambda: not any(map(alive, members)))


def test_group_norm_on_batch_norms_kernels_equals_torchs_own():
    from stagemesh.nn.autoencoder import as_batch_norm

    torch.manual_seed(0)
    layer, x = torch.nn.GroupNorm(4, 32), torch.randn(1, 32, 9, 7) + 3 * torch.randn(32, 1, 1)
    layer.weight.data.normal_(), layer.bias.data.normal_()
    given = x.contiguous(memory_format=torch.channels_last), layer.num_groups, layer.weight, layer.bias, layer.eps
    torch.testing.assert_close(as_batch_norm(*given), layer(x))
