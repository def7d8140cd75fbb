"""What chat and plain completions share: each reply is a run of deltas, streamed as they come or merged into one."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Sequence
from typing import Any

from starlette.responses import Response

from stagemesh.client import Event
from stagemesh.messages import Chunk, Logprob, Modality, Usage
from stagemesh_gateway.bodies import Generation
from stagemesh_gateway.replies import DONE, event_stream, json_reply, sse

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


async def reply(
    body: Generation,
    model: str,
    names: tuple[str, str, str],
    choices: Sequence[Choice],
    events: AsyncIterator[Event],
    counted: Modality = "text",
) -> Response:
    """`names` are the id's prefix, and the `object` of the whole and of the streamed form.

    `usage` is that of the output `counted`.
    """
    head = {"id": f"{names[0]}-{uuid.uuid4().hex}", "created": int(time.time()), "model": model}
    usage = {"prompt_tokens": 0, "completion_tokens": 0, "total_tokens": 0}

    async def deltas() -> AsyncIterator[tuple[int, list[Json]]]:
        async for index, modality, chunks in events:
            for chunk in chunks or ():
                if isinstance(chunk, Usage) and modality == counted:
                    usage["prompt_tokens"] += 0 if index % body.n else chunk.input_tokens  # a prompt counts once
                    usage["completion_tokens"] += chunk.output_tokens
                    usage["total_tokens"] = usage["prompt_tokens"] + usage["completion_tokens"]
            yield index, await choices[index].deltas(modality, chunks)

    async def stream() -> AsyncIterator[bytes]:
        frame = {**head, "object": names[2]} | ({"usage": None} if body.stream_options.include_usage else {})
        # The SDK's stream helper needs to meet several choices in their order.
        batches = [(i, choice.opening()) for i, choice in enumerate(choices) if len(choices) > 1]
        async for batch in deltas():
            batches.append(batch)
            yield b"".join(sse({**frame, "choices": [{"index": i, **delta}]}) for i, some in batches for delta in some)
            batches.clear()
        yield (sse({**frame, "choices": [], "usage": usage}) if body.stream_options.include_usage else b"") + DONE

    if body.stream:
        return event_stream(stream())
    gathered: list[list[Json]] = [[] for _ in choices]
    async for index, batch in deltas():
        gathered[index] += batch
    whole = [{"index": i, **choice.merge(gathered[i])} for i, choice in enumerate(choices)]
    return json_reply({**head, "object": names[1], "choices": whole, "usage": usage})
