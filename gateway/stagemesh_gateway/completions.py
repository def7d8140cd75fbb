"""POST /v1/completions"""

from fastapi import Request, Response

from stagemesh.errors import RequestError
from stagemesh.graph import Work
from stagemesh.messages import Chunk, Modality, Prompt, Text
from stagemesh_gateway import budget, embeds
from stagemesh_gateway.bodies import MAX_CHOICES, CompletionBody
from stagemesh_gateway.fetch import from_base64
from stagemesh_gateway.generation import Choice, Json, Reply, token_logprob
from stagemesh_gateway.mesh import Mesh
from stagemesh_gateway.parsing import parse
from stagemesh_gateway.replies import event_stream, json_reply
from stagemesh_gateway.served import Served


async def create(request: Request) -> Response:
    mesh, body = Mesh.of(request), parse(CompletionBody, await request.body())
    events = await mesh.call(request.scope, work := await prepare(mesh, body))
    choices = [_Completion(prompt.text or "", body.echo) for prompt, _ in work.choices if isinstance(prompt, Prompt)]
    reply = Reply(body, work.model.name, ("cmpl", "text_completion", "text_completion"), choices, events)
    return event_stream(reply.stream(), mesh.settings.omni) if body.stream else json_reply(await reply.whole())


async def prepare(served: Served, body: CompletionBody) -> Work:
    model, prompts = served.model(body.model), await _prompts(body)
    if body.best_of not in (None, body.n):
        raise RequestError("`best_of` is supported only when it equals `n`.", "best_of")
    if body.echo and (body.logprobs is not None or any(prompt.text is None for prompt in prompts)):
        raise RequestError("`echo` is supported only for text prompts, and without `logprobs`.", "echo")
    plan = model.plan("completion", set(), ["text"], body.params(), body.by_stage())
    return Work.of(model, "completion", plan, prompts, body.seed, body.n)


async def _prompts(body: CompletionBody) -> list[Prompt]:
    if not 0 < len(body.prompt_embeds or body.prompt) * body.n <= MAX_CHOICES:
        raise RequestError(f"Give at least one prompt, and at most {MAX_CHOICES} choices in all.", "prompt")
    if not body.prompt_embeds:
        return [Prompt(text=prompt) if isinstance(prompt, str) else Prompt(ids=prompt) for prompt in body.prompt]
    if any(body.prompt):  # the SDK insists on a `prompt`, so an empty one may come along
        raise RequestError("Give `prompt` or `prompt_embeds`, not both.", "prompt")
    files = [from_base64(text, "prompt_embeds") for text in body.prompt_embeds]
    return [Prompt(embeds=await budget.decode(embeds.load, file)) for file in files]


class _Completion(Choice):
    def __init__(self, prompt: str, echo: bool) -> None:
        self._echo, self._offset, self._finish = prompt if echo else "", len(prompt), "stop"

    def _delta(self, text: str, logprobs: Json | None = None, finish: str | None = None) -> Json:
        text, self._echo = self._echo + text, ""
        return {"text": text, "logprobs": logprobs, "finish_reason": finish}

    async def deltas(self, modality: Modality, chunks: list[Chunk] | None) -> list[Json]:
        if chunks is None:
            return [self._delta("", finish=self._finish)]
        deltas = []
        for chunk in chunks:
            if isinstance(chunk, Text):
                self._finish, logprobs = chunk.finish or self._finish, None
                if chunk.logprobs:
                    own, *top = map(token_logprob, chunk.logprobs)
                    logprobs = {
                        "tokens": [own["token"]],
                        "token_logprobs": [own["logprob"]],
                        "top_logprobs": [{token["token"]: token["logprob"] for token in (*top, own)}],
                        "text_offset": [self._offset],
                    }
                    self._offset += len(chunk.logprobs[0].token.decode(errors="ignore"))
                if chunk.text or logprobs:
                    deltas.append(self._delta(chunk.text, logprobs))
        return deltas

    def merge(self, deltas: list[Json]) -> Json:
        rows = [delta["logprobs"] for delta in deltas if delta["logprobs"]]
        logprobs = {key: [row[key][0] for row in rows] for key in rows[0]} if rows else None
        return {"text": "".join(delta["text"] for delta in deltas), "logprobs": logprobs, "finish_reason": self._finish}
