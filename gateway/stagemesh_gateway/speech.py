"""POST /v1/audio/speech and GET /v1/audio/voices"""

from collections.abc import AsyncIterator

from fastapi import Request, Response

from stagemesh.errors import RequestError
from stagemesh.messages import Audio, Text, Usage
from stagemesh_gateway.bodies import SpeechBody
from stagemesh_gateway.encoder import Aligned, Encoder
from stagemesh_gateway.mesh import OPENAI_VOICES, Mesh, voice_params
from stagemesh_gateway.parsing import parse
from stagemesh_gateway.replies import Stream, event_stream, json_reply, sse


async def create(request: Request) -> Response:
    mesh, body = Mesh.of(request), parse(SpeechBody, await request.body())
    if not body.input.strip():
        raise RequestError("`input` is empty.", "input")
    model = mesh.model(body.model)
    params = voice_params(model, body.voice, "voice") | (
        {"instructions": body.instructions} if body.instructions else {}
    )
    plan = model.plan("speech", set(), ["audio"], params)
    events = await mesh.call(request, model, "speech", plan, [Text(body.input)], body.seed)
    # WAV and FLAC headers state the length, so those wait for the end unless the client asked for a stream.
    streamed = body.stream_format is not None or body.response_format not in ("wav", "flac")
    encoder = Encoder(body.response_format, streamed=streamed, speed=body.speed)
    usages: list[Usage] = []

    async def file() -> AsyncIterator[bytes]:
        async for _, _, chunks in events:
            if chunks:
                usages.extend(chunk for chunk in chunks if isinstance(chunk, Usage))
                yield await encoder.add([chunk for chunk in chunks if isinstance(chunk, Audio)])
            else:
                yield encoder.finish()

    async def as_events() -> AsyncIterator[bytes]:
        def delta(data: bytes) -> bytes:
            return sse({"type": "speech.audio.delta", "audio": data}) if data else b""

        align = Aligned()
        async for data in file():
            yield delta(align(data))
        read, written = sum(usage.input_tokens for usage in usages), sum(usage.output_tokens for usage in usages)
        usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
        yield delta(align(b"", last=True)) + sse({"type": "speech.audio.done", "usage": usage})

    if body.stream_format == "sse":
        return event_stream(as_events())
    if streamed:
        return Stream(file(), encoder.media_type)
    return Response(b"".join([data async for data in file()]), media_type=encoder.media_type)


async def voices(request: Request) -> Response:
    mesh, name = Mesh.of(request), request.query_params.get("model")
    models = [mesh.model(name)] if name else mesh.client.registry.models().values()
    own = [voice for model in models for voice in model.voices]
    return json_reply({"voices": list(dict.fromkeys([*own, *OPENAI_VOICES])) if own else []})
