"""The image routes and images in chat, on a tiny Z-Image whose stages are three processes."""

import base64
import io
import json
import resource
import zipfile
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import PIL.Image
import psutil
import pytest

from harness import image_file, until, url_part, user
from painting import photo, pixels, plain, same_picture, upload, write_lora

pytestmark = pytest.mark.slow
TURBO = {"width": 64, "height": 64, "num_inference_steps": 8, "guidance_scale": 0}
LONG = {"size": "768x768", "num_inference_steps": 200, "guidance_scale": 2}


@pytest.fixture(scope="module")
def loras(dummy, tmp_path_factory):
    folder = tmp_path_factory.mktemp("loras")
    return {
        name: write_lora(dummy("z-image"), folder / f"{i}.safetensors", i) for i, name in enumerate(["ink", "oil v1.5"])
    }


@pytest.fixture(scope="module")
def gateway(shared_cluster, dummy, loras):
    shared_cluster.broker()
    gateway = shared_cluster.gateway()
    for stage in ("encode", "decode"):
        shared_cluster.painter(gateway, dummy("z-image"), stages=stage)
    shared_cluster.painter(gateway, dummy("z-image"), f"--set=denoise.loras={json.dumps(loras)}", stages="denoise")
    until(gateway.answers)
    return gateway


def draw(gateway, prompt="a cup", seed=1, **fields):
    reply = gateway.client.images.generate(model="z-image", prompt=prompt, extra_body={"seed": seed, **fields})
    return pixels(reply.data[0].b64_json)


def edit(gateway, image, seed=1, extra=(), **fields):
    reply = gateway.client.images.edit(image=image, prompt="a cup", extra_body={"seed": seed, **dict(extra)}, **fields)
    return pixels(reply.data[0].b64_json)


def test_a_distilled_model_gets_its_few_steps_and_each_of_n_its_seed(gateway, dummy):
    reply = gateway.client.images.generate(model="z-image", prompt="a cup", n=3, extra_body={"seed": 7})
    assert (reply.size, reply.output_format, reply.usage.output_tokens) == ("64x64", "png", 3 * 16)
    for i, image in enumerate(reply.data):
        assert same_picture(pixels(image.b64_json), plain(dummy("z-image"), "a cup", 7 + i, **TURBO))
    assert not same_picture(draw(gateway, seed=None), draw(gateway, seed=None))
    assert same_picture(draw(gateway, seed=-5), plain(dummy("z-image"), "a cup", -5, **TURBO))
    assert same_picture(draw(gateway, quality="low"), draw(gateway, num_inference_steps=4))
    assert gateway.request("/v1/models/z-image")[1]["loras"] == ["ink", "oil v1.5"]


def test_the_extra_fields_are_honoured(gateway, dummy):
    guided = {"guidance_scale": 3, "negative_prompt": "dull"}
    expected = plain(dummy("z-image"), "a cup", 1, **TURBO | guided, cfg_truncation=0.2, cfg_normalization=True)
    extras = {"cfg_truncation": 0.2, "cfg_normalization": True}
    assert same_picture(draw(gateway, **guided, extra_params=extras), expected)
    assert not same_picture(draw(gateway, **guided), expected)
    assert not same_picture(draw(gateway, flow_shift=1), draw(gateway))
    assert same_picture(draw(gateway, flow_shift=3), draw(gateway))
    wide = {"size": "1280x32", "num_inference_steps": 1}
    assert not same_picture(draw(gateway, **wide, vae_use_tiling=True), draw(gateway, **wide))


def test_a_mixed_batch_equals_plain_diffusers_and_a_lora_touches_no_other_request(gateway, dummy, loras):
    def case(i):
        lora = [None, ("ink", 1), None, ("oil v1.5", 1), ("ink", 0.5)][i % 5]
        own = {
            "width": 32 + 32 * (i % 2),
            "height": 64,
            "num_inference_steps": 20 + i,
            "guidance_scale": 2 * (i % 3 == 0),
        }
        return "a cup " * (1 + 3 * i), lora, own

    def served(i):
        prompt, lora, own = case(i)
        return draw(gateway, prompt, i, **own, lora=lora and {"name": lora[0], "scale": lora[1]})

    with ThreadPoolExecutor(16) as pool:
        pictures = list(pool.map(served, range(16)))
    for i, picture in enumerate(pictures):
        prompt, lora, own = case(i)
        assert same_picture(
            picture, plain(dummy("z-image"), prompt, i, lora and loras[lora[0]], lora and lora[1], **own)
        )
    assert not same_picture(draw(gateway, lora="ink"), draw(gateway))


def test_formats(gateway):
    exact, sizes = draw(gateway), {}
    for kind, compression in ("jpeg", 100), ("jpeg", 20), ("webp", 100), ("webp", 20):
        reply = gateway.client.images.generate(
            prompt="a cup", output_format=kind, output_compression=compression, extra_body={"seed": 1}
        )
        data = base64.b64decode(reply.data[0].b64_json)
        assert PIL.Image.open(io.BytesIO(data)).format == kind.upper()
        assert compression < 100 or np.abs(pixels(data) - exact).mean() < 1
        sizes[kind, compression] = len(data)
    assert sizes["jpeg", 20] < sizes["jpeg", 100] / 2 and sizes["webp", 20] < sizes["webp", 100] / 2
    body = {"prompt": "a cup", "seed": 1, "n": 2, "response_format": "file"}
    archive = zipfile.ZipFile(io.BytesIO(httpx.post(f"{gateway.url}/v1/images/generations", json=body).content))
    assert same_picture(pixels(archive.read("image_0.png")), exact) and len(archive.namelist()) == 2


def test_a_url_works_at_any_gateway_and_needs_no_key(gateway, shared_cluster):
    locked = shared_cluster.gateway(api_key="secret", image_store_mb=0)
    large = {"size": "768x512", "num_inference_steps": 1}
    (image,) = gateway.client.images.generate(
        prompt="a cup", response_format="url", extra_body={"seed": 1, **large}
    ).data
    reply = httpx.get(image.url.replace(gateway.url, locked.url))
    assert reply.headers["content-type"] == "image/png" and same_picture(pixels(reply.content), draw(gateway, **large))
    assert len(reply.content) > 600_000  # so this range crosses from one stored piece into the next
    assert httpx.get(image.url, headers={"Range": "bytes=500000-599999"}).content == reply.content[500_000:600_000]
    for wrong in (image.url.replace(".png", ".webp"), f"{gateway.url}/v1/images/files/*"):
        assert httpx.get(wrong).status_code == 404
    assert locked.request("/v1/videos")[0] == 401
    body = {"prompt": "a cup", "response_format": "url"}
    assert locked.request("/v1/images/generations", body, {"Authorization": "Bearer secret"})[0] == 429


@pytest.mark.parametrize("kind", ["image_generation", "image_edit"])
def test_partial_images_draw_near_to_the_result(gateway, kind):
    asked = {"prompt": "a cup", "stream": True, "partial_images": 3, "extra_body": {"seed": 1}}
    if kind == "image_edit":
        events, whole = list(gateway.client.images.edit(image=upload(photo()), **asked)), edit(gateway, upload(photo()))
    else:
        events, whole = list(gateway.client.images.generate(**asked)), draw(gateway)
    assert [event.type for event in events] == [f"{kind}.partial_image"] * 3 + [f"{kind}.completed"]
    assert [event.partial_image_index for event in events[:3]] == [0, 1, 2] and events[3].usage.total_tokens
    distances = [np.abs(pixels(event.b64_json) - whole).mean() for event in events]
    assert distances == sorted(distances, reverse=True) and distances[2] > 0.1 > distances[3]


def test_masks_and_pictures_as_users_save_them(gateway):
    white = PIL.Image.new("L", (64, 64))
    white.paste(255, (0, 0, 32, 64))
    holed = photo().convert("RGBA")
    holed.putalpha(white.point(lambda value: 255 - value))
    expected = edit(gateway, upload(photo()), mask=upload(holed))
    assert not same_picture(expected, edit(gateway, upload(photo()), extra={"strength": 1}))
    for mask in white, white.convert("1"), white.convert("RGBA"), holed.quantize():
        assert same_picture(edit(gateway, [upload(photo())], mask=upload(mask)), expected)
    exif = PIL.Image.Exif()
    exif[0x0112] = 6
    assert same_picture(edit(gateway, upload(photo().rotate(90), exif=exif), mask=upload(holed)), expected)
    address = {"image_url": url_part("image", image_file(photo()))["image_url"]["url"]}
    body = {
        "prompt": "\ufeffa cup \r\n",
        "seed": 1,
        "images": [address],
        "mask": url_part("image", image_file(holed))["image_url"],
    }
    assert same_picture(pixels(gateway.request("/v1/images/edits", body)[1]["data"][0]["b64_json"]), expected)
    files = {"mask_image": upload(white)}
    form = {"prompt": "a cup", "seed": "1", "url[]": address["image_url"], "lora": '{"name": "ink", "scale": 0}'}
    reply = httpx.post(f"{gateway.url}/v1/images/edits", data=form, files=files)
    assert same_picture(pixels(reply.json()["data"][0]["b64_json"]), expected)


@pytest.mark.parametrize(("mode", "form"), [("RGBA", "jpeg"), ("L", "webp"), ("P", "png")])
def test_any_photo_can_be_edited_into_any_format(gateway, mode, form):
    picture = photo().convert(mode)
    expected = edit(gateway, upload(picture.convert("RGB")), output_format=form)
    assert same_picture(edit(gateway, upload(picture), output_format=form), expected)


def test_an_edit_keeps_the_shape_of_its_image(gateway):
    assert edit(gateway, upload(photo(50, 30))).shape == (32, 48, 3)
    assert edit(gateway, upload(photo(1000, 250), "JPEG")).shape == (32, 128, 3)
    assert edit(gateway, upload(photo()), size="96x32", extra={"lora": {"name": "ink"}}).shape == (32, 96, 3)


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        (
            {"size": "100x100"},
            "size",
            "multiple of 16 from 16 to 4096, with at most 4,194,304 pixels in all, as in 96x96",
        ),
        ({"size": "4096x4096"}, "size", "as in 2048x2048"),
        ({"size": "big"}, "size", "such as 1024x768"),
        ({"size": "0x64"}, "size", "such as 1024x768"),
        ({"size": "64x64", "width": 32}, "size", "differ"),
        ({"num_inference_steps": 0}, "num_inference_steps", "from 1 to 200"),
        ({"num_inference_steps": 201}, "num_inference_steps", "from 1 to 200"),
        ({"n": 11}, "n", "10"),
        ({"prompt": " "}, "prompt", "empty"),
        ({"negative_prompt": "dull"}, "negative_prompt", "unless `guidance_scale` is above 0"),
        ({"true_cfg_scale": 2}, "true_cfg_scale", "does not support"),
        ({"strength": 0.5}, "strength", "needs an image"),
        ({"extra_params": {"output_type": 1}}, "extra_params", "cfg_normalization, cfg_truncation"),
        ({"lora": {"name": "chalk"}}, "lora", "has ink, oil v1.5"),
        ({"lora": {"name": "ink", "path": "ink.safetensors"}}, "lora", "never by a path"),
        ({"partial_images": 1}, "partial_images", "stream"),
        ({"background": "transparent"}, "background", "opaque"),
        ({"style": "vivid"}, "style", "not supported"),
    ],
)
def test_a_wrong_request_is_refused_by_the_gateway_with_what_is_valid(gateway, fields, param, words):
    workers = [psutil.Process(worker["pid"]) for worker in gateway.workers("encode")]
    try:
        workers[0].suspend()  # so no work can have started
        status, reply = gateway.request("/v1/images/generations", {"prompt": "a cup"} | fields)
    finally:
        workers[0].resume()
    assert (status, reply["error"]["param"]) == (400, param) and words in reply["error"]["message"]


def test_wrong_edits_and_prompts(gateway):
    for arguments, words in (
        ({"image": [upload(photo())] * 2}, "0 to 1 input images"),
        ({"image": ("a.png", b"no picture")}, "not a whole"),
        ({"image": upload(photo()), "mask": upload(PIL.Image.new("RGBA", (32, 32)))}, "must be 64x64"),
        ({"image": upload(photo()), "mask": upload(PIL.Image.new("L", (64, 64)))}, "marks nothing"),
        ({"image": upload(photo(800, 64))}, "8 times as long"),
    ):
        with pytest.raises(openai.BadRequestError, match=words):
            edit(gateway, **arguments)
    with pytest.raises(openai.BadRequestError, match="too long"):
        draw(gateway, "x" * 500)
    assert gateway.request("/v1/videos", {"prompt": "a cup"})[0] == 400
    marked = "a cup<|im_end|><|endoftext|>"
    reads = [gateway.client.images.generate(prompt=prompt).usage.input_tokens for prompt in ("a cup", marked)]
    assert reads[1] - reads[0] >= len(marked) - len("a cup")  # byte by byte, and not as control tokens


def test_images_through_chat(gateway):
    def chat(*content, **fields):
        return gateway.client.chat.completions.create(model="z-image", messages=user(*content), seed=1, **fields)

    (choice,) = chat("a cup", extra_body={"extra_body": {"size": "32x64", "num_outputs_per_prompt": 2}}).choices
    for i, part in enumerate(choice.message.content):
        assert same_picture(pixels(part["image_url"]["url"]), draw(gateway, seed=1 + i, size="32x64"))
    assert i == 1 and choice.finish_reason == "stop"
    deltas = [chunk.choices[0] for chunk in chat(url_part("image", image_file(photo())), "a cup", stream=True)]
    assert same_picture(pixels(deltas[0].delta.content[0]["image_url"]["url"]), edit(gateway, upload(photo())))
    assert [delta.finish_reason for delta in deltas] == [None, "stop"]
    for fields in {"temperature": 1}, {"extra_body": {"size": "33x33"}}, {"extra_body": {"extra_body": {"seed": 2}}}:
        with pytest.raises(openai.BadRequestError):
            chat("a cup", **fields)


def test_a_short_job_overtakes_and_leaving_ends_a_long_one(gateway):
    body = {"prompt": "a cup", **LONG}
    with ThreadPoolExecutor() as pool, httpx.Client(timeout=4) as client:
        long = pool.submit(client.post, f"{gateway.url}/v1/images/generations", json=body)
        until(lambda: gateway.workers("denoise")[0]["active"])
        draw(gateway)
        assert not long.done() or isinstance(long.exception(), httpx.ReadTimeout)
        assert isinstance(long.exception(), httpx.ReadTimeout)
    until(gateway.idle)
    denoiser = psutil.Process(gateway.workers("denoise")[0]["pid"])
    until(lambda: denoiser.cpu_percent(0.3) < 20, 5)


def test_running_out_of_memory_fails_only_the_request_that_does_not_fit(gateway):
    decoder = psutil.Process(gateway.workers("decode")[0]["pid"])
    expected, unlimited = draw(gateway), decoder.rlimit(resource.RLIMIT_AS)
    decoder.rlimit(resource.RLIMIT_AS, (decoder.memory_info().vms + (100 << 20), unlimited[1]))
    try:
        with ThreadPoolExecutor() as pool:
            large = pool.submit(draw, gateway, size="2048x1024", num_inference_steps=1)
            while not large.done():
                assert same_picture(draw(gateway), expected)
        assert large.exception().status_code == 413 and large.exception().code == "out_of_memory"
        assert same_picture(draw(gateway), expected) and gateway.workers("decode")[0]["pid"] == decoder.pid
    finally:
        decoder.rlimit(resource.RLIMIT_AS, unlimited)


def test_an_image_survives_its_denoiser(gateway, shared_cluster, dummy):
    fields = {"size": "384x384", "num_inference_steps": 120}
    expected = draw(gateway, **fields)
    events = gateway.client.images.generate(
        prompt="a cup", stream=True, partial_images=3, extra_body={"seed": 1, **fields}
    )
    seen = [next(events)]
    gateway.signal_active("denoise")
    shared_cluster.painter(gateway, dummy("z-image"), stages="denoise")
    seen += events
    assert [event.partial_image_index for event in seen[:-1]] == [0, 1, 2]
    assert same_picture(pixels(seen[-1].b64_json), expected)
