"""OpenAI's API through the real client, a real broker and real workers, on stages whose output is known."""

import base64
import io
import json
import random
import socket
import wave
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from types import SimpleNamespace

import av
import numpy as np
import openai
import pytest
from stagemesh_test_plugin.toys import tone, words

from harness import SPOKEN, collect, pcm, toy, until, url_part, user, write_pipeline

KEY = "sesame"
TEXT = " ".join(f"word{i}" for i in range(200))  # two seconds


@pytest.fixture(scope="module")
def mesh(shared_cluster):
    folder = shared_cluster.folder
    fast = write_pipeline(folder, "toy", words=toy("words", output="text"), tone=toy("tone", ["words"], "audio"))
    slow = write_pipeline(
        folder, "slow", words=toy("words", output="text", delay=0.01, slots=2), tone=toy("tone", ["words"], "audio")
    )
    return shared_cluster.serve(fast, slow, "--api-key", KEY, key=KEY)


def sound_of(text):
    return np.concatenate([tone(word) for word in text.split()]) * 32768


def test_models_and_voices(mesh):
    assert [model.id for model in mesh.client.models.list()] == ["slow", "toy"]
    assert mesh.client.models.retrieve("toy").output_modalities == ["text", "audio"]
    assert {"low", "High", "alloy", "cedar"} <= set(mesh.request("/v1/audio/voices")[1]["voices"])
    assert {"id", "pipeline", "stages", "host", "pid", "active"} <= set(mesh.workers()[0])


def test_the_key_guards_everything_but_the_probes(mesh):
    wrong = {"Authorization": "Bearer é"}
    assert [mesh.request(path, None, wrong)[0] for path in ("/v1/models", "/v1/mesh", "/health", "/live")] == [
        401,
        401,
        200,
        200,
    ]


def test_choices_usage_and_streaming_agree(mesh):
    request = {"model": "toy", "messages": user("hello"), "n": 3, "seed": 5, "max_completion_tokens": 4}
    whole = mesh.client.chat.completions.create(**request)
    expected = ["".join(words("hello", 5 + i, 4)) for i in range(3)]
    assert [choice.message.content for choice in whole.choices] == expected
    assert (whole.usage.prompt_tokens, whole.usage.completion_tokens, whole.usage.total_tokens) == (5, 12, 17)
    with mesh.client.chat.completions.stream(**request, stream_options={"include_usage": True}) as stream:
        streamed = stream.get_final_completion()
    assert [choice.message.content for choice in streamed.choices] == expected and streamed.usage == whole.usage


def test_a_spoken_reply_whole_and_streamed(mesh):
    request = {"model": "toy", "messages": user("hello"), "seed": 1, **SPOKEN}
    (choice,) = mesh.client.chat.completions.create(**request).choices
    audio = choice.message.audio
    assert choice.message.content is None and audio.transcript == "".join(words("hello", 1, 8))
    assert np.abs(pcm(base64.b64decode(audio.data)) - sound_of(audio.transcript)).max() <= 1
    with mesh.client.chat.completions.stream(**request) as stream:  # this helper joins the base64 pieces as text
        joined = stream.get_final_completion().choices[0].message.audio
    assert (joined.data, joined.transcript, len(joined.id)) == (audio.data, audio.transcript, len(audio.id))

    for earlier in ({"role": "assistant", "audio": {"id": joined.id}}, choice.message):
        reply = mesh.client.chat.completions.create(model="toy", messages=[*user("hello"), earlier], seed=2)
        assert reply.choices[0].message.content == "".join(words(audio.transcript, 2, 8))


@pytest.mark.parametrize("stream_format", [None, "audio", "sse"])
@pytest.mark.parametrize(
    ("name", "content_type", "codec"),
    [
        (None, "mpeg", "mp3"),
        ("opus", "ogg", "opus"),
        ("aac", "aac", "aac"),
        ("flac", "flac", "flac"),
        ("wav", "wav", "pcm_s16le"),
    ],
)
def test_each_format_is_one_file_of_the_right_length(mesh, name, content_type, codec, stream_format):
    fields = {key: value for key, value in {"response_format": name, "stream_format": stream_format}.items() if value}
    response = mesh.client.audio.speech.create(model="toy", voice="alloy", input=TEXT, **fields)
    data = response.content
    if stream_format == "sse":
        *deltas, done = [json.loads(line[6:]) for line in response.text.split("\n\n") if line]
        assert done["type"] == "speech.audio.done" and set(done["usage"]) == {
            "input_tokens",
            "output_tokens",
            "total_tokens",
        }
        data = b"".join(base64.b64decode(delta["audio"]) for delta in deltas)
    else:
        assert response.response.headers["content-type"] == f"audio/{content_type}"
    with av.open(io.BytesIO(data)) as file:
        assert file.streams.audio[0].codec_context.codec.canonical_name == codec
        assert sum(frame.samples / frame.sample_rate for frame in file.decode()) == pytest.approx(2, abs=0.1)


@pytest.mark.parametrize("name", ["mp3", "opus", "aac", "flac", "wav"])
def test_a_stream_can_be_decoded_as_it_arrives(mesh, name):
    """This one would last for hours, and the decoder cannot seek."""
    request = {"model": "toy", "messages": user("hi"), "max_tokens": 10**6, "stream": True, "modalities": ["audio"]}
    with mesh.client.chat.completions.create(**request, audio={"voice": "low", "format": name}) as stream:
        deltas = (chunk.choices[0].delta.audio for chunk in stream)
        pieces = (base64.b64decode(delta.data) for delta in deltas if delta and delta.data)
        with av.open(
            SimpleNamespace(read=lambda _: next(pieces)), "r", options={"probesize": "32"}, buffer_size=1 << 20
        ) as file:
            assert len(list(islice(file.decode(audio=0), 20))) == 20


def test_a_wav_has_true_sizes_and_pcm_is_its_samples(mesh):
    wav, raw = (
        mesh.client.audio.speech.create(model="toy", voice={"id": "high"}, input=TEXT, response_format=f).content
        for f in ("wav", "pcm")
    )
    with wave.open(io.BytesIO(wav)) as file:
        assert file.getparams()[:4] == (1, 2, 24000, 48000) and file.readframes(10**6) == raw
    assert np.abs(pcm(raw) - sound_of(TEXT)).max() <= 1


@pytest.mark.parametrize("speed", [0.25, 0.8, 1.5, 4])
def test_speed_sets_the_length(mesh, speed):
    raw = mesh.client.audio.speech.create(
        model="toy", voice="low", input=TEXT, response_format="pcm", speed=speed
    ).content
    assert len(raw) / 48000 == pytest.approx(2 / speed, rel=0.06)


CHAT = {"model": "toy", "messages": user("hi")}
SPEECH = {"model": "toy", "input": "hi", "voice": "alloy"}
TOOLS = [{"type": "function", "function": {"name": "f"}}]


@pytest.mark.parametrize(
    ("path", "body", "status", "param"),
    [
        ("chat/completions", CHAT | {"model": "nope"}, 404, "model"),
        ("chat/completions", CHAT | {"model": None}, 400, "model"),
        ("chat/completions", CHAT | {"messages": []}, 400, "messages"),
        ("chat/completions", CHAT | {"messages": [{"role": "user"}]}, 400, "messages[0]"),
        ("chat/completions", CHAT | {"messages": user({"type": "file"})}, 400, "messages[0].content[0]"),
        (
            "chat/completions",
            CHAT | {"messages": user({"type": "image_url", "image_url": {}})},
            400,
            "messages[0].content[0].image_url.url",
        ),
        ("chat/completions", CHAT | {"messages": user(url_part("image", b""))}, 400, "messages"),
        (
            "chat/completions",
            CHAT | {"messages": [{"role": "assistant", "audio": {"id": "a.>"}}]},
            400,
            "messages[0].audio.id",
        ),
        ("chat/completions", CHAT | {"messages": user("\ud800")}, 400, None),
        ("chat/completions", CHAT | {"messages": user("refuse"), "stream": True, **SPOKEN}, 400, "messages"),
        ("chat/completions", CHAT | {"temperature": 3}, 400, "temperature"),
        ("chat/completions", CHAT | {"temperature": 1}, 400, "temperature"),  # no stage of this model honours it
        ("chat/completions", CHAT | {"n": 129}, 400, "n"),
        ("chat/completions", CHAT | {"store": True}, 400, "store"),
        ("chat/completions", CHAT | {"prediction": {}}, 400, "prediction"),
        ("chat/completions", CHAT | {"tools": TOOLS}, 400, "tools"),
        ("chat/completions", CHAT | {"tool_choice": "required"}, 400, "tool_choice"),
        ("chat/completions", CHAT | {"tools": TOOLS, "tool_choice": {"type": "custom"}}, 400, "tool_choice"),
        ("chat/completions", CHAT | {"top_logprobs": 2}, 400, "top_logprobs"),
        ("chat/completions", CHAT | {"audio": SPOKEN["audio"]}, 400, "audio"),
        ("chat/completions", CHAT | {"messages": user("") * 20_000}, 413, None),
        ("chat/completions", b"{", 400, None),
        ("chat/completions", b"[" * 40_000, 400, None),
        ("chat/completions", b'{"metadata":' + b"[" * 70 + b"]" * 70 + b"}", 400, None),
        ("completions", {"model": "toy", "prompt": "hi"}, 400, "model"),
        ("completions", {"model": "toy", "prompt": "hi", "suffix": "x"}, 400, "suffix"),
        ("audio/speech", SPEECH | {"input": " \n"}, 400, "input"),
        ("audio/speech", SPEECH | {"input": "a" * 4097}, 400, "input"),
        ("audio/speech", SPEECH | {"voice": "nobody"}, 400, "voice"),
        ("audio/speech", SPEECH | {"speed": 5}, 400, "speed"),
        ("audio/speech", SPEECH | {"instructions": "whisper"}, 400, "instructions"),
        ("audio/transcriptions", {}, 400, "file"),
        ("nothing", {}, 404, None),
        ("models", {}, 405, None),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_a_bad_request_names_its_cause_and_harms_nothing(mesh, path, body, status, param):
    beside = mesh.client.chat.completions.create(**CHAT | {"model": "slow"}, seed=1, max_tokens=4, stream=True)
    got, reply = mesh.request(f"/v1/{path}", body)
    assert collect(beside)[0] == "".join(words("hi", 1, 4))
    assert (got, reply["error"]["param"]) == (status, param) and reply["error"]["message"]
    assert mesh.request("/v1/chat/completions", CHAT)[0] == 200


def test_values_that_ask_for_nothing_are_accepted(mesh):
    idle = {"tools": [], "tool_choice": "auto", "response_format": {"type": "text"}, "logprobs": False, "stop": None}
    assert mesh.request("/v1/chat/completions", CHAT | idle | {"user": "u", "store": False})[0] == 200


def test_a_failure_in_mid_stream_is_an_error_event_that_leaks_nothing(mesh):
    with pytest.raises(openai.APIError, match="ZeroDivisionError") as caught:
        collect(mesh.client.chat.completions.create(model="slow", messages=user("crash"), stream=True, **SPOKEN))
    assert "secret" not in str(caught.value)


@pytest.mark.parametrize("megabytes", [0.9, 1.1, 9, 24])
def test_no_message_limit_shows(mesh, megabytes):
    size = int(megabytes * 2**20)
    assert mesh.client.chat.completions.create(model="toy", messages=user("x" * size)).usage.prompt_tokens == size


def test_an_oversized_body_is_refused_before_it_is_sent(mesh):
    with socket.create_connection(("127.0.0.1", mesh.port), 30) as connection:
        head = f"Host: x\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {41 << 20}"
        connection.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n\r\n".encode())
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_a_disconnect_cancels_running_and_queued_work(mesh):
    def leave(stream):
        with pytest.raises(openai.APITimeoutError):
            mesh.client.with_options(timeout=0.5).chat.completions.create(**endless, stream=stream)

    endless = {"model": "slow", "messages": user("hi"), "max_tokens": 10**6, **SPOKEN}
    leave(stream=False)
    until(mesh.idle, 30)
    with (
        mesh.client.chat.completions.create(**endless, stream=True),
        mesh.client.chat.completions.create(**endless, stream=True),
    ):
        # Both slots are taken, so this one never starts. On a busy machine it may leave before it is even queued.
        until(lambda: leave(stream=True) or mesh.request("/v1/mesh")[1]["queues"]["slow/words"]["waiting"])
        assert mesh.request("/v1/mesh")[1]["queues"]["slow/words"] == {"waiting": 1, "held": 2}
    until(mesh.idle, 30)


def test_parallel_requests_stay_apart_while_others_are_dropped(mesh):
    def call(number):
        rng = random.Random(number)
        count = rng.randrange(1, 200)
        request = {"model": "toy", "messages": user(f"p{number}"), "seed": number, "max_tokens": count, **SPOKEN}
        with mesh.client.chat.completions.create(**request, stream=True) as stream:
            if number % 8:
                for _ in zip(range(rng.randrange(count)), stream, strict=False):
                    pass
                return
            text, audio = collect(stream)
        assert text == "".join(words(f"p{number}", number, count))
        assert np.abs(pcm(audio) - sound_of(text)).max() <= 1

    with ThreadPoolExecutor(16) as pool:
        list(pool.map(call, range(232)))
    until(mesh.idle, 30)


@pytest.mark.parametrize("load", [["--concurrency", "4", "--processes", "2"], ["--rate", "100"]])
def test_bench_counts_what_was_sent(mesh, shared_cluster, load):
    arguments = ["--url", f"{mesh.url}/v1", "--api-key", KEY, "--model", "toy", "--task", "voice", "--max-tokens", "50"]
    result = shared_cluster.run("bench", *arguments, "--requests", "9", "--json", "out.json", *load)
    summary = json.loads((shared_cluster.folder / "out.json").read_text())
    assert result.returncode == 0 and "first_audible_s" in result.stdout
    assert (summary["completed"], summary["failed"]) == (9, 0)
    assert summary["tokens_per_s"] * summary["seconds"] == pytest.approx(450)
    assert summary["audio_seconds_per_s"] * summary["seconds"] == pytest.approx(4.5)
