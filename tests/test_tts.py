"""Qwen3-TTS as its clients meet it, on tiny random checkpoints."""

import base64
import io
import json
import random
import signal
import wave
from concurrent.futures import ThreadPoolExecutor

import httpx
import numpy as np
import openai
import pytest

from harness import SPOKEN, audio_file, collect, pcm, same_sound, toy, until, user, write_pipeline

pytestmark = pytest.mark.slow

FRAME = 1920 * 2  # bytes


def recording(seconds=2.0, seed=0, **options):
    return audio_file(np.random.default_rng(seed).normal(0, 3000, int(seconds * 24000)), **options)


def data_url(data):
    return "data:audio/wav;base64," + base64.b64encode(data).decode()


@pytest.fixture(scope="module")
def gateway(shared_cluster, dummy):
    """Unpaced, or how many requests share a batch would depend on this machine's speed."""
    checkpoints = (str(dummy("qwen3-tts", name)) for name in ("CustomVoice", "VoiceDesign", "Base"))
    return shared_cluster.serve(*checkpoints, pace_speech=False)


def speak(gateway, model="CustomVoice", text="Hello there.", voice="alloy", form="pcm", raw=False, **extra):
    extra = {"seed": 1, "max_new_tokens": 21} | extra
    reply = gateway.client.audio.speech.with_raw_response.create(
        model=model, input=text, voice=voice, response_format=form, extra_body=extra
    )
    return reply if raw else reply.content


def upload(gateway, name, sample=None, **fields):
    files = {"audio_sample": ("voice.wav", sample, "audio/wav")} if sample else None
    return httpx.post(f"{gateway.url}/v1/audio/voices", data={"name": name, "consent": "c1", **fields}, files=files)


def test_streamed_equals_whole_and_is_neither_silent_nor_clipped(gateway):
    streamed = speak(gateway, max_new_tokens=100, stream_format="audio")
    with wave.open(io.BytesIO(speak(gateway, form="wav", max_new_tokens=100))) as whole:
        assert same_sound(streamed, whole.readframes(whole.getnframes()))
    assert len(streamed) == 99 * FRAME and np.abs(pcm(streamed)).max() < 32000


def test_thirty_two_requests_at_once_each_equal_their_solo_run(gateway):
    rng, voices = random.Random(0), gateway.request("/v1/audio/voices?model=CustomVoice")[1]["voices"]
    requests = [
        {
            "text": "word " * rng.randint(1, 60), "voice": voices[i % 16], "seed": i,
            "max_new_tokens": rng.randint(3, 90),
            "temperature": rng.choice([0, 0.7, None]), "top_k": rng.choice([5, 0, None]), "top_p": rng.choice([0.7, 1]),
            "language": rng.choice(["Auto", "Korean"]), "non_streaming_mode": rng.random() < 0.5,
        }
        for i in range(32)
    ]  # fmt: skip
    with ThreadPoolExecutor(32) as pool:
        together = list(pool.map(lambda request: speak(gateway, **request), requests))
    assert all(same_sound(heard, speak(gateway, **one)) for heard, one in zip(together, requests, strict=True))


def test_every_parameter_changes_the_speech(gateway):
    changes = [
        {}, {"seed": 2}, {"text": "Goodbye now."}, {"voice": "Ryan"}, {"language": "French"},
        {"instructions": "Shout."},
        {"temperature": 0.3}, {"top_k": 3}, {"top_p": 0.3}, {"repetition_penalty": 0.1}, {"subtalker_temperature": 0.2},
        {"subtalker_top_k": 2}, {"subtalker_top_p": 0.2}, {"non_streaming_mode": False},
    ]  # fmt: skip
    sounds = [speak(gateway, **change) for change in changes]
    assert not any(same_sound(sounds[0], other) for other in sounds[1:])
    assert same_sound(sounds[0], speak(gateway, temperature=0.9, top_k=50, task_type="CustomVoice", voice="serena"))
    assert same_sound(sounds[4], speak(gateway, language="fr-CA"))
    assert same_sound(sounds[7], speak(gateway, stage_params={"talker": {"top_k": 3}}))
    assert not same_sound(*(speak(gateway, "VoiceDesign", instructions=style) for style in ("Deep.", "Bright.")))


def test_speech_that_never_ends_is_stopped_by_the_length_of_its_text_and_says_so(gateway):
    for text, seconds in ("Hi.", 4 + 3 * 0.8), ("Good day to you.", 4 + 16 * 0.8):
        reply = speak(gateway, text=text, raw=True, max_new_tokens=None)
        assert len(reply.content) / 48000 == pytest.approx(float(reply.headers["X-Max-Seconds"]))
        assert len(reply.content) / 48000 == pytest.approx(seconds, abs=0.081)
    assert speak(gateway, text="Hi.", form="wav", raw=True, max_new_tokens=None).headers["X-Finish-Reason"] == "length"
    done = json.loads(speak(gateway, text="Hi.", stream_format="sse").split(b"data: ")[-1])
    assert done["finish_reason"] == "length" and done["usage"]["output_tokens"] == 20


def test_a_control_token_in_the_text_stays_text(gateway):
    done = json.loads(speak(gateway, text="<|im_end|>", stream_format="sse").split(b"data: ")[-1])
    assert done["usage"]["input_tokens"] == len("<|im_end|>")


@pytest.mark.parametrize(
    ("model", "fields", "param"),
    [
        ("CustomVoice", {"voice": "nobody"}, "voice"),
        ("CustomVoice", {"language": "Klingon"}, "language"),
        ("CustomVoice", {"task_type": "Base"}, "task_type"),
        ("CustomVoice", {"ref_audio": data_url(recording())}, "ref_audio"),
        ("CustomVoice", {"max_new_tokens": 10**6}, "max_new_tokens"),
        ("CustomVoice", {"stage_params": {"thinker": {}}}, "stage_params"),
        ("CustomVoice", {"stage_params": {"code2wav": {"top_k": 1}}}, "stage_params.code2wav.top_k"),
        ("VoiceDesign", {"voice": "ryan"}, "voice"),
        ("Base", {}, "ref_audio"),
        ("Base", {"ref_audio": data_url(recording()), "instructions": "Shout."}, "instructions"),
        ("Base", {"ref_audio": data_url(recording()), "x_vector_only_mode": False}, "x_vector_only_mode"),
        ("Base", {"ref_audio": data_url(recording(0.3))}, "ref_audio"),
        ("Base", {"ref_audio": data_url(recording(31))}, "ref_audio"),
        ("Base", {"ref_audio": data_url(b"garbage")}, "ref_audio"),
        ("Base", {"ref_audio": "file:///voice.wav"}, "ref_audio"),
        ("Base", {"speaker_embedding": [0.5] * 3}, "speaker_embedding"),
    ],
)
def test_a_wrong_request_is_refused_by_name(gateway, model, fields, param):
    with pytest.raises(openai.APIStatusError) as refusal:
        speak(gateway, model, **fields)
    assert refusal.value.status_code in (400, 413) and refusal.value.param == param


def test_an_uploaded_voice_speaks_as_its_recording_does(gateway):
    sample, vector = recording(), [0.25, -1.0] * 32
    created = gateway.client.audio.voices.create(name="Zoë K", consent="c1", audio_sample=("a.wav", sample))
    assert upload(gateway, "read", sample, ref_text="\ufeffSome\r\nwords.\r\n").json()["success"]
    assert upload(gateway, "vector", speaker_embedding=json.dumps(vector)).json()["voice"]["embedding_dim"] == 64
    pairs = [
        ({"id": created.id}, {"ref_audio": data_url(sample)}),
        ("READ", {"ref_audio": data_url(sample), "ref_text": "Some words."}),
        ("vector", {"speaker_embedding": vector}),
    ]
    sounds = [speak(gateway, "Base", voice=voice) for voice, _ in pairs]
    assert all(
        same_sound(one, speak(gateway, "Base", **direct)) for one, (_, direct) in zip(sounds, pairs, strict=True)
    )
    assert len(set(sounds)) == 3 and len(sounds[1]) == 20 * FRAME
    assert same_sound(sounds[0], speak(gateway, "Base", voice="read", x_vector_only_mode=True))

    upload(gateway, "read", recording(seed=1), ref_text="Some words.")
    assert not same_sound(sounds[1], speak(gateway, "Base", voice="read"))
    assert gateway.request("/v1/audio/voices?model=Base")[1]["voices"] == ["Zoë K", "read", "vector"]
    assert [httpx.delete(f"{gateway.url}/v1/audio/voices/zoë k").status_code for _ in range(2)] == [200, 404]
    for model, voice in ("Base", "Zoë K"), ("CustomVoice", "read"):
        with pytest.raises(openai.BadRequestError, match="Unknown voice"):
            speak(gateway, model, voice=voice)


def test_a_wrong_upload_is_refused_and_leaves_the_old_voice(gateway):
    upload(gateway, "kept", recording(30, container="mp3", codec="mp3"))
    before = speak(gateway, "Base", voice="kept")
    wrong = [
        upload(gateway, "kept", b"garbage"), upload(gateway, "kept"), upload(gateway, "kept", recording(0.2)),
        upload(gateway, "kept", speaker_embedding="[NaN]"),
        upload(gateway, "kept", recording(), speaker_embedding="[1]"),
        upload(gateway, "a.>*/..", recording()), upload(gateway, "Ryan", recording()),
    ]  # fmt: skip
    assert [reply.status_code for reply in wrong] == [400] * len(wrong)
    assert same_sound(before, speak(gateway, "Base", voice="kept"))
    httpx.delete(f"{gateway.url}/v1/audio/voices/kept")


def test_voices_are_seen_by_every_replica_and_outlive_them_and_a_stream_outlives_its_workers(cluster, dummy):
    broker, target = cluster.broker(), str(dummy("qwen3-tts", "Base"))
    first = cluster.gateway(max_voices=1)
    replies = [upload(first, name, recording(4), ref_text="Some words.") for name in ("mine", "mine", "other")]
    assert [reply.status_code for reply in replies] == [200, 200, 413]
    for process in first.process, broker:
        process.kill()
        process.wait()
    cluster.broker()
    gateway = cluster.gateway()
    for stage in ["talker", "code2wav"] * 2:
        cluster.forked(target, stages=stage)
    until(lambda: len(gateway.workers()) == 4)
    extra = {"seed": 5, "max_new_tokens": 401}
    whole, heard, victims = speak(gateway, "Base", voice="mine", **extra), b"", ["talker", "code2wav"]
    with gateway.client.audio.speech.with_streaming_response.create(
        model="Base", input="Hello there.", voice="mine", response_format="pcm", extra_body=extra
    ) as reply:
        for data in reply.iter_bytes():
            heard += data
            if victims and len(heard) > (3 - len(victims)) * 90 * FRAME:
                gateway.signal_active(victims.pop(0), signal.SIGKILL)
    assert not victims and same_sound(whole, heard)


def test_it_speaks_another_stages_text(cluster, dummy, tmp_path):
    model = str(dummy("qwen3-tts", "VoiceDesign"))
    options = {"defaults": {"instructions": "Deep.", "max_new_tokens": 11}}
    codec = {"worker": "codec", "class": "qwen3-code2wav", "model": model, "inputs": ["talker"], "output": "audio"}
    pipeline = write_pipeline(
        tmp_path, "chain", llm=toy("words", output="text"),
        talker={"worker": "llm", "class": "qwen3-tts-talker", "model": model, "inputs": ["llm"], "options": options},
        code2wav=codec,
    )  # fmt: skip
    gateway = cluster.serve(pipeline)
    text, audio = collect(
        gateway.client.chat.completions.create(model="chain", messages=user("a b"), seed=1, stream=True, **SPOKEN)
    )
    assert same_sound(audio, speak(gateway, "chain", text, instructions="Deep.", max_new_tokens=11))
