"""What a client may send. A field that is not here is refused by name."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, ConfigDict, Field

from stagemesh_gateway.bodies import Body, Count, Function, Share, Voice

Id = Annotated[str, Field(min_length=1, max_length=64)]
Milliseconds = Annotated[int, Field(ge=0, le=10_000)]
Modalities = Annotated[list[Literal["text", "audio"]], Field(min_length=1, max_length=2)]


class Nullable(BaseModel):
    """Here null turns a thing off, and is not the same as leaving it out."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)


class Format(Body):
    type: Literal["audio/pcm", "audio/pcmu", "audio/pcma"] = "audio/pcm"
    rate: Literal[24000] | None = None

    @property
    def name(self) -> str:
        return self.type.removeprefix("audio/")

    @property
    def hertz(self) -> int:
        return 24000 if self.name == "pcm" else 8000

    @property
    def bytes_a_second(self) -> int:
        return 48000 if self.name == "pcm" else 8000


class Detection(Body):
    type: Literal["server_vad", "semantic_vad"] = "server_vad"
    threshold: Share = 0.5
    prefix_padding_ms: Milliseconds = 300
    silence_duration_ms: Milliseconds = 500
    eagerness: Literal["low", "medium", "high", "auto"] | None = None
    create_response: bool = True
    interrupt_response: bool = True
    idle_timeout_ms: None = None

    def model_post_init(self, _: Any) -> None:
        """No model here judges whether a thought is finished. The session then says what is done instead."""
        if self.type == "semantic_vad":
            self.silence_duration_ms = {"low": 1500, "high": 400}.get(self.eagerness or "", 700)
            self.type, self.eagerness = "server_vad", None


class Transcription(Body):
    model: str | None = None
    language: str | None = Field(default=None, max_length=64)
    prompt: str | None = Field(default=None, max_length=4096)


class Input(Nullable):
    format: Format = Format(rate=24000)
    transcription: Transcription | None = None
    noise_reduction: None = None
    turn_detection: Detection | None = Detection()


class Voiced(Body):
    format: Format = Format(rate=24000)
    voice: Voice | None = None
    speed: float = Field(default=1, ge=0.25, le=1.5)


class Sound(Body):
    input: Input = Input()
    output: Voiced = Voiced()


class Tool(Function):
    type: Literal["function"] = "function"


class Shared(Body):
    """What a session sets, and a response may set anew."""

    output_modalities: Modalities
    instructions: str = Field("", max_length=1 << 20)
    tools: list[Tool] = Field([], max_length=128)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool | None = None
    max_output_tokens: Count | Literal["inf"] = "inf"
    audio: Sound = Sound()


class Config(Shared):
    type: Literal["realtime", "transcription"] = "realtime"
    model: str
    truncation: Literal["auto", "disabled"] = "auto"
    include: list[None] = Field([], max_length=0)
    tracing: None = None
    prompt: None = None


class Content(Body):
    type: Literal["input_text", "input_audio", "input_image", "output_text", "output_audio"]
    text: str | None = None
    audio: str | None = None
    transcript: str | None = None
    image_url: str | None = None
    detail: Literal["auto", "low", "high"] | None = None


class NewItem(Body):
    type: Literal["message", "function_call", "function_call_output", "item_reference"]
    id: Id | None = None
    object: Literal["realtime.item"] = "realtime.item"
    status: Literal["completed", "incomplete", "in_progress"] = "completed"
    role: Literal["system", "user", "assistant"] | None = None
    content: list[Content] | None = Field(default=None, max_length=32)
    call_id: Id | None = None
    name: str | None = Field(default=None, max_length=64)
    arguments: str | None = None
    output: str | None = None


class ResponseConfig(Shared):
    conversation: Literal["auto", "none"] = "auto"
    input: list[NewItem] | None = Field(default=None, max_length=1000)
    metadata: dict[Id, Annotated[str, Field(max_length=512)]] | None = Field(default=None, max_length=16)


class Event(Body):
    type: str
    event_id: str | None = Field(default=None, max_length=512)


class Update(Event):
    session: dict[str, Any]


class Append(Event):
    audio: str


class Create(Event):
    item: NewItem
    previous_item_id: Id | None = None


class AboutItem(Event):
    item_id: Id


class Truncate(AboutItem):
    content_index: Literal[0] = 0
    audio_end_ms: int = Field(ge=0)


class Respond(Event):
    response: dict[str, Any] = {}


class Cancel(Event):
    response_id: Id | None = None
