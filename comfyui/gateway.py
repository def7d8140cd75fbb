"""Calls a gateway, and hangs up when ComfyUI's user cancels, which stops every stage."""

import asyncio
import json
import os
from collections.abc import Callable
from typing import Any

import aiohttp
from comfy.model_management import throw_exception_if_processing_interrupted

Json = dict[str, Any]


def _base(url: str) -> str:
    url = url.strip() or os.environ.get("STAGEMESH_URL") or "http://127.0.0.1:8091"
    return (url if "://" in url else f"http://{url}").rstrip("/").removesuffix("/v1")


class Gateway:
    def __init__(self, url: str) -> None:
        # A workflow is saved inside every image, so it holds no key. It may be a stranger's, so its URL gets none.
        self._url, key = _base(url), os.environ.get("STAGEMESH_API_KEY")
        self._headers = {"Authorization": f"Bearer {key}"} if key and self._url == _base("") else {}

    async def _exchange(self, method: str, route: str, body: Json | None) -> bytes:
        timeout = aiohttp.ClientTimeout(connect=30)
        try:
            async with aiohttp.request(
                method, f"{self._url}/v1/{route}", json=body, headers=self._headers, timeout=timeout
            ) as reply:
                data = await reply.read()
        except (aiohttp.ClientError, asyncio.TimeoutError) as error:
            raise RuntimeError(f"No answer from Stagemesh at {self._url}: {error}") from None
        if reply.status == 401:
            raise RuntimeError("Start ComfyUI with STAGEMESH_API_KEY and STAGEMESH_URL set, and leave `url` empty.")
        if not reply.ok:
            is_ours = reply.content_type == "application/json" and "error" in json.loads(data)
            raise RuntimeError(json.loads(data)["error"]["message"] if is_ours else f"{self._url} gave {reply.status}")
        return data

    async def call(self, route: str, body: Json | None = None) -> bytes:
        exchange = asyncio.ensure_future(self._exchange("GET" if body is None else "POST", route, body))
        try:
            while not (await asyncio.wait([exchange], timeout=0.1))[0]:
                throw_exception_if_processing_interrupted()
        finally:
            exchange.cancel()
        return exchange.result()

    async def ask(self, route: str, body: Json | None = None) -> Any:
        return json.loads(await self.call(route, body))

    async def model(self, name: str, task: str) -> str:
        """With no name, the one served model that can do the task."""
        if name.strip():
            return name.strip()
        able = [card["id"] for card in (await self.ask("models"))["data"] if task in card["tasks"]]
        if len(able) != 1:
            raise RuntimeError(f"Set `model` to one of: {', '.join(able)}" if able else f"No model there does {task}.")
        return str(able[0])

    async def video(self, body: Json, show: Callable[[int], None]) -> bytes:
        job = await self.ask("videos", body)
        try:
            while job["status"] in ("queued", "in_progress"):
                await asyncio.sleep(0.2)
                throw_exception_if_processing_interrupted()
                show((job := await self.ask(f"videos/{job['id']}"))["progress"])
            return await self.call(f"videos/{job['id']}/content")
        finally:
            await self._exchange("DELETE", f"videos/{job['id']}", None)
