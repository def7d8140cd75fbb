"""POST /v1/audio/transcriptions"""

import html
import zlib
from collections.abc import AsyncIterator

from fastapi import Request, Response

from stagemesh.errors import RequestError
from stagemesh.graph import Work
from stagemesh.messages import Audio, Segment, Transcript
from stagemesh_gateway import budget
from stagemesh_gateway.bodies import TranscriptionBody
from stagemesh_gateway.generation import Json, token_logprob
from stagemesh_gateway.media import Decoder
from stagemesh_gateway.mesh import Mesh
from stagemesh_gateway.parsing import read_form
from stagemesh_gateway.replies import event_stream, json_reply, sse
from stagemesh_gateway.served import Served


async def _read_form(request: Request) -> tuple[TranscriptionBody, bytes]:
    body, file = await read_form(request, TranscriptionBody, "file")
    if not file:
        raise RequestError("Send the recording as the multipart field `file`.", "file")
    for field, formats in (
        ("timestamp_granularities", ["verbose_json"]),
        ("include", ["json"]),
        ("stream", ["json", "text"]),
    ):
        if getattr(body, field) and body.response_format not in formats:
            raise RequestError(f"`{field}` needs the response format {' or '.join(formats)}.", field)
    return body, file[0]


async def prepare(served: Served, body: TranscriptionBody, data: bytes) -> Work:
    model, params = served.model(body.model), body.params()
    if params.pop("response_format", None) in ("srt", "vtt", "verbose_json"):
        params["timestamps"] = True
    plan = model.plan("transcription", {"audio"}, ["transcript"], params)
    audio = await budget.decode(Decoder(served.settings).audio, data, "file", model.sample_rate)
    return Work.of(model, "transcription", plan, [audio], body.seed)


async def create(request: Request) -> Response:
    mesh, (body, data) = Mesh.of(request), await _read_form(request)
    events = await mesh.call(request.scope, work := await prepare(mesh, body, data))
    (duration,) = (audio.seconds for audio, _ in work.choices if isinstance(audio, Audio))
    windows = (chunk async for _, _, chunks in events for chunk in chunks or () if isinstance(chunk, Transcript))
    if body.stream:
        return event_stream(_stream(body, windows))

    whole = [window async for window in windows]
    text, usage = "".join(window.text for window in whole).strip(), {"type": "duration", "seconds": duration}
    if body.response_format == "json":
        return json_reply({"text": text, **_logprobs(body, whole), "usage": usage})
    if body.response_format == "verbose_json":
        language = next((window.language for window in whole if window.language), "")
        details = {"task": "transcribe", "language": language, "duration": duration, "segments": _segments(body, whole)}
        return json_reply({"text": text, **details, "usage": usage})
    if body.response_format != "text":
        text = _subtitles([segment for window in whole for segment in window.segments], body.response_format == "vtt")
    return Response(text + "\n", media_type="text/vtt" if body.response_format == "vtt" else "text/plain")


def _logprobs(body: TranscriptionBody, windows: list[Transcript]) -> Json:
    return {"logprobs": [token_logprob(token) for w in windows for token in w.logprobs]} if body.include else {}


async def _stream(body: TranscriptionBody, windows: AsyncIterator[Transcript]) -> AsyncIterator[bytes]:
    text, whole = "", []
    async for window in windows:
        whole.append(window)
        if delta := window.text if text else window.text.lstrip():
            text += delta
            yield sse({"type": "transcript.text.delta", "delta": delta, **_logprobs(body, [window])})
    yield sse({"type": "transcript.text.done", "text": text, **_logprobs(body, whole)})


def _segments(body: TranscriptionBody, windows: list[Transcript]) -> list[Json]:
    """As in Whisper's own output, the statistics are those of the segment's window."""
    rows: list[Json] = []
    for window in windows:
        text = window.text.encode()
        shared = {
            "seek": round(window.start * 100),
            "temperature": body.temperature or 0.0,
            "avg_logprob": sum(token.logprob for token in window.logprobs) / max(1, len(window.logprobs)),
            "compression_ratio": len(text) / len(zlib.compress(text)),
            "no_speech_prob": window.no_speech_prob,
        }
        for s in window.segments:
            rows.append({"id": len(rows), "start": s.start, "end": s.end, "text": s.text, "tokens": s.tokens, **shared})
    return rows


def _subtitles(segments: list[Segment], vtt: bool) -> str:
    def clock(seconds: float) -> str:
        ms = round(seconds * 1000)
        return f"{ms // 3600000:02}:{ms // 60000 % 60:02}:{ms // 1000 % 60:02}{'.' if vtt else ','}{ms % 1000:03}"

    cues = ["WEBVTT\n"] if vtt else []
    for number, segment in enumerate(segments, 1):
        span, text = f"{clock(segment.start)} --> {clock(segment.end)}", " ".join(segment.text.split())
        cues.append(f"{span}\n{html.escape(text, quote=False)}\n" if vtt else f"{number}\n{span}\n{text}\n")
    return "\n".join(cues)
