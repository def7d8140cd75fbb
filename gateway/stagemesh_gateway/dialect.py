"""What vLLM-Omni's clients send and expect beyond OpenAI's API. The shapes are used only with the setting `omni`."""

from typing import Any

from starlette.types import Scope

from stagemesh.bus import timeline
from stagemesh.errors import RequestError
from stagemesh.graph import Model, numbered
from stagemesh_gateway.bodies import Seed, StageSampling
from stagemesh_gateway.drawing import Denoising
from stagemesh_gateway.generation import Json
from stagemesh_gateway.mesh import Mesh
from stagemesh_gateway.parsing import validate

_CHOICE = dict.fromkeys(("stop_reason", "token_ids"))
_PROMPT = dict.fromkeys(("prompt_text", "prompt_token_ids"))
_REPLY = _PROMPT | dict.fromkeys(
    ("ec_transfer_params", "kv_transfer_params", "metrics", "prompt_logprobs", "service_tier", "system_fingerprint")
)
_MESSAGE = dict.fromkeys(("annotations", "audio", "function_call", "reasoning"))

_UNSERVED = {  # by the start of the path
    "/v1/omni/": "use `stagemesh sleep` and `stagemesh wake`",
    "/start_profile": "use `stagemesh profile`",
    "/stop_profile": "use `stagemesh profile`",
    "/v1/embeddings": "pooling stages are not built",
    "/v1/realtime/": "connect a WebSocket to /v1/realtime, with the API key",
    "/v1/duplex": "connect a WebSocket to /v1/realtime",
    "/v1/video/chat/stream": "send frames as `input_image` to /v1/realtime",
}


def advice(path: str) -> str:
    return next((f" It is not served; {text}." for start, text in _UNSERVED.items() if path.startswith(start)), "")


def _numbered(model: Model) -> list[list[str]]:
    return numbered(model.nodes, [name for name, node in model.nodes.items() if node.description.canvas])


class _Sampled(StageSampling):
    seed: Seed | None = None
    detokenize: bool = True  # only a stage that writes text has anything to detokenize


class _Drawn(Denoising):
    seed: Seed | None = None


def read_sampling_list(model: Model, entries: list[Json]) -> tuple[Json, dict[str, Json], set[int]]:
    """Parameters for a diffusion model, those of the other stages by name, and the seeds."""
    groups, params, by_stage, seeds = _numbered(model), Json(), dict[str, Json](), set[int]()
    if len(entries) > len(groups):
        raise RequestError(f"This model takes at most {len(groups)} entries.", "sampling_params_list")
    for i, (entry, (name, *_)) in enumerate(zip(entries, groups, strict=False)):
        node, where = model.nodes[name], f"sampling_params_list[{i}]"
        body = validate(_Drawn, entry, where) if node.description.canvas else validate(_Sampled, entry, where)
        own, honoured = body.params(), node.description.parameters
        if isinstance(body, _Drawn):
            params |= own
        elif "temperature" not in honoured:  # a codec samples nothing there either, though its examples fill this in
            continue
        elif node.output == "text" and not body.detokenize:
            raise RequestError("A reply's text is always detokenized.", f"{where}.detokenize")
        else:
            limit = "max_new_tokens" if "max_new_tokens" in honoured else "max_tokens"
            by_stage[name] = {limit if key == "max_tokens" else key: value for key, value in own.items()}
        seeds |= set() if body.seed is None else {body.seed}
    return params, by_stage, seeds


async def stage_metrics(scope: Scope, model: Model) -> Json:
    """Of the exchange's first request. Memory is not measured by the request."""
    client = Mesh.of(scope).client
    workers = [one for one in client.registry.present() if one.fingerprint == model.fingerprint]
    stays, stages = await timeline.of_request(client.bus, workers, scope["exchange"].id), Json()
    durations = {"queue_wait_ms": 1000 * sum(stay.began - stay.queued for stay in stays)}
    for i, group in enumerate(_numbered(model)):
        if own := [stay for stay in stays if stay.stage in group]:
            took = durations[f"stage_{i}_gen_ms"] = 1000 * (max(one.ended or one.began for one in own) - own[0].began)
            stages[str(i)] = {"stage_id": i, "stage_name": ",".join(group), "stage_gen_time_ms": took}
    return {"stage_metrics": stages, "stage_durations": durations, "peak_memory_mb": None}


def brief_metrics(metrics: Json) -> Json:
    return {key: value for key, value in metrics.items() if key != "stage_metrics"}


def chat_chunk(chunk: Json, usage: Json) -> Json:
    (choice,) = chunk["choices"]
    content = choice["delta"].setdefault("content", "")
    modality = choice.pop("modality", "image" if isinstance(content, list) else "text")
    choice |= _CHOICE
    own = (
        {"usage": usage, "metrics": None}
        if modality == "audio"
        else _PROMPT | {"metrics": None if "role" in choice["delta"] else {}}
    )
    return {key: value for key, value in chunk.items() if key != "usage"} | own | {"modality": modality}


def chat_reply(reply: Json, metrics: Json | None) -> Json:
    for choice in reply["choices"]:
        choice |= _CHOICE | {"routed_experts": None, "message": _MESSAGE | choice["message"]}
        for part in content if isinstance(content := choice["message"]["content"], list) else ():
            part |= brief_metrics(metrics) if metrics and part["type"] == "image_url" else {}
    reply["usage"] |= dict.fromkeys(("completion_tokens_details", "prompt_tokens_details"))
    return _REPLY | reply


def model_card(model: Model) -> Json:
    lengths = (node.description.context_length for node in model.nodes.values())
    permission: dict[str, Any] = {
        "id": f"modelperm-{model.fingerprint}", "object": "model_permission", "created": int(model.created),
        "organization": "*", "group": None, "is_blocking": False,
        **dict.fromkeys(("allow_sampling", "allow_logprobs", "allow_view"), True),
        **dict.fromkeys(("allow_create_engine", "allow_search_indices", "allow_fine_tuning"), False),
    }  # fmt: skip
    longest = next(filter(None, lengths), None)
    return {"root": model.name, "parent": None, "max_model_len": longest, "permission": [permission]}
