"""From a conversation or a prompt to what the model reads, by the checkpoint's own template and processor."""

import json
import re
from abc import ABC, abstractmethod
from pathlib import Path
from typing import Any

import jinja2
import PIL.Image
from transformers import AutoConfig, AutoProcessor, AutoTokenizer

from stagemesh.errors import RequestError
from stagemesh.graph import Description
from stagemesh.messages import Message, Params, Part, Prompt, Task
from stagemesh_llm.engine import Engine, Input
from stagemesh_llm.text import as_text


def too_long(tokens: object, engine: Engine, param: str, extra: str = "") -> RequestError:
    message = f"The prompt has {tokens} tokens{extra}, and the model's context holds {engine.context_length}."
    return RequestError(message, param, code="context_length_exceeded")


class Reader(ABC):
    """What a chat stage needs of any way to write prompts."""

    def __init__(self, tokenizer: Any, engine: Engine) -> None:
        self.tokenizer, self._engine = tokenizer, engine
        self._most_characters = engine.context_length * max(map(len, tokenizer.get_vocab()))

    @abstractmethod
    def describe(self) -> Description: ...

    def template(self, params: Params) -> str:
        return ""

    def encode(self, text: str) -> list[int]:
        return as_text(self.tokenizer, text)

    def check_messages(self, messages: list[Message]) -> None:
        """For a model that has no template."""
        if any(message.tool_calls for message in messages):
            raise RequestError("This model has no place for `tool_calls`.", "messages")
        self.check_size(sum(1 + sum(len(part.text or "") for part in one.parts) for one in messages), "messages")

    def check_size(self, characters: int, param: str) -> None:
        """Tokenizing megabytes would stall every other request, only to refuse this one."""
        if characters > self._most_characters:
            raise too_long(f"more than {self._engine.context_length}", self._engine, param)


class Prompter(Reader):
    def __init__(
        self, path: Path, engine: Engine, template: str | None, variables: dict[str, Any], trust: bool
    ) -> None:
        self._variables = variables
        self.config = AutoConfig.from_pretrained(path, trust_remote_code=trust)
        sees = {"vision_config", "thinker_config"} & set(self.config.sub_configs)
        self.processor = AutoProcessor.from_pretrained(path, trust_remote_code=trust) if sees else None
        own = self.processor and self.processor.tokenizer
        super().__init__(
            own if self.processor else AutoTokenizer.from_pretrained(path, trust_remote_code=trust), engine
        )
        templates = template or (self.processor and self.processor.chat_template) or self.tokenizer.chat_template or ""
        self._templates: dict[str, str] = templates if isinstance(templates, dict) else {"default": templates}
        special = [token.content for token in self.tokenizer.added_tokens_decoder.values() if token.special]
        self._control_tokens = re.compile("|".join(map(re.escape, special)) or "(?!)")

    def describe(self) -> Description:
        tasks: tuple[Task, ...] = ("completion",)
        if self.template(Params()):  # ahead of a diffusion model, it writes the prompt
            tasks = ("chat", "completion", "image", "video", "sound")
        return Description(tasks, ("image", "video") if self.processor else ())

    def template(self, params: Params) -> str:
        return (params.tools and self._templates.get("tool_use")) or self._templates["default"]

    def plain(self, prompt: Prompt) -> Input:
        if prompt.embeds is not None:
            if prompt.embeds.shape[1] != (hidden := self.config.get_text_config().hidden_size):
                message = f"`prompt_embeds` has rows of {prompt.embeds.shape[1]}, and the model needs {hidden}."
                raise RequestError(message, "prompt_embeds")
            return Input([0] * len(prompt.embeds), embeds=prompt.embeds)
        self.check_size(len(prompt.text or ""), "prompt")
        ids = self.tokenizer.encode(prompt.text, verbose=False) if prompt.text is not None else prompt.ids
        if not ids:
            raise RequestError("`prompt` is empty.", "prompt")
        self._engine.check_ids(ids, "prompt")
        return Input(ids)

    def chat(self, messages: list[Message], params: Params) -> Input:
        template = self.template(params)
        if any(message.tool_calls for message in messages) and "tool_calls" not in template:
            raise RequestError("This model's chat template has no place for `tool_calls`.", "messages")
        size = sum(1 + sum(len(part.text or "") for part in m.parts) + len(str(m.tool_calls or "")) for m in messages)
        self.check_size(size + len(str(params.tools or "")), "messages")
        turns = [self._turn(message) for message in messages]
        render = self._variables | {"chat_template": template, "tools": params.tools, "add_generation_prompt": True}
        try:
            if any(part.text is None for message in messages for part in message.parts):
                return self._with_media(messages, turns, render)
            return Input(self._ids(turns, render))
        except (jinja2.TemplateError, ValueError) as error:
            raise RequestError(
                f"The model's template or processor refuses these messages: {error}", "messages"
            ) from None

    def _ids(self, turns: list[dict[str, Any]], render: dict[str, Any]) -> list[int]:
        """Sanitising keeps a user's "<|im_end|>" as text, so that it cannot open a turn of another role."""
        ids: list[int] = self.tokenizer.apply_chat_template(
            turns, **render, sanitize_control_tokens=True, tokenizer_kwargs={"verbose": False}
        )["input_ids"]
        return ids

    def _defuse(self, turns: list[dict[str, Any]]) -> None:
        """Not every processor can sanitise, so a zero-width space breaks up each control token instead."""
        for part in (part for turn in turns for part in turn["content"] if "text" in part):
            part["text"] = self._control_tokens.sub(lambda token: f"{token[0][0]}\u200b{token[0][1:]}", part["text"])

    def _with_media(self, messages: list[Message], turns: list[dict[str, Any]], render: dict[str, Any]) -> Input:
        assert self.processor
        options = self._image_options(messages)
        if self._engine.takes_raw_media:
            images = [part["image"] for turn in turns for part in turn["content"] if "image" in part]
            raw = {"multi_modal_data": {"image": images}, "mm_processor_kwargs": options}
            return Input(self._ids(turns, render), media=raw)
        self._defuse(turns)
        arguments = {"tokenize": True, "return_dict": True, "return_tensors": "pt", "processor_kwargs": options}
        media = dict(self.processor.apply_chat_template(turns, **render, **arguments))
        del media["attention_mask"]
        return Input(media.pop("input_ids")[0].tolist(), media=media)

    def _image_options(self, messages: list[Message]) -> dict[str, Any]:
        """A processor that cuts each picture into tiles would spend a thousand tokens on each frame of a video."""
        parts = [part for message in messages for part in message.parts]
        detailed = any(part.image and not part.image.low_detail for part in parts) and not any(p.video for p in parts)
        splits = self.processor and getattr(self.processor.image_processor, "do_image_splitting", False)
        return {"do_image_splitting": False} if splits and not detailed else {}

    def _content(self, part: Part) -> list[dict[str, Any]]:
        frames = part.video.frames if part.video else [part.image.pixels] if part.image else []
        pictures = [{"type": "image", "image": PIL.Image.fromarray(frame)} for frame in frames]
        return pictures or [{"type": "text", "text": part.text or ""}]

    def _turn(self, message: Message) -> dict[str, Any]:
        turn: dict[str, Any] = {"role": message.role, "content": "\n".join(part.text or "" for part in message.parts)}
        if self.processor:
            content = [piece for part in message.parts for piece in self._content(part)]
            turn["content"] = content or [{"type": "text", "text": ""}]
        turn |= {key: value for key in ("name", "tool_call_id") if (value := getattr(message, key))}
        if message.tool_calls:
            turn["tool_calls"] = [
                {**call, "function": _with_parsed_arguments(call["function"])} for call in message.tool_calls
            ]
        return turn


def _with_parsed_arguments(function: dict[str, Any]) -> dict[str, Any]:
    """Templates expect an object, where OpenAI's API has JSON text."""
    try:
        return {**function, "arguments": json.loads(function["arguments"] or "{}")}
    except (ValueError, RecursionError):
        raise RequestError("The `arguments` of a tool call are not valid JSON.", "messages") from None
