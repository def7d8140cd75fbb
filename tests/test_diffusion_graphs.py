"""Graphs that mix kinds of model, pipelines that are served whole, and the route for sound."""

import base64
import io
import signal
from pathlib import Path

import av
import httpx
import openai
import psutil
import pytest
import yaml

from harness import SMOLLM, SPOKEN, same_sound, until, user, write_pipeline
from painting import frames, photo, pixels, plain, same_picture, upload, write_lora
from stagemesh.dummy import save

pytestmark = pytest.mark.slow
TURBO = {"width": 64, "height": 64, "num_inference_steps": 8, "guidance_scale": 0}


@pytest.fixture(scope="module")
def gateway(shared_cluster):
    shared_cluster.broker()
    return shared_cluster.gateway()


def example(cluster, name, dummy):
    """The file in examples/, with small models."""
    text = (Path(__file__).parents[1] / "examples" / f"{name}.yaml").read_text()
    text = text.replace("Qwen/Qwen3-4B-Instruct-2507", SMOLLM).replace(
        "Tongyi-MAI/Z-Image-Turbo", str(dummy("z-image"))
    )
    return write_pipeline(cluster.folder, name, **yaml.safe_load(text)["stages"])


def start(cluster, gateway, name, target, *arguments):
    worker = cluster.painter(gateway, target, *arguments)
    until(lambda: gateway.answers(f"/v1/models/{name}"))
    return worker


def test_a_language_model_rewrites_the_prompt(shared_cluster, gateway, dummy):
    worker = start(shared_cluster, gateway, "rewrite", example(shared_cluster, "rewrite", dummy))
    fields = {"seed": 3, "stage_params": {"writer": {"max_tokens": 20}}}
    (image,) = gateway.client.images.generate(model="rewrite", prompt="a cup", extra_body=fields).data
    assert len(image.revised_prompt.split()) > 5
    assert same_picture(pixels(image.b64_json), plain(dummy("z-image"), image.revised_prompt, 3, **TURBO))
    (edited,) = gateway.client.images.edit(
        model="rewrite", prompt="a cup", image=upload(photo(32, 64)), extra_body=fields
    ).data
    assert edited.revised_prompt == image.revised_prompt and pixels(edited.b64_json).shape == (64, 32, 3)
    worker.send_signal(signal.SIGINT)


def test_one_chat_gives_text_an_image_and_speech_side_by_side(shared_cluster, gateway, dummy):
    target = example(shared_cluster, "postcard", dummy)
    speaking = shared_cluster.painter(gateway, target, stages="writer,acoustic,vocoder")
    drawing = start(shared_cluster, gateway, "postcard", target, "--stage", "encode,denoise,decode")
    asked = SPOKEN | {"model": "postcard", "messages": user("Lisbon"), "max_tokens": 20, "seed": 1}
    asked["modalities"] = ["text", "audio", "image"]
    message = gateway.client.chat.completions.create(**asked).choices[0].message
    words, sound = message.audio.transcript, base64.b64decode(message.audio.data)
    assert same_picture(
        pixels(message.content[0]["image_url"]["url"]), plain(dummy("z-image"), words.strip(), 1, **TURBO)
    )

    psutil.Process(drawing.pid).suspend()  # the speech does not wait for the picture
    heard, deltas = 0, []
    for chunk in gateway.client.chat.completions.create(**asked, stream=True):
        deltas.append(choice := chunk.choices[0])
        heard += len(base64.b64decode((choice.delta.audio and choice.delta.audio.data) or ""))
        if heard == len(sound):
            psutil.Process(drawing.pid).resume()
    assert len(sound) > 48000 and deltas[-2].delta.content[0]["type"] == "image_url"
    assert [delta.finish_reason for delta in deltas if delta.finish_reason] == [deltas[-1].finish_reason]

    asked = {"model": "postcard", "modalities": ["text", "image"], "max_tokens": 8}
    first = gateway.client.chat.completions.create(messages=user("Lisbon"), **asked).choices[0].message
    assert [part["type"] for part in first.content] == ["text", "image_url"]
    turns = [*user("Lisbon"), {"role": "assistant", "content": first.content}, *user("And Porto?")]
    assert gateway.client.chat.completions.create(messages=turns, **asked).usage.completion_tokens
    with pytest.raises(openai.BadRequestError, match="only a prompt"):
        gateway.client.images.edit(model="postcard", prompt="a cup", image=upload(photo()))
    for worker in speaking, drawing:
        worker.send_signal(signal.SIGINT)


def stable_diffusion(folder):
    from diffusers import PNDMScheduler

    from stagemesh_diffusion.dummy import text
    from stagemesh_diffusion.dummy.parts import Parts

    folder.mkdir()
    absent = dict.fromkeys(("safety_checker", "feature_extractor"), (None, None))
    parts = Parts(folder, "tiny", "StableDiffusionPipeline", requires_safety_checker=False, **absent)
    parts.model(
        "unet", "UNet2DConditionModel", sample_size=8, block_out_channels=(8, 16), layers_per_block=1,
        norm_num_groups=4,
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"), up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=text.clip(parts, "", "CLIPTextModel"), attention_head_dim=2,
    )  # fmt: skip
    parts.image_vae()
    parts.add("scheduler", PNDMScheduler(skip_prk_steps=True, steps_offset=1))
    for part, entries in parts.finish().items():
        for seed, entry in enumerate(entries.values()):
            entry.seed = seed
        save(folder / part, entries, True)
    return folder


def test_any_other_pipeline_is_served_whole(shared_cluster, gateway):
    checkpoint = stable_diffusion(shared_cluster.folder / "sd")
    lora = write_lora(checkpoint, shared_cluster.folder / "ink.safetensors", 0, "unet")
    worker = start(shared_cluster, gateway, "sd", checkpoint, f"--set=pipeline.loras.ink={lora}")

    def draw(timeout=60, **fields):
        reply = gateway.client.images.generate(
            model="sd", prompt="a cup", timeout=timeout, extra_body={"seed": 1, **fields}
        )
        return pixels(reply.data[0].b64_json)

    with pytest.raises(openai.APITimeoutError):  # leaving stops it between two steps
        draw(1, size="1024x1024", num_inference_steps=200)
    fields = {"width": 72, "height": 64, "num_inference_steps": 3, "negative_prompt": "dull"}
    assert same_picture(draw(**fields, lora="ink"), plain(checkpoint, "a cup", 1, lora, **fields))
    assert same_picture(draw(**fields), plain(checkpoint, "a cup", 1, **fields))
    assert same_picture(draw(), plain(checkpoint, "a cup", 1))
    edits = [
        gateway.client.images.edit(model="sd", prompt="a cup", image=upload(photo()), extra_body={"seed": 1}, **mask)
        for mask in ({}, {"mask": upload(photo().convert("L"))})
    ]
    assert edits[0].size == edits[1].size == "64x64" and edits[0].data != edits[1].data
    with pytest.raises(openai.BadRequestError, match="true_cfg_scale"):
        draw(true_cfg_scale=2)
    worker.send_signal(signal.SIGINT)


def sound(data):
    with av.open(io.BytesIO(data)) as file:
        stream = file.streams.audio[0]
        return (
            stream.cctx.rate,
            stream.cctx.channels,
            round(sum(f.samples for f in file.decode(stream)) / stream.cctx.rate, 1),
        )


def test_whole_pipelines_of_video_and_sound(shared_cluster, gateway, dummy):
    workers = []
    for name, family, output in ("clips", "wan2.2", "video"), ("noises", "stable-audio", "audio"):
        stage = {"worker": "diffusion", "class": "pipeline", "model": str(dummy(family)), "output": output}
        workers.append(start(shared_cluster, gateway, name, write_pipeline(shared_cluster.folder, name, whole=stage)))
    fields = {"width": 64, "height": 32, "num_frames": 5, "num_inference_steps": 2}
    body = {"model": "clips", "prompt": "a wave", "seed": 1, "output_format": "mkv", **fields}
    made = httpx.post(f"{gateway.url}/v1/videos/sync", json=body).content
    assert same_picture(frames(made), plain(dummy("wan2.2"), "a wave", 1, **fields))
    assert "the nearest is 5" in httpx.post(f"{gateway.url}/v1/videos/sync", json=body | {"num_frames": 6}).text
    body = {"model": "noises", "input": "rain", "audio_length": 1, "num_inference_steps": 2}
    assert sound(httpx.post(f"{gateway.url}/v1/audio/generate", json=body).content) == (44100, 2, 1)
    for worker in workers:
        worker.send_signal(signal.SIGINT)


def test_sound_keeps_its_rate_and_channels_in_every_format(shared_cluster, gateway, dummy):
    start(shared_cluster, gateway, "stable-audio", dummy("stable-audio"))

    def generate(**fields):
        body = {"model": "stable-audio", "input": "rain", "audio_length": 2, "num_inference_steps": 2, "seed": 1}
        return httpx.post(f"{gateway.url}/v1/audio/generate", json=body | fields)

    for kind in "wav", "flac", "mp3", "aac", "opus":
        assert sound(generate(response_format=kind).content) == (48000 if kind == "opus" else 44100, 2, 2)
    raw = generate(response_format="pcm")
    assert same_sound(raw.content, generate().content[44:])
    assert (raw.headers["x-sample-rate"], raw.headers["x-channels"]) == (
        "44100",
        "2",
    )
    assert sound(generate(speed=2).content)[2] == 1
    assert "at most 2.97 seconds" in generate(audio_start=1).text and generate(size="64x64").status_code == 400
    assert generate(stream_format="sse").status_code == 400
