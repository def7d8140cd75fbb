"""The FastAPI application, and the process that serves it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NoReturn

import uvicorn
from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException

from stagemesh import heap
from stagemesh.bus.connection import Bus
from stagemesh.client import Client
from stagemesh.errors import RequestError
from stagemesh.settings import Settings
from stagemesh_gateway import chat, completions, speech, status, transcriptions, voices
from stagemesh_gateway.guard import Guard
from stagemesh_gateway.mesh import TRANSCRIPT_SECONDS, TRANSCRIPTS, VOICES, Mesh

ROUTES = [
    ("POST", "/v1/chat/completions", chat.create),
    ("POST", "/v1/completions", completions.create),
    ("POST", "/v1/audio/speech", speech.create),
    ("POST", "/v1/audio/transcriptions", transcriptions.create),
    ("GET", "/v1/audio/voices", voices.listing),
    ("POST", "/v1/audio/voices", voices.upload),
    ("DELETE", "/v1/audio/voices/{name:path}", voices.delete),
    ("GET", "/v1/models", status.models),
    ("GET", "/v1/models/{name:path}", status.model),
    ("GET", "/v1/mesh", status.mesh),
    ("GET", "/health", status.health),
    ("GET", "/live", status.live),
    ("GET", "/ready", status.ready),
]


async def _as_request_error(request: Request, error: HTTPException) -> NoReturn:
    raise RequestError(f"{error.detail} ({request.method} {request.url.path})", status=error.status_code)


def create_app(mesh: Mesh) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Mesh]]:
        yield {"mesh": mesh}
        await mesh.client.close()

    app = FastAPI(lifespan=lifespan, openapi_url=None, exception_handlers={HTTPException: _as_request_error})
    app.add_middleware(Guard, settings=mesh.settings)
    for method, path, endpoint in ROUTES:
        app.add_route(path, endpoint, [method])  # bodies are parsed by the routes, so that errors are OpenAI's
    return app


async def run(settings: Settings) -> None:
    heap.keep_small()
    bus = await Bus.connect(settings)
    client = Client(bus)
    transcripts, stored_voices, _ = await asyncio.gather(
        bus.bucket(TRANSCRIPTS, TRANSCRIPT_SECONDS), bus.js.create_object_store(VOICES), client.registry.start()
    )
    config = uvicorn.Config(
        create_app(Mesh(settings, client, transcripts, stored_voices)), settings.host, settings.port, http="httptools",
        ws="none",
        log_level="warning", access_log=False, timeout_graceful_shutdown=int(settings.drain_timeout),
        timeout_keep_alive=75,  # longer than clients and proxies keep theirs, so that they never race our close
    )  # fmt: skip
    await uvicorn.Server(config).serve()
