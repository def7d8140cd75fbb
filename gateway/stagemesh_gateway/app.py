"""The FastAPI application."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cache
from typing import NoReturn

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware

from stagemesh import typos
from stagemesh.errors import RequestError
from stagemesh.observe import traces
from stagemesh_gateway import (
    batches,
    bodies,
    briefs,
    chat,
    completions,
    dialect,
    drawing,
    images,
    playground,
    realtime,
    run,
    sound,
    speech,
    speech_socket,
    status,
    transcriptions,
    video_runner,
    videos,
    voices,
)
from stagemesh_gateway.access import IMAGE_FILES, PLAYGROUND
from stagemesh_gateway.exchange import Recorder
from stagemesh_gateway.generation import Json
from stagemesh_gateway.guard import Guard
from stagemesh_gateway.mesh import Mesh
from stagemesh_gateway.openapi import Route, document
from stagemesh_gateway.replies import json_reply
from stagemesh_gateway.sockets import Sockets, Talk

ROUTES = [
    Route("POST", "/v1/chat/completions", chat.create, "Answer a chat", drawing.AnyChatBody),
    Route("POST", "/v1/chat/completions/batch", batches.chats, "Answer several chats", batches.ChatBatch),
    Route("POST", "/v1/completions", completions.create, "Continue a prompt", bodies.CompletionBody),
    Route("POST", "/v1/audio/speech", speech.create, "Speak a text", bodies.SpeechBody),
    Route("POST", "/v1/audio/speech/batch", batches.speeches, "Speak several texts", batches.SpeechBatch),
    Route("POST", "/v1/audio/transcriptions", transcriptions.create, "Transcribe", bodies.TranscriptionBody, ["file"]),
    Route("GET", "/v1/audio/voices", voices.listing, "List the voices", bodies.VoiceQuery),
    Route("POST", "/v1/audio/voices", voices.upload, "Store a voice", bodies.VoiceBody, ["audio_sample"]),
    Route("DELETE", "/v1/audio/voices/{name:path}", voices.delete, "Delete a voice"),
    Route("POST", "/v1/audio/generate", sound.create, "Make music or a sound", drawing.SoundBody),
    Route("POST", "/v1/images/generations", images.generate, "Make images", drawing.ImageBody),
    Route("POST", "/v1/images/edits", images.edit, "Edit an image", drawing.EditBody, briefs.FIELDS),
    Route("GET", IMAGE_FILES + "{name}", images.file, "Download an image"),
    Route("POST", "/v1/videos", videos.create, "Start a video job", drawing.VideoBody, briefs.FIELDS),
    Route("POST", "/v1/videos/sync", videos.create_and_wait, "Make a video and wait", drawing.VideoBody, briefs.FIELDS),
    Route("GET", "/v1/videos", videos.listing, "List the video jobs", drawing.Paging),
    Route("GET", "/v1/videos/{id}", videos.retrieve, "Show a video job"),
    Route("GET", "/v1/videos/{id}/content", videos.content, "Download a video", drawing.Download),
    Route("DELETE", "/v1/videos/{id}", videos.delete, "Delete a video job"),
    Route("GET", "/v1/models", status.models, "List the models"),
    Route("GET", "/v1/models/{name:path}", status.model, "Show a model"),
    Route("GET", "/v1/mesh", status.mesh, "Show the workers and the queues"),
    Route("GET", "/v1/mesh/load", status.load, "Show one stage's load, for an autoscaler", status.LoadQuery),
    Route("GET", "/v1/mesh/timeline", status.timeline, "Show when each stage had a request", status.TimelineQuery),
    Route("POST", "/v1/mesh/run", run.create, "Run a request for the Python API", run.RunBody),
    Route("GET", "/metrics", status.metrics, "Prometheus metrics of the whole mesh"),
    Route("GET", "/health", status.health, "Whether every stage has a warm replica"),
    Route("GET", "/live", status.live, "Whether the gateway runs"),
    Route("GET", "/ready", status.ready, "Whether the broker can be reached"),
]
SOCKETS: dict[str, type[Talk]] = {"/v1/realtime": realtime.Session, "/v1/audio/speech/stream": speech_socket.Reading}


@cache
def _document(keyed: bool) -> Json:
    return document(ROUTES, keyed)


async def _describe(request: Request) -> Response:
    return json_reply(_document(bool(Mesh.of(request).settings.api_key)))


async def _as_request_error(request: Request, error: HTTPException) -> NoReturn:
    path = request.scope["path"][:200]
    advice = dialect.advice(path) or typos.hint(path, {route.path for route in ROUTES} - {path}, 0.8)
    advice = " It takes a WebSocket." if path in SOCKETS else advice
    raise RequestError(f"{error.detail} ({request.method} {path}).{advice}", status=error.status_code)


def create_app(mesh: Mesh) -> FastAPI:
    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[dict[str, Mesh]]:
        runner = asyncio.create_task(video_runner.serve(mesh))
        yield {"mesh": mesh}
        runner.cancel()
        await asyncio.wait([runner])
        await mesh.client.close()
        await asyncio.to_thread(traces.flush)  # uvicorn ends by its signal, with no exit handlers

    app = FastAPI(lifespan=lifespan, openapi_url=None, exception_handlers={HTTPException: _as_request_error})
    app.add_middleware(Guard, settings=mesh.settings)
    if origins := mesh.settings.allowed_origins:
        anything = ["*"]
        app.add_middleware(CORSMiddleware, origins, anything, anything, expose_headers=anything)
    app.add_middleware(Recorder)
    app.add_middleware(Sockets, routes=SOCKETS)
    for route in ROUTES:  # bodies are parsed by the routes, so that errors are OpenAI's
        app.add_route(route.path, route.endpoint, [route.method])
    app.add_route("/openapi.json", _describe)
    app.add_route("/", playground.page)
    app.add_route(PLAYGROUND + "{name}", playground.page)
    return app
