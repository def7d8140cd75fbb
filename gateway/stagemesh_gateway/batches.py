"""vLLM-Omni's batch routes. Each item is a request of its own, so they spread over replicas."""

import asyncio
import uuid
from collections.abc import Coroutine, Iterable
from typing import Any

from fastapi import Request, Response
from pydantic import ConfigDict, Field

from stagemesh.errors import RequestError
from stagemesh_gateway import budget, chat, speech
from stagemesh_gateway.bodies import Body, SpeechBody
from stagemesh_gateway.drawing import AnyChatBody
from stagemesh_gateway.generation import Json
from stagemesh_gateway.mesh import Mesh
from stagemesh_gateway.parsing import parse, validate
from stagemesh_gateway.replies import json_reply

MAX_SPEECHES, MAX_CHATS = 32, 128
AT_ONCE = 16  # the others wait here, so that one batch does not fill a queue and have its own items refused


class SpeechBatch(Body):
    model_config = ConfigDict(extra="allow")

    items: list[Json] = Field(min_length=1, max_length=MAX_SPEECHES)


class ChatBatch(Body):
    model_config = ConfigDict(extra="allow")

    messages: list[list[Json]] = Field(min_length=1, max_length=MAX_CHATS)


async def _gather(items: Iterable[Coroutine[Any, Any, Json]]) -> list[Json]:
    room = asyncio.Semaphore(AT_ONCE)

    async def in_turn(item: Coroutine[Any, Any, Json]) -> Json:
        async with room:
            return await item

    coroutines = list(items)
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(in_turn(item)) for item in coroutines]
    except* Exception as errors:
        raise errors.exceptions[0] from None
    finally:
        for item in coroutines:
            item.close()
    return [task.result() for task in tasks]


def _refuse_streams(body: SpeechBody | AnyChatBody) -> None:
    if body.stream or (isinstance(body, SpeechBody) and body.stream_format):
        raise RequestError("A batch is not streamed.", "stream")


async def speeches(request: Request) -> Response:
    mesh, batch = Mesh.of(request), parse(SpeechBatch, await request.body())
    shared = batch.model_extra or {}
    _refuse_streams(common := validate(SpeechBody, shared | {"input": ""}))
    mesh.model(common.model)

    async def speak(index: int, item: Json) -> Json:
        try:
            given = (pair for pair in (*shared.items(), *item.items()) if pair[1] is not None)
            own = {"voice" if key == "speaker" else key: value for key, value in given}
            _refuse_streams(body := validate(SpeechBody, {"response_format": "wav"} | own))
            spoken = await speech.Spoken.start(request.scope, body, await speech.prepare(mesh, body), streamed=False)
            budget.charge(3 * len(data := await spoken.whole()))
        except RequestError as error:
            return {"index": index, "status": "error", "error": error.message}
        audio = {"audio_data": data, "media_type": spoken.media_type}
        return {"index": index, "status": "success", **audio, "usage": spoken.usage(detailed=True), **spoken.ending}

    results = await _gather(speak(*one) for one in enumerate(batch.items))
    failed = sum(result["status"] == "error" for result in results)
    counts = {"total": len(results), "succeeded": len(results) - failed, "failed": failed}
    return json_reply({"id": f"speech-batch-{uuid.uuid4().hex}", "results": results, **counts})


async def chats(request: Request) -> Response:
    batch = parse(ChatBatch, await request.body())

    async def answer(index: int, messages: list[Json]) -> Json:
        try:
            _refuse_streams(body := validate(AnyChatBody, (batch.model_extra or {}) | {"messages": messages}))
            if body.n > 1:
                raise RequestError("A batch has one choice for each conversation.", "n")
            reply = await chat.whole(request.scope, body)
        except RequestError as error:
            raise RequestError(
                f"Conversation {index}: {error.message}", error.param, error.status, error.code
            ) from None
        reply["choices"][0]["index"] = index
        return reply

    replies = await _gather(answer(*one) for one in enumerate(batch.messages))
    usage = {key: value and sum(one["usage"][key] for one in replies) for key, value in replies[0]["usage"].items()}
    return json_reply(replies[0] | {"choices": [one["choices"][0] for one in replies], "usage": usage})
