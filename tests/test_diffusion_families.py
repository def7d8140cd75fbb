"""Every diffusion family and task against plain diffusers, with the cases of `stagemesh verify`."""

import asyncio
import json
import signal

import aiohttp
import numpy as np
import pytest

from harness import thorough
from in_process import Run, complete, load_stage, with_saves
from painting import photo
from stagemesh.messages import Brief
from stagemesh.verify import media

pytestmark = pytest.mark.slow

TASKS = {
    ("z-image", "Turbo"): "guidance, image, mask",
    ("qwen-image", "Base"): "guidance, image, mask",
    ("qwen-image", "Edit"): "mask",
    ("qwen-image", "Edit-Plus"): "guidance, two images",
    ("flux", "1-dev"): "guidance, image, mask",
    ("flux", "2-dev"): "guidance, image, two images",
    ("flux", "2-klein"): "image, two images, mask",
    ("flux", "2-klein-base"): "guidance",
    ("sd3", None): "guidance, image, mask",
    ("wan2.2", "TI2V-5B"): "guidance, image",
    ("wan2.2", "T2V-A14B"): "guidance",
    ("wan2.2", "I2V-A14B"): "guidance, two images",
    ("wan-vace", None): "guidance, image, two images, video",
    ("helios", "Base"): "guidance, image, video, two chunks",
    ("helios", "Mid"): "guidance",
    ("helios", "Distilled"): "image, two chunks",
    ("stable-audio", None): "guidance, part",
}
SECOND = "Edit-Plus", "2-klein-base", "T2V-A14B", "Mid", "Distilled"


@pytest.fixture(scope="module")
def gateway(shared_cluster):
    shared_cluster.broker()
    return shared_cluster.gateway()


def served_by(gateway, model, requests):
    async def collect():
        async with aiohttp.ClientSession(gateway.url) as session:
            named = {name: (route, body | {"model": model}) for name, (route, body) in requests.items()}
            return await media.collect(session, named)

    return asyncio.run(collect())


@pytest.mark.parametrize(("family", "variant"), [thorough(*key) if key[1] in SECOND else key for key in TASKS])
def test_each_task_equals_plain_diffusers(shared_cluster, gateway, dummy, family, variant):
    from stagemesh_diffusion.checks import Comparison

    checkpoint, wanted = dummy(family, variant), ["prompt", *TASKS[family, variant].split(", ")]
    worker, comparison = shared_cluster.painter(gateway, checkpoint), Comparison(checkpoint, "float32")
    if "Edit" in str(variant):  # these scale every image to a megapixel, which takes seconds even here
        del wanted[0]
    elif family != "stable-audio":
        wanted.append("other size")
    served = served_by(gateway, checkpoint.name, {name: comparison.requests[name] for name in wanted})
    worker.send_signal(signal.SIGINT)
    results = [media.judge(comparison, name, files) for name, files in served.items()]
    limit = 1 if family != "stable-audio" else 0.02
    assert all(result.passed and max(result[1:3]) <= limit for result in results), results
    for files in served.values():  # neither flat nor clipped, or the comparison would show nothing
        values = comparison.decode(files[0])
        low, high = np.iinfo(values.dtype).min, np.iinfo(values.dtype).max
        assert values.std() > (high - low) / 50 and np.isin(values, [low, high]).mean() < 0.1


@pytest.mark.parametrize(
    ("family", "variant"), [key for key in TASKS if "Edit" not in str(key) and "I2V-A" not in str(key)]
)
def test_requests_and_their_branches_share_steps(dummy, family, variant):
    """Driven by hand, since over HTTP a tiny request may be done before the next one comes."""
    encode, denoise = (load_stage(dummy(family, variant), stage) for stage in ("encode", "denoise"))
    canvas, sizes, compute = encode.description.canvas, [], denoise._denoiser.__call__
    guided = family != "flux" or variant in ("1-dev", "2-klein-base")
    guided = guided and variant != "Distilled"

    def conditioning(prompt, steps):
        params = {"num_inference_steps": steps} | ({canvas.switch: 3} if guided else {})
        return complete([Run(encode, [Brief(prompt)], **params)])[0]

    class Counting:
        forget = denoise._denoiser.forget

        def __call__(self, batch):
            sizes.append(len(batch.rows))
            return compute(batch)

    denoise._denoiser = Counting()
    inputs = [
        conditioning("a cup", 3),
        conditioning("a longer prompt than the other one by far", 6),
        conditioning("a fox", 3),
    ]
    alone = [complete([Run(denoise, given)])[0][0].values for given in inputs]
    assert set(sizes) == {1 + guided}
    together = [chunks[0].values for chunks in complete([Run(denoise, given) for given in inputs])]
    assert max(sizes) == 3 * (1 + guided)
    for a, b in zip(alone, together, strict=True):
        assert (a - b).abs().max() < 1e-3 * a.std()
    assert (alone[0] - alone[2]).abs().max() > 3e-3 * alone[0].std()  # the prompt matters


@pytest.mark.parametrize(("family", "variant"), [key for key in TASKS if "Edit" not in str(key)])
def test_denoising_resumes_from_any_step(dummy, family, variant):
    encode, denoise = (load_stage(dummy(family, variant), stage) for stage in ("encode", "denoise"))
    canvas, calls, compute = encode.description.canvas, [], denoise._compute
    denoise._compute = lambda batch: calls.append(compute(batch))
    is_image = "image" in encode.description.tasks
    images = [np.asarray(photo())] * min(1, canvas.images[1])
    mask = [np.asarray(photo().convert("L"))] * (canvas.takes_mask and is_image)
    params = {"num_inference_steps": 6} | ({"num_frames": 65} if family == "helios" else {})
    given = complete([Run(encode, [Brief("a cup", images, mask=mask)], **params)])[0]
    own = {"progress": True} | ({"partial_images": 2} if is_image else {})
    saves = with_saves(whole := Run(denoise, given, **own))
    assert len(saves) == len(calls) > 2
    for done, (state, history) in enumerate(saves, 1):
        calls.clear()
        lost = [None if hasattr(chunk, "values") else chunk for chunk in history]  # as large latents would be
        again = complete([Run(denoise, given, history=lost, state=state, **own)])[0]
        assert len(calls) == len(saves) - done
        latents = ([c.values for c in chunks if hasattr(c, "values")] for chunks in (again, whole.chunks))
        assert all(a.equal(b) for a, b in zip(*latents, strict=True))


def test_the_verify_command(cluster, dummy):
    result = cluster.run("verify", str(dummy("flux", "1-schnell")), "--json", "results.json")
    assert result.returncode == 0, result.stderr
    results = json.loads((cluster.folder / "results.json").read_text())
    assert [one["case"] for one in results if one["passed"]] == ["prompt", "guidance", "other size", "image", "mask"]
