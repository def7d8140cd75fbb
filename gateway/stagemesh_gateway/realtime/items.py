"""A session's conversation, and the part of it that a model is shown."""

import asyncio
import uuid
from collections.abc import Sequence
from dataclasses import dataclass, field

from stagemesh.errors import RequestError
from stagemesh.messages import Image, Message, Part
from stagemesh.settings import MB, Settings
from stagemesh_gateway import budget
from stagemesh_gateway.conversation import MAX_MEDIA
from stagemesh_gateway.fetch import Fetcher, from_base64
from stagemesh_gateway.generation import Json
from stagemesh_gateway.media import Decoder
from stagemesh_gateway.realtime.events import Content, Format, NewItem
from stagemesh_gateway.realtime.hearing import Recording

MOST_ITEMS, MOST_BYTES = 1000, 64 * MB
SPOKEN_A_SECOND = 15  # characters


def new_id(prefix: str) -> str:
    return f"{prefix}_{uuid.uuid4().hex[:24]}"


@dataclass(eq=False)
class Item:
    shown: Json  # as events have it, which is without its media
    sounds: dict[int, Recording] = field(default_factory=dict)  # by the index of the content
    images: dict[int, Image] = field(default_factory=dict)
    words: dict[int, asyncio.Task[str]] = field(default_factory=dict)  # transcriptions of those sounds
    size: int = 0  # as charged to the gateway's budget

    @classmethod
    def of(cls, kind: str, name: str | None = None, /, **fields: object) -> "Item":
        return cls(
            {"id": name or new_id("item"), "object": "realtime.item", "type": kind, "status": "completed"} | fields
        )

    @property
    def id(self) -> str:
        return str(self.shown["id"])

    @property
    def role(self) -> str | None:
        return self.shown.get("role")

    def weigh(self) -> int:
        media = sum(len(one.data) for one in self.sounds.values()) + sum(
            one.pixels.nbytes for one in self.images.values()
        )
        return int(media + len(str(self.shown)))

    def truncate(self, end_ms: int) -> None:
        """The model must not think that it said what was never heard. Words have no times, so this is an estimate."""
        if self.role != "assistant" or not (sound := self.sounds.get(0)):
            raise RequestError("Only an assistant's spoken message can be truncated.", "item_id")
        if end_ms > 1000 * sound.seconds + 1:
            raise RequestError(f"This item has only {int(1000 * sound.seconds)} ms of audio.", "audio_end_ms")
        part, whole = self.shown["content"][0], self.shown["status"] == "completed"
        pace = len(text := part["transcript"]) / max(1e-3, sound.seconds)
        if (count := round(end_ms / 1000 * (pace if whole else min(pace, SPOKEN_A_SECOND)))) < len(text):
            part["transcript"] = text[: count + 1].rpartition(" ")[0] if " " in text.strip() else text[:count]
        self.sounds[0] = Recording(sound.data[: end_ms * sound.format.bytes_a_second // 1000], sound.format)

    async def parts(self, rate: int | None) -> list[Part]:
        """`rate` is that of a model that hears for itself. Any other is given the words."""
        parts = []
        for i, content in enumerate(self.shown["content"]):
            if i in self.images:
                parts.append(Part(image=self.images[i]))
            elif self.role == "user" and i in self.sounds and rate:
                parts.append(Part(audio=await budget.decode(self.sounds[i].audio, rate)))
            elif i in self.words and (not self.words[i].done() or content["transcript"] is None):
                parts.append(Part(text=await asyncio.shield(self.words[i])))
            else:
                parts.append(Part(text=content.get("text") or content.get("transcript") or ""))
        return [part for part in parts if part.text != ""]


_CONTENT: dict[str | None, tuple[str, ...]] = {
    "system": ("input_text",), "user": ("input_text", "input_audio", "input_image"),
    "assistant": ("output_text", "output_audio"),
}  # fmt: skip
_NEEDED = {
    "message": {"role", "content"}, "function_call": {"name", "arguments"},
    "function_call_output": {"call_id", "output"}, "input_text": {"text"}, "output_text": {"text"},
    "input_image": {"image_url"}, "output_audio": {"transcript"},
}  # fmt: skip
_OPTIONAL = {
    "function_call": {"call_id"}, "input_audio": {"audio", "transcript"}, "output_audio": {"audio"},
    "input_image": {"detail"},
}  # fmt: skip


def _own_fields(given: NewItem | Content, param: str) -> Json:
    fields, needed = (
        given.model_dump(exclude={"type", "id", "object", "status"}, exclude_none=True),
        _NEEDED.get(given.type, set()),
    )
    if given.type == "item_reference" or not needed <= fields.keys() <= needed | _OPTIONAL.get(given.type, set()):
        raise RequestError(f"A {given.type} here has the fields: {', '.join(sorted(needed)) or 'none'}.", param)
    return fields


async def read_item(settings: Settings, given: NewItem, format: Format, param: str) -> Item:
    item = Item.of(given.type, given.id, **_own_fields(given, param))
    if given.type == "function_call":
        item.shown.setdefault("call_id", new_id("call"))
    fetch, decoder = Fetcher(settings), Decoder(settings)
    for i, content in enumerate(given.content or ()):
        shown = item.shown["content"][i] = {"type": content.type} | _own_fields(content, own := f"{param}.content[{i}]")
        if content.type not in (allowed := _CONTENT[given.role]):
            raise RequestError(f"The content of a {given.role} message is {' or '.join(allowed)}.", own)
        if url := shown.pop("image_url", None):
            item.images[i] = await budget.decode(decoder.image, await fetch(url, own), own, content.detail == "low")
        elif len(data := from_base64(shown.pop("audio", ""), own)) > 1:
            item.sounds[i] = Recording(data, format)
            shown.setdefault("transcript", None)
        elif content.type == "input_audio" and not content.transcript:
            raise RequestError("An input_audio needs `audio` or `transcript`.", own)
    if item.weigh() > MOST_BYTES:
        raise RequestError(f"Decoded, an item may take {MOST_BYTES // MB} MB.", param, 413)
    return item


async def as_messages(items: Sequence[Item], instructions: str, rate: int | None) -> list[Message]:
    messages = [Message("system", [Part(text=instructions)])] if instructions else []
    for item in items:
        shown, last = item.shown, messages[-1] if messages else Message("", [])
        if shown["type"] == "function_call_output":
            messages.append(Message("tool", [Part(text=shown["output"])], tool_call_id=shown["call_id"]))
        elif shown["type"] == "function_call" and shown["status"] == "completed":
            if last.role != "assistant":
                messages.append(last := Message("assistant", []))
            function = {"name": shown["name"], "arguments": shown["arguments"]}
            last.tool_calls = [
                *(last.tool_calls or ()),
                {"id": shown["call_id"], "type": "function", "function": function},
            ]
        elif shown["type"] == "message" and (parts := await item.parts(rate)):
            if last.role == shown["role"] and not last.tool_calls:  # many chat templates insist that roles take turns
                last.parts += [Part(text="\n"), *parts]
            else:
                messages.append(Message(shown["role"], parts))
    return messages


class Conversation:
    def __init__(self) -> None:
        self.id, self.items = new_id("conv"), list[Item]()
        self._forgotten: set[Item] = set()  # still listed, but past what the model's context holds

    def find(self, name: str, param: str = "item_id") -> Item:
        if not (item := next((one for one in self.items if one.id == name), None)):
            raise RequestError(f"The conversation has no item {name!r}.", param, code="item_not_found")
        return item

    def before(self, item: Item) -> str | None:
        index = self.items.index(item) if item in self.items else 0
        return self.items[index - 1].id if index else None

    def add(self, item: Item, after: str | None = None) -> None:
        if any(one.id == item.id for one in self.items):
            raise RequestError(f"The conversation already has an item {item.id!r}.", "item.id")
        index = 0 if after == "root" else self.items.index(self.find(after, "previous_item_id")) + 1 if after else None
        self.items.insert(len(self.items) if index is None else index, item)

    def remove(self, item: Item) -> None:
        self.items.remove(item)
        self._forgotten.discard(item)

    def excess(self) -> list[Item]:
        """The oldest items, which have to go for the rest to be within the limits."""
        count, size, going = len(self.items), sum(item.size for item in self.items), []
        for item in sorted(self.items[:-1], key=lambda one: one.role == "system"):
            if count > MOST_ITEMS or size > MOST_BYTES:
                count, size = count - 1, size - item.size
                going.append(item)
        return going

    def context(self, hears: bool) -> list[Item]:
        while True:
            kept = [item for item in self.items if item not in self._forgotten]
            media = sum(len(item.images) + len(item.sounds) * (hears and item.role == "user") for item in kept)
            if media <= MAX_MEDIA or not self.forget():
                return kept

    def forget(self) -> bool:
        """Takes the older third of the turns out of the model's sight. False if only the last is left."""
        kept = [item for item in self.items if item not in self._forgotten and item.role != "system"]
        if not (turns := [i for i, item in enumerate(kept) if item.role == "user" and i]):
            return False
        self._forgotten.update(kept[: turns[len(turns) // 3]])
        return True
