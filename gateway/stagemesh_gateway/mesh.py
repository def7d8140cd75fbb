"""What the routes share: finding a model, starting a call, and what is stored."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import aclosing, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from nats.js.errors import NotFoundError
from nats.js.kv import KeyValue
from nats.js.object_store import ObjectStore
from starlette.types import Scope

from stagemesh.bus import wants
from stagemesh.bus.calls import ride_out
from stagemesh.bus.census import Census, take_part
from stagemesh.bus.connection import Bus
from stagemesh.client import Call, Client
from stagemesh.errors import RequestError
from stagemesh.graph import Model, Work
from stagemesh.messages import Event
from stagemesh.settings import Settings
from stagemesh_gateway.exchange import Exchange
from stagemesh_gateway.files import Files
from stagemesh_gateway.pace import Pace, Speech
from stagemesh_gateway.served import Served
from stagemesh_gateway.video_store import VideoStore

TRANSCRIPTS, TRANSCRIPT_SECONDS, TRANSCRIPT_FORMAT = "sm-transcripts", 3600, b"1"
VOICES = "sm-voices"
IMAGES, IMAGE_SECONDS = "sm-images", 3600


@dataclass(frozen=True)
class Mesh(Served):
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
    def of(scope: Mapping[str, Any]) -> "Mesh":
        """A `Request` will do."""
        mesh: Mesh = scope["state"]["mesh"]
        return mesh

    def models(self) -> dict[str, Model]:
        return self.client.registry.models()

    def starting(self) -> list[str]:
        return self.client.registry.starting()

    async def call(
        self, scope: Scope, work: Work, live: bool = False, deadline: float | None = None
    ) -> AsyncIterator[Event]:
        """Runs until the exchange ends, at the latest.

        `live` says that the client plays the speech as it comes. A `deadline` is for work as long as a video job's.
        """
        exchange: Exchange = scope["exchange"]
        model, task, plan, name, cleanup = work.model, work.task, work.plan, exchange.next_id(), scope["cleanup"]
        exchange.fields["model"] = model.name
        call = Call(
            model, task, plan, work.choices, (name, deadline) if deadline else None, name, exchange.span.context
        )
        if deadline:
            cleanup.push_async_callback(self.client.abandon, name)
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
        return await super().recall(audio_id, param)
