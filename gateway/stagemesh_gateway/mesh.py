"""What the routes share: finding a model, starting a call, and what is stored."""

import asyncio
import re
import secrets
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from functools import partial

from nats.js.errors import NotFoundError
from nats.js.kv import KeyValue
from nats.js.object_store import ObjectStore
from starlette.requests import Request

from stagemesh.bus import wants
from stagemesh.bus.calls import ride_out
from stagemesh.bus.census import Census, take_part
from stagemesh.bus.connection import Bus
from stagemesh.client import Call, Client, Event
from stagemesh.errors import RequestError
from stagemesh.graph import Model, Plan
from stagemesh.messages import Chunk, Task
from stagemesh.settings import Settings
from stagemesh_gateway.exchange import Exchange
from stagemesh_gateway.files import Files
from stagemesh_gateway.pace import Pace, Speech
from stagemesh_gateway.video_store import VideoStore

TRANSCRIPTS, TRANSCRIPT_SECONDS, TRANSCRIPT_FORMAT = "sm-transcripts", 3600, b"1"
VOICES = "sm-voices"
IMAGES, IMAGE_SECONDS = "sm-images", 3600


def first_seed(seed: int | None) -> int:
    return secrets.randbits(53) if seed is None else seed  # a video job shows it, and JavaScript must not round it


@dataclass(frozen=True)
class Mesh:
    settings: Settings
    client: Client
    census: Census
    transcripts: KeyValue
    voices: ObjectStore
    images: Files
    videos: VideoStore
    paces: dict[tuple[str, int], Pace] = field(default_factory=dict)

    @classmethod
    async def open(cls, settings: Settings) -> "Mesh":
        client = Client(bus := await Bus.connect(settings))
        *stores, _ = await asyncio.gather(
            bus.bucket(TRANSCRIPTS, TRANSCRIPT_SECONDS), bus.objects(VOICES),
            Files.open(bus, IMAGES, IMAGE_SECONDS), VideoStore.open(bus), client.registry.start(),
        )  # fmt: skip
        await take_part(bus)
        return cls(settings, client, Census(bus, client.registry), *stores)  # type: ignore[arg-type]

    @staticmethod
    def of(request: Request) -> "Mesh":
        mesh: Mesh = request.scope["state"]["mesh"]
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
        live: bool = False,
    ) -> AsyncIterator[Event]:
        """Runs `n` choices of each input, seeded `seed`, `seed + 1` and so on. They end with the HTTP exchange.

        `live` says that the client plays the speech as it comes.
        """
        seed = first_seed(seed)
        choices = [(chunk, (seed + i) % 2**63) for chunk in inputs for i in range(n)]
        exchange: Exchange = request.scope["exchange"]
        exchange.fields["model"] = model.name
        call = Call(model, task, plan, choices, id=exchange.id, trace=exchange.span.context)
        cleanup = request.scope["cleanup"]
        await cleanup.enter_async_context(aclosing(events := self.client.stream(call)))
        paced: AsyncIterator[Event] = events
        if self.settings.pace_speech and "audio" in plan.outputs and task != "sound":
            pace, speech = self._pace(model), Speech(live)
            cleanup.callback(pace.leave, speech)
            await pace.wait(speech, partial(wants.tell, self.client.bus, call.id, model.fingerprint, plan.steps))
            paced = pace.timed(speech, events)
        await self.client.admit(call)
        return exchange.measured(call, paced, live)

    def _pace(self, model: Model) -> Pace:
        replicas = sum(one.fingerprint == model.fingerprint for one in self.client.registry.present())
        if (key := (model.fingerprint, replicas)) not in self.paces:
            self.paces[key] = Pace(self.settings.max_waiting)
        return self.paces[key]

    async def remember(self, audio_id: str, transcript: str) -> int:
        """Returns when the id expires."""
        with suppress(RequestError):  # the reply is whole without it, and a later turn is told to send the words
            await ride_out(lambda: self.transcripts.put(audio_id, TRANSCRIPT_FORMAT + transcript.encode()))
        return int(time.time()) + TRANSCRIPT_SECONDS

    async def recall(self, audio_id: str, param: str) -> str:
        if re.fullmatch(r"audio_[0-9a-f]{32}", audio_id):
            with suppress(NotFoundError):
                value = (await ride_out(lambda: self.transcripts.get(audio_id))).value or b""
                if value.startswith(TRANSCRIPT_FORMAT):
                    return value[1:].decode()
        raise RequestError("This audio id is unknown or has expired; send its transcript as `content`.", param)
