"""The thinker of a unified model. It answers in text, or thinks about a drawing and hands its cache to `denoise`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any, ClassVar, Literal

import numpy as np
import PIL.Image
import torch

from stagemesh.errors import RequestError
from stagemesh.graph import Description
from stagemesh.memory import Budget, Claim
from stagemesh.messages import Chunk, Conversation, Image, Message, Params, Part, Primed, Text, ToolCall, Usage
from stagemesh.nn import placement
from stagemesh.nn.placement import Placement, Positive
from stagemesh.nn.unified.trunk import Memory
from stagemesh.stage import Context, Example, Job
from stagemesh_llm.chat import SAMPLING, ChatOptions, ChatStage, brief_of
from stagemesh_llm.engine import Engine, Input, NativeOptions, Sequence, Structure, check_options
from stagemesh_llm.native.attention import cache_size
from stagemesh_llm.native.engine import NativeEngine
from stagemesh_llm.prompts import Reader
from stagemesh_llm.unified.bagel import BagelThinker
from stagemesh_llm.unified.hunyuan import HunyuanThinker
from stagemesh_llm.unified.model import Drawing, Piece, Unified

DENOISE = "denoise"
FOR_DRAWING = "bot_task", "use_system_prompt", "system_prompt"


class UnifiedOptions(ChatOptions):
    engine: Literal["native"] = "native"
    slots: Positive = 16
    pipeline_parallel: Positive = 1

    @property
    def own_devices(self) -> list[torch.device]:
        return self.share(self.pipeline_parallel, self.native.device if self.native else None)


class _Verbatim(Structure):
    keeps_special_tokens = True  # they part the reasoning from the new prompt

    def parse(self, text: str, token: int, last: bool) -> tuple[str, list[ToolCall]]:
        return text, []


class _Reader(Reader):
    def describe(self) -> Description:
        return Description(("chat", "image"), ("image",), parameters=FOR_DRAWING)


@dataclass
class _Sketch:
    drawing: Drawing
    remember: Callable[[], Memory]
    noise: torch.Generator  # the images' latents are drawn from it first, and then the picture's


class UnifiedStage(ChatStage):
    OPTIONS = UnifiedOptions
    MODEL: ClassVar[type[Unified[Any]]]

    def __init__(self, context: Context) -> None:
        self._sketches: dict[Job, _Sketch] = {}
        super().__init__(context)
        self._end_tokens = frozenset([self._model.end])

    @classmethod
    def claim(cls, context: Context) -> Claim | None:
        options = context.options(UnifiedOptions)
        path = context.model_path() / cls.MODEL.TRUNK.FILE
        return placement.claim_spread(context, options.own_devices, path, options.dtype, caches=True)

    def load_engine(self, context: Context, options: Any) -> Engine:
        check_options(options, "native", context, "chat_template", "template_variables")

        def load(path: Path, _: Any, native: NativeOptions, budget: Budget | None) -> tuple[Unified[Any], int]:
            places = Placement.spread(options.own_devices, options.dtype, torch.bfloat16)
            megabytes = native.cache_mb or (None if budget else 8192)  # one image may be 9,000 tokens
            size = partial(cache_size, place=places[0], slots=8 * options.slots, megabytes=megabytes, budget=budget)
            self._model = self.MODEL(path, size, places)
            return self._model, len(self._model.trunk.table)

        return NativeEngine(self.path, options, context.cores, placement.budget(context), load)

    def load_reader(self, options: ChatOptions) -> Reader:
        return _Reader(self._model.tokenizer, self.engine)

    def example(self) -> Example:
        parts = [Part(image=Image(np.zeros((64, 64, 3), np.uint8))), Part(text="Hello")]
        return Example("chat", [Conversation([Message("user", parts)])], Params(max_tokens=2))

    def drop(self, job: Job) -> None:
        super().drop(job)
        self._sketches.pop(job, None)

    def _params(self, job: Job) -> Params:
        given = super()._params(job).given()
        usual = self._model.SAMPLING if not given.keys() & {"top_p", "top_k"} else {}
        thought: dict[str, Any] = {"max_tokens": self._model.thinking.most_tokens} if DENOISE in job.readers else {}
        return Params(**usual | thought | given)

    def _drawing(self, job: Job, inputs: list[list[Chunk]], params: Params) -> Drawing:
        messages, thinking = self._messages(job, inputs), self._model.thinking
        brief = brief_of(messages, inputs)
        task = {"none": "image", None: thinking.tasks[0]}.get(params.bot_task, params.bot_task)
        if task not in thinking.tasks:
            raise RequestError(f"For this model, `bot_task` is one of: {', '.join(thinking.tasks)}.", "bot_task")
        if task == "image" and (idle := job.params.given().keys() & set(SAMPLING)):
            raise RequestError(f"`{min(idle)}` has no effect unless `bot_task` makes the model think.", min(idle))
        system = params.system_prompt
        if messages[0].role == "system" and system is None:
            system = "\n".join(part.text or "" for part in messages[0].parts)
        if (params.use_system_prompt or "custom") != "custom" and system is not None:
            raise RequestError("A system prompt of your own needs `use_system_prompt: custom`.", "use_system_prompt")
        if system is None and params.use_system_prompt not in ("None", "custom"):
            system = thinking.system(task)
        self._reader.check_size(len(brief.prompt) + len(system or ""), "prompt")
        return Drawing(system, [*map(PIL.Image.fromarray, brief.images)], brief.prompt, task)

    def _input(self, job: Job, inputs: list[list[Chunk]], params: Params) -> Input:
        model, noise, draws = self._model, torch.Generator().manual_seed(job.seed), DENOISE in job.readers
        if draws:
            head, tail = model.opening(drawing := self._drawing(job, inputs, params))
        else:
            head, tail = self._conversation(job, inputs)
        ids = [one for piece in head for one in (piece if isinstance(piece, list) else [0] * model.count(piece, draws))]
        remember: Callable[[], Memory] = lambda: model.remember(head, noise.manual_seed(job.seed), draws)  # noqa: E731
        if draws:
            self._sketches[job] = _Sketch(drawing, remember := cache(remember), noise)
        return Input(ids + tail, media={"remember": remember} if ids else {})

    def _conversation(self, job: Job, inputs: list[list[Chunk]]) -> tuple[list[Piece], list[int]]:
        if idle := job.params.given().keys() & set(FOR_DRAWING):
            raise RequestError(f'`{min(idle)}` is for drawing, which needs `modalities: ["image"]`.', min(idle))
        messages = self._messages(job, inputs)
        self._reader.check_messages(messages)
        pieces = self._model.chat(messages)
        edge = max((i + 1 for i, piece in enumerate(pieces) if not isinstance(piece, list)), default=0)
        return pieces[:edge], [one for piece in pieces[edge:] if isinstance(piece, list) for one in piece]

    def _start(self, sequence: Sequence, history: list[Chunk | None]) -> None:
        job = sequence.job
        if not (sketch := self._sketches.get(job)):
            return super()._start(sequence, history)
        if sketch.drawing.task == "image":
            job.emit(Usage(len(sequence.input.ids), 0))
            job.emit(Text("", finish="stop"))
            return self._finish(sequence)
        end, sequence.follows = self._model.endings(sketch.drawing.task)
        sequence.structure = _Verbatim()
        sequence.end_tokens = sequence.end_tokens - self._end_tokens | (
            {end} if not sequence.params.ignore_eos else set()
        )
        return super()._start(sequence, history)

    @torch.inference_mode()
    def _finish(self, sequence: Sequence) -> None:
        job = sequence.job
        if (sketch := self._sketches.get(job)) and isinstance(job.history[-1:] and job.history[-1], Primed):
            job.skip(1)
        elif sketch:
            primer = self._model.prime(sketch.drawing, sketch.remember(), sequence.output)
            segments = {id(segment): segment for memory in primer.memories for segment in memory.segments}
            memories = [([[*segments].index(id(one)) for one in own], position) for own, position in primer.memories]
            edits, state = bool(sketch.drawing.images), sketch.noise.get_state()
            job.emit(Primed([*segments.values()], memories, primer.marks, state, edits, primer.size, primer.rewritten))
        job.finish()


class BagelStage(UnifiedStage):
    MODEL = BagelThinker
    SUGGESTED = ()  # the makers' code never reads them


class HunyuanStage(UnifiedStage):
    MODEL = HunyuanThinker
