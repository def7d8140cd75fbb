"""POST /v1/audio/speech"""

from collections.abc import AsyncIterator
from typing import Any

from fastapi import Request, Response

from stagemesh.errors import RequestError
from stagemesh.graph import Model
from stagemesh.messages import Audio, Cutoff, Text, Usage
from stagemesh_gateway import budget, voices
from stagemesh_gateway.bodies import SpeechBody
from stagemesh_gateway.encoder import Aligned, Encoder
from stagemesh_gateway.fetch import Fetcher, from_base64
from stagemesh_gateway.mesh import Mesh
from stagemesh_gateway.parsing import parse
from stagemesh_gateway.replies import Stream, event_stream, sse


async def _params(mesh: Mesh, model: Model, body: SpeechBody) -> dict[str, Any]:
    params, voice = body.params(), await voices.resolve(mesh, model, body.voice, "voice")
    if voice and "voice" not in voice and params.keys() & {"ref_audio", "speaker_embedding"}:
        raise RequestError("Name an uploaded `voice`, or send a voice to clone, but not both.", "voice")
    if body.ref_audio and (cloner := model.honouring("ref_audio")):
        is_url = ":" in body.ref_audio[:16]
        data = (
            await Fetcher(mesh.settings)(body.ref_audio, "ref_audio")
            if is_url
            else from_base64(body.ref_audio, "ref_audio")
        )
        rate = cloner.sample_rate or 24000
        params["ref_audio"] = await budget.decode(voices.decode_reference, mesh, data, "ref_audio", rate)
    return voice | params


async def create(request: Request) -> Response:
    mesh, body = Mesh.of(request), parse(SpeechBody, await request.body())
    if not body.input.strip():
        raise RequestError("`input` is empty.", "input")
    model = mesh.model(body.model)
    plan = model.plan("speech", set(), ["audio"], await _params(mesh, model, body), body.by_stage())
    live = body.stream_format is not None or body.response_format == "pcm"
    events = await mesh.call(request, model, "speech", plan, [Text(body.input)], body.seed, live=live)
    # WAV and FLAC headers state the length, so those wait for the end unless the client asked for a stream.
    streamed = body.stream_format is not None or body.response_format not in ("wav", "flac")
    encoder = Encoder(body.response_format, streamed=streamed, speed=body.speed)
    usages: list[Usage] = []
    headers, ending = dict[str, str](), {"finish_reason": "stop"}

    async def file() -> AsyncIterator[bytes]:
        async for _, _, chunks in events:
            for chunk in chunks or ():
                if isinstance(chunk, Usage):
                    usages.append(chunk)
                elif isinstance(chunk, Cutoff) and chunk.reached:
                    ending["finish_reason"] = "length"
                elif isinstance(chunk, Cutoff):
                    headers["X-Max-Seconds"] = f"{chunk.seconds / body.speed:g}"
            if chunks is None:
                yield encoder.finish()
            elif sound := [chunk for chunk in chunks if isinstance(chunk, Audio)]:
                yield await encoder.add(sound)

    async def as_events() -> AsyncIterator[bytes]:
        def delta(data: bytes) -> bytes:
            return sse({"type": "speech.audio.delta", "audio": data}) if data else b""

        align = Aligned()
        async for data in file():
            yield delta(align(data))
        read, written = sum(usage.input_tokens for usage in usages), sum(usage.output_tokens for usage in usages)
        usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
        yield delta(align(b"", last=True)) + sse({"type": "speech.audio.done", "usage": usage, **ending})

    if body.stream_format == "sse":
        return event_stream(as_events())
    if streamed:
        return Stream(file(), encoder.media_type, headers=headers)
    content = b"".join([data async for data in file()])
    return Response(content, 200, headers | {"X-Finish-Reason": ending["finish_reason"]}, encoder.media_type)
