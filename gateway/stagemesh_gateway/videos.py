"""/v1/videos"""

import asyncio
import math
import time
from urllib.parse import quote

import msgspec
from fastapi import Request, Response

from stagemesh.errors import RequestError
from stagemesh.graph import first_seed
from stagemesh_gateway import briefs
from stagemesh_gateway.drawing import Download, Paging, VideoBody
from stagemesh_gateway.mesh import Mesh
from stagemesh_gateway.parsing import read_body, validate
from stagemesh_gateway.replies import json_reply
from stagemesh_gateway.video_runner import prepare
from stagemesh_gateway.video_store import FORMAT, VideoJob, new_id


async def _submit(request: Request) -> VideoJob:
    mesh, (body, files) = Mesh.of(request), await read_body(request, VideoBody, briefs.FIELDS)
    model, now, settings = mesh.model(body.model), time.time(), mesh.settings
    asked = body.shaped(model.canvas)
    job = VideoJob(
        FORMAT, new_id(), model.name, body.prompt, first_seed(body.seed) % 2**63,
        msgspec.to_builtins(asked), body.by_stage(), int(now),
        math.ceil(now + 3600 * settings.video_hours + settings.video_timeout), 0, None, None, None,
    )  # fmt: skip
    uploads = await briefs.gather(settings, body, files)
    _, _, params = await prepare(settings, model, job.prompt, asked, job.stage_params, uploads)
    job.width, job.height, job.frames, job.fps = params.width, params.height, params.num_frames, params.fps or 1
    if len(await mesh.videos.ids()) >= settings.max_videos:
        raise RequestError(
            f"There are already {settings.max_videos} videos; delete one, or let one expire.", status=429
        )
    job.input_size = len(stored := msgspec.msgpack.encode(uploads))
    await mesh.videos.add(job, stored)
    return job


async def _find(mesh: Mesh, name: str) -> VideoJob:
    if not (found := await mesh.videos.find(name)):
        raise RequestError(f"No video has the id {name[:100]!r}. It may have expired.", "video_id", 404)
    return found[0]


async def _remove(mesh: Mesh, name: str) -> None:
    found = await mesh.videos.find(name)
    await mesh.videos.remove(name)
    if found and (attempt := found[0].attempt):
        await mesh.client.abandon(attempt.id)


def _content(request: Request, job: VideoJob, variant: str, headers: dict[str, str] | None = None) -> Response:
    if job.error:
        raise RequestError(f"This video failed: {job.error['message']}", status=422, code=job.error["code"])
    if not job.result:
        raise RequestError(f"This video is not ready; it is {job.status}.", status=404, code="video_not_ready")
    media_type = job.media_type if variant == "video" else "image/webp"
    return Mesh.of(request).videos.files.reply(
        request, f"{job.id}.{job.result}.{variant}", job.sizes[variant], media_type, headers
    )


async def create(request: Request) -> Response:
    return json_reply((await _submit(request)).shown(Mesh.of(request).settings.omni))


async def create_and_wait(request: Request) -> Response:
    """The job ends with the exchange."""
    mesh, job = Mesh.of(request), await _submit(request)
    request.scope["cleanup"].push_async_callback(_remove, mesh, job.id)
    started = time.monotonic()
    while job.status in ("queued", "in_progress"):
        if (waited := time.monotonic() - started) > mesh.settings.video_timeout:
            raise RequestError(f"The video was not ready in {mesh.settings.video_timeout:g} s.", status=504)
        await asyncio.sleep(min(1, 0.02 + waited / 50))
        job = await _find(mesh, job.id)
    headers = {"X-Model": quote(job.model), "X-Inference-Time-S": f"{time.monotonic() - started:.3f}"}
    return _content(request, job, "video", headers if mesh.settings.omni else {})


async def retrieve(request: Request) -> Response:
    mesh = Mesh.of(request)
    shown = (await _find(mesh, request.path_params["id"])).shown(mesh.settings.omni)
    return json_reply(shown, shown["error"]["code"] if mesh.settings.omni and shown["error"] else 200)


async def content(request: Request) -> Response:
    variant = validate(Download, dict(request.query_params)).variant
    return _content(request, await _find(Mesh.of(request), request.path_params["id"]), variant)


async def listing(request: Request) -> Response:
    mesh, page = Mesh.of(request), validate(Paging, dict(request.query_params))
    rising, shown = page.order == "asc", list[dict[str, object]]()
    for name in (await mesh.videos.ids())[:: 1 if rising else -1]:
        is_next = not page.after or (name > page.after if rising else name < page.after)
        if is_next and len(shown) <= page.limit and (found := await mesh.videos.find(name)):
            shown.append(found[0].shown(mesh.settings.omni))
    data = shown[: page.limit]
    ends = {"first_id": data[0]["id"] if data else None, "last_id": data[-1]["id"] if data else None}
    return json_reply({"object": "list", "data": data, "has_more": len(shown) > page.limit} | ends)


async def delete(request: Request) -> Response:
    mesh = Mesh.of(request)
    job = await _find(mesh, request.path_params["id"])
    await asyncio.shield(_remove(mesh, job.id))
    return json_reply({"id": job.id, "deleted": True, "object": "video.deleted"})
