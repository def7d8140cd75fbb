"""Video jobs as they are stored: a record, its files, and one message in a work queue for as long as it lives.

In the bucket, `ID.job` is the record in JSON, `ID.input` the uploads in msgpack, and `ID.RESULT.video` and
`ID.RESULT.thumbnail` the result. Every later version must read these.
"""

import re
import secrets
import time
from functools import partial
from typing import Any, Literal

import msgspec
from nats.js import api
from nats.js.errors import KeyNotFoundError, KeyWrongLastSequenceError

from stagemesh.bus import jobs, streams
from stagemesh.bus.calls import ride_out
from stagemesh.bus.connection import Bus
from stagemesh.errors import RequestError
from stagemesh_gateway.files import Files

FORMAT = 1
BUCKET, QUEUE, SUBJECT = "sm-videos", "SM_VIDEOS", "sm.video"
MEDIA_TYPES = {"mp4": "video/mp4", "mkv": "video/x-matroska"}


class Changed(Exception):
    """The record is not as it was read: the job is deleted, or another gateway has taken it."""


class Attempt(msgspec.Struct):
    """The request that is making the video."""

    id: str
    fingerprint: str
    deadline: float
    started: float | None = None


class VideoJob(msgspec.Struct):
    format: int
    id: str
    model: str
    prompt: str
    seed: int
    params: dict[str, Any]
    stage_params: dict[str, dict[str, Any]]
    created_at: int
    expires_at: int
    fps: float
    width: int | None  # these three may be unknown until the end, for a model that does not state its defaults
    height: int | None
    frames: int | None
    input_size: int = 0
    status: Literal["queued", "in_progress", "completed", "failed"] = "queued"
    progress: int = 0
    attempt: Attempt | None = None
    completed_at: int | None = None
    error: dict[str, str] | None = None
    result: str | None = None
    sizes: dict[str, int] = {}  # of the result's files
    holder: str = ""  # the gateway that wrote this last, so that no two write the same record

    @property
    def media_type(self) -> str:
        return MEDIA_TYPES[self.params["container"]]

    def shown(self, omni: bool) -> dict[str, Any]:
        same = "id", "model", "prompt", "status", "progress", "created_at", "completed_at", "expires_at", "error"
        duration = self.frames and self.frames / self.fps
        shown = {name: getattr(self, name) for name in same} | {
            "object": "video", "size": f"{self.width}x{self.height}" if self.width and self.height else "auto",
            "seconds": f"{self.params.get('seconds') or round(duration or 0, 2):g}", "remixed_from_video_id": None,
            "seed": self.seed, "fps": self.fps, "num_frames": self.frames, "duration_s": duration,
            "media_type": self.media_type, "file_name": f"{self.id}.{self.params['container']}",
        }  # fmt: skip
        if not omni:
            return shown
        return shown | dict.fromkeys(("metrics", "peak_memory_mb", "action")) | {
            "quality": self.params.get("quality", "default"), "stage_durations": {},
            "inference_time_s": self.completed_at and self.completed_at - self.created_at,
            "error": self.error and self.error | {"code": 500 if self.error["code"] == "server_error" else 400},
        }  # fmt: skip


def new_id() -> str:
    """Ids sort by age."""
    return f"video_{time.time_ns():016x}{secrets.token_hex(12)}"


class VideoStore:
    def __init__(self, bus: Bus, files: Files) -> None:
        self._bus, self.files, self.queue = bus, files, jobs.Queue(bus, QUEUE, SUBJECT, "gateways")

    @classmethod
    async def open(cls, bus: Bus) -> "VideoStore":
        queue = api.StreamConfig(QUEUE, subjects=[SUBJECT], retention=api.RetentionPolicy.WORK_QUEUE)
        await bus.keep(lambda: streams.ensure_stream(bus.js, queue))
        store = cls(bus, await Files.open(bus, BUCKET))
        await store.queue.open()
        return store

    async def ids(self) -> list[str]:
        return [key.removesuffix(".job") for key in await self.files.keys("*.job")]

    async def add(self, job: VideoJob, uploads: bytes) -> None:
        """The message comes first: wherever this stops, it leaves no job that nobody runs and no file that stays."""
        payload, once = msgspec.msgpack.encode(job.id.encode()), {"Nats-Msg-Id": job.id}
        await ride_out(partial(self._bus.js.publish, SUBJECT, payload, headers=once))
        await self.files.put(f"{job.id}.input", uploads)
        await self.save(job, 0)

    async def _entry(self, name: str) -> Any:
        try:
            return await ride_out(lambda: self.files.bucket.get(f"{name}.job"))
        except KeyNotFoundError:
            return None

    async def has_expired(self, name: str) -> bool:
        return bool(await self._entry(name)) and not await self.find(name)

    async def find(self, name: str) -> tuple[VideoJob, int] | None:
        """The job and its revision, unless it has expired."""
        if not re.fullmatch(r"video_[0-9a-f]{40}", name):
            return None
        if not (entry := await self._entry(name)):
            return None
        if msgspec.json.decode(entry.value)["format"] > FORMAT:
            raise RequestError(f"{name} was stored by a later version of Stagemesh.", status=500)
        job = msgspec.json.decode(entry.value, type=VideoJob)
        return (job, entry.revision) if job.expires_at > time.time() else None

    async def save(self, job: VideoJob, revision: int) -> int:
        """Returns the new revision."""
        data = msgspec.json.encode(msgspec.structs.replace(job, holder=self._bus.id))
        try:
            return await ride_out(lambda: self.files.bucket.update(f"{job.id}.job", data, revision))
        except KeyWrongLastSequenceError:
            if (entry := await self._entry(job.id)) and entry.value == data:  # only the ack of a first try was lost
                return int(entry.revision)
            raise Changed from None

    async def remove(self, name: str) -> None:
        await self.files.remove(f"{name}.>")
