"""The routes that describe the mesh: models, workers, load and health."""

import time

from fastapi import Request, Response
from pydantic import BaseModel

from stagemesh.bus.calls import unreachable
from stagemesh.bus.registry import unserved
from stagemesh.bus.timeline import of_request
from stagemesh.errors import RequestError
from stagemesh.graph import Model
from stagemesh.observe.metrics import Page
from stagemesh_gateway import dialect
from stagemesh_gateway.generation import Json
from stagemesh_gateway.mesh import Mesh
from stagemesh_gateway.replies import json_reply

POLLED_EVERY = 15  # seconds, at most


class LoadQuery(BaseModel):
    model: str
    stage: str


class TimelineQuery(BaseModel):
    request: str | None = None


def _connected(request: Request) -> Mesh:
    if not (mesh := Mesh.of(request)).client.bus.nc.is_connected:
        raise unreachable()
    return mesh


def _card(model: Model, omni: bool) -> Json:
    nodes = model.nodes.values()
    loras = [name for node in nodes for name in node.description.loras]
    return (
        {
            "id": model.name,
            "object": "model",
            "created": int(model.created),
            "owned_by": "stagemesh",
            "input_modalities": sorted({"text", *(kind for node in nodes for kind in node.description.accepts)}),
            "output_modalities": model.outputs,
            "tasks": model.tasks,
            "parameters": sorted({name for node in nodes for name in node.description.parameters}),
            "stages": {name: node.inputs for name, node in model.nodes.items()},
        }
        | ({"canvas": model.canvas, "loras": loras} if model.canvas else {})
        | (dialect.model_card(model) if omni else {})
    )


async def models(request: Request) -> Response:
    mesh = Mesh.of(request)
    cards = [_card(model, mesh.settings.omni) for _, model in sorted(mesh.models().items())]
    return json_reply({"object": "list", "data": cards})


async def model(request: Request) -> Response:
    mesh = Mesh.of(request)
    return json_reply(_card(mesh.model(request.path_params["name"]), mesh.settings.omni))


async def mesh(request: Request) -> Response:
    return json_reply(await _connected(request).client.registry.snapshot())


async def timeline(request: Request) -> Response:
    client, name = _connected(request).client, request.query_params.get("request", "")[:100]
    return json_reply({"stays": await of_request(client.bus, client.registry.present(), name), "now": time.time()})


async def load(request: Request) -> Response:
    """A model is listed by its workers, so one that is not listed yet needs a replica of each stage."""
    registry = _connected(request).client.registry
    if not ((name := request.query_params.get("model")) and (stage := request.query_params.get("stage"))):
        raise RequestError("`model` and `stage` are required.", "stage" if name else "model")
    model, least = registry.models().get(name), int(registry.awaits(name, stage))
    if not model or stage not in model.nodes:
        return json_reply({"load": 1, "listed": False})
    found = await registry.stage(name, model.fingerprint, stage)
    return json_reply({"load": max(least, found.seen_every(POLLED_EVERY)), "listed": True})


async def metrics(request: Request) -> Response:
    return Response(Page(await _connected(request).census.take()).text(), media_type="text/plain; version=0.0.4")


async def live(request: Request) -> Response:
    return json_reply({"status": "live"})


async def ready(request: Request) -> Response:
    _connected(request)
    return json_reply({"status": "ready"})


async def health(request: Request) -> Response:
    mesh = _connected(request)
    registry = mesh.client.registry
    served, workers = registry.models(), await registry.workers()
    names = mesh.settings.expected_models or [*served, *registry.starting()]
    if not names or any(name not in served or unserved(served[name], workers) for name in names):
        return json_reply({"status": "unhealthy"}, 503)
    return json_reply({"status": "healthy"})
