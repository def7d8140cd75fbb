"""The Python API's one kind of request: a prompt with media and fields, planned as the route for its task would.

`Omni(model=...)` calls `planner` in its own process, and `Omni(url=...)` posts to /v1/mesh/run.
"""

import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from fastapi import Request, Response
from pydantic import ConfigDict

from stagemesh import frames
from stagemesh.errors import RequestError
from stagemesh.graph import GIVES, Model, Work
from stagemesh.messages import FORMAT, End, Task
from stagemesh.settings import Settings
from stagemesh_gateway import bodies, briefs, chat, completions, drawing, images, sound, speech, transcriptions
from stagemesh_gateway.fetch import Fetcher
from stagemesh_gateway.generation import Json
from stagemesh_gateway.mesh import Mesh
from stagemesh_gateway.parsing import parse, validate
from stagemesh_gateway.replies import Stream
from stagemesh_gateway.served import Served
from stagemesh_gateway.video_runner import prepare as prepare_video

_PREFERRED: tuple[Task, ...] = ("chat", "video", "image", "sound", "speech", "transcription", "completion")
_OF_FILES = {  # fields that shape an HTTP reply, and the one task in which each means more than that
    "stream": "", "stream_options": "", "stream_format": "", "speed": "", "sample_rate": "", "output_compression": "",
    "echo": "", "include": "", "timestamp_granularities": "", "return_stage_metrics": "", "response_format": "chat",
    "output_format": "video", "n": "image",
}  # fmt: skip


class RunBody(bodies.Body):
    model_config = ConfigDict(extra="allow")

    model: str | None = None
    task: Task | None = None
    modalities: list[Literal["text", "audio", "image", "video"]] | None = None
    prompt: str = ""


def _gives(model: Model, task: Task) -> list[str]:
    kinds = ("text", "audio", "image") if task == "chat" else GIVES[task]
    return [kind.replace("transcript", "text") for kind in kinds if kind in model.outputs]


def _task(model: Model, body: RunBody, fields: Json) -> Task:
    tasks = [task for task in _PREFERRED if task in model.tasks]
    if body.task and body.task not in tasks:
        raise RequestError(f"The tasks of {model.name!r} are: {', '.join(tasks)}.", "task")
    if body.task:
        tasks = [body.task]
    elif "messages" not in fields and "text" not in model.outputs:
        tasks.sort(key=lambda task: task == "chat")
    for task in tasks:
        if set(body.modalities or ()) <= set(_gives(model, task)):
            return task
    made = " or ".join(dict.fromkeys(kind for task in tasks for kind in _gives(model, task)))
    raise RequestError(f"{model.name!r} makes {made}, and not {' with '.join(body.modalities or ())}.", "modalities")


def _renamed(fields: Json, **names: str) -> Json:
    for old, new in names.items():
        if old in fields and new in fields:
            raise RequestError(f"Give `{old}` or `{new}`, but not both.", old)
    return {names.get(key, key): value for key, value in fields.items()}


class _Turn(bodies.Body):
    """What becomes a chat's next messages."""

    messages: list[Any] = []
    system: str | None = None
    image: list[str] = []
    audio: list[str] = []
    video: list[str] = []

    def with_prompt(self, prompt: str) -> list[Any]:
        media = {"image": self.image, "video": self.video, "audio": self.audio}
        parts: list[Json] = [
            {"type": f"{k}_url", f"{k}_url": {"url": url}} for k, urls in media.items() for url in urls
        ]
        parts += [{"type": "text", "text": prompt}] if prompt else []
        if not parts and not self.messages:
            raise RequestError("The prompt is empty.", "prompt")
        system = [{"role": "system", "content": self.system}] if self.system else []
        return system + self.messages + ([{"role": "user", "content": parts}] if parts else [])


async def _transcription(served: Served, fields: Json) -> Work:
    if not isinstance(urls := fields.pop("audio", None), list) or [type(url) for url in urls] != [str]:
        raise RequestError("A transcription needs one recording as `audio`.", "audio")
    fields |= {"response_format": "verbose_json"} if fields.pop("timestamps", None) else {}
    data = await Fetcher(served.settings)(urls[0], "audio")
    return await transcriptions.prepare(served, validate(bodies.TranscriptionBody, fields), data)


async def _video(served: Served, model: Model, fields: Json) -> Work:
    body = validate(drawing.VideoBody, _renamed(fields, image="input_reference", video="video_reference"))
    uploads = await briefs.gather(served.settings, body, {})
    plan, brief, _ = await prepare_video(
        served.settings, model, body.prompt, body.shaped(model.canvas), body.by_stage(), uploads
    )
    return Work.of(model, "video", plan, [brief], body.seed)


async def plan(served: Served, body: RunBody) -> Work:
    model, fields = served.model(body.model), dict(body.model_extra or {})
    task = _task(model, body, fields)
    for key in fields.keys() & _OF_FILES:
        if _OF_FILES[key] != task:
            instead = "give the prompt several times" if key == "n" else "see `stream`, and the outputs' `save`"
            raise RequestError(f"`{key}` is not for {task} in the Python API; {instead}.", key)
    fields["model"] = model.name
    if task == "chat":
        turn = validate(_Turn, {key: fields.pop(key) for key in _Turn.model_fields if key in fields})
        fields |= {"messages": turn.with_prompt(body.prompt), "modalities": body.modalities or _gives(model, task)}
        return await chat.prepare(served, validate(drawing.AnyChatBody, fields))
    if task == "transcription":
        return await _transcription(served, fields | {"prompt": body.prompt or None})
    fields["input" if task in ("speech", "sound") else "prompt"] = body.prompt
    match task:
        case "completion":
            return await completions.prepare(served, validate(bodies.CompletionBody, fields))
        case "speech":
            return await speech.prepare(served, validate(bodies.SpeechBody, fields))
        case "sound":
            return sound.prepare(served, validate(drawing.SoundBody, fields))
        case "video":
            return await _video(served, model, fields)
    edit = validate(drawing.EditBody, _renamed(fields, num_outputs_per_prompt="n") | {"stream": True})
    return images.prepare(served, edit, await images.read_brief(served.settings, edit, {}))


async def _with_progress(served: Served, body: RunBody) -> Work:
    work = await plan(served, body)
    for name, step in work.plan.steps.items():
        if "progress" in work.model.nodes[name].description.parameters:
            step.params.progress = True
    return work


@dataclass(frozen=True)
class _Loaded(Served):
    only: Model

    def models(self) -> dict[str, Model]:
        return {self.only.name: self.only}


def planner(settings: Settings, model: Model) -> Callable[[Json], Awaitable[Work]]:
    prepare = partial(_with_progress, _Loaded(settings.model_copy(update={"omni": False}), model))
    return lambda fields: prepare(validate(RunBody, fields))


async def create(request: Request) -> Response:
    if request.query_params.get("format", str(FORMAT)) != str(FORMAT):
        raise RequestError("This gateway and this Python package are too far apart in version; upgrade the older.")
    mesh, scope = Mesh.of(request), request.scope
    work = await _with_progress(mesh, parse(RunBody, await request.body()))
    deadline = time.time() + mesh.settings.video_timeout if work.task == "video" else None
    events = await mesh.call(scope, work, deadline=deadline)

    async def pieces() -> AsyncIterator[bytes]:
        async for event in events:
            yield frames.write(event)
        yield frames.write(End("done"))

    return Stream(pieces(), "application/octet-stream", lambda error: frames.write(End.of(error)))
