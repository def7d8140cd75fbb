"""Turns OpenAI's messages into a Conversation: media fetched and decoded, earlier audio replaced by its words."""

from stagemesh.errors import RequestError
from stagemesh.graph import Model
from stagemesh.messages import Conversation, Message, Modality, Part
from stagemesh_gateway import bodies, budget
from stagemesh_gateway.fetch import Fetcher, from_base64
from stagemesh_gateway.media import Decoder
from stagemesh_gateway.served import Served

MAX_MEDIA = 32
_MODALITIES: dict[str, Modality] = {
    "image_url": "image", "input_audio": "audio", "audio_url": "audio", "video_url": "video",
}  # fmt: skip


def media_in(messages: list[bodies.ChatMessage]) -> set[Modality]:
    media = [_MODALITIES[part.type] for message in messages for part in message.content if part.type in _MODALITIES]
    if len(media) > MAX_MEDIA:
        raise RequestError(f"A request may hold at most {MAX_MEDIA} images, recordings and videos.", "messages")
    return set(media)


def without_drawings(messages: list[bodies.ChatMessage]) -> list[bodies.ChatMessage]:
    """Clients send a reply back whole, but a model does not read the images that it made."""

    def words(message: bodies.ChatMessage) -> bodies.ChatMessage:
        return message.model_copy(update={"content": [part for part in message.content if part.type != "image_url"]})

    return [words(message) if message.role == "assistant" else message for message in messages]


async def load(mesh: Served, messages: list[bodies.ChatMessage], model: Model, with_sound: bool) -> Conversation:
    fetch, decoder = Fetcher(mesh.settings), Decoder(mesh.settings)

    async def load_part(part: bodies.ContentPart, param: str) -> Part:
        match part:
            case bodies.TextPart(text=text) | bodies.RefusalPart(refusal=text):
                return Part(text=text)
            case bodies.ImagePart(image_url=image):
                data = await fetch(image.url, param)
                return Part(image=await budget.decode(decoder.image, data, param, image.detail == "low"))
            case bodies.VideoPart(video_url=video):
                data, rate = await fetch(video.url, param), model.sample_rate if with_sound else None
                if fps := model.video_fps:
                    return Part(video=await budget.decode(decoder.timed_video, data, param, fps, rate))
                return Part(video=await budget.decode(decoder.video, data, param))
            case bodies.AudioPart(audio_url=audio):
                data = await fetch(audio.url, param)
            case bodies.InputAudioPart(input_audio=inline):
                data = (
                    await fetch(inline.data, param) if inline.data[:5] == "data:" else from_base64(inline.data, param)
                )
        return Part(audio=await budget.decode(decoder.audio, data, param, model.sample_rate))

    loaded = []
    for i, message in enumerate(messages):
        parts = [await load_part(part, f"messages[{i}].content[{j}]") for j, part in enumerate(message.content)]
        if not any(part.text != "" for part in parts):
            if message.audio:
                parts = [Part(text=await mesh.recall(message.audio.id, f"messages[{i}].audio.id"))]
            elif message.refusal:
                parts = [Part(text=message.refusal)]
        calls = [call.model_dump() for call in message.tool_calls or ()] or None
        role = "system" if message.role == "developer" else message.role
        loaded.append(Message(role, parts, message.name, calls, message.tool_call_id))
    return Conversation(loaded)
