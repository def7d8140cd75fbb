"""POST /v1/chat/completions"""

from collections import defaultdict
from collections.abc import AsyncIterator

from fastapi import Request, Response
from msgspec.structs import replace
from starlette.types import Scope

from stagemesh.errors import RequestError
from stagemesh.graph import Model, Plan, Work
from stagemesh.messages import Brief, Chunk, Event, Modality, Picture
from stagemesh_gateway import conversation, dialect, voices
from stagemesh_gateway.answers import Illustrated, Spoken, SpokenInContent, Written
from stagemesh_gateway.bodies import AudioOptions
from stagemesh_gateway.drawing import MAX_IMAGES, AnyChatBody
from stagemesh_gateway.generation import Choice, Json, Reply
from stagemesh_gateway.mesh import Mesh
from stagemesh_gateway.parsing import parse
from stagemesh_gateway.replies import event_stream, json_reply
from stagemesh_gateway.served import Served


def _wanted(model: Model, body: AnyChatBody, omni: bool) -> list[Modality]:
    kinds: tuple[Modality, ...] = ("text", "audio", "image")
    made = [kind for kind in kinds if kind in model.outputs]
    asked = {*(body.modalities or (made if made == ["image"] or (omni and made) else ["text"]))}
    wanted = [kind for kind in kinds if kind in asked or (kind == "text" and "audio" in asked)]
    if (body.audio or body.voice) and "audio" not in wanted:
        name = "audio" if body.audio else "voice"
        raise RequestError(f'`{name}` needs `modalities: ["text", "audio"]`.', name)
    each = body.num_outputs_per_prompt
    if (each > 1 and wanted != ["image"]) or ("image" in wanted and body.n * each > MAX_IMAGES):
        message = f"A request may make {MAX_IMAGES} images, and several in one choice only if it asks for nothing else."
        raise RequestError(message, "num_outputs_per_prompt" if each > 1 else "n")
    return wanted


def _plan(model: Model, body: AnyChatBody, media: set[Modality], wanted: list[Modality], params: Json) -> Plan:
    """Also sets the body's seed, if `sampling_params_list` has it."""
    by_stage = body.by_stage()
    if body.sampling_params_list:
        drawn, listed, seeds = dialect.read_sampling_list(model, body.sampling_params_list)
        seeds |= set() if body.seed is None else {body.seed}
        if by_stage or len(seeds) > 1:
            message = "`sampling_params_list` cannot go with `stage_params`, or hold seeds that differ."
            raise RequestError(message, "sampling_params_list")
        running = model.plan("chat", media, wanted, {}).steps
        body.seed, params = next(iter(seeds), None), params | drawn
        by_stage = {name: own for name, own in listed.items() if name in running}
    return model.plan("chat", media, wanted, params, by_stage)


async def prepare(served: Served, body: AnyChatBody) -> Work:
    model, params = served.model(body.model), body.params()
    if "audio" in (wanted := _wanted(model, body, served.settings.omni)):
        # OpenAI's SDK insists on `audio.voice`, so the one beside it is the one that was chosen.
        name, param = (body.audio.voice, "audio.voice") if body.audio and not body.voice else (body.voice, "voice")
        params = await voices.with_voice(served, model, params, name, param)
    turns = conversation.without_drawings(body.messages) if "image" in model.outputs else body.messages
    plan = _plan(model, body, conversation.media_in(turns), wanted, params)
    messages = await conversation.load(served, turns, model, body.use_audio_in_video is not False)
    model.fit(plan, Brief.of(messages), shared=True)
    return Work.of(model, "chat", plan, [messages], body.seed, body.n * body.num_outputs_per_prompt)


async def _start(scope: Scope, body: AnyChatBody) -> tuple[Reply, Model]:
    mesh, each = Mesh.of(scope), body.num_outputs_per_prompt
    events = await mesh.call(scope, work := await prepare(mesh, body), live=body.stream)
    made, omni = work.plan.outputs, mesh.settings.omni
    audio = body.audio or AudioOptions(format="pcm16" if body.stream and not omni else "wav")
    spoken = SpokenInContent if omni else Spoken
    choices: list[Choice] = [spoken(mesh, audio, body.stream) if "audio" in made else Written() for _ in range(body.n)]
    if "image" in made:
        choices = [Illustrated(choice, "text" in made, each) for choice in choices]
    names = "chatcmpl", "chat.completion", "chat.completion.chunk"
    events = events if each == 1 else _in_order(events, each)
    return Reply(body, work.model.name, names, choices, events, "text" if "text" in made else "image"), work.model


async def whole(scope: Scope, body: AnyChatBody) -> Json:
    reply, model = await _start(scope, body)
    content, omni = await reply.whole(), Mesh.of(scope).settings.omni
    metrics = (
        await dialect.stage_metrics(scope, model) if body.return_stage_metrics or (omni and model.canvas) else None
    )
    content |= {"metrics": metrics} if body.return_stage_metrics else {}
    return dialect.chat_reply(content, metrics) if omni else content


async def create(request: Request) -> Response:
    mesh, body = Mesh.of(request), parse(AnyChatBody, await request.body())
    if not body.stream or (mesh.settings.omni and mesh.model(body.model).outputs == ["image"]):
        return json_reply(await whole(request.scope, body))
    reply, model = await _start(request.scope, body)

    async def metrics() -> Json:
        return {"metrics": await dialect.stage_metrics(request.scope, model)}

    dress = dialect.chat_chunk if mesh.settings.omni else None
    return event_stream(reply.stream(dress, metrics if body.return_stage_metrics else None), mesh.settings.omni)


async def _in_order(events: AsyncIterator[Event], each: int) -> AsyncIterator[Event]:
    """Gives every `each` requests' images to one choice, in the order of their seeds."""
    held: defaultdict[int, list[Chunk]] = defaultdict(list)
    async for index, _, chunks in events:
        held[index] += [replace(c, pixels=c.pixels.copy()) if isinstance(c, Picture) else c for c in chunks or ()]
    for index in sorted(held):
        yield index // each, "image", held[index]
        yield index // each, "image", None
