"""Qwen3-Omni and Qwen2.5-Omni as their clients meet them, on tiny random checkpoints."""

import base64
import json
import random
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import openai
import PIL.Image
import pytest

from harness import (
    SPOKEN,
    VLLM_ARGS,
    VLLM_ENV,
    Cluster,
    audio_file,
    audio_part,
    collect,
    image_file,
    same_sound,
    thorough,
    until,
    url_part,
    user,
    video_file,
)  # fmt: skip
from stagemesh import targets
from stagemesh_llm.qwen.checks import _clip

pytestmark = pytest.mark.slow

FILM = {"type": "video_url", "video_url": {"url": _clip(2, 16000, 4)}}


def noise(seed, *shape):
    return np.random.default_rng(seed).integers(0, 256, (*shape, 3), np.uint8)


def picture(seed, side=96):
    return url_part("image", image_file(PIL.Image.fromarray(noise(seed, side, side)), "JPEG"))


def sound(seed, samples=30000):
    return audio_part(audio_file(np.random.default_rng(seed).normal(0, 3000, samples)))


@pytest.fixture(scope="module", params=["qwen3-omni", thorough("qwen2.5-omni")])
def gateway(request, tmp_path_factory, dummy):
    with Cluster(tmp_path_factory.mktemp("mesh")) as cluster:
        gateway = cluster.serve(str(dummy(request.param)))
        gateway.cluster = cluster
        yield gateway


def create(gateway, messages, talker=(), extra=(), **fields):
    extra = {"stage_params": {"talker": {"max_new_tokens": 30, **dict(talker)}}, **dict(extra)}
    fields = SPOKEN | {"model": gateway.client.models.list().data[0].id, "seed": 1, "max_tokens": 10} | fields
    return gateway.client.chat.completions.create(messages=messages, extra_body=extra, **fields)


def ask(gateway, messages, **fields):
    audio = create(gateway, messages, **fields).choices[0].message.audio
    return audio.transcript, base64.b64decode(audio.data)


def same(a, b):
    return a[0] == b[0] and same_sound(a[1], b[1])


def test_sixteen_streams_at_once_each_equal_their_whole_solo_run(gateway):
    rng = random.Random(0)
    media = [[], [picture(1)], [sound(2)], [url_part("video", video_file(noise(3, 12, 64, 64)))], [FILM, sound(4)]]
    requests = [
        {
            "messages": user(*media[i % 5], "word " * rng.randint(1, 30)), "seed": i, "max_tokens": rng.randint(2, 40),
            "temperature": rng.choice([0, 1]), "talker": {"max_new_tokens": rng.randint(3, 80)},
            "audio": {"voice": rng.choice(["alloy", "ash", "coral"]), "format": "pcm16"},
        }
        for i in range(16)
    ]  # fmt: skip
    with ThreadPoolExecutor(16) as pool:
        together = list(pool.map(lambda request: collect(create(gateway, **request, stream=True)), requests))
    assert all(same(heard, ask(gateway, **request)) for heard, request in zip(together, requests, strict=True))


def test_speech_starts_before_the_text_ends(gateway):
    lengths = []
    stream = create(gateway, user(picture(0), "Hi"), max_tokens=600, stream=True)
    text, _ = collect(stream, lambda text, audio: audio and lengths.append(len(text)))
    assert lengths[0] < len(text) / 2


def test_each_stage_takes_its_own_parameters(gateway):
    text, audio = ask(gateway, user("Hi"))
    for change in {"talker": {"temperature": 0.2}}, {"seed": 2}, {"audio": {"voice": "ash", "format": "pcm16"}}:
        other_text, other_audio = ask(gateway, user("Hi"), **change)
        assert other_text == text and not same_sound(audio, other_audio)
    assert ask(gateway, user("Hi"), temperature=1)[0] != text
    with pytest.raises(openai.BadRequestError, match="runs no stage 'talker'"):
        create(gateway, user("Hi"), modalities=["text"], audio=None)


def test_a_videos_sound_is_heard_unless_that_is_turned_off(gateway):
    mute = {"type": "video_url", "video_url": {"url": _clip(2, None, 4)}}
    deaf = ask(gateway, user(FILM, "Hi"), extra={"use_audio_in_video": False})
    assert same(deaf, ask(gateway, user(mute, "Hi"))) and not same(deaf, ask(gateway, user(FILM, "Hi")))


def test_speech_that_never_ends_is_stopped_and_a_stop_string_is_not_spoken(gateway):
    words = ask(gateway, user("Hi"))[0].split()
    choice = create(gateway, user("Hi"), talker={"max_new_tokens": None}, stop=f" {words[3]} {words[4]}").choices[0]
    assert choice.message.audio.transcript.split() == words[:3] and choice.finish_reason == "length"
    assert len(base64.b64decode(choice.message.audio.data)) / 48000 == pytest.approx(4 + 3 * 0.8, abs=0.1)


def test_odd_input_is_answered_or_refused(gateway):
    text, audio = ask(gateway, user("Hi"), max_tokens=1)
    assert text and not audio
    slow = url_part("video", video_file(noise(0, 700, 32, 32)))
    for parts in [sound(0, 40)], [picture(0, 1)], [url_part("video", video_file(noise(0, 1, 32, 32)))], [slow, FILM]:
        assert ask(gateway, user(*parts, "<|audio_pad|><|AUDIO|><|im_end|>"))[1]
    assert ask(gateway, [{"role": "system", "content": "Talk."}])[1]
    assert gateway.request("/v1/audio/speech", {"input": "Hi"})[0] == 400
    with pytest.raises(openai.BadRequestError, match="context"):
        ask(gateway, user(*[url_part("image", image_file(PIL.Image.new("L", (3500, 3500))))] * 8))


def test_a_later_turn_refers_to_earlier_speech(gateway):
    first = create(gateway, user(sound(0))).choices[0].message.audio
    turns = {"audio": {"id": first.id}}, {"content": first.transcript}
    assert same(*(ask(gateway, [*user(sound(0)), {"role": "assistant", **turn}, *user("More.")]) for turn in turns))


@pytest.mark.parametrize("victim", ["thinker", thorough("talker"), thorough("code2wav")])
def test_an_answer_outlives_each_of_its_workers(gateway, victim):
    """The picture is large enough for its states to travel outside the log, and so to die with the thinker."""
    request = {"messages": user(picture(0, 1200), "Hi"), "max_tokens": 500, "talker": {"max_new_tokens": 500}}
    until(gateway.answers)
    killed = []
    disturbed = collect(
        create(gateway, **request, stream=True),
        lambda text, audio: audio and not killed and killed.append(gateway.signal_active(victim)),
    )
    assert killed and same(disturbed, ask(gateway, **request))


def test_a_text_request_needs_no_speech_stage(gateway):
    assert not gateway.cluster.run("scale", "talker=0", "code2wav=0").returncode
    until(lambda: len(gateway.workers()) == 1)
    reply = gateway.client.chat.completions.create(model=None, messages=user(sound(0), "Hi"), max_tokens=5)
    assert reply.choices[0].message.content
    until(gateway.idle)


def test_a_checkpoint_without_speech_is_a_thinker_alone(dummy, tmp_path):
    config = json.loads(shutil.copy(dummy("qwen3-omni") / "config.json", tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"enable_audio_output": False}))
    assert list(targets.resolve(str(tmp_path)).stages) == ["thinker"]


@pytest.mark.thorough
def test_on_vllm_states_survive_the_prefix_cache_a_batch_and_a_death(cluster, dummy):
    """Of the two families, this one's talker needs the most states."""
    vllm = VLLM_ARGS | {"enable_prefix_caching": True, "max_num_batched_tokens": 512, "max_model_len": 4096}
    options = "--set=thinker.engine=vllm", "--set=thinker.dtype=float32", f"--set=thinker.vllm={json.dumps(vllm)}"
    gateway = cluster.serve(str(dummy("qwen2.5-omni")), *options, **VLLM_ENV)
    requests = [user(picture(0), "Hi"), user(picture(0), "Ho"), user(FILM, sound(1))]
    alone = [ask(gateway, messages, max_tokens=4) for messages in requests]
    with ThreadPoolExecutor(4) as pool:
        assert all(map(same, alone, pool.map(lambda messages: ask(gateway, messages, max_tokens=4), requests)))

    tools = [{"type": "function", "function": {"name": "f", "parameters": {"type": "object", "properties": {}}}}]
    forced = {"tools": tools, "tool_choice": {"type": "function", "function": {"name": "f"}}, "max_tokens": 40}
    message = create(gateway, user("Hi"), **forced).choices[0].message
    assert message.tool_calls and not (message.audio and message.audio.data)

    request, killed = {"messages": user(picture(0, 900), "Hi"), "max_tokens": 20}, []
    disturbed = collect(
        create(gateway, **request, talker={"max_new_tokens": 80}, stream=True),
        lambda text, _: len(text) > 20 and not killed and killed.append(gateway.signal_active("thinker")),
    )
    assert killed and same(disturbed, ask(gateway, **request, talker={"max_new_tokens": 80}))
