"""Sees stored video jobs through. Every gateway takes them from one queue, and goes on with those of a dead one.

A finished job's message is put back with a delay, and so comes round again when the job is to be removed.
"""

import asyncio
import logging
import secrets
import sys
import time
import uuid
from contextlib import aclosing
from typing import Any

import msgspec
import nats.errors

from stagemesh.bus import jobs
from stagemesh.bus.logs import Superseded
from stagemesh.client import Call
from stagemesh.errors import RequestError
from stagemesh.graph import Model, Plan
from stagemesh.messages import Brief, Clip, Params, Progress
from stagemesh.observe.traces import Span
from stagemesh.settings import Settings
from stagemesh_gateway import briefs, budget
from stagemesh_gateway.generation import Json
from stagemesh_gateway.mesh import Mesh
from stagemesh_gateway.video_store import Attempt, Changed, VideoJob

log = logging.getLogger(__name__)

AT_ONCE = 32  # for each gateway; the rest wait in the broker
RETRY = 2  # seconds
LOOKS = 14  # for a job's record, each after twice the wait: 80 s in all
DENOISED = 95  # percent; decoding is the rest


async def prepare(
    settings: Settings, model: Model, prompt: str, params: Json, by_stage: dict[str, Json], uploads: briefs.Uploads
) -> tuple[Plan, Brief, Params]:
    plan = model.plan("video", set(), ["video"], params, by_stage)
    canvas = model.canvas
    assert canvas
    most = canvas.max_frames + canvas.frame_multiple  # enough to tell that it is too long
    brief = await budget.decode(briefs.decode, settings, prompt, uploads, most)
    return plan, brief, model.fit(plan, brief)


async def serve(mesh: Mesh) -> None:
    queue, room = mesh.videos.queue, asyncio.Semaphore(AT_ONCE)

    async def take(delivery: jobs.Delivery) -> None:
        try:
            name = delivery.payload
            assert isinstance(name, bytes)
            with budget.account(mesh.settings):
                await _handle(mesh, delivery, name.decode())
        finally:
            room.release()

    async with asyncio.TaskGroup() as group:
        group.create_task(queue.keep_up())
        while await room.acquire():
            while not (delivery := await queue.pull()):
                pass
            group.create_task(take(delivery))


async def _handle(mesh: Mesh, delivery: jobs.Delivery, name: str) -> None:
    delay = float(RETRY)
    try:
        if not (found := await mesh.videos.find(name)):
            if delivery.count < LOOKS and not await mesh.videos.has_expired(name):  # it may be on its way
                return await delivery.postpone(0.005 * 2**delivery.count)
            await mesh.videos.remove(name)
            return await delivery.ack()
        job, revision = found
        if job.status in ("queued", "in_progress"):
            await _Making(mesh, job, revision).run()
        if job.status in ("completed", "failed"):
            await mesh.videos.files.remove(f"{name}.input.*")
            delay = min(600, job.expires_at - time.time())  # not for a day, as it may be deleted before then
    except (Changed, Superseded):  # another gateway has it, and this message with it; or it is deleted
        return delivery.abandon()
    except (nats.errors.Error, RequestError):  # the broker is away or full, or this gateway is
        pass
    except Exception:
        log.exception("%s will be tried again", name)
        delay = 60
    return await delivery.postpone(delay)


class _Making:
    def __init__(self, mesh: Mesh, job: VideoJob, revision: int) -> None:
        self._mesh, self._job, self._revision = mesh, job, revision

    async def _save(self, **changes: Any) -> None:
        for name, value in changes.items():
            setattr(self._job, name, value)
        self._revision = await self._mesh.videos.save(self._job, self._revision)

    async def _end(self, **changes: Any) -> None:
        """The request is let go only after that is stored, so that a successor never adopts a cancelled one."""
        attempt = self._job.attempt
        if changes["status"] != "queued":
            now = time.time()
            changes |= {"completed_at": int(now), "expires_at": int(now + 3600 * self._mesh.settings.video_hours)}
        await self._save(attempt=None, **changes)
        if attempt:
            await self._mesh.client.abandon(attempt.id)

    async def run(self) -> None:
        job, settings = self._job, self._mesh.settings
        if not (model := self._mesh.models().get(job.model)):
            return await self._save(status="queued") if job.status != "queued" else None
        try:
            return await self._store(await self._make(model))
        except RequestError as error:
            if error.status in (429, 507):  # its request goes on, and is read again when there is room
                raise
            # A stage with no replica, or a long wait in its queue, is no fault of the job.
            worked = time.time() - job.attempt.started if job.attempt and job.attempt.started else 0
            if error.status == 503 or (error.status == 504 and worked < settings.video_timeout / 2):
                return await self._end(status="queued", progress=0)
            code = error.code or ("invalid_request" if error.status < 500 else "server_error")
            return await self._end(status="failed", error={"code": code, "message": error.message})
        except Changed:
            if job.attempt and not await self._mesh.videos.find(job.id):
                await self._mesh.client.abandon(job.attempt.id)
            raise

    async def _make(self, model: Model) -> Clip:
        span = Span("video job", {})
        try:
            return await self._follow(model, span)
        finally:
            span.end({"stagemesh.video": self._job.id, "stagemesh.model": model.name}, failed=bool(sys.exception()))

    async def _follow(self, model: Model, span: Span) -> Clip:
        job, client, clip = self._job, self._mesh.client, None
        stored = b"".join([piece async for piece in self._mesh.videos.files.read(f"{job.id}.input", 0, job.input_size)])
        params, uploads = msgspec.convert(job.params, Params).given(), msgspec.msgpack.decode(stored)
        plan, brief, _ = await prepare(self._mesh.settings, model, job.prompt, params, job.stage_params, uploads)
        attempt = job.attempt
        if attempt and attempt.fingerprint == model.fingerprint and await client.is_under_way(attempt.id):
            await self._save()  # from here on, an earlier holder's writes fail
        else:
            if attempt:
                await client.abandon(attempt.id)
            attempt = Attempt(uuid.uuid4().hex, model.fingerprint, time.time() + self._mesh.settings.video_timeout)
            await self._save(attempt=attempt, status="queued", progress=0)
        log.info("%s runs as request %s", job.id, attempt.id, extra={"request": attempt.id, "video": job.id})
        call = Call(model, "video", plan, [(brief, job.seed)], (attempt.id, attempt.deadline), attempt.id, span.context)
        async with aclosing(client.stream(call)) as events:
            async for _, _, chunks in events:
                for chunk in chunks or ():
                    clip = chunk if isinstance(chunk, Clip) else clip
                shares = [chunk.share for chunk in chunks or () if isinstance(chunk, Progress)]
                if shares and (job.status == "queued" or int(shares[-1] * DENOISED) > job.progress):
                    attempt.started = attempt.started or time.time()
                    await self._save(status="in_progress", progress=max(job.progress, int(shares[-1] * DENOISED)))
        if not clip:
            raise RequestError("The model's last stage gave no video file.", status=500)
        return clip

    async def _store(self, clip: Clip) -> None:
        """Under a name of its own, so that two gateways that both think they hold the job cannot mix their pieces."""
        result, contents = secrets.token_hex(8), {"video": clip.data, "thumbnail": clip.thumbnail}
        for variant, data in contents.items():
            await self._mesh.videos.files.put(f"{self._job.id}.{result}.{variant}", data)
        sizes = {variant: len(data) for variant, data in contents.items()}
        shape = {"width": clip.width, "height": clip.height, "frames": clip.frames}
        await self._end(status="completed", progress=100, result=result, sizes=sizes, **shape)
