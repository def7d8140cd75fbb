"""Stages with no model, whose output a test can predict. They are written as anyone's plug-in would be."""

import os
import random
import time
import zlib

import numpy as np

from stagemesh.errors import RequestError
from stagemesh.graph import Description
from stagemesh.messages import Audio, Chunk, Conversation, Tensor, Text, Usage
from stagemesh.stage import GeneratorStage, Options


class ToyOptions(Options):
    delay: float = 0
    slots: int = 64


class Blob(Chunk):
    data: Tensor
    sent: float


class Toy(GeneratorStage):
    description = Description(("chat", "speech"))

    def __init__(self, context):
        super().__init__(context)
        options = context.options(ToyOptions)
        self.delay, self.slots = options.delay, options.slots


async def read_text(inputs):
    text = ""
    async for chunk in inputs:
        if isinstance(chunk, Conversation):
            text += "".join(part.text or "" for part in chunk.messages[-1].parts)
        elif isinstance(chunk, Text):
            text += chunk.text
    return text


def words(prompt, seed, count):
    rng = random.Random(f"{prompt}/{seed}")
    return [f"w{i}-{rng.randrange(1000)} " for i in range(count)]


def tone(word):
    return np.random.default_rng(zlib.crc32(word.encode())).uniform(-0.5, 0.5, 240).astype(np.float32)


def blob(seed, index, size):
    return np.random.default_rng([seed, index]).integers(0, 256, size, np.uint8)


class Words(Toy):
    description = Description(("chat",), parameters=("max_tokens",))

    async def run(self, job, inputs):
        prompt, count = await read_text(inputs), job.params.max_tokens or 8
        if prompt == "refuse":
            raise RequestError("The toy refuses.", "messages")
        if prompt == "exit":
            os._exit(1)
        for word in words(prompt, job.seed, count):
            time.sleep(self.delay)
            yield Text(word)
            if prompt == "crash":
                raise ZeroDivisionError("secret")
        yield Usage(len(prompt), count)


class Upper(Toy):
    async def run(self, job, inputs):
        async for chunk in inputs:
            time.sleep(self.delay)
            yield Text(chunk.text.upper()) if isinstance(chunk, Text) else chunk


class Tone(Toy):
    description = Description(("chat", "speech"), parameters=("voice",), voices=("low", "High"))

    async def run(self, job, inputs):
        async for chunk in inputs:
            for word in chunk.text.split() if isinstance(chunk, Text) else ():
                time.sleep(self.delay)
                yield Audio(tone(word), 24000)


class Blobs(Toy):
    """Reads sizes in bytes, and sends a tensor of each."""

    async def run(self, job, inputs):
        for index, size in enumerate((await read_text(inputs)).split()):
            data = blob(job.seed, index, int(size))
            time.sleep(self.delay)
            yield Blob(data, time.monotonic())


class Digest(Toy):
    async def run(self, job, inputs):
        async for chunk in inputs:
            time.sleep(self.delay)
            yield Text(f"{zlib.crc32(chunk.data)} ")


class Stopwatch(Toy):
    """Seconds from the emit of each tensor to its arrival here."""

    async def run(self, job, inputs):
        yield Text(" ".join([str(time.monotonic() - chunk.sent) async for chunk in inputs]))
