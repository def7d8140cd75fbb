"""The interface that both engines have: sequences go in, and tokens come out.

Templates, text, stop strings and resuming are the stages' business, so that they are the same on either engine.
"""

import importlib.util
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import torch

from stagemesh.errors import RequestError, SetupError
from stagemesh.messages import Params, Tensor, ToolCall
from stagemesh.stage import Context, Job, Options, Stage

Positive = Annotated[int, msgspec.Meta(ge=1)]


class NativeOptions(Options):
    device: str | None = None
    threads: Positive | None = None
    cache_mb: Positive = 2048
    prefill_tokens: Positive | None = None


class EngineOptions(Options):
    engine: Literal["auto", "native", "vllm"] = "auto"
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    slots: Positive = 64
    native: NativeOptions | None = None
    vllm: dict[str, Any] | None = None  # AsyncEngineArgs
    lora: str | None = None
    tool_parser: str | None = None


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
    prompt_tokens: int = 0  # with media expanded; known by the first token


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

    @abstractmethod
    def step(self) -> bool: ...

    def structure(self, params: Params, template: str) -> Structure | None:
        return None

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


def _load(path: Path, options: EngineOptions, context: Context) -> Engine:
    installed = importlib.util.find_spec("vllm") is not None
    name = options.engine
    if name == "auto":
        name = "vllm" if installed and torch.accelerator.is_available() else "native"
    for key in ("vllm", "lora", "tool_parser") if name == "native" else ("native",):
        if getattr(options, key) is not None:
            raise SetupError(f"stage {context.name!r} runs on the {name} engine, which has no option `{key}`")
    if name == "native":
        from stagemesh_llm.native.engine import NativeEngine

        return NativeEngine(path, options, context.cores)
    if not installed:
        raise SetupError("the vllm engine needs its extra: pip install '.[vllm]'")
    from stagemesh_llm.vllm_engine import VllmEngine

    return VllmEngine(path, options, context.wake)


class EngineStage(Stage):
    def __init__(self, context: Context, options: EngineOptions) -> None:
        self.path, self.slots = context.model_path(), options.slots
        self.engine = _load(self.path, options, context)

    def step(self) -> bool:
        return self.engine.step()

    def close(self) -> None:
        self.engine.close()
