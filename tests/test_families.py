"""CosyVoice3, Fish Speech, BAGEL, Dynin-Omni and HunyuanImage, against what their makers' code gave (see makers.py)."""

import base64
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from http.client import HTTPConnection

import httpx
import numpy as np
import pytest

import makers
from harness import pcm, until, user
from makers import CASES, CHAT, SPEECH, ask, chat, drawing, matches, picture, recorded, recording, speech, summary

pytestmark = pytest.mark.slow

LONG = "One thing happens, and then another thing does. " * 3
VOICE = {"ref_audio": recording(1.5, 24000), "ref_text": "Said."}


@pytest.fixture(scope="module")
def gateway(shared_cluster):
    shared_cluster.broker()
    return shared_cluster.gateway()


@pytest.fixture(scope="module", params=CASES)
def family(request, shared_cluster, gateway, dummy):
    """One at a time is served, so that a worker which is killed is always the family's own."""
    before = len(shared_cluster.processes)
    shared_cluster.painter(gateway, dummy(request.param))
    until(lambda: request.param in [model.id for model in gateway.client.models.list()])
    yield request.param
    for worker in shared_cluster.processes[before:]:
        worker.send_signal(2)
        worker.wait(30)
    until(lambda: not gateway.workers())


def test_requests_that_share_batches_get_what_the_makers_code_gives_each_alone(gateway, family):
    cases = CASES[family]()
    with ThreadPoolExecutor(len(cases)) as pool:
        replies = list(pool.map(lambda case: ask(gateway.url, family, *case), cases.values()))
    for name, reply in zip(cases, replies, strict=True):
        assert matches(summary(reply), recorded(family)[name]), name
    until(gateway.idle)


ENDLESS = {
    "fish-s2": speech(LONG, 600),
    "cosyvoice3": speech(LONG * 20, 4000, **VOICE),
    "bagel": drawing("a cup", size="128x128", num_inference_steps=200, n=8),
    "hunyuan-image-3": drawing("a cup", bot_task="image", num_inference_steps=100, n=4),
    "dynin-omni": drawing("a cup", num_inference_steps=1000),
}


def test_a_client_that_leaves_frees_everything(gateway, family):
    route, body = ENDLESS[family]
    before = gateway.metric("jobs_total", outcome="cancelled")
    with closing(HTTPConnection("127.0.0.1", gateway.port)) as client:
        client.request("POST", route, json.dumps(body | {"model": family}), {"Content-Type": "application/json"})
        until(lambda: gateway.workers()[0]["active"])
    until(lambda: gateway.metric("jobs_total", outcome="cancelled") > before)
    until(gateway.idle)


REFUSED = {
    "fish-s2": [(speech(ref_audio=recording(1, 44100)), "ref_text"), (speech(instructions="Softly."), "instructions")],
    "cosyvoice3": [(speech(), "ref_audio"), (speech(ref_text="Said."), "ref_audio")],
    "bagel": [
        (drawing("a cup", size="4096x4096"), "size"), (drawing("a cup", bot_task="recaption"), "bot_task"),
        (chat("Hello?", bot_task="think"), "bot_task"), (drawing("a cup", *[picture(32, 32)] * 4), "image"),
    ],
    "hunyuan-image-3": [(drawing("a cup", guidance_scale_2=2), "guidance_scale_2"), (chat("a" * 30000), "messages")],
    "dynin-omni": [
        (drawing("a cup " * 40), "prompt"), (chat(picture(32, 32), picture(32, 32), "Compare."), "messages"),
        (chat("Hello?", top_p=0.5), "top_p"), (chat("Hello?", guidance_scale=2), "guidance_scale"),
        (speech(frames=384), "max_new_tokens"), (speech(voice="nobody"), "voice"),
        (chat(makers.heard(1), "Draw it.", modalities=["image"], max_tokens=None), "messages"),
    ],
}  # fmt: skip


def test_what_a_model_cannot_do_is_refused_by_name(gateway, family):
    for (route, body), param in REFUSED[family]:
        status, reply = gateway.request(route, body | {"model": family})
        assert (status, reply["error"]["param"]) == (400, param), reply


SLOW = {
    "fish-s2": speech(LONG, 250, sample_rate=44100),
    "cosyvoice3": speech(LONG, 300, **VOICE),
    "bagel": drawing("make it red", picture(150, 100), num_inference_steps=80),
    "hunyuan-image-3": drawing("a cup", bot_task="image", num_inference_steps=12),
    "dynin-omni": speech(LONG, 60, sample_rate=22050),
}


def test_a_request_survives_the_death_of_every_stage(shared_cluster, gateway, family, dummy):
    route, body = SLOW[family]
    expected = summary(ask(gateway.url, family, route, body))
    until(gateway.idle)
    (worker,) = (one for one in shared_cluster.processes if one.pid == gateway.workers()[0]["pid"])
    streamed = {"stream_format": "audio"} if route == SPEECH else {"stream": True, "partial_images": 3}
    with httpx.stream("POST", gateway.url + route, json=body | streamed | {"model": family}, timeout=300) as reply:
        pieces, data = reply.iter_bytes(), b""
        while len(data) < 1000:
            data += next(pieces)
        worker.kill()
        shared_cluster.forked(dummy(family))
        data += b"".join(pieces)
    assert matches(summary(pcm(data) if route == SPEECH else makers.last_image(data)), expected)
    until(lambda: [one for one in gateway.workers() if one["pid"] != worker.pid])
    until(lambda: gateway.metric("failovers_total", model=family))


@pytest.mark.parametrize("family", [next(iter(CASES))], indirect=True)
def test_dynin_speaks_its_reply_and_draws_in_a_chat(gateway, family):
    common = {"model": family, "messages": user("Hello?"), "seed": 1}
    short = {"stage_params": {"token2text": {"max_new_tokens": 20}}}
    reply = gateway.client.chat.completions.create(
        **common,
        max_tokens=4,
        modalities=["text", "audio"],
        audio={"voice": "echo", "format": "pcm16"},
        extra_body=short,
    )
    audio = reply.choices[0].message.audio
    alone = ask(gateway.url, family, *speech(audio.transcript, 20, voice="echo"))
    assert reply.usage.completion_tokens == 4
    np.testing.assert_allclose(pcm(base64.b64decode(audio.data)), alone, atol=1)  # the count of threads may differ
    status, reply = gateway.request(CHAT, common | {"modalities": ["image"], "num_inference_steps": 1})
    assert status == 200 and "data:image/png" in str(reply)
