"""The stage for text and vision models."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

import msgspec
import numpy as np
from transformers import GenerationConfig

from stagemesh.errors import RequestError, SetupError
from stagemesh.messages import Brief, Chunk, Conversation, Image, Message, Params, Part, Prompt, Text, Usage
from stagemesh.stage import Context, Example, Job
from stagemesh_llm.engine import Engine, EngineOptions, EngineStage, Input, Sequence, Token
from stagemesh_llm.prompts import Prompter, Reader, too_long
from stagemesh_llm.text import Detokenizer, StopStrings, Vocabulary

SAMPLING = (
    "max_tokens", "temperature", "top_p", "top_k", "frequency_penalty", "presence_penalty", "repetition_penalty",
    "logit_bias", "stop", "stop_token_ids", "min_tokens", "ignore_eos", "logprobs",
)  # fmt: skip


class ChatOptions(EngineOptions):
    defaults: Params = msgspec.field(default_factory=Params)
    system: str | None = None
    chat_template: str | None = None  # the path of a Jinja file
    template_variables: dict[str, Any] = msgspec.field(default_factory=dict)


class Reply:
    """One answer's way from tokens to chunks. A resume passes the delivered tokens through it again, which restores
    the half-decoded characters, the held-back text and the tool parser."""

    def __init__(
        self, sequence: Sequence, engine: Engine, vocabulary: Vocabulary, finish: Callable[[Sequence], None]
    ) -> None:
        self._sequence, self._engine, self._vocabulary, self._finish = sequence, engine, vocabulary, finish
        keep_special = bool(sequence.structure and sequence.structure.keeps_special_tokens)
        self._detokenizer = Detokenizer(vocabulary, sequence.input.ids, keep_special)
        self._stops = StopStrings(sequence.params.stop or ())
        self._called = False

    def push(self, token: Token) -> None:
        sequence, job = self._sequence, self._sequence.job
        if len(sequence.output) == 1:
            job.emit(Usage(sequence.prompt_tokens, 0))
        finish = self._engine.finish_reason(sequence)
        ended = finish == "stop"
        text, stopped = "" if ended else self._detokenizer.push(token.id), False
        if len(sequence.output) > (sequence.params.min_tokens or 0):
            text, stopped = self._stops.push(text, last=finish is not None)
        chunk = Text(text, token.id, finish="stop" if stopped else finish, state=token.state)
        if token.logprobs and not ended:
            chunk.logprobs = self._vocabulary.logprobs(token.logprobs)
        if sequence.structure:
            chunk.text, calls = sequence.structure.parse(text, token.id, chunk.finish is not None)
            chunk.calls, self._called = calls or None, self._called or bool(calls)
            if self._called and chunk.finish == "stop":
                chunk.finish = "tool_calls"
        job.emit(chunk)
        if chunk.finish:
            job.emit(Usage(0, len(sequence.output)))
            self._finish(sequence)

    def replay(self, history: list[Chunk | None]) -> None:
        for chunk in history:
            if isinstance(chunk, Usage):
                self._sequence.prompt_tokens += chunk.input_tokens
            elif isinstance(chunk, Text) and chunk.token is not None:
                self._sequence.output.append(chunk.token)
                self.push(Token(chunk.token, None))


@dataclass
class _Work:
    inputs: dict[str, list[Chunk]]
    open_inputs: int
    sequence: Sequence | None = None


class ChatStage(EngineStage):
    OPTIONS: ClassVar[type[ChatOptions]] = ChatOptions
    PROMPTER = Prompter
    SUGGESTED: tuple[str, ...] = "temperature", "top_p", "top_k", "repetition_penalty"  # by generation_config.json

    def __init__(self, context: Context) -> None:
        options = self._options = context.options(self.OPTIONS)
        super().__init__(context, options)
        self._reader = self.load_reader(options)
        self._vocabulary = Vocabulary(self._reader.tokenizer)
        self._work: dict[Job, _Work] = {}

        has_config = (self.path / "generation_config.json").exists()
        config = GenerationConfig.from_pretrained(self.path).to_diff_dict() if has_config else {}
        ends = config.get("eos_token_id", [])
        self._end_tokens = frozenset(
            [*(ends if isinstance(ends, list) else [ends]), self._reader.tokenizer.eos_token_id]
        ) - {None}
        self._defaults = {key: config[key] for key in self.SUGGESTED if key in config}
        self._defaults |= options.defaults.given()
        own = self._reader.describe()
        self.description = msgspec.structs.replace(
            own,
            parameters=self.honoured() + own.parameters,
            context_length=self.engine.context_length,
        )
        if unknown := set(self._defaults) - set(self.description.parameters):
            raise SetupError(f"stage {context.name!r} cannot honour these `defaults`: {', '.join(sorted(unknown))}")

    def honoured(self) -> tuple[str, ...]:
        return SAMPLING + self.engine.parameters

    def load_reader(self, options: ChatOptions) -> Reader:
        try:
            template = options.chat_template and Path(options.chat_template).read_text("utf-8-sig")
        except OSError as error:
            raise SetupError(f"chat_template: {error}") from None
        variables, trust = options.template_variables, options.trust_remote_code
        self._prompter = self.PROMPTER(self.path, self.engine, template, variables, trust)
        return self._prompter

    def example(self) -> Example:
        if "chat" not in self.description.tasks:
            return Example("completion", [Prompt(text="Hello")], Params(max_tokens=2))
        picture = (
            [Part(image=Image(np.zeros((64, 64, 3), np.uint8), low_detail=True))] if self._prompter.processor else []
        )
        return Example("chat", [Conversation([Message("user", [*picture, Part(text="Hello")])])], Params(max_tokens=2))

    def admit(self, job: Job) -> None:
        self._work[job] = _Work({source: [] for source in job.inputs}, len(job.inputs))

    def feed(self, job: Job, source: str, chunk: Chunk | None) -> None:
        work = self._work[job]
        if chunk is not None:
            work.inputs[source].append(chunk)
            return
        work.open_inputs -= 1
        if not work.open_inputs:
            self._begin(job, list(work.inputs.values()))

    def _begin(self, job: Job, inputs: list[list[Chunk]]) -> None:
        self._start(self._sequence(job, inputs), list(job.history))

    def _start(self, sequence: Sequence, history: list[Chunk | None]) -> None:
        reply = Reply(sequence, self.engine, self._vocabulary, self._finish)
        sequence.on_token = reply.push
        reply.replay(history)
        if not sequence.job.ended:
            self._submit(sequence)

    def _finish(self, sequence: Sequence) -> None:
        sequence.job.finish()

    def _submit(self, sequence: Sequence) -> None:
        self._work[sequence.job].sequence = sequence
        self.engine.submit(sequence)

    def _params(self, job: Job) -> Params:
        return Params(**self._defaults | job.params.given())

    def _system(self, job: Job) -> str | None:
        return self._options.system

    def drop(self, job: Job) -> None:
        if sequence := self._work.pop(job).sequence:
            self.engine.release(sequence)

    def _sequence(self, job: Job, inputs: list[list[Chunk]]) -> Sequence:
        params = self._params(job)
        self.engine.check_ids(params.logit_bias or (), "logit_bias")
        self.engine.check_ids(params.stop_token_ids or (), "stop_token_ids")
        structure = self.engine.structure(params, self._reader.template(params))
        prompt = self._input(job, inputs, params)
        room = self.engine.context_length - len(prompt.ids)
        if room < 1:
            raise too_long(len(prompt.ids), self.engine, "messages" if job.task == "chat" else "prompt")
        if room < (job.params.max_tokens or 0):
            raise too_long(len(prompt.ids), self.engine, "max_tokens", f" and asks for {job.params.max_tokens} more")
        if (most := min(room, params.max_tokens or room)) < (params.min_tokens or 0):
            raise RequestError(f"`min_tokens` is more than the {most} tokens that the reply may have.", "min_tokens")
        ends = frozenset(params.stop_token_ids or ()).union(() if params.ignore_eos else self._end_tokens)
        return Sequence(job, prompt, params, most, ends, lambda _: None, structure=structure)

    def _input(self, job: Job, inputs: list[list[Chunk]], params: Params) -> Input:
        chunks, text = _gathered(inputs)
        if job.task == "completion" or "chat" not in self.description.tasks:
            prompt = next((chunk for chunk in chunks if isinstance(chunk, Prompt)), Prompt(text=""))
            if text and prompt.text is None:
                raise RequestError("This pipeline takes only text prompts.", "prompt")
            return self._prompter.plain(Prompt(text=(prompt.text or "") + text) if text else prompt)
        return self._prompter.chat(self._messages(job, inputs), params)

    def _messages(self, job: Job, inputs: list[list[Chunk]]) -> list[Message]:
        chunks, text = _gathered(inputs)
        messages = list(next((chunk.messages for chunk in chunks if isinstance(chunk, Conversation)), []))
        for part in (part for message in messages for part in message.parts):
            if part.text is None and ("audio" if part.audio else "image") not in self.description.accepts:
                raise RequestError("A stage of this pipeline was given media that it cannot read.", "messages")
        text = text or next((chunk.prompt for chunk in chunks if isinstance(chunk, Brief)), "")
        if text or not messages:
            messages.append(Message("user", [Part(text=text)]))
        if (system := self._system(job)) and messages[0].role != "system":
            messages.insert(0, Message("system", [Part(text=system)]))
        return messages


def brief_of(messages: list[Message], inputs: list[list[Chunk]]) -> Brief:
    """What to draw: the user's last message, with the images of an image route's request if it is one."""
    asked = Brief.of(Conversation(messages))
    sent = next((chunk for source in inputs for chunk in source if isinstance(chunk, Brief)), asked)
    return Brief(asked.prompt, sent.images)


def _gathered(inputs: list[list[Chunk]]) -> tuple[list[Chunk], str]:
    """The text of earlier stages is the user's next message, or continues a completion's prompt."""
    texts = ["".join(chunk.text for chunk in source if isinstance(chunk, Text)) for source in inputs]
    return [chunk for source in inputs for chunk in source], "\n\n".join(filter(None, texts))
