"""Stages with no model, whose output a test can predict. They are written as anyone's plug-in would be."""

import ctypes
import os
import random
import resource
import time
import zlib

import numpy as np

from stagemesh.errors import RequestError
from stagemesh.graph import Description
from stagemesh.messages import Audio, Chunk, Conversation, Tensor, Text, ToolCall, Usage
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


DEADLY_SEED = 666_666  # for Upper
POISONS = {  # by the prompt, and the word at which each acts
    ("exit", 0): lambda: os._exit(1),
    ("exit later", 5): lambda: os._exit(1),
    ("hang", 5): lambda: time.sleep(3600),
    ("hang the interpreter", 5): lambda: ctypes.PyDLL(None).sleep(3600),
}


class Words(Toy):
    description = Description(("chat",), parameters=("max_tokens",))

    async def run(self, job, inputs):
        prompt, count = await read_text(inputs), job.params.max_tokens or 8
        if prompt == "refuse":
            raise RequestError("The toy refuses.", "messages")
        for i, word in enumerate(words(prompt, job.seed, count)):
            POISONS.get((prompt, i), lambda: None)()
            time.sleep(self.delay * (i >= len(job.history)))  # as a model that resumes by a prefill
            yield Text(word)
            if prompt.startswith("crash"):
                raise ZeroDivisionError(f"secret: {prompt}")
        yield Usage(len(prompt), count)


class Senses(Words):
    description = Description(("chat",), ("image", "audio", "video"), parameters=("max_tokens",))


class Mirror(Toy):
    """Says what it was shown. If it has tools and the user spoke last, it calls each."""

    description = Description(
        ("chat",), ("image", "audio"), None, ("max_tokens", "tools", "tool_choice"), sample_rate=8000, context_length=40
    )

    @staticmethod
    def _seen(message):
        parts = [
            part.text or (f"<{part.audio.seconds:.1f}s>" if part.audio else f"<{part.image.pixels.shape[1]}px>")
            for part in message.parts
        ]
        calls = ["{name}{arguments}".format(**call["function"]) for call in message.tool_calls or ()]
        return f"{message.role}:{''.join(parts + calls)}"

    async def run(self, job, inputs):
        (messages,) = [chunk.messages async for chunk in inputs]
        if len(messages) > self.description.context_length:
            raise RequestError("Too long.", "messages", code="context_length_exceeded")
        yield Usage(len(messages), 0)
        if job.params.tools and messages[-1].role == "user":
            for i, tool in enumerate(job.params.tools):
                yield Text("", calls=[ToolCall(i, f"call_{i}", tool["function"]["name"], '{"a"')])
                yield Text("", calls=[ToolCall(i, arguments=f": {i}}}")])
        else:
            yield Text(" | ".join(self._seen(message)[:60] for message in messages))


class Tally(Chunk):
    steps: int
    data: Tensor


class Grind(Toy):
    """Works for long with nothing to show, as a denoiser does. Says from which step it started, and its result."""

    saves = True

    async def run(self, job, inputs):
        state = job.state or Tally(0, blob(job.seed, 0, 1_500_000))
        first = state.steps
        while state.steps < 100:
            time.sleep(self.delay)
            job.state = state = Tally(state.steps + 1, state.data + np.uint8(1))
        yield Text(f"{first} {zlib.crc32(state.data)}")


class Churn(Toy):
    """Fills and frees a block of each size in megabytes, and says how many page faults that took."""

    async def run(self, job, inputs):
        for size in (await read_text(inputs)).split():
            before = resource.getrusage(resource.RUSAGE_THREAD).ru_minflt
            bytearray(int(size) << 20)
            yield Text(f"{resource.getrusage(resource.RUSAGE_THREAD).ru_minflt - before} ")


class Upper(Toy):
    async def run(self, job, inputs):
        async for chunk in inputs:
            time.sleep(self.delay)
            if isinstance(chunk, Text) and (job.seed, chunk.text[:3]) == (DEADLY_SEED, "w5-"):
                os._exit(1)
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
