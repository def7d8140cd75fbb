"""LiveKit's speech clients, configured by OPENAI_BASE_URL and OPENAI_API_KEY. Prints what they got."""

import asyncio
import json

import aiohttp
from livekit import rtc
from livekit.plugins import openai


async def main():
    frames = [
        event.frame
        async for event in openai.TTS(model="demo", voice="alloy").synthesize("What is the capital of France?")
    ]
    got = {"heard": (await openai.STT(model="demo", use_realtime=False).recognize(frames)).alternatives[0].text}
    async with aiohttp.ClientSession() as http:
        session, begun, errors = (
            openai.realtime.RealtimeModel(model="demo", http_session=http).session(),
            asyncio.Queue(),
            [],
        )
        session.on("generation_created", begun.put_nowait)
        session.on("error", lambda error: errors.append(str(error)))
        await session.update_instructions("Answer in one sentence.")
        silence = rtc.AudioFrame.create(24000, 1, 24000)
        for frame in (silence, *frames, silence):
            session.push_audio(frame)
        message = await anext(aiter((await asyncio.wait_for(begun.get(), 60)).message_stream))
        got["answer"] = "".join([text async for text in message.text_stream])
        got["seconds"], got["errors"] = sum([frame.duration async for frame in message.audio_stream]), errors
        await session.aclose()
    print(json.dumps(got))


asyncio.run(main())
