"""One response: a chat request to the model, told as the protocol's events."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from stagemesh.encoder import Encoder
from stagemesh.errors import RequestError
from stagemesh.graph import Model, Plan, Work
from stagemesh.messages import Audio, Chunk, Cutoff, Modality, Text, ToolCall, Usage
from stagemesh.messages import Conversation as Messages
from stagemesh_gateway import voices
from stagemesh_gateway.bodies import ChatBody
from stagemesh_gateway.generation import Json
from stagemesh_gateway.guard import error_body
from stagemesh_gateway.parsing import validate
from stagemesh_gateway.realtime.events import ResponseConfig, Shared, Tool
from stagemesh_gateway.realtime.hearing import Recording
from stagemesh_gateway.realtime.items import Conversation, Item, as_messages, new_id
from stagemesh_gateway.served import Served
from stagemesh_gateway.sockets import Talk

PIECE = 0.2  # seconds of audio in one event, so that word of an interruption never waits behind much
NEARLY_FULL = 0.8  # of the context. Past it, older turns are left out, or the next answer would be cut short


def hearing_rate(model: Model) -> int | None:
    """None unless the stage that answers hears for itself."""
    own = (node.description for node in model.nodes.values() if node.output != "transcript")
    return model.sample_rate if any("audio" in one.accepts for one in own) else None


async def plan(served: Served, model: Model, config: Shared, media: set[Modality]) -> Plan:
    def as_chat(tool: Tool) -> Json:
        return {"type": "function", "function": tool.model_dump(exclude={"type"}, exclude_none=True)}

    choice, most = config.tool_choice, config.max_output_tokens
    fields = {
        "messages": [{"role": "assistant"}], "tools": list(map(as_chat, config.tools)),
        "tool_choice": as_chat(choice) if isinstance(choice, Tool) else choice,
        "parallel_tool_calls": config.parallel_tool_calls, "max_tokens": None if most == "inf" else most,
    }  # fmt: skip
    params, wanted = validate(ChatBody, fields).params(), list[Modality](["text"])
    if "audio" in config.output_modalities:
        params |= await voices.resolve(served, model, config.audio.output.voice, "audio.output.voice")
        wanted.append("audio")
    return model.plan("chat", media, wanted, params)


class Response:
    """`tell` sends an event, and `settle` weighs an item of the conversation that has changed."""

    task: asyncio.Task[None]

    def __init__(
        self,
        talk: Talk,
        config: ResponseConfig,
        conversation: Conversation,
        tell: Callable[..., Awaitable[None]],
        settle: Callable[[Item], Awaitable[None]],
    ) -> None:
        self.id, self.config, self.joins = new_id("resp"), config, config.conversation == "auto"
        self._talk, self._conversation, self._tell, self._settle = talk, conversation, tell, settle
        self._spoken, sound = "audio" in config.output_modalities, config.audio.output
        self._encoder = Encoder(sound.format.name, streamed=True, speed=sound.speed, like=(sound.format.hertz, 1))
        self._items: list[Item] = []
        self._calls: dict[int, Item] = {}
        self._message: Item | None = None
        self._sound, self._usage, self._cut = bytearray(), Usage(0, 0), False
        self.over = False  # it has begun to tell of its end

    def _shown(self, status: str, details: Json | None = None) -> Json:
        config, (read, written) = self.config, (self._usage.input_tokens, self._usage.output_tokens)
        usage = {"input_tokens": read, "output_tokens": written, "total_tokens": read + written}
        return {
            "id": self.id, "object": "realtime.response", "status": status, "metadata": config.metadata,
            "status_details": details and {"type": status, **details}, "output": [item.shown for item in self._items],
            "conversation_id": self._conversation.id if self.joins else None,
            "output_modalities": ["audio" if self._spoken else "text"], "max_output_tokens": config.max_output_tokens,
            "audio": {"output": config.audio.output.model_dump(exclude={"speed"}, exclude_none=True)},
            "usage": None if status == "in_progress" else usage,
        }  # fmt: skip

    async def start(self, model: str, given: list[Item] | None, forgets: bool) -> None:
        await self._tell("response.created", response=self._shown("in_progress"))
        self.task = self._talk.spawn(self._run(model, given, forgets and given is None))

    def hush(self) -> None:
        """Nothing more of it is sent. `cancel` must follow."""
        if not self.over:
            self.task.cancel()

    async def cancel(self, reason: str) -> None:
        self.hush()
        if not self.over:
            await self._end("cancelled", {"reason": reason})
        await asyncio.wait([self.task])

    async def _run(self, model: str, given: list[Item] | None, forgets: bool) -> None:
        try:
            while not await self._try(model, given, forgets):
                pass
            await self._hear(self._encoder.finish())
        except RequestError as error:
            return await self._end("failed", error_body(error))
        return await (self._end("incomplete", {"reason": "max_output_tokens"}) if self._cut else self._end("completed"))

    async def _try(self, name: str, given: list[Item] | None, forgets: bool) -> bool:
        """False if the conversation was too long, and is now shorter."""
        mesh = self._talk.mesh
        try:
            async with self._talk.request() as scope:
                rate = hearing_rate(model := mesh.model(name))
                items = self._conversation.context(bool(rate)) if given is None else given
                if not rate and items and items[-1].words and not await items[-1].parts(None):
                    return True  # a cough, in which no word was heard
                if not (messages := await as_messages(items, self.config.instructions, rate)):
                    raise RequestError("The conversation is empty, and there are no `instructions`.", code="empty")
                parts = [part for message in messages for part in message.parts if part.text is None]
                steps = await plan(mesh, model, self.config, {"audio" if part.audio else "image" for part in parts})
                work = Work.of(model, "chat", steps, [Messages(messages)], None)
                async for _, modality, chunks in await mesh.call(scope, work, live=True):
                    await self._take(modality, chunks or [])
        except RequestError as error:
            if error.code == "context_length_exceeded" and forgets and not self._items and self._conversation.forget():
                return False
            raise
        room = model.nodes[steps.outputs["text"]].description.context_length
        if forgets and room and self._usage.input_tokens + self._usage.output_tokens > NEARLY_FULL * room:
            self._conversation.forget()
        return True

    async def _take(self, modality: Modality, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            if isinstance(chunk, Text) and modality == "text":
                self._cut |= chunk.finish == "length"
                if chunk.text:
                    part = (await self._begin_message()).shown["content"][0]
                    part[self._words] += chunk.text
                    await self._about_message(
                        f"output_{'audio_transcript' if self._spoken else 'text'}.delta", delta=chunk.text
                    )
                for call in chunk.calls or ():
                    await self._call(call)
            elif isinstance(chunk, Usage) and modality == "text":
                self._usage.input_tokens += chunk.input_tokens
                self._usage.output_tokens += chunk.output_tokens
            elif isinstance(chunk, Cutoff):
                self._cut |= chunk.reached
            elif isinstance(chunk, Audio):
                await self._hear(await self._encoder.add([chunk]))

    @property
    def _words(self) -> str:
        return "transcript" if self._spoken else "text"

    async def _hear(self, data: bytes) -> None:
        step = int(PIECE * self.config.audio.output.format.bytes_a_second)
        for start in range(0, len(data), step):
            await self._begin_message()
            self._sound += (piece := data[start : start + step])
            await self._about_message("output_audio.delta", delta=piece)

    def _place(self, item: Item) -> Json:
        return {"response_id": self.id, "output_index": self._items.index(item)}

    async def _about_message(self, kind: str, **fields: Any) -> None:
        assert self._message
        place = self._place(self._message) | {"item_id": self._message.id, "content_index": 0}
        await self._tell(f"response.{kind}", **place, **fields)

    async def _add(self, item: Item) -> None:
        item.shown["status"] = "in_progress"
        self._items.append(item)
        if self.joins:
            self._conversation.add(item)
        empty: Json = item.shown | ({"content": []} if item.role else {})
        await self._tell("response.output_item.added", **self._place(item), item=empty)
        if self.joins:
            await self._tell("conversation.item.added", previous_item_id=self._conversation.before(item), item=empty)

    def _part(self, text: str) -> Json:
        return {"type": "audio" if self._spoken else "text", self._words: text}

    async def _begin_message(self) -> Item:
        if not (item := self._message):
            content = {"type": "output_audio" if self._spoken else "output_text", self._words: ""}
            item = self._message = Item.of("message", role="assistant", content=[content])
            await self._add(item)
            await self._about_message("content_part.added", part=self._part(""))
        return item

    async def _call(self, call: ToolCall) -> None:
        if not (item := self._calls.get(call.index)):
            fields = {"call_id": call.id or new_id("call"), "name": call.name, "arguments": ""}
            item = self._calls[call.index] = Item.of("function_call", **fields)
            await self._add(item)
        if call.arguments:
            item.shown["arguments"] += call.arguments
            ids = {"item_id": item.id, "call_id": item.shown["call_id"]}
            await self._tell("response.function_call_arguments.delta", **self._place(item), **ids, delta=call.arguments)

    def owns(self, item: Item) -> bool:
        return item in self._items

    async def _end(self, status: str, details: Json | None = None) -> None:
        self.over = True
        for item in self._items:
            shown = item.shown
            shown["status"] = "completed" if status == "completed" else "incomplete"
            if item is self._message:
                text = shown["content"][0][self._words]
                if self._spoken:
                    item.sounds[0] = Recording(bytes(self._sound), self.config.audio.output.format)
                    await self._about_message("output_audio.done")
                kind = "output_audio_transcript" if self._spoken else "output_text"
                await self._about_message(f"{kind}.done", **{self._words: text})
                await self._about_message("content_part.done", part=self._part(text))
            else:
                call = {key: shown[key] for key in ("call_id", "name", "arguments")}
                await self._tell("response.function_call_arguments.done", **self._place(item), item_id=item.id, **call)
            if self.joins:
                await self._tell("conversation.item.done", previous_item_id=self._conversation.before(item), item=shown)
            await self._tell("response.output_item.done", **self._place(item), item=shown)
        await self._tell("response.done", response=self._shown(status, details))
        for item in self._items if self.joins else ():
            await self._settle(item)
