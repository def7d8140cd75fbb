"""Helpers for tests of the mesh itself, on stages whose output is known."""

import asyncio

import nats
import numpy as np
from stagemesh_test_plugin.toys import tone, words

from harness import SPOKEN, collect, pcm, toy, until, user, write_pipeline


def start(cluster, gateway, file, *groups, **keywords):
    wanted = len(gateway.workers()) + len(groups)
    processes = [cluster.worker(file, group, **keywords) for group in groups]
    until(lambda: len(gateway.workers()) == wanted)
    return processes


def chain(cluster):
    stages = {
        "words": toy("words", delay=0.01),
        "upper": toy("upper", ["words"], "text"),
        "tone": toy("tone", ["upper"], "audio"),
    }
    return write_pipeline(cluster.folder, "chain", **stages)


def speak_through(gateway, mishap, count=150):
    """Runs `mishap` once the audio has begun, and checks that the reply does not show it."""
    pending = [mishap]
    request = {"model": "chain", "messages": user("hi"), "seed": 3, "max_tokens": count, "stream": True, **SPOKEN}
    text, audio = collect(
        gateway.client.chat.completions.create(**request), lambda _, audio: audio and pending and pending.pop()()
    )
    assert text == "".join(words("hi", 3, count)).upper()
    assert np.abs(pcm(audio) - np.concatenate([tone(word) for word in text.split()]) * 32768).max() <= 1


def say(gateway, prompt="hi", count=8, model="chain", seed=3):
    """Streams a reply, and checks it."""
    request = {"model": model, "messages": user(prompt), "seed": seed, "max_tokens": count, "stream": True}
    assert collect(gateway.client.chat.completions.create(**request))[0].lower() == "".join(words(prompt, seed, count))


def endless(gateway, model="chain", **fields):
    return gateway.client.chat.completions.create(
        model=model, **{"messages": user("hi"), "max_tokens": 10**5, "stream": True} | fields
    )


def jetstream(cluster, call):
    async def main():
        connection = await nats.connect(cluster.env["STAGEMESH_NATS_URL"].split(","))
        try:
            return await call(connection.jetstream())
        finally:
            await connection.close()

    return asyncio.run(main())
