"""The interface that both engines have: sequences go in, and tokens come out.

Templates, text, stop strings and resuming are the stages' business, so that they are the same on either engine.
"""

import importlib.util
import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

import msgspec
import torch

from stagemesh import platforms
from stagemesh.errors import RequestError, SetupError
from stagemesh.memory import Claim
from stagemesh.messages import Params, Prompted, Tensor, ToolCall
from stagemesh.nn import placement
from stagemesh.nn.placement import DeviceOptions, DType, Positive, Spread
from stagemesh.observe import profiling
from stagemesh.stage import Context, Job, Options, Stage


class NativeOptions(Options):
    device: str | None = None
    threads: Positive | None = None
    cache_mb: Positive | None = None
    prefill_tokens: Positive | None = None
    prefix_tokens: Annotated[int, msgspec.Meta(ge=0)] = 16384
    graphs: bool | None = None


class EngineOptions(Spread):
    engine: Literal["auto", "native", "vllm"] = "auto"
    dtype: DType = "auto"
    slots: Positive = 64
    trust_remote_code: bool = False
    native: NativeOptions | None = None
    vllm: dict[str, Any] | None = None  # AsyncEngineArgs
    lora: str | None = None
    tool_parser: str | None = None

    @property
    def own_devices(self) -> list[torch.device]:
        width = math.prod((self.vllm or {}).get(f"{kind}_parallel_size", 1) for kind in ("tensor", "pipeline", "data"))
        if self.devices is None and width > 1:  # vLLM may spread them over several machines
            width = min(width, max(1, platforms.current().count()))
        return self.share(width, self.native.device if self.native else None)


@dataclass(eq=False)
class Recording:
    """At most one window of speech. Sequences that share it share its encoding."""

    samples: Tensor
    rate: int
    encoded: Any = None


@dataclass
class Input:
    ids: list[int]  # placeholders where `embeds` is given
    embeds: Tensor = None
    media: dict[str, Any] = field(default_factory=dict)  # in the form that `Engine.takes_raw_media` asks for
    recording: Recording | None = None


class Token(NamedTuple):
    id: int
    logprobs: list[tuple[int, float]] | None  # its own, then the likeliest; from the unmodified logits
    state: Tensor = None  # numpy [hidden], from which it was chosen; for a sequence that `keeps_tokens`


def talker_layer(config: Any) -> int | None:
    """After how many of a thinker's layers its talker takes the states. None is the final, normalised ones."""
    layer: int | None = getattr(config.talker_config, "accept_hidden_layer", None)
    return layer if layer and layer < config.get_text_config().num_hidden_layers else None


class Structure(ABC):
    """Tools and JSON output for one sequence: the grammar that constrains it, and the parser of its text."""

    grammar: Any = None
    keeps_special_tokens = False

    @abstractmethod
    def parse(self, text: str, token: int, last: bool) -> tuple[str, list[ToolCall]]: ...


@dataclass(eq=False)
class Sequence:
    job: Job
    input: Input
    params: Params  # with every default filled in
    max_tokens: int
    end_tokens: frozenset[int]
    on_token: Callable[[Token], None]  # called with `output` already extended
    output: list[int] = field(default_factory=list)  # on a resume, it starts with what was delivered
    structure: Structure | None = None
    follows: dict[int, int] = field(default_factory=dict)  # the token that must come after another; native only
    prompt_tokens: int = 0  # with media expanded; known by the first token
    keeps_tokens: bool = False  # these two ask a thinker for its states
    keeps_prompt: bool = False
    prompted: Prompted | None = None  # with a state for every token; set by the first token, if `keeps_prompt`


class Engine(ABC):
    """A sequence leaves by itself after an end token, at `max_tokens` and when the context is full."""

    context_length: int
    vocab_size: int
    parameters: tuple[str, ...] = ()  # fields of Params that only this engine honours
    takes_raw_media = False  # pictures and unexpanded ids, rather than a processor's tensors

    @abstractmethod
    def submit(self, sequence: Sequence) -> None: ...

    @abstractmethod
    def abort(self, sequence: Sequence) -> None:
        """Does nothing if the sequence has left."""

    def release(self, sequence: Sequence) -> None:
        """Its listener refers back to it, which would keep its media and their encodings until a garbage collection."""
        self.abort(sequence)
        sequence.on_token = lambda _: None

    @abstractmethod
    def step(self) -> bool: ...

    def structure(self, params: Params, template: str) -> Structure | None:
        return None

    @property
    def cache_pages(self) -> int:
        """In use. vLLM keeps its own count."""
        return 0

    def profile(self) -> profiling.Recording:
        return profiling.record()

    def close(self) -> None:  # noqa: B027
        pass

    def finish_reason(self, sequence: Sequence) -> Literal["stop", "length"] | None:
        if sequence.output[-1] in sequence.end_tokens:
            return "stop"
        room = min(sequence.max_tokens, self.context_length - sequence.prompt_tokens)
        return "length" if len(sequence.output) >= room else None

    def check_ids(self, ids: Any, param: str) -> None:
        if (highest := max(ids, default=0)) >= self.vocab_size:
            raise RequestError(f"`{param}` has the token {highest}, but the vocabulary has {self.vocab_size}.", param)


def _engine_name(options: EngineOptions) -> str:
    if options.engine != "auto":
        return options.engine
    return "vllm" if importlib.util.find_spec("vllm") and platforms.current().device != "cpu" else "native"


def check_options(options: EngineOptions, name: str, context: Context, *others: str) -> None:
    for key in (*others, *(("vllm", "lora", "tool_parser") if name == "native" else ("native",))):
        if getattr(options, key) not in (None, {}):
            raise SetupError(f"stage {context.name!r} runs on the {name} engine, which has no option `{key}`")


def _load(path: Path, options: EngineOptions, context: Context) -> Engine:
    name, budget = _engine_name(options), placement.budget(context)
    check_options(options, name, context)
    if name == "native":
        from stagemesh_llm.native.engine import NativeEngine

        return NativeEngine(path, options, context.cores, budget)
    if not importlib.util.find_spec("vllm"):
        raise SetupError("the vllm engine needs its extra: pip install '.[vllm]'")
    from stagemesh_llm.vllm_engine import VllmEngine

    return VllmEngine(path, options, context.wake, budget)


class EngineStage(Stage):
    OPTIONS: ClassVar[type[EngineOptions]]
    WEIGHTS: ClassVar[tuple[str, ...]] = ("",)  # the prefixes of the checkpoint's tensors that it loads

    @classmethod
    def claim(cls, context: Context) -> Claim | None:
        options = context.options(cls.OPTIONS)
        vllm, devices = options.vllm or {}, options.own_devices
        first = DeviceOptions(device=str(devices[0]), dtype=options.dtype, slots=options.slots)
        claim = placement.claim(context, first, context.model_path(), cls.WEIGHTS, True)
        if not claim or _engine_name(options) == "native":
            return claim
        count = vllm.get("tensor_parallel_size", 1) * vllm.get("pipeline_parallel_size", 1)
        weights = claim.weights // count // (2 if vllm.get("quantization") else 1)
        return Claim(
            context.name, [one.index or 0 for one in devices], weights, fraction=vllm.get("gpu_memory_utilization")
        )

    def __init__(self, context: Context, options: EngineOptions) -> None:
        self.path, self.slots = context.model_path(code=options.trust_remote_code), options.slots
        self.engine = self.load_engine(context, options)

    def load_engine(self, context: Context, options: EngineOptions) -> Engine:
        return _load(self.path, options, context)

    @property
    def cache_pages(self) -> int:
        return self.engine.cache_pages

    def step(self) -> bool:
        return self.engine.step()

    def profile(self) -> profiling.Recording:
        return self.engine.profile()

    def close(self) -> None:
        self.engine.close()
