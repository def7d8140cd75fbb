"""`Omni`, `AsyncOmni` and `stagemesh generate`: in this process, and against a gateway."""

import asyncio
import gc
import json
import signal
import subprocess
import sys
import threading
import wave
import zlib

import numpy as np
import PIL.Image
import pytest
from stagemesh_test_plugin.toys import blob, tone, words

from harness import STAGEMESH, pcm, toy, until, write_pipeline
from painting import photo, pixels, plain, same_picture
from stagemesh import AsyncOmni, BatchError, Omni, Output, RequestError, SetupError
from toy_mesh import chain

slow = pytest.mark.slow
ENDLESS = 150_000  # tokens, which outlast a test's time limit


@pytest.fixture(autouse=True)
def no_broker(monkeypatch, tmp_path):
    monkeypatch.setenv("STAGEMESH_DATA_DIR", str(tmp_path / "data"))


def talking(cluster, slots=64):
    stages = {"words": toy("senses", output="text", delay=0.005, slots=slots), "tone": toy("tone", ["words"], "audio")}
    return write_pipeline(cluster.folder, "talking", **stages)


@pytest.fixture(params=[pytest.param(one, marks=slow) for one in ("local", "remote")])
def where(request, cluster):
    if request.param == "local":
        return {"model": talking(cluster, slots=2)}
    return {"model": "talking", "url": request.getfixturevalue("showroom").keyed.url + "/v1/", "api_key": "sesame"}


def test_a_batch_keeps_its_order_and_each_prompts_own_fields(where, tmp_path, capsys):
    with Omni(**where) as omni:
        prompts = [{"prompt": f"p{i}", "max_tokens": 9 - i} for i in range(7)]
        outputs = omni.generate(prompts, seed=4, max_tokens=99, progress=True)
        assert omni.generate([]) == [] and omni.generate("hi", modalities=["text"])[0].audio is None
        staged = omni.generate("hi", stage_params={"words": {"max_tokens": 2}})[0]
    assert [one.text for one in outputs] == ["".join(words(f"p{i}", 4, 9 - i)) for i in range(7)]
    assert staged.text == "".join(words("hi", staged.seed, 2)) and "7/7" in capsys.readouterr().err
    first = outputs[0]
    assert (first.input_tokens, first.output_tokens, first.finish_reason) == (2, 9, "stop")
    assert np.array_equal(first.audio.samples, np.concatenate([tone(word) for word in first.text.split()]))
    first.audio.save(tmp_path / "a.WAV")
    first.text.save(tmp_path / "a.txt")
    with wave.open(str(tmp_path / "a.WAV")) as file:
        assert np.abs(pcm(file.readframes(10**6)) - first.audio.samples * 32768).max() <= 1
    assert (tmp_path / "a.txt").read_text() == first.text
    with pytest.raises(ValueError, match=r"\.flac"):
        first.audio.save(tmp_path / "a.png")


def test_a_stream_joins_to_the_whole_and_can_be_left_or_aborted(where):
    with Omni(**where) as omni:
        pieces, (whole,) = list(omni.stream("hi", seed=1)), omni.generate("hi", seed=1)
        joined = Output.join(pieces)
        assert len(pieces) > 2 and [bool(piece.finish_reason) for piece in pieces].index(True) == len(pieces) - 1
        assert joined.text == whole.text and np.array_equal(joined.audio.samples, whole.audio.samples)
        for _ in range(3):  # more than it has slots, so each must really have stopped
            next(omni.stream("hi", max_tokens=ENDLESS))
        kept = omni.stream("hi", max_tokens=40, seed=2)
        pieces = [next(kept)]
        next(long := omni.stream("hi", max_tokens=ENDLESS, request_id="long"))
        omni.abort("long")
        *_, piece = long
        assert (piece.request_id, piece.finish_reason) == ("long", "abort")
        assert Output.join([*pieces, *kept]).text == "".join(words("hi", 2, 40))
        threading.Timer(0.3, omni.abort).start()
        cut = omni.generate(["a"] * 100, max_tokens=ENDLESS, seed=1)
        assert {one.finish_reason for one in cut} == {"abort"}
        assert all(one.text == "".join(words("a", 1, len(one.text.split()))) for one in cut)
    with pytest.raises(SetupError, match="closed"):
        omni.generate("hi")


def test_a_failure_names_its_cause_and_loses_no_other_output(where):
    with Omni(**where) as omni:
        with pytest.raises(BatchError, match=r"1 of 3 prompts failed. Prompt 1: The toy refuses") as caught:
            omni.generate(["a", "refuse", "c"], seed=1)
        assert [one.text for one in caught.value.outputs] == ["".join(words("a", 1, 8)), "", "".join(words("c", 1, 8))]
        for fields, message in [
            ({"max_token": 3}, "Did you mean `max_tokens`"),
            ({"stage_params": {"word": {}}}, "Did you mean `words`"),
            ({"temperature": 1}, "does not support `temperature`"),
            ({"voice": "lov"}, "Did you mean `low`"),
            ({"n": 2}, "several times"),
            ({"stream": True}, "see `stream`"),
            ({"task": "video"}, "chat, speech"),
            ({"modalities": ["image"]}, "makes text or audio"),
            ({"image": "absent.png"}, "absent.png"),
            ({"image": b"not one"}, "not a whole"),
            ({"audio": 3}, "not int"),
        ]:
            with pytest.raises(RequestError, match=message):
                omni.generate("hi", **fields)
        with pytest.raises(RequestError, match="ZeroDivisionError"):
            list(omni.stream("crash"))
        with pytest.raises(RequestError, match="messages="):
            omni.generate([{"role": "user", "content": "hi"}])


def test_asyncio(where):
    async def main():
        async with AsyncOmni(**where) as omni:
            endless = [asyncio.create_task(omni.generate("hi", max_tokens=ENDLESS)) for _ in range(2)]
            await asyncio.sleep(0.1)
            for task in endless:
                task.cancel()
            batches = await asyncio.gather(*(omni.generate("hi", seed=seed) for seed in range(5)))
            streamed = [piece.text async for piece in omni.stream("hi", seed=0)]
            with Omni(**where) as blocking:  # as in a notebook, whose cells run inside a loop
                assert blocking.generate("hi", seed=0)[0].text == "".join(streamed)
            return [one.text for (one,) in batches]

    assert asyncio.run(main()) == ["".join(words("hi", seed, 8)) for seed in range(5)]


def test_media_of_every_kind_arrives(cluster, tmp_path):
    photo(48, 32).save(file := tmp_path / "a b.jpg")
    exif = PIL.Image.Exif()
    exif[274] = 6  # held on its side
    photo(48, 32).save(turned := tmp_path / "turned.jpg", exif=exif)
    sounds = [(np.zeros(8000), 16000), (np.zeros((4410, 2), np.int16), 44100), (np.zeros((2, 8000), np.float32), 8000)]
    with Omni(write_pipeline(tmp_path, "mirror", mirror=toy("mirror", output="text"))) as omni:
        images = [file, str(file), file.read_bytes(), photo().convert("CMYK"), PIL.Image.open(turned)]
        assert omni.generate("a", image=images)[0].text == "user:<48px><48px><48px><64px><32px>a"
        assert omni.generate(audio=sounds, system="s")[0].text == "system:s | user:<0.5s><0.1s><1.0s>"
        earlier = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
        assert omni.generate("c", messages=earlier)[0].text == "user:a | assistant:b | user:c"
        (call,) = omni.generate("a", tools=[{"type": "function", "function": {"name": "f"}}])[0].tool_calls
        assert (call.name, json.loads(call.arguments)) == ("f", {"a": 0})


def test_a_join_with_few_slots_does_not_lock_up(tmp_path):
    stages = {
        "blobs": toy("blobs", slots=1),
        "digest": toy("digest", ["blobs"], slots=1),
        "words": toy("words", slots=1, delay=0.001),
        "upper": toy("upper", ["digest", "words"], "text", slots=1),
    }
    with Omni(write_pipeline(tmp_path, "join", **stages)) as omni:
        texts = [one.text for one in omni.generate([{"prompt": "9", "seed": i} for i in range(20)])]
    assert texts == [f"{zlib.crc32(blob(i, 0, 9))} {''.join(words('9', i, 8)).upper()}" for i in range(20)]


def test_no_thread_outlives_it(cluster):
    def own():
        return [thread for thread in threading.enumerate() if thread.name.startswith("stage")]

    Omni(chain(cluster)).generate("hi")  # never closed, but dropped
    for wrong, message in [({"word": {}}, "chain/words"), ({"upper": {"slot": 1}}, "Did you mean `slots`")]:
        with pytest.raises(SetupError, match=message):
            Omni(chain(cluster), options=wrong)
    with pytest.raises(SetupError, match="no gateway answers"):
        Omni(url="127.0.0.1:1")
    until(lambda: gc.collect() is None or not own(), 20)


@slow
def test_a_script_that_never_closes_exits_cleanly_and_ctrl_c_stops_it(cluster):
    script = (
        f"from stagemesh import Omni\nomni = Omni({chain(cluster)!r})\nprint(omni.generate('hi')[0].text, flush=True)\n"
    )
    result = subprocess.run([sys.executable, "-W", "error", "-c", script], capture_output=True, text=True, timeout=60)
    assert (result.returncode, result.stderr, result.stdout[:3]) == (0, "", "W0-")
    command = [*STAGEMESH, "generate", chain(cluster), "hi", "-p", "max_tokens=1000000"]
    command = ["env", "--default-signal=INT", *command]  # a shell's background jobs ignore it
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stdout.read(3) == b"W0-"
        process.send_signal(signal.SIGINT)
        assert b"Traceback" not in process.communicate(timeout=30)[1] and process.returncode == 130


@slow
def test_a_notebook_runs_it_and_shows_its_sound(cluster):
    from jupyter_client.manager import start_new_kernel

    manager, kernel = start_new_kernel()
    try:
        shown = []
        for cell in (
            f"from stagemesh import *\nOmni({chain(cluster)!r}).generate('hi')[0].audio",
            f"(await AsyncOmni({chain(cluster)!r}).generate('hi', seed=1, max_tokens=1))[0].text",
        ):
            reply = kernel.execute_interactive(cell, output_hook=lambda one: shown.append(one["content"]), timeout=120)
            assert reply["content"]["status"] == "ok", reply["content"]
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)
    sound, text = [one["data"] for one in shown if "execution_count" in one and "data" in one]
    assert sound["text/html"].startswith("<audio") and text["text/plain"] == repr(words("hi", 1, 1)[0].upper())


@slow
def test_images_equal_diffusers_and_the_served_ones(showroom, dummy, tmp_path):
    fields = {"seed": 5, "size": "64x32", "num_inference_steps": 4}
    expected = plain(dummy("z-image"), "a cup", 6, width=64, height=32, num_inference_steps=4, guidance_scale=0)
    served = showroom.client.images.generate(model="z-image", prompt="a cup", extra_body=fields).data[0].b64_json
    for omni in (Omni(model=dummy("z-image")), Omni("z-image", url=showroom.url)):
        with omni:
            (output,) = omni.generate("a cup", n=3, **fields)
            output.images[0].save(tmp_path / "cup.png")
            assert len(output.images) == 3 and same_picture(np.asarray(output.images[1], int), expected)
            assert same_picture(pixels((tmp_path / "cup.png").read_bytes()), pixels(served))
            pieces = list(omni.stream("a cup", partial_images=1, **fields))
            shares = [piece.progress for piece in pieces if piece.progress is not None]
            assert shares == sorted(shares) and shares[-1] == 1 and sum(len(piece.previews) for piece in pieces) == 1
            assert omni.generate("tea", image=output.images[0], strength=0.5)[0].images[0].size == (64, 32)


@slow
@pytest.mark.parametrize(
    ("name", "fields"),
    [
        ("wan2.2", {"num_frames": 5, "num_inference_steps": 2, "output_format": "mkv", "image": photo()}),
        ("stable-audio", {"audio_length": 0.5, "num_inference_steps": 2}),
        ("qwen3-tts", {"voice": "ryan", "max_new_tokens": 6}),
        ("qwen3-omni", {"max_tokens": 5, "image": photo(), "stage_params": {"talker": {"max_new_tokens": 6}}}),
    ],
)
def test_every_kind_of_model_gives_the_same_here_and_served(showroom, dummy, name, fields):
    with Omni(dummy(name)) as local, Omni(name, url=showroom.url) as remote:
        (a,), (b,) = (omni.generate("Hello.", seed=2, **fields) for omni in (local, remote))
    if a.video:
        assert a.video.frames().shape == (5, 64, 64, 3) and same_picture(
            *(one.video.frames().astype(int) for one in (a, b))
        )
    else:
        assert np.allclose(a.audio.samples, b.audio.samples, atol=1e-4) and a.audio.samples.std() > 0.005
    assert (a.text, a.output_tokens, a.finish_reason) == (b.text, b.output_tokens, b.finish_reason)
    until(showroom.idle)


@slow
def test_the_command(showroom, cluster, dummy):
    def generate(*arguments):
        return cluster.run("generate", *arguments, "--url", showroom.url)

    result = cluster.run("generate", str(dummy("z-image")), "a cup", "-o", "cup.png", "-p", "seed=5", "-p", "n=2")
    assert result.returncode == 0 and "cup-1.png (seed 6)" in result.stderr, result.stderr
    expected = plain(dummy("z-image"), "a cup", 6, width=64, height=64, num_inference_steps=8, guidance_scale=0)
    assert same_picture(pixels((cluster.folder / "cup-1.png").read_bytes()), expected)
    assert not generate("demo", "Good morning to you.", "-o", "a.mp3", "-p", "task=speech", "-p", "seed=1").returncode
    assert "morning" in generate("demo", "-i", "a.mp3", "-p", "task=transcription").stdout
    assert not generate("wan2.2", "waves", "-i", "cup-0.png", "-o", "a.mp4", "-p", "num_inference_steps=1").returncode
    assert (cluster.folder / "a.mp4").read_bytes()[4:8] == b"ftyp"
    for arguments, advice in [
        (["z-image", "a"], "--output"),
        (["z-imag", "a", "-o", "a.png"], "Did you mean `z-image`"),
        (["z-image", "a", "-o", "absent/a.png"], "a folder that exists"),
        (["z-image", "a", "-o", "a.png", "-p", "widht=64"], "Did you mean `width`"),
    ]:
        (line,) = generate(*arguments).stderr.splitlines()
        assert advice in line
