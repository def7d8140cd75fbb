"""Request bodies as OpenAI's API defines them. A field that is not here is refused by name."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, AliasChoices, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from stagemesh.errors import RequestError
from stagemesh.messages import Params
from stagemesh_gateway.parsing import from_form

MAX_CHOICES = 128

Voice = Annotated[str, BeforeValidator(lambda voice: voice.get("id") if isinstance(voice, dict) else voice)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
Temperature = Annotated[float, Field(ge=0, le=2)]
Share = Annotated[float, Field(ge=0, le=1)]
TopK = Annotated[int, Field(ge=-1, lt=2**31)]
Embedding = Annotated[list[Annotated[float, Field(ge=-1e4, le=1e4)]], Field(min_length=1, max_length=8192)]
Words = Annotated[str, Field(max_length=4096)]
# It is often read from a file, with that file's byte order mark and line ends.
Transcript = Annotated[Words, AfterValidator(lambda text: " ".join(text.removeprefix("\ufeff").split()))]
Seed = Annotated[int, Field(ge=-(2**63), lt=2**64)]
TokenId = Annotated[int, Field(ge=0, lt=2**31)]
Biases = Annotated[dict[TokenId, Annotated[float, Field(ge=-100, le=100)]], Field(max_length=1024)]
Count = Annotated[int, Field(ge=1, lt=2**31)]
Scale = Annotated[float, Field(ge=0, le=50)]
Stop = Annotated[str, Field(min_length=1, max_length=1024)]


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


def _only(value: Any) -> Any:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _unfold(data: Any, holder: str, names: dict[str, str] | None = None) -> Any:
    """Moves the fields of an object that vLLM-Omni's clients send, each under any new name, to the top level."""
    if not isinstance(data, dict) or not isinstance(inner := _only(data.get(holder)), dict):
        return data
    moved = {(names or {}).get(key, key): value for key, value in inner.items() if value is not None}
    for key in moved:
        if data.get(key) is not None:
            raise RequestError(f"`{key}` is given both in `{holder}` and outside it.", key)
    return {key: value for key, value in data.items() if key != holder and value is not None} | moved


Stops = Annotated[list[Stop], BeforeValidator(_listed), Field(max_length=16)]


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _null_is_absent(cls, data: Any) -> Any:
        return {key: value for key, value in data.items() if value is not None} if isinstance(data, dict) else data

    def params(self) -> dict[str, Any]:
        """The fields that the client set and that stages take under the same name."""
        return self.model_dump(
            include=self.model_fields_set & set(Params.__struct_fields__), exclude_none=True, by_alias=True
        )


class StreamOptions(Body):
    include_usage: bool = False
    include_obfuscation: Literal[False] = False


class Sampling(Body):
    temperature: Temperature | None = None
    top_p: Share | None = None
    top_k: TopK | None = None  # this and the next are not OpenAI's, but vLLM's clients send them
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)


class SpeechSampling(Sampling):
    max_new_tokens: int | None = Field(None, ge=2, lt=2**31)
    subtalker_temperature: Temperature | None = None
    subtalker_top_p: Share | None = None
    subtalker_top_k: TopK | None = None


class Ending(Body):
    """These are vLLM's."""

    min_tokens: int | None = Field(None, ge=0, lt=2**31)
    stop_token_ids: list[TokenId] | None = Field(None, max_length=1024)
    ignore_eos: bool | None = None


class StageSampling(SpeechSampling, Ending):
    stop: Stops | None = None
    max_tokens: Count | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    logit_bias: Biases | None = None
    num_inference_steps: Count | None = None
    guidance_scale: Scale | None = None


class Staged(Body):
    stage_params: dict[str, StageSampling] = Field({}, max_length=64)

    def by_stage(self) -> dict[str, dict[str, Any]]:
        return {stage: own.params() for stage, own in self.stage_params.items()}


class Generation(Sampling, Ending, Staged):
    model: str | None = None
    n: int = Field(1, ge=1, le=MAX_CHOICES)
    seed: Seed | None = None
    stream: bool = False
    stream_options: StreamOptions = Field(default_factory=StreamOptions)
    max_tokens: Count | None = None
    frequency_penalty: Penalty | None = None
    presence_penalty: Penalty | None = None
    logit_bias: Biases | None = None
    stop: Stops | None = None
    user: str | None = None  # a label, like `metadata`: it asks nothing of the reply


class TextPart(Body):
    type: Literal["text"]
    text: str


class RefusalPart(Body):
    type: Literal["refusal"]
    refusal: str


class Url(Body):
    url: str


class ImageUrl(Url):
    detail: Literal["auto", "low", "high", "original"] = "auto"


class ImagePart(Body):
    type: Literal["image_url"]
    image_url: ImageUrl


class InputAudio(Body):
    data: str
    format: str | None = None  # the decoder goes by the content


class InputAudioPart(Body):
    type: Literal["input_audio"]
    input_audio: InputAudio


class AudioPart(Body):
    type: Literal["audio_url"]
    audio_url: Url


class VideoPart(Body):
    type: Literal["video_url"]
    video_url: Url


ContentPart = TextPart | RefusalPart | ImagePart | InputAudioPart | AudioPart | VideoPart


def _parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class EarlierAudio(BaseModel):  # clients often send the whole object back, and only its id counts
    id: str


class CalledFunction(BaseModel):
    name: str
    arguments: str


class EarlierCall(BaseModel):
    id: str
    type: Literal["function"] = "function"
    function: CalledFunction


class ChatMessage(Body):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[list[Annotated[ContentPart, Field(discriminator="type")]], BeforeValidator(_parts)] = []
    name: str | None = None
    audio: EarlierAudio | None = None
    refusal: str | None = None
    tool_calls: list[EarlierCall] | None = None
    tool_call_id: str | None = None
    annotations: list[Any] | None = None  # these two come with a reply that the SDK sends back
    parsed: Any = None

    @model_validator(mode="after")
    def _has_content(self) -> Self:
        if not self.content and self.role != "assistant":
            raise ValueError(f"a {self.role} message needs `content`")
        if self.audio and self.role != "assistant":
            raise ValueError("only an assistant message has `audio`")
        return self


class AudioOptions(Body):
    voice: Voice | None = None
    format: Literal["wav", "aac", "mp3", "flac", "opus", "pcm16", "pcm"] = "wav"


class Function(Body):
    name: str = Field(pattern=r"^[\w.-]{1,64}$")
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Body):
    type: Literal["function"]
    function: Function


class JsonSchema(Body):
    name: str
    description: str | None = None
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    @model_validator(mode="after")
    def _has_schema(self) -> Self:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise ValueError("`json_schema` goes with the type json_schema, and with no other")
        return self


class Voiced(Body):
    voice: Voice | None = Field(None, validation_alias=AliasChoices("voice", "speaker"))
    instructions: Words | None = None
    language: str | None = Field(None, max_length=64)
    ref_audio: Annotated[str, BeforeValidator(_only)] | None = None
    ref_text: Transcript | None = None

    def params(self) -> dict[str, Any]:
        own = Voiced.model_fields
        return {k: v for k, v in super().params().items() if k != "voice" and not (k in own and v == "")}


class ChatBody(Voiced, Generation):
    messages: list[ChatMessage] = Field(min_length=1)
    modalities: list[Literal["text", "audio", "image"]] | None = Field(None, min_length=1)
    audio: AudioOptions | None = None
    max_completion_tokens: Count | None = None
    logprobs: bool = False
    top_logprobs: int = Field(0, ge=0, le=20)
    tools: list[Tool] = Field([], max_length=128)
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    store: Literal[False] = False
    service_tier: Literal["auto", "default"] = "auto"
    metadata: dict[str, str] | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    use_audio_in_video: bool | None = None
    sampling_params_list: list[dict[str, Any]] = Field([], max_length=64)

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, data: Any) -> Any:
        """vLLM-Omni's examples for curl put fields in an object that is really named `extra_body`."""
        return _unfold(_unfold(data, "extra_body"), "mm_processor_kwargs")

    def params(self) -> dict[str, Any]:
        params = super().params()
        if (limit := self.max_completion_tokens) and params.setdefault("max_tokens", limit) != limit:
            raise RequestError("`max_tokens` and `max_completion_tokens` differ.", "max_tokens")
        if params.pop("logprobs", False):
            params["logprobs"] = self.top_logprobs
        elif self.top_logprobs:
            raise RequestError("`top_logprobs` needs `logprobs: true`.", "top_logprobs")
        names = [tool.function.name for tool in self.tools]
        if isinstance(self.tool_choice, Tool) and self.tool_choice.function.name not in names:
            raise RequestError("`tool_choice` names a function that is not in `tools`.", "tool_choice")
        if self.tool_choice == "required" and not names:
            raise RequestError("`tool_choice` needs `tools`.", "tool_choice")
        # Values that ask for nothing must not be refused by an engine that lacks the feature.
        idle = ["tools", "tool_choice", "parallel_tool_calls"] if not names or self.tool_choice == "none" else []
        idle += ["response_format"] if self.response_format.type == "text" else []
        return {key: value for key, value in params.items() if key not in idle}


def _prompts(prompt: Any) -> Any:
    return [prompt] if isinstance(prompt, list) and prompt and isinstance(prompt[0], int) else _listed(prompt)


class CompletionBody(Generation):
    prompt: Annotated[list[str | list[TokenId]], BeforeValidator(_prompts)] = []
    prompt_embeds: Annotated[list[str], BeforeValidator(_listed)] = []
    logprobs: int | None = Field(None, ge=0, le=20)
    echo: bool = False
    best_of: int | None = None

    def params(self) -> dict[str, Any]:
        return {"max_tokens": 16} | {key: value for key, value in super().params().items() if key != "prompt"}


class SpeechBody(Voiced, SpeechSampling, Staged):
    model: str | None = None
    input: Words
    response_format: Literal["mp3", "opus", "aac", "flac", "wav", "pcm"] | None = None
    speed: float = Field(1, ge=0.25, le=4)
    sample_rate: int | None = Field(None, ge=8000, le=48000)
    stream: bool = False
    stream_format: Literal["sse", "audio"] | None = None
    seed: Seed | None = None
    task_type: Literal["CustomVoice", "VoiceDesign", "Base"] | None = None
    speaker_embedding: Embedding | None = None
    x_vector_only_mode: bool | None = None
    non_streaming_mode: bool | None = None
    initial_codec_chunk_frames: int | None = Field(None, ge=0, le=32)
    word_timestamps: Literal[False] = False

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, data: Any) -> Any:
        return _unfold(_unfold(data, "extra_params"), "references", {"audio_path": "ref_audio", "text": "ref_text"})

    def params(self) -> dict[str, Any]:
        return {key: value for key, value in super().params().items() if key != "response_format"}


class VoiceQuery(BaseModel):
    model: str | None = None


class VoiceBody(Body):
    model_config = ConfigDict(str_strip_whitespace=True)

    name: str = Field(pattern=r"^\w[\w .'-]{0,63}$")
    consent: str = Field(min_length=1, max_length=1024)
    ref_text: Transcript | None = None
    speaker_description: Words | None = None
    speaker_embedding: Annotated[Embedding, BeforeValidator(from_form)] | None = None


class TranscriptionBody(Body):
    model: str | None = None
    language: str | None = Field(None, max_length=64)
    prompt: str | None = None
    temperature: float | None = Field(None, ge=0, le=1)
    response_format: Literal["json", "text", "srt", "vtt", "verbose_json"] = "json"
    timestamp_granularities: Annotated[list[Literal["segment"]], BeforeValidator(_listed)] = []
    include: Annotated[list[Literal["logprobs"]], BeforeValidator(_listed)] = []
    chunking_strategy: Literal["auto"] = "auto"
    stream: bool = False
    seed: Seed | None = None
