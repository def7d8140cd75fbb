"""/v1/audio/voices, and how a request's `voice` becomes parameters.

An uploaded voice is one object in the broker: the file as it was sent, with a `Voice` in JSON as its description. It is
kept raw, and not as one model's codes, so that any model that clones can use it.
"""

import asyncio
import time
import unicodedata
from collections.abc import Awaitable, Callable
from typing import Any

import msgspec
import nats.errors
import numpy as np
from fastapi import Request, Response
from nats.js import api
from nats.js.errors import NotFoundError, ObjectDeletedError

from stagemesh import typos
from stagemesh.bus.calls import cancellable, ride_out
from stagemesh.errors import RequestError
from stagemesh.graph import Model
from stagemesh.messages import Audio
from stagemesh.settings import MB
from stagemesh_gateway import budget
from stagemesh_gateway.bodies import VoiceBody
from stagemesh_gateway.fetch import Fetcher, from_base64
from stagemesh_gateway.generation import Json
from stagemesh_gateway.media import Decoder
from stagemesh_gateway.mesh import Mesh
from stagemesh_gateway.parsing import read_form
from stagemesh_gateway.replies import json_reply
from stagemesh_gateway.served import Served

OPENAI_VOICES = (
    "alloy", "ash", "ballad", "coral", "echo", "fable", "onyx", "nova", "sage", "shimmer", "verse", "marin", "cedar",
)  # fmt: skip
FORMAT = 1
SHORTEST, LONGEST, MOST_MB = 1, 30, 10  # of a recording to clone: seconds, and its file
PATIENCE = 5  # seconds. A read would never end if its object is replaced meanwhile, or the broker restarts


class Voice(msgspec.Struct):
    format: int
    name: str
    consent: str
    created_at: int
    mime_type: str
    file_size: int
    embedding_dim: int | None = None  # if set, the object is not a file but this many little-endian float32
    ref_text: str | None = None
    speaker_description: str | None = None

    @classmethod
    def of(cls, info: api.ObjectInfo) -> "Voice":
        voice = msgspec.json.decode(info.description or "", type=cls)
        if voice.format > FORMAT:
            raise RequestError(f"The voice {voice.name!r} was stored by a later version of Stagemesh.", status=500)
        return voice

    def shown(self) -> dict[str, Any]:
        fields = {key: value for key, value in msgspec.structs.asdict(self).items() if value is not None}
        del fields["format"]
        source = "direct" if self.embedding_dim else "audio"
        return {"id": self.name, "object": "audio.voice", **fields, "embedding_source": source}


def _key(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()


def decode_reference(mesh: Served, data: bytes, param: str, rate: int) -> Audio:
    # Encoders pad a recording a little, and that must not push one of the stated length over the limit.
    audio = Decoder(mesh.settings.model_copy(update={"max_audio_seconds": LONGEST}), slack=0.2).audio(data, param, rate)
    if len(audio.samples) < SHORTEST * rate * 0.99:
        raise RequestError(f"A recording to clone must last from {SHORTEST} to {LONGEST} seconds.", param)
    return audio


async def _read[T](call: Callable[[], Awaitable[T]]) -> T:
    async def attempt() -> T:
        try:
            async with asyncio.timeout(PATIENCE):
                return await cancellable(call())
        except TimeoutError:
            raise nats.errors.TimeoutError from None

    return await ride_out(attempt)


async def _stored(mesh: Mesh) -> list[Voice]:
    try:
        return sorted(map(Voice.of, await _read(lambda: mesh.voices.list(ignore_deletes=True))), key=lambda v: v.name)
    except NotFoundError:
        return []


async def _find(mesh: Mesh, name: str) -> tuple[Voice, bytes] | None:
    try:
        found = await _read(lambda: mesh.voices.get(_key(name)))
    except NotFoundError:
        return None
    return Voice.of(found.info), found.data or b""


async def resolve(mesh: Served, model: Model, name: str | None, param: str) -> dict[str, Any]:
    """One of the model's own voices, or an uploaded one, or one of OpenAI's names, which are dealt out over its own."""
    if name is None:
        return {}
    own, cloner, key = model.voices, model.honouring("ref_audio"), _key(name)
    if known := name if name in own else next((voice for voice in own if _key(voice) == key), None):
        return {"voice": known}
    if cloner and isinstance(mesh, Mesh) and 0 < len(key) <= 256 and (found := await _find(mesh, name)):
        voice, data = found
        if voice.embedding_dim:
            return {"speaker_embedding": np.frombuffer(data, "<f4").tolist()}
        audio = await budget.decode(decode_reference, mesh, data, param, cloner.sample_rate or 24000)
        return {"ref_audio": audio} | ({"ref_text": voice.ref_text} if voice.ref_text else {})
    if key in OPENAI_VOICES:
        return {"voice": own[OPENAI_VOICES.index(key) % len(own)] if own else name}
    if own or cloner or model.honouring("task_type"):
        uploads = "" if cloner else " This model cannot use uploaded ones."
        listed = f"the voices are {', '.join(own)}, and" if 0 < len(own) < 12 else "the voices are"
        advice = typos.hint(name, [*own, *OPENAI_VOICES]) or uploads
        raise RequestError(f"Unknown voice {name[:100]!r}; {listed} those that /v1/audio/voices lists.{advice}", param)
    return {"voice": name}


async def with_voice(mesh: Served, model: Model, params: Json, name: str | None, param: str) -> Json:
    """`params` with the named voice, or with their `ref_audio` decoded."""
    voice = await resolve(mesh, model, name, param)
    if voice and "voice" not in voice and params.keys() & {"ref_audio", "speaker_embedding"}:
        raise RequestError("Name an uploaded `voice`, or send a voice to clone, but not both.", param)
    if (given := params.get("ref_audio")) and (cloner := model.honouring("ref_audio")):
        is_url, rate = ":" in given[:16], cloner.sample_rate or 24000
        data = await Fetcher(mesh.settings)(given, "ref_audio") if is_url else from_base64(given, "ref_audio")
        params = params | {"ref_audio": await budget.decode(decode_reference, mesh, data, "ref_audio", rate)}
    return voice | params


async def listing(request: Request) -> Response:
    mesh, name = Mesh.of(request), request.query_params.get("model")
    models = [mesh.model(name)] if name else list(mesh.models().values())
    own = [voice for model in models for voice in model.voices]
    uploaded = await _stored(mesh) if not name or models[0].honouring("ref_audio") else []
    names = [*own, *(voice.name for voice in uploaded), *(OPENAI_VOICES if own else ())]
    return json_reply({"voices": list(dict.fromkeys(names)), "uploaded_voices": [voice.shown() for voice in uploaded]})


async def upload(request: Request) -> Response:
    mesh, (body, file) = Mesh.of(request), await read_form(request, VoiceBody, "audio_sample")
    voice = Voice(
        FORMAT, body.name, body.consent, int(time.time()), "", 0, None, body.ref_text, body.speaker_description
    )
    if file and not body.speaker_embedding:
        data, voice.mime_type = file[0], file[1][:100]
        if len(data) > MOST_MB * MB:
            raise RequestError(f"`audio_sample` is over the limit of {MOST_MB} MB.", "audio_sample", 413)
        await budget.decode(decode_reference, mesh, data, "audio_sample", 24000)
    elif body.speaker_embedding and not file and not body.ref_text:
        data, voice.mime_type = np.array(body.speaker_embedding, "<f4").tobytes(), "application/octet-stream"
        voice.embedding_dim = len(body.speaker_embedding)
    else:
        raise RequestError(
            "Send the file `audio_sample` with any `ref_text`, or else `speaker_embedding`.", "audio_sample"
        )
    voice.file_size, key = len(data), _key(body.name)
    if any(key == _key(own) for model in mesh.models().values() for own in model.voices):
        raise RequestError(f"A served model already has a voice named {body.name!r}.", "name")
    if len({key, *(_key(other.name) for other in await _stored(mesh))}) > mesh.settings.max_voices:
        raise RequestError(f"There are already {mesh.settings.max_voices} voices; delete one.", status=413)
    meta = api.ObjectMeta(description=msgspec.json.encode(voice).decode())
    await asyncio.shield(ride_out(lambda: mesh.voices.put(key, data, meta)))  # halfway, it would leave pieces behind
    return json_reply({**voice.shown(), "success": True, "voice": voice.shown()})


async def delete(request: Request) -> Response:
    name = request.path_params["name"][:256]
    try:
        await asyncio.shield(ride_out(lambda: Mesh.of(request).voices.delete(_key(name) or " ")))
    except (NotFoundError, ObjectDeletedError):
        raise RequestError(f"No uploaded voice is named {name!r}.", "name", 404) from None
    return json_reply({"id": name, "deleted": True, "success": True, "message": f"Voice {name!r} is deleted."})
