"""Everything that crosses a process boundary: the request, and the chunks that stages exchange."""

from typing import Any, Literal

from msgspec import Struct

from stagemesh.errors import RequestError, cancelled

Task = Literal["chat", "completion", "speech", "transcription", "image", "video", "sound"]
Modality = Literal["text", "audio", "image", "video", "transcript"]

type Tensor = Any
"""A numpy array or a torch tensor. A reader gets the kind that the writer sent, and must not write to it."""

FORMAT = 1
"""Of listings, jobs, logs and saves. It changes when a process of the last version could misread one of them."""

INPUT = "input"
"""The name of the log that holds what the client sent. It feeds the first stages of a graph."""


CHUNK_TYPES: dict[str, type["Chunk"]] = {}


class Chunk(Struct, omit_defaults=True):
    """One item of a stage's output. A subclass may be declared anywhere; its name identifies it on the wire."""

    def __init_subclass__(cls) -> None:
        if CHUNK_TYPES.setdefault(cls.__name__, cls) is not cls:
            raise TypeError(f"another chunk type is already named {cls.__name__}")


class Audio(Chunk):
    samples: Tensor  # float32 [n], or from a model of music and sound, [channels, n]
    rate: int

    @property
    def seconds(self) -> float:
        return int(self.samples.shape[-1]) / self.rate


class Lora(Struct, frozen=True):
    name: str
    scale: float = 1


class Params(Struct, omit_defaults=True, forbid_unknown_fields=True):
    """What a client may ask of a stage. None leaves the choice to the stage."""

    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: dict[int, float] | None = None
    stop: list[str] | None = None
    stop_token_ids: list[int] | None = None
    min_tokens: int | None = None
    ignore_eos: bool | None = None
    logprobs: int | None = None  # how many alternatives to list beside each token's own
    tools: list[dict[str, Any]] | None = None
    tool_choice: str | dict[str, Any] | None = None
    parallel_tool_calls: bool | None = None
    response_format: dict[str, Any] | None = None
    voice: str | None = None
    instructions: str | None = None
    language: str | None = None
    prompt: str | None = None  # text that precedes a recording
    timestamps: bool | None = None
    use_audio_in_video: bool | None = None
    max_new_tokens: int | None = None  # of speech
    subtalker_temperature: float | None = None  # these three are for the later codes of each frame of speech
    subtalker_top_k: int | None = None
    subtalker_top_p: float | None = None
    task_type: str | None = None
    ref_audio: Audio | None = None  # a voice to clone
    ref_text: str | None = None
    speaker_embedding: list[float] | None = None
    x_vector_only_mode: bool | None = None
    non_streaming_mode: bool | None = None
    initial_codec_chunk_frames: int | None = None
    bot_task: str | None = None  # these three are for a model that can think before it draws
    use_system_prompt: str | None = None
    system_prompt: str | None = None
    negative_prompt: str | None = None  # this and the rest are for diffusion
    width: int | None = None
    height: int | None = None
    num_frames: int | None = None
    fps: float | None = None
    seconds: float | None = None  # of video
    audio_start: float | None = None
    audio_length: float | None = None
    num_inference_steps: int | None = None
    quality: Literal["low", "medium", "lossless"] | None = None
    guidance_scale: float | None = None
    guidance_scale_2: float | None = None
    true_cfg_scale: float | None = None
    strength: float | None = None
    flow_shift: float | None = None
    boundary_ratio: float | None = None
    extra_params: dict[str, Any] | None = None
    lora: Lora | None = None
    partial_images: int | None = None
    progress: bool | None = None  # asks for a Progress at every step
    vae_use_tiling: bool | None = None
    container: Literal["mp4", "mkv"] | None = None

    def given(self) -> dict[str, Any]:
        return {key: value for key in self.__struct_fields__ if (value := getattr(self, key)) is not None}


class Step(Struct):
    """One stage's part in one request."""

    inputs: list[str]
    params: Params
    bulk: bool = False  # its log holds audio or images, and lives in the stream for that


class Request(Struct):
    id: str
    fingerprint: str  # names the pipeline and its weights, and so the queues
    task: Task
    steps: dict[str, Step]  # only the stages that this request needs
    seed: int
    deadline: float  # Unix time
    durable: bool = False  # a stored job, whose logs are kept for longer and apart from the others
    gateway: str = ""  # the process whose death cancels it; none for a durable one
    trace: dict[str, str] = {}  # W3C's headers, for the gateway's span

    def readers_of(self, source: str) -> list[str]:
        return [name for name, step in self.steps.items() if source in step.inputs]


class Image(Chunk):
    pixels: Tensor  # uint8 [height, width, 3]
    low_detail: bool = False


class Video(Chunk):
    frames: list[Tensor]  # each uint8 [height, width, 3], evenly spaced
    fps: float | None = None  # this and the sound are only for a model that keeps time
    sound: Audio | None = None


class Part(Struct, omit_defaults=True):
    """A piece of a message. Exactly one field is set."""

    text: str | None = None
    audio: Audio | None = None
    image: Image | None = None
    video: Video | None = None


class Message(Struct, omit_defaults=True):
    role: str
    parts: list[Part]
    name: str | None = None
    tool_calls: list[dict[str, Any]] | None = None
    tool_call_id: str | None = None


class Conversation(Chunk):
    messages: list[Message]


class Brief(Chunk):
    """What an image, a video or a sound is made from."""

    prompt: str
    images: list[Tensor] = []  # each uint8 [height, width, 3]
    video: Video | None = None
    mask: list[Tensor] = []  # uint8 [height, width], white where to redraw: one for each frame, or one for all

    @classmethod
    def of(cls, conversation: Conversation) -> "Brief":
        """From the user's last message."""
        parts = next((message.parts for message in reversed(conversation.messages) if message.role == "user"), [])
        return cls("\n".join(p.text for p in parts if p.text), [p.image.pixels for p in parts if p.image])


class Progress(Chunk):
    share: float  # of the denoising steps, from 0 as the first one starts


class Picture(Chunk):
    """An image that a model made."""

    pixels: Tensor  # uint8 [height, width, 3]
    partial: bool = False  # a guess at the result, from part of the way


class Clip(Chunk):
    """A video that a model made, as a file."""

    data: bytes
    thumbnail: bytes  # the first frame, as WebP
    width: int
    height: int
    frames: int


class Prompt(Chunk):
    """A completion's prompt, which no chat template wraps. Exactly one field is set."""

    text: str | None = None
    ids: list[int] | None = None
    embeds: Tensor = None  # float32 [tokens, hidden]


class Logprob(Struct, array_like=True):
    token: bytes
    logprob: float


class ToolCall(Struct, omit_defaults=True):
    """A piece of a call. The first piece of each index has the id and the name."""

    index: int
    id: str | None = None
    name: str | None = None
    arguments: str = ""


class Text(Chunk):
    """From a language model, one chunk is one token; `text` is empty while a character or stop string is undecided."""

    text: str
    token: int | None = None
    logprobs: list[Logprob] | None = None  # the token's own, then the likeliest
    calls: list[ToolCall] | None = None
    finish: Literal["stop", "length", "tool_calls"] | None = None
    state: Tensor = None  # numpy [hidden]: a thinker's last state at the token before, if its talker needs that


class Prompted(Chunk):
    """What a thinker read, for its talker."""

    ids: list[int]  # with each placeholder repeated as often as its media needs
    positions: Tensor = None  # torch [tokens, 3], where they are not simply 0, 1, 2 and so on
    states: Tensor = None  # torch [n, hidden], at the tokens for which the talker needs them


class Primed(Chunk):
    """The cache that a thinker hands to a stage that draws with the same transformer."""

    segments: list[Tensor]  # each torch [layers, keys and values, heads, tokens, dim]
    memories: list[tuple[list[int], int]]  # the whole and its guidance copies: their segments, and the next position
    marks: list[int]  # tokens that go with an image
    noise: Tensor  # the state of the request's generator
    edits: bool
    size: tuple[int, int] | None  # the width and height that the thinker would choose
    rewritten: str


ASIDES = Prompted, Primed
"""These are for later stages, and a gateway passes over them."""


class Codes(Chunk):
    """Speech as a codec's indices."""

    frames: list[list[int]]
    silent: bool = False  # a recording that the speech continues: it sets the codec's state, and is not played
    voice: str | None = None  # on the first chunk, for a codec that holds the voices


class Speaker(Chunk):
    """A recording to clone, as a model reads it. It comes before the text to speak."""

    frames: list[list[int]]
    text: str | None  # what is said in it
    mel: Tensor = None  # numpy [frames, bands]; this and the vector are for flow matching
    vector: Tensor = None


class Cutoff(Chunk):
    """The most that a piece of speech may last. It may be told in advance, and is told if the speech is stopped."""

    seconds: float
    reached: bool = False


class Segment(Struct):
    start: float
    end: float
    text: str
    tokens: list[int]


class Transcript(Chunk):
    """What was said in one window of a recording."""

    start: float
    language: str | None  # None until speech is heard
    segments: list[Segment]
    logprobs: list[Logprob]
    no_speech_prob: float

    @property
    def text(self) -> str:
        return "".join(segment.text for segment in self.segments)


class Usage(Chunk):
    """Tokens read and written. A log's usage is the sum of these chunks."""

    input_tokens: int
    output_tokens: int


Event = tuple[int, Modality, list[Chunk] | None]
"""A choice, one of its outputs, and the next chunks of that, or None at its end."""


class End(Struct, omit_defaults=True):
    """The last word of a log."""

    outcome: Literal["done", "error", "cancelled"]
    message: str = ""
    param: str | None = None
    status: int = 500
    code: str | None = None

    @classmethod
    def of(cls, error: RequestError) -> "End":
        return cls("error", error.message[:2000], error.param, error.status, error.code)

    def check(self) -> None:
        if self.outcome == "error":
            raise RequestError(self.message, self.param, self.status, self.code)
        if self.outcome == "cancelled":
            raise cancelled()
