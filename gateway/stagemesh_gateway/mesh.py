"""What the routes share: finding a model, starting a call, and what is stored."""

import asyncio
import re
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from nats.js.errors import NotFoundError
from nats.js.kv import KeyValue
from nats.js.object_store import ObjectStore
from starlette.requests import Request

from stagemesh.bus.calls import persist
from stagemesh.bus.connection import Bus
from stagemesh.client import Call, Client, Event
from stagemesh.errors import RequestError
from stagemesh.graph import Model, Plan
from stagemesh.messages import Chunk, Task
from stagemesh.settings import Settings
from stagemesh_gateway.files import Files
from stagemesh_gateway.video_store import VideoStore

TRANSCRIPTS, TRANSCRIPT_SECONDS = "sm-transcripts", 3600
VOICES = "sm-voices"
IMAGES, IMAGE_SECONDS = "sm-images", 3600


def first_seed(seed: int | None) -> int:
    return secrets.randbits(53) if seed is None else seed  # a video job shows it, and JavaScript must not round it


@dataclass(frozen=True)
class Mesh:
    settings: Settings
    client: Client
    transcripts: KeyValue
    voices: ObjectStore
    images: Files
    videos: VideoStore

    @classmethod
    async def open(cls, settings: Settings) -> "Mesh":
        client = Client(bus := await Bus.connect(settings))
        *stores, _ = await asyncio.gather(
            bus.bucket(TRANSCRIPTS, TRANSCRIPT_SECONDS), bus.js.create_object_store(VOICES),
            Files.open(bus, IMAGES, IMAGE_SECONDS), VideoStore.open(bus), client.registry.start(),
        )  # fmt: skip
        return cls(settings, client, *stores)  # type: ignore[arg-type]

    @staticmethod
    def of(request: Request) -> "Mesh":
        mesh: Mesh = request.scope["state"]["mesh"]
        return mesh

    @staticmethod
    def connected(request: Request) -> "Mesh":
        if not (mesh := Mesh.of(request)).client.bus.nc.is_connected:
            raise RequestError("The broker cannot be reached.", status=503)
        return mesh

    def model(self, name: str | None) -> Model:
        models = self.client.registry.models()
        if name is None and len(models) == 1:
            return next(iter(models.values()))
        if name in models:
            return models[name]
        if not models or name in self.client.registry.starting():
            raise RequestError("The model is still loading; /health answers 200 once it is ready.", "model", 503)
        served = f"Served here: {', '.join(sorted(models))}."
        if name is None:
            raise RequestError(f"`model` is required. {served}", "model")
        raise RequestError(f"The model {name[:200]!r} does not exist. {served}", "model", 404, "model_not_found")

    async def call(
        self,
        request: Request,
        model: Model,
        task: Task,
        plan: Plan,
        inputs: Sequence[Chunk],
        seed: int | None,
        n: int = 1,
    ) -> AsyncIterator[Event]:
        """Runs `n` choices of each input, seeded `seed`, `seed + 1` and so on. They end with the HTTP exchange."""
        seed = first_seed(seed)
        choices = [(chunk, (seed + i) % 2**63) for chunk in inputs for i in range(n)]
        events = self.client.stream(Call(model, task, plan, choices))
        await request.scope["cleanup"].enter_async_context(aclosing(events))
        return events

    async def remember(self, audio_id: str, transcript: str) -> int:
        """Returns when the id expires."""
        await persist(lambda: self.transcripts.put(audio_id, b"1" + transcript.encode()))  # 1 is the format's version
        return int(time.time()) + TRANSCRIPT_SECONDS

    async def recall(self, audio_id: str, param: str) -> str:
        try:
            if re.fullmatch(r"audio_[0-9a-f]{32}", audio_id) and (
                value := (await self.transcripts.get(audio_id)).value
            ):
                return value[1:].decode()
        except NotFoundError:
            pass
        raise RequestError("This audio id is unknown or has expired; send its transcript as `content`.", param)
