"""The FastAPI application, and the process that serves it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import NoReturn

import uvicorn
from fastapi import FastAPI, Request
from starlette.exceptions import HTTPException

from stagemesh import heap
from stagemesh.errors import RequestError
from stagemesh.settings import Settings
from stagemesh_gateway import (
    chat,
    completions,
    images,
    sound,
    speech,
    status,
    transcriptions,
    video_runner,
    videos,
    voices,
)
from stagemesh_gateway.guard import IMAGE_FILES, Guard
from stagemesh_gateway.mesh import Mesh

ROUTES = [
    ("POST", "/v1/chat/completions", chat.create),
    ("POST", "/v1/completions", completions.create),
    ("POST", "/v1/audio/speech", speech.create),
    ("POST", "/v1/audio/transcriptions", transcriptions.create),
    ("GET", "/v1/audio/voices", voices.listing),
    ("POST", "/v1/audio/voices", voices.upload),
    ("DELETE", "/v1/audio/voices/{name:path}", voices.delete),
    ("POST", "/v1/audio/generate", sound.create),
    ("POST", "/v1/images/generations", images.generate),
    ("POST", "/v1/images/edits", images.edit),
    ("GET", IMAGE_FILES + "{name}", images.file),
    ("POST", "/v1/videos", videos.create),
    ("POST", "/v1/videos/sync", videos.create_and_wait),
    ("GET", "/v1/videos", videos.listing),
    ("GET", "/v1/videos/{id}", videos.retrieve),
    ("GET", "/v1/videos/{id}/content", videos.content),
    ("DELETE", "/v1/videos/{id}", videos.delete),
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
        runner = asyncio.create_task(video_runner.serve(mesh))
        yield {"mesh": mesh}
        runner.cancel()
        await asyncio.wait([runner])
        await mesh.client.close()

    app = FastAPI(lifespan=lifespan, openapi_url=None, exception_handlers={HTTPException: _as_request_error})
    app.add_middleware(Guard, settings=mesh.settings)
    for method, path, endpoint in ROUTES:
        app.add_route(path, endpoint, [method])  # bodies are parsed by the routes, so that errors are OpenAI's
    return app


async def run(settings: Settings) -> None:
    heap.keep_small()
    config = uvicorn.Config(
        create_app(await Mesh.open(settings)), settings.host, settings.port, http="httptools",
        ws="none",
        log_level="warning", access_log=False, timeout_graceful_shutdown=int(settings.drain_timeout),
        timeout_keep_alive=75,  # longer than clients and proxies keep theirs, so that they never race our close
    )  # fmt: skip
    await uvicorn.Server(config).serve()
