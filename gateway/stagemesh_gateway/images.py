"""/v1/images: generations, edits, and the files behind the URLs that they give."""

import asyncio
import io
import re
import secrets
import time
import zipfile
from collections.abc import AsyncIterator
from dataclasses import dataclass
from typing import Any

import av
import PIL.Image
from fastapi import Request, Response

from stagemesh.errors import RequestError
from stagemesh.graph import Work
from stagemesh.messages import Brief, Event, Picture, Text, Usage
from stagemesh.settings import MB, Settings
from stagemesh_gateway import briefs, budget, dialect
from stagemesh_gateway.access import IMAGE_FILES
from stagemesh_gateway.drawing import EditBody, ImageBody
from stagemesh_gateway.generation import Json
from stagemesh_gateway.mesh import Mesh
from stagemesh_gateway.parsing import Files, parse, read_body
from stagemesh_gateway.replies import event_stream, json_reply, sse
from stagemesh_gateway.served import Served


def encode(picture: Picture, kind: str = "png", quality: int = 100) -> bytes:
    if kind == "png":  # in a tenth of the time of Pillow's defaults, for a photograph that is a seventh larger
        codec = av.CodecContext.create("png", "w")
        codec.height, codec.width = picture.pixels.shape[:2]
        codec.pix_fmt, codec.thread_count, codec.options = "rgb24", 1, {"pred": "paeth", "compression_level": "1"}
        return bytes(codec.encode(av.VideoFrame.from_ndarray(picture.pixels, "rgb24"))[0])
    options: dict[str, Any] = {"quality": quality}
    if quality == 100:
        options |= {"jpeg": {"subsampling": 0}, "webp": {"lossless": True, "quality": 0, "method": 0}}[kind]
    PIL.Image.fromarray(picture.pixels).save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


@dataclass
class _Result:
    data: bytes = b""
    size: str = ""
    partials: int = 0
    revised_prompt: str | None = None
    read: int = 0
    written: int = 0


def _usage(results: list[_Result]) -> Json:
    read, written = results[0].read, sum(result.written for result in results)
    details = {"text_tokens": read, "image_tokens": 0}
    return {
        "input_tokens": read,
        "output_tokens": written,
        "total_tokens": read + written,
        "input_tokens_details": details,
    }


async def generate(request: Request) -> Response:
    body = parse(ImageBody, await request.body())
    return await _draw(request, body, Brief(body.prompt), "image_generation")


async def edit(request: Request) -> Response:
    body, files = await read_body(request, EditBody, briefs.FIELDS)
    if not (brief := await read_brief(Mesh.of(request).settings, body, files)).images:
        raise RequestError("An edit needs an `image`.", "image")
    return await _draw(request, body, brief, "image_edit")


async def read_brief(settings: Settings, body: EditBody, files: Files) -> Brief:
    return await budget.decode(briefs.decode, settings, body.prompt, await briefs.gather(settings, body, files))


def prepare(served: Served, body: ImageBody, brief: Brief) -> Work:
    model = served.model(body.model)
    plan = model.plan("image", set(), ["image"], body.params(), body.by_stage())
    model.fit(plan, brief)
    return Work.of(model, "image", plan, [brief], body.seed, body.n)


async def _draw(request: Request, body: ImageBody, brief: Brief, event: str) -> Response:
    mesh = Mesh.of(request)
    events, model = await mesh.call(request.scope, work := prepare(mesh, body, brief)), work.model
    results = [_Result() for _ in range(body.n)]
    common = {"output_format": body.output_format, "background": "opaque", "model": model.name}

    async def stream() -> AsyncIterator[bytes]:
        async for index, done in _collect(events, body, results):
            result, kind = results[index], f"{event}.{'completed' if done else 'partial_image'}"
            own: Json = {"usage": _usage([result])} if done else {"partial_image_index": result.partials - 1}
            own |= {"type": kind, "index": index, "b64_json": result.data, "size": result.size, "quality": "auto"}
            yield f"event: {kind}\n".encode() + sse(own | common | {"created_at": int(time.time())})

    if body.stream:
        return event_stream(stream())
    async for _ in _collect(events, body, results):
        pass
    if body.response_format == "file":
        return _as_file(results, body.output_format)
    data = []
    for result in results:
        url = await _publish(request, result.data, body.output_format) if body.response_format == "url" else None
        data.append({"b64_json": None if url else result.data, "url": url, "revised_prompt": result.revised_prompt})
    reply = {"created": int(time.time()), "data": data, "size": results[0].size, "usage": _usage(results)} | common
    if mesh.settings.omni or body.return_stage_metrics:
        metrics = await dialect.stage_metrics(request.scope, model)
        reply |= {
            "cot_output": None,
            "metrics": metrics if body.return_stage_metrics else dialect.brief_metrics(metrics),
        }
    return json_reply(reply)


async def _collect(
    events: AsyncIterator[Event], body: ImageBody, results: list[_Result]
) -> AsyncIterator[tuple[int, bool]]:
    """Fills in `results`. Yields an index after each partial image, and again, with True, when that result is whole."""
    async for index, _, chunks in events:
        result = results[index]
        for chunk in chunks or ():
            if isinstance(chunk, Picture):
                result.data = await asyncio.to_thread(encode, chunk, body.output_format, body.output_compression)
                result.size, result.partials = "{1}x{0}".format(*chunk.pixels.shape), result.partials + chunk.partial
                if chunk.partial:
                    yield index, False
            elif isinstance(chunk, Usage):
                result.read, result.written = chunk.input_tokens, chunk.output_tokens
            elif isinstance(chunk, Text):
                result.revised_prompt = chunk.text
        if chunks is None:
            yield index, True


def _as_file(results: list[_Result], kind: str) -> Response:
    if len(results) == 1:
        return Response(results[0].data, media_type=f"image/{kind}")
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for i, result in enumerate(results):
            archive.writestr(f"image_{i}.{kind}", result.data)
    return Response(file.getvalue(), media_type="application/zip")


async def _publish(request: Request, data: bytes, kind: str) -> str:
    mesh, name = Mesh.of(request), f"{secrets.token_hex(16)}-{len(data)}.{kind}"
    if await mesh.images.size() + len(data) > mesh.settings.image_store_mb * MB:
        raise RequestError("The store for image URLs is full for now; ask for `b64_json`.", "response_format", 429)
    await mesh.images.put(name, data)
    return (mesh.settings.public_url or str(request.base_url)).rstrip("/") + IMAGE_FILES + name


async def file(request: Request) -> Response:
    if not (
        name := re.fullmatch(r"[0-9a-f]{32}-([1-9]\d{0,9})\.(png|jpeg|webp)", request.path_params["name"], re.ASCII)
    ):
        raise RequestError("There is no such image.", status=404)
    return Mesh.of(request).images.reply(request, name[0], int(name[1]), f"image/{name[2]}")
