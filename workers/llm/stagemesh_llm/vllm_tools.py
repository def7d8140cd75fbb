"""Tool calls and JSON output, by vLLM's own grammars and parsers."""

from functools import cache
from typing import Any

from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.exceptions import VLLMValidationError
from vllm.parser.parser_manager import ParserManager

from stagemesh.errors import RequestError, SetupError
from stagemesh.messages import Params, ToolCall
from stagemesh_llm.engine import Structure


@cache
def parser_class(name: str) -> Any:
    try:
        return ParserManager.get_parser(name, enable_auto_tools=True)
    except TypeError:
        raise SetupError(f"vLLM has no tool parser named {name!r}") from None


class VllmStructure(Structure):
    def __init__(self, params: Params, template: str, parser: str | None, tokenizer: Any) -> None:
        fields: dict[str, Any] = {"response_format": params.response_format}
        if params.tools:
            choice = params.tool_choice or "auto"
            hermes = "<tool_call>" in template and "<function=" not in template
            # A forced call follows a grammar, so any model can make one. Left to itself, a model has to be shown the
            # tools, and its own way of writing a call has to be known.
            if choice == "auto" and "tools" not in template:
                message = (
                    "This model's chat template has no place for `tools`, so a call must be forced with `tool_choice`."
                )
                raise RequestError(message, "tools")
            if choice == "auto" and not (parser or hermes):
                raise RequestError(
                    '`tool_choice: "auto"` needs the stage option `tool_parser` for this model.', "tools"
                )
            fields |= {
                "tools": params.tools,
                "tool_choice": choice,
                "parallel_tool_calls": params.parallel_tool_calls is not False,
            }
        try:
            self._request = ChatCompletionRequest(messages=[], stream=True, **fields)
            self._parser = params.tools and parser_class(parser or "hermes")(tokenizer, self._request.tools)
            if self._parser:
                self._request = self._parser.adjust_request(self._request)
            self.grammar = self._request.extract_structured_outputs()
        except (ValueError, VLLMValidationError) as error:
            raise RequestError(str(error), "tools" if params.tools else "response_format") from None
        self.keeps_special_tokens = not self._request.skip_special_tokens
        self._most_calls = 1 if params.parallel_tool_calls is False else float("inf")

    def parse(self, text: str, token: int, last: bool) -> tuple[str, list[ToolCall]]:
        if not self._parser:
            return text, []
        if not (delta := self._parser.parse_delta(text, [token], self._request, [], finished=last)):
            return "", []
        calls = [call for call in delta.tool_calls or () if call.function and call.index < self._most_calls]
        return delta.content or "", [
            ToolCall(c.index, c.id, c.function.name, c.function.arguments or "") for c in calls
        ]
