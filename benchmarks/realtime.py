"""The demo through /v1/realtime, with audio sent at the pace of a microphone.

Times run from the first or last sample of speech above -40 dB. The same questions are also sent as chats, by a client
that waits out the same silence.
"""

import asyncio
import base64
import statistics
import time

import numpy as np
from openai import AsyncOpenAI

from common import serve, show
from stagemesh.api import Audio
from voice import QUESTIONS

PIECE, SILENCE = 960, 0.5  # bytes, which are 20 ms; seconds


async def speak(line, data):
    began = time.monotonic()
    for start in range(0, len(data), PIECE):
        await asyncio.sleep(began + (start + PIECE) / 48000 - time.monotonic())
        await line.input_audio_buffer.append(audio=base64.b64encode(data[start : start + PIECE]).decode())


async def until(line, kind):
    while (event := await asyncio.wait_for(line.recv(), 30)).type != kind:
        assert event.type != "error", event
    return time.monotonic()


async def measure(client, question):
    samples = np.frombuffer(question, "<i2")
    loud = np.flatnonzero(np.abs(samples) > 330)
    first, last = 0.2 + loud[[0, -1]] / 24000
    async with client.realtime.connect(model="demo") as line:
        began, talking = time.monotonic(), asyncio.create_task(speak(line, bytes(9600) + question + bytes(48000 * 9)))
        answered = await until(line, "response.output_audio.delta") - began - last
        talking.cancel()
        began, talking = time.monotonic(), asyncio.create_task(speak(line, bytes(9600) + question))
        silenced = await until(line, "input_audio_buffer.speech_started") - began - first  # no audio follows that
        talking.cancel()
    await asyncio.sleep(1)
    wav = base64.b64encode(Audio(samples / np.float32(32768), 24000).encode()).decode()
    messages = [{"role": "user", "content": [{"type": "input_audio", "input_audio": {"data": wav, "format": "wav"}}]}]
    began, spoken = time.monotonic(), {"modalities": ["text", "audio"], "audio": {"voice": "alloy", "format": "pcm16"}}
    async with await client.chat.completions.create(model="demo", messages=messages, stream=True, **spoken) as stream:
        async for chunk in stream:
            if (audio := chunk.choices[0].delta.audio) and audio.data:
                return answered, SILENCE + time.monotonic() - began, silenced
    raise AssertionError("it said nothing")


async def main(url):
    client, rows = AsyncOpenAI(base_url=url, api_key="none"), []
    for seed in range(3):
        for text in QUESTIONS:
            speech = {"model": "demo", "voice": "alloy", "response_format": "pcm", "extra_body": {"seed": seed}}
            rows.append(await measure(client, (await client.audio.speech.create(input=text, **speech)).content))
            await asyncio.sleep(0.5)
    names = "end of speech to first audio", "the same as a chat", "start of speech to the reply's silence"
    columns = zip(names, zip(*rows, strict=True), strict=True)
    show(["seconds", "median", "longest"], [(name, statistics.median(one), max(one)) for name, one in columns])


if __name__ == "__main__":
    with serve("demo") as address:
        asyncio.run(main(address))
