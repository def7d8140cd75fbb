"""token2text: all of Dynin-Omni's language model. It writes text, or the codes of a picture or of speech."""

from itertools import takewhile
from typing import Any, Literal

import torch
from msgspec.structs import replace
from transformers import PreTrainedTokenizerFast

from stagemesh import clauses
from stagemesh.checkpoint import read_json
from stagemesh.errors import RequestError, SetupError
from stagemesh.messages import Chunk, Codes, Conversation, Cutoff, Message, Params, Part, Text, Usage
from stagemesh.nn import placement
from stagemesh.nn.dynin import BITS, UNITS
from stagemesh.nn.linear import linear
from stagemesh.nn.placement import Placement, Positive
from stagemesh.nn.weights import Weights
from stagemesh.stage import Context, Example, Job
from stagemesh_llm.chat import ChatOptions, ChatStage, brief_of
from stagemesh_llm.dynin import unmasking
from stagemesh_llm.dynin.engine import Program, Unmasker
from stagemesh_llm.dynin.prompts import EOA, EOI, PACES, PLAIN, SIDE, Prompts
from stagemesh_llm.dynin.unmasking import PAD, Head, Sheet
from stagemesh_llm.engine import Engine, Input, NativeOptions, Sequence, Token, check_options
from stagemesh_llm.text import StopStrings

DRAWS, SPEAKS = "token2image", "token2audio"
FOR_TEXT = "max_tokens", "stop", "stop_token_ids", "ignore_eos"
PARAMETERS = *FOR_TEXT, "temperature", "num_inference_steps", "guidance_scale", "max_new_tokens"
MOST_UNITS, UNIT_RATE, MOST_STEPS = 383, 25, 1024


class DyninOptions(ChatOptions):
    engine: Literal["native"] = "native"
    slots: Positive = 16


def _given[T](value: T | None, usual: T) -> T:
    return usual if value is None else value


class Token2Text(ChatStage):
    OPTIONS = DyninOptions
    SUGGESTED = ()  # the makers' scripts have their own values, by task
    saves = True

    def __init__(self, context: Context) -> None:
        self._speaking: set[Job] = set()
        super().__init__(context)
        self._end_tokens = frozenset([self._prompts.end, self._prompts.end_of_turn])

    def honoured(self) -> tuple[str, ...]:
        return PARAMETERS

    def load_engine(self, context: Context, options: Any) -> Engine:
        check_options(options, "native", context, "chat_template", "template_variables")
        if (native := options.native or NativeOptions()) != NativeOptions(native.device, native.threads):
            raise SetupError(f"stage {context.name!r} has no cache, so of `native` it takes `device` and `threads`")
        placement.budget(context)
        place = Placement.choose(options.own_devices[0], options.dtype, torch.bfloat16)
        weights, share = Weights.open(self.path, place.device), placement.thread_sharer(context.cores, native.threads)
        engine = self._engine = Unmasker(weights, read_json(self.path / "config.json"), place, share)
        prompts = self._prompts = Prompts(PreTrainedTokenizerFast.from_pretrained(self.path), engine, context, place)
        head, engine.write = weights["model.transformer.ff_out.weight"], self._write
        units = [*range(prompts.first_unit, prompts.first_unit + UNITS), EOA, prompts.end]
        columns = range(len(head)), range(prompts.first_code, prompts.first_code + 2**BITS), units
        self._words, self._codes, self._units = (
            Head(linear(head[ids], None, place), ids) for ids in map(torch.tensor, columns)
        )
        weights.finish()
        return engine

    def load_reader(self, options: ChatOptions) -> Prompts:
        return self._prompts

    def example(self) -> Example:
        return Example("chat", [Conversation([Message("user", [Part(text="Hello")])])], Params(max_tokens=2))

    def drop(self, job: Job) -> None:
        super().drop(job)
        self._engine.stop(job)
        self._speaking.discard(job)

    @torch.inference_mode()
    def _begin(self, job: Job, inputs: list[list[Chunk]]) -> None:
        draws, speaks, params = DRAWS in job.readers, SPEAKS in job.readers, self._params(job)
        idle = [*FOR_TEXT] * (draws or job.task == "speech") + ["max_new_tokens"] * (not speaks)
        if unused := job.params.given().keys() & {*idle, *["guidance_scale"] * (not (draws or speaks))}:
            raise RequestError(f"`{min(unused)}` has no effect on what this request asks for.", min(unused))
        if draws and speaks:
            raise RequestError("This model draws or speaks, but not both at once.", "modalities")
        for key, most in ("num_inference_steps", MOST_STEPS), ("max_new_tokens", MOST_UNITS):
            if not 1 <= params.given().get(key, 1) <= most:
                raise RequestError(f"`{key}` must be from 1 to {most}.", key)
        if draws:
            asked = brief_of(messages := self._messages(job, inputs), inputs)
            if any(part.audio or part.video for part in messages[-1].parts):
                raise RequestError("This model draws from text and an image, not from audio or video.", "messages")
            self._engine.run(job, self._draw(job, asked.prompt, asked.images, params))
        elif job.task == "speech":
            text = "".join(one.text for source in inputs for one in source if isinstance(one, Text))
            self._engine.run(job, self._speak(job, text, params))
        else:
            super()._begin(job, inputs)

    def _input(self, job: Job, inputs: list[list[Chunk]], params: Params) -> Input:
        ids = self._prompts.chat(self._messages(job, inputs))
        params.max_tokens = params.max_tokens or PACES.get(ids[0], PLAIN).tokens
        return Input(ids)

    def _submit(self, sequence: Sequence) -> None:
        if sequence.job not in self._speaking:  # on a resume, the text may be complete
            super()._submit(sequence)

    def _finish(self, sequence: Sequence) -> None:
        if SPEAKS not in (job := sequence.job).readers:
            return job.finish()
        said = self._prompts.tokenizer.decode(
            [*filter(lambda one: one not in sequence.end_tokens, sequence.output)], True
        )
        text = clauses.without_markdown(StopStrings(sequence.params.stop or ()).push(said, True)[0])
        self._speaking.add(job)
        return self._engine.run(
            job, self._speak(job, text, replace(sequence.params, temperature=None, num_inference_steps=None))
        )

    def _write(self, sequence: Sequence) -> Program[None]:
        job, ids, params, length = sequence.job, sequence.input.ids, sequence.params, sequence.max_tokens
        pace, sequence.prompt_tokens = PACES.get(ids[0], PLAIN), len(ids)
        sheet = Sheet(job, 0, self._words, ids, length, [], _given(params.temperature, pace.temperature))

        def settled(tokens: list[int]) -> bool:
            for token in tokens[len(sequence.output) :]:
                sequence.output.append(token)
                sequence.on_token(Token(token, None))
                if job.ended or job in self._speaking:
                    return True
            return False

        steps = params.num_inference_steps or -(-length // pace.per_step)
        return unmasking.in_blocks(sheet, pace.block, steps, settled, [*sequence.output], None)

    def _draw(self, job: Job, prompt: str, images: list[Any], params: Params) -> Program[None]:
        own, empty = self._prompts.drawing(prompt, images)
        side, steps = (SIDE, 64) if images else (512, 20)
        sheet = Sheet(job, 0, self._codes, own, (side // 16) ** 2, [EOI], _given(params.temperature, 1))
        # The makers' copy with no guidance keeps its first `side` + 1 tokens as they began, masks and all.
        guidance = _given(params.guidance_scale, 3.5)
        yield from unmasking.by_cosine(sheet, params.num_inference_steps or steps, guidance, empty, side + 1)
        job.emit(Text("", finish="stop"))
        job.emit(Codes(sheet.chosen.view(side // 16, -1).tolist()))
        job.emit(Usage(len(own) - own.count(PAD), sheet.length))

    def _speak(self, job: Job, text: str, params: Params) -> Program[None]:
        """A sheet holds about 15 seconds, so a long text is spoken in pieces."""
        delivered, length = [one for one in job.history if isinstance(one, Codes)], params.max_new_tokens or MOST_UNITS
        width = max(1.5, len(text) / max(1, len(self._prompts.encode(text))))  # characters to a token
        limits = int(24 * width), int(36 * width)
        pieces = clauses.joined(text, lambda piece: len(self._prompts.encode(piece)), limits, 40, 0, 0)
        for number, piece in enumerate(filter(None, pieces)):
            ids = self._prompts.speaking(piece)
            if number < len(delivered):
                units = [unit for (unit,) in delivered[number].frames]
            else:
                sheet = Sheet(job, number + 1, self._units, ids, length, [], _given(params.temperature, 1))
                steps, guidance = params.num_inference_steps or length, _given(params.guidance_scale, 2.5)
                yield from unmasking.in_blocks(
                    sheet, 128, steps, lambda some: max(some, default=0) >= UNITS, [], guidance
                )
                units = [*takewhile(UNITS.__gt__, sheet.chosen.tolist())]
            job.emit(Codes([[unit] for unit in units]))
            if len(units) == length:
                job.emit(Cutoff(length / UNIT_RATE, reached=True))
            if job.task == "speech":
                job.emit(Usage(len(self._prompts.encode(piece)), len(units)))
