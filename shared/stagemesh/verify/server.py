"""The server under test. It goes first and is then stopped, so the weights are in memory only once."""

import asyncio
import os
import signal
import subprocess
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path

import aiohttp

from stagemesh.check import Json
from stagemesh.errors import SetupError
from stagemesh.local import broker
from stagemesh.local.serve import STAGEMESH


@asynccontextmanager
async def serving(arguments: Sequence[str], folder: Path) -> AsyncIterator[tuple[aiohttp.ClientSession, str]]:
    port = broker.free_port()
    env = os.environ | {"STAGEMESH_NATS_URL": "", "STAGEMESH_API_KEY": "", "STAGEMESH_REQUEST_TIMEOUT": "7200"}
    command = [*STAGEMESH, "serve", *arguments, "--host", "127.0.0.1", "--port", str(port), "--data-dir", str(folder)]
    with subprocess.Popen(command, env=env) as server:
        try:
            async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", timeout=aiohttp.ClientTimeout()) as session:
                while True:
                    with suppress(aiohttp.ClientError):
                        async with session.get("/health", raise_for_status=True):
                            break
                    if server.poll() is not None:
                        raise SetupError("the server did not start; its error is above")
                    await asyncio.sleep(0.1)
                yield session, broker.saved_url(folder)
        finally:
            server.send_signal(signal.SIGINT)


async def post(session: aiohttp.ClientSession, name: str, route: str, body: Json) -> bytes:
    async with session.post(f"/v1/{route}", json=body) as reply:
        data = await reply.read()
    if reply.status != 200:
        raise SetupError(f"the case {name!r} got {reply.status}: {data.decode()}")
    return data
