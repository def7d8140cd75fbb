"""One connection: its settings, and what it does on each of the client's events."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from starlette.datastructures import QueryParams
from starlette.types import Scope, Send

from stagemesh import targets, typos
from stagemesh.errors import RequestError
from stagemesh_gateway import budget
from stagemesh_gateway.fetch import from_base64
from stagemesh_gateway.generation import Json
from stagemesh_gateway.guard import error_body
from stagemesh_gateway.parsing import validate
from stagemesh_gateway.realtime import events, response, transcriber
from stagemesh_gateway.realtime.events import Config, NewItem, ResponseConfig
from stagemesh_gateway.realtime.hearing import Ear, Recording
from stagemesh_gateway.realtime.items import MOST_BYTES, Conversation, Item, new_id, read_item
from stagemesh_gateway.realtime.response import Response
from stagemesh_gateway.sockets import Talk

LONGEST_TURN = 300  # seconds
MOST_RESPONSES = 8  # at once


def _updated(current: Json, changes: Json) -> Json:
    """These objects are replaced whole, since their fields depend on their `type`."""
    merged = targets.merge(current, changes)
    for side, given in audio.items() if isinstance(audio := changes.get("audio"), dict) else ():
        for key in ("format", "turn_detection"):
            if isinstance(given, dict) and isinstance(given.get(key), dict) and "type" in given[key]:
                merged["audio"][side][key] = given[key]
    return merged | ({"tool_choice": changes["tool_choice"]} if "tool_choice" in changes else {})


class Session(Talk):
    IDLE = 900
    _config: Config

    def __init__(self, scope: Scope, send: Send) -> None:
        super().__init__(scope, send)
        self._id, self._conversation = new_id("sess"), Conversation()
        self._ear, self._next_item, self._charged = Ear(events.Format(rate=24000)), new_id("item"), 0
        self._transcriber, self._responses = transcriber.Transcriber(self, self._tell), list[Response]()
        self._handlers: dict[str, tuple[type[events.Event], Callable[[Any], Awaitable[None]]]] = {
            "session.update": (events.Update, self._update),
            "input_audio_buffer.append": (events.Append, self._append),
            "input_audio_buffer.commit": (events.Event, self._commit),
            "input_audio_buffer.clear": (events.Event, self._clear),
            "conversation.item.create": (events.Create, self._create),
            "conversation.item.retrieve": (events.AboutItem, self._retrieve),
            "conversation.item.truncate": (events.Truncate, self._truncate),
            "conversation.item.delete": (events.AboutItem, self._delete),
            "response.create": (events.Respond, self._respond),
            "response.cancel": (events.Cancel, self._cancel),
        }

    async def _tell(self, kind: str, /, **fields: Any) -> None:
        await self.send({"type": kind, "event_id": new_id("event"), **fields})

    async def refuse(self, error: RequestError, event: Json) -> None:
        cause = event["event_id"][:512] if isinstance(event.get("event_id"), str) else None
        await self._tell("error", error=error_body(error)["error"] | {"event_id": cause})

    async def open(self) -> None:
        query = QueryParams(self.scope["query_string"])
        if any(name == b"openai-beta" and b"realtime" in value for name, value in self.scope["headers"]):
            raise RequestError("The beta protocol is not served. Leave out OpenAI-Beta, or use `client.realtime`.")
        listening = query.get("intent") == "transcription"
        able = [name for name, one in self.mesh.models().items() if listening and "transcription" in one.tasks]
        model = self.mesh.model(query.get("model") if query.get("model") in able or not able else able[0])
        fields: Json = {"model": model.name, "output_modalities": ["audio" if "audio" in model.outputs else "text"]}
        if listening or model.outputs == ["transcript"]:
            fields |= {"type": "transcription", "audio": {"input": {"transcription": {"model": model.name}}}}
        await self._configure(validate(Config, fields), "session.created")

    async def handle(self, event: Json) -> None:
        if (kind := str(event.get("type"))[:100]) not in self._handlers:
            advice = typos.hint(kind, self._handlers, 0.85) or f" The types are {', '.join(self._handlers)}."
            raise RequestError(f"The event type {kind!r} is not supported.{advice}", "type", code="invalid_value")
        body, handler = self._handlers[kind]
        await self._transcriber.catch_up()
        try:
            await handler(validate(body, event))
        finally:
            held = self._ear.size + sum(item.size for item in self._conversation.items)
            budget.charge(held - self._charged, refuse=False)
            self._charged = held

    async def _configure(self, config: Config, kind: str) -> None:
        with self.briefly():
            if config.type == "realtime":
                await response.plan(self.mesh, self.mesh.model(config.model), config, set())
            else:
                config.audio.input.transcription = config.audio.input.transcription or events.Transcription()
            transcriber.choose(self.mesh, config)
        if (format := config.audio.input.format).name != self._ear.format.name:
            self._ear = Ear(format, self._ear.now_ms)
        self._config, shown = config, config.model_dump(exclude_none=True)
        shown["audio"]["input"] = dict.fromkeys(events.Input.model_fields) | shown["audio"]["input"]
        if config.type == "transcription":
            shown = {"type": config.type, "audio": {"input": shown["audio"]["input"]}}
        await self._tell(kind, session={"id": self._id, "object": "realtime.session"} | shown)

    async def _update(self, event: events.Update) -> None:
        changes = {key: value for key, value in event.session.items() if key not in ("id", "object")}
        config = validate(Config, _updated(self._config.model_dump(), changes), "session")
        if config.model != self._config.model:
            raise RequestError(
                f"This session's model is {self._config.model!r}; `?model=` chooses it.", "session.model"
            )
        await self._configure(config, "session.updated")

    def _check_heard(self) -> None:
        model = self.mesh.model(self._config.model)
        if not (response.hearing_rate(model) or transcriber.choose(self.mesh, self._config)):
            message = f"{model.name!r} does not hear. Serve a Whisper model too, and set `audio.input.transcription`."
            raise RequestError(message, "audio")

    async def _append(self, event: events.Append) -> None:
        data, ear, detection = from_base64(event.audio, "audio"), self._ear, self._config.audio.input.turn_detection
        second = ear.format.bytes_a_second
        if not detection and ear.size + len(data) > LONGEST_TURN * second:
            raise RequestError(f"The buffer holds at most {LONGEST_TURN} s; commit or clear it.", "audio", 413)
        budget.charge(len(data))
        self._charged += len(data)
        for start in range(0, len(data), second):
            for change in ear.append(data[start : start + second], detection):
                assert detection
                if change == "started":
                    await self._speech_started(detection)
                elif change == "stopped":
                    await self._speech_stopped(detection)
                else:
                    self._transcriber.guess(self._config, ear.peek() if change == "paused" else None)
            if detection and ear.size > LONGEST_TURN * second:
                await self._speech_stopped(detection)
            await self._transcriber.catch_up()
            await asyncio.sleep(0)  # a whole file at once must not hold up other connections

    async def _speech_started(self, detection: events.Detection) -> None:
        if active := self._active() if detection.interrupt_response else None:
            active.hush()
        start = self._ear.start_ms
        await self._tell("input_audio_buffer.speech_started", audio_start_ms=start, item_id=self._next_item)
        if active:
            await active.cancel("turn_detected")

    async def _speech_stopped(self, detection: events.Detection) -> None:
        await self._tell("input_audio_buffer.speech_stopped", audio_end_ms=self._ear.now_ms, item_id=self._next_item)
        try:
            await self._add_turn(self._ear.take(), as_guessed=True)
            if detection.create_response and self._config.type == "realtime":
                await self._respond(events.Respond(type="response.create"))
        except RequestError as error:  # the rest of the audio must still be judged
            await self.refuse(error, {})

    async def _commit(self, _: events.Event) -> None:
        if self._ear.size < self._ear.format.bytes_a_second // 10:
            raise RequestError("The buffer has less than 100 ms of audio.", code="input_audio_buffer_commit_empty")
        self._check_heard()
        self._transcriber.guess(self._config, None)
        await self._add_turn(self._ear.take(everything=True), as_guessed=False)

    async def _add_turn(self, recording: Recording, as_guessed: bool) -> None:
        self._check_heard()
        item = Item.of("message", self._next_item, role="user", content=[{"type": "input_audio", "transcript": None}])
        item.sounds[0], self._next_item = recording, new_id("item")
        self._conversation.add(item)
        await self._tell(
            "input_audio_buffer.committed", previous_item_id=self._conversation.before(item), item_id=item.id
        )
        await self._announce(item)
        self._transcriber.attach(self._config, item, 0, as_guessed)

    async def _clear(self, _: events.Event) -> None:
        self._ear.take(everything=True)
        self._transcriber.guess(self._config, None)
        await self._tell("input_audio_buffer.cleared")

    async def _announce(self, item: Item) -> None:
        for kind in ("added", "done"):
            await self._tell(
                f"conversation.item.{kind}", previous_item_id=self._conversation.before(item), item=item.shown
            )
        await self._settle(item)

    async def _settle(self, item: Item) -> None:
        item.size = item.weigh()
        for old in self._conversation.excess():
            await self._remove(old)

    async def _read(self, given: NewItem, param: str) -> Item:
        with self.briefly():
            item = await read_item(self.mesh.settings, given, self._config.audio.input.format, param)
        if item.role == "user" and item.sounds:
            self._check_heard()
        if item.images:
            self.mesh.model(self._config.model).plan("chat", {"image"}, ["text"], {})
        return item

    def _transcribe(self, item: Item) -> None:
        for index in item.sounds if item.role == "user" else ():
            if item.shown["content"][index]["transcript"] is None and index not in item.words:
                self._transcriber.attach(self._config, item, index)

    async def _create(self, event: events.Create) -> None:
        item, items = await self._read(event.item, "item"), self._conversation.items
        if event.item.type == "function_call_output" and all(
            one.shown.get("call_id") != event.item.call_id for one in items
        ):
            raise RequestError("No function call in the conversation has this `call_id`.", "item.call_id")
        self._conversation.add(item, event.previous_item_id)
        await self._announce(item)
        self._transcribe(item)

    async def _retrieve(self, event: events.AboutItem) -> None:
        shown = dict((item := self._conversation.find(event.item_id)).shown)
        if item.sounds:
            sounds = {i: {"audio": sound.data} for i, sound in item.sounds.items()}
            shown["content"] = [content | sounds.get(i, {}) for i, content in enumerate(shown["content"])]
        await self._tell("conversation.item.retrieved", item=shown)

    async def _finished(self, name: str) -> Item:
        """To cut or delete what is being said stops the saying of it."""
        if (active := self._active()) and active.owns(self._conversation.find(name)):
            await active.cancel("client_cancelled")
        return self._conversation.find(name)

    async def _truncate(self, event: events.Truncate) -> None:
        (item := await self._finished(event.item_id)).truncate(event.audio_end_ms)
        await self._tell(
            "conversation.item.truncated", item_id=item.id, content_index=0, audio_end_ms=event.audio_end_ms
        )

    async def _delete(self, event: events.AboutItem) -> None:
        await self._remove(await self._finished(event.item_id))

    async def _remove(self, item: Item) -> None:
        if item in self._conversation.items:
            self._conversation.remove(item)
            await self._tell("conversation.item.deleted", item_id=item.id)

    def _active(self) -> Response | None:
        return next((one for one in self._responses if one.joins and not one.over), None)

    async def _respond(self, event: events.Respond) -> None:
        if self._config.type != "realtime":
            raise RequestError("A transcription session makes no responses.", "type")
        inherited = self._config.model_dump(include=set(events.Shared.model_fields))
        config = validate(ResponseConfig, _updated(inherited, event.response), "response")
        self._responses = [one for one in self._responses if not one.over]
        if config.conversation == "auto" and (active := self._active()):
            message = f"The conversation already has a response in progress: {active.id}."
            raise RequestError(message, code="conversation_already_has_active_response")
        if len(self._responses) >= MOST_RESPONSES:
            raise RequestError(f"A session makes at most {MOST_RESPONSES} responses at once.", status=429)
        given = None if config.input is None else await self._given(config.input)
        self._responses.append(new := Response(self, config, self._conversation, self._tell, self._settle))
        await new.start(self._config.model, given, self._config.truncation == "auto")

    async def _given(self, listed: list[NewItem]) -> list[Item]:
        items, size = [], 0
        for i, given in enumerate(listed):
            if given.type == "item_reference":
                items.append(self._conversation.find(given.id or "", f"response.input[{i}].id"))
            else:
                items.append(await self._read(given, f"response.input[{i}]"))
            if (size := size + items[-1].weigh()) > MOST_BYTES:
                raise RequestError(f"Decoded, the input may take {MOST_BYTES >> 20} MB.", "response.input", 413)
        for item in items:
            self._transcribe(item)
        return items

    async def _cancel(self, event: events.Cancel) -> None:
        named = (one for one in self._responses if one.id == event.response_id and not one.over)
        if not (chosen := next(named, None) if event.response_id else self._active()):
            raise RequestError("No response is in progress.", code="response_cancel_not_active")
        await chosen.cancel("client_cancelled")
