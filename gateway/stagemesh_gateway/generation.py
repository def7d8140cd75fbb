"""What chat and plain completions share: each reply is a run of deltas, streamed as they come or merged into one."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from typing import Any

from stagemesh.messages import Chunk, Event, Logprob, Modality, Usage
from stagemesh_gateway.bodies import Generation
from stagemesh_gateway.replies import DONE, sse

Json = dict[str, Any]


class Choice(ABC):
    def opening(self) -> list[Json]:
        return []

    @abstractmethod
    async def deltas(self, modality: Modality, chunks: list[Chunk] | None) -> list[Json]:
        """The streamed form of the next chunks of one output, or of its end."""

    @abstractmethod
    def merge(self, deltas: list[Json]) -> Json:
        """The whole form of everything that `deltas` gave."""


def token_text(logprob: Logprob) -> str:
    return logprob.token.decode(errors="backslashreplace")


def token_logprob(logprob: Logprob) -> Json:
    return {"token": token_text(logprob), "logprob": max(logprob.logprob, -9999.0), "bytes": list(logprob.token)}


class Reply:
    def __init__(
        self,
        body: Generation,
        model: str,
        names: tuple[str, str, str],
        choices: Sequence[Choice],
        events: AsyncIterator[Event],
        counted: Modality = "text",
    ) -> None:
        """`names` are the id's prefix, and the `object` of the whole and of the streamed form.

        `usage` is that of the output `counted`.
        """
        self._body, self._names, self._choices, self._events, self._counted = body, names, choices, events, counted
        self._head = {"id": f"{names[0]}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
        self._usage = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}

    async def _deltas(self) -> AsyncIterator[tuple[int, list[Json]]]:
        usage = self._usage
        async for index, modality, chunks in self._events:
            for chunk in chunks or ():
                if isinstance(chunk, Usage) and modality == self._counted:
                    usage["prompt_tokens"] += 0 if index % self._body.n else chunk.input_tokens  # a prompt counts once
                    usage["completion_tokens"] += chunk.output_tokens
                    usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]
            yield index, await self._choices[index].deltas(modality, chunks)

    async def stream(
        self,
        dress: Callable[[Json, Json], Json] | None = None,
        closing: Callable[[], Awaitable[Json]] | None = None,
    ) -> AsyncIterator[bytes]:
        """`dress` changes each chunk, given the usage so far. `closing` adds to a last one, which has no choices."""
        counted, usage = self._body.stream_options.include_usage, self._usage
        frame = {**self._head, "object": self._names[2]} | ({"usage": None} if counted else {})
        # The SDK's stream helper needs to meet several choices in their order.
        batches = [(i, choice.opening()) for i, choice in enumerate(self._choices) if len(self._choices) > 1]
        async for batch in self._deltas():
            batches.append(batch)
            chunks = ({**frame, "choices": [{"index": i, **delta}]} for i, some in batches for delta in some)
            yield b"".join(sse(dress(chunk, usage) if dress else chunk) for chunk in chunks)
            batches.clear()
        last = ({"usage": usage} if counted else {}) | (await closing() if closing else {})
        yield (sse({**frame, "choices": [], **last}) if last else b"") + DONE

    async def whole(self) -> Json:
        gathered: list[list[Json]] = [[] for _ in self._choices]
        async for index, batch in self._deltas():
            gathered[index] += batch
        choices = [{"index": i, **choice.merge(gathered[i])} for i, choice in enumerate(self._choices)]
        return {**self._head, "object": self._names[1], "choices": choices, "usage": self._usage}
