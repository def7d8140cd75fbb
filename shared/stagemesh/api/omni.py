"""`Omni` and `AsyncOmni`."""

import asyncio
import atexit
import os
import queue
import weakref
from collections.abc import AsyncGenerator, Generator, Mapping, Sequence
from contextlib import aclosing, closing
from typing import Any, Self

from tqdm.auto import tqdm

from stagemesh import targets
from stagemesh.api import prompts as asking
from stagemesh.api.backends import Backend, Local, Remote
from stagemesh.api.engine import Engine
from stagemesh.api.outputs import BatchError, Output
from stagemesh.api.prompts import Asked, Prompt
from stagemesh.errors import SetupError
from stagemesh.settings import Settings

Piece = tuple[int, Output]


class _Batch:
    """Gathers the pieces of several prompts, and shows how far they are."""

    def __init__(self, size: int, progress: bool | None) -> None:
        self._pieces: list[list[Output]] = [[] for _ in range(size)]
        self._shares, self._done = [0.0] * size, 0
        self._bar = tqdm(
            total=size, disable=None if progress is None else not progress, delay=0 if progress else 0.5, miniters=0,
            bar_format="{percentage:3.0f}%|{bar}| {desc} [{elapsed}<{remaining}]", desc=f"0/{size}",
        )  # fmt: skip

    def add(self, index: int, piece: Output) -> None:
        self._pieces[index].append(piece)
        if piece.finish_reason:
            self._pieces[index], self._done = [Output.join(self._pieces[index])], self._done + 1
            self._bar.set_description_str(f"{self._done}/{len(self._shares)}", refresh=False)
        share = 1 if piece.finish_reason else max(self._shares[index], 0.95 * (piece.progress or 0))
        self._bar.update(min(share - self._shares[index], len(self._shares) - self._bar.n))
        self._shares[index] = share

    def close(self) -> None:
        self._bar.close()

    def outputs(self) -> list[Output]:
        outputs = [pieces[0] for pieces in self._pieces]
        if error := next((one.error for one in outputs if one.error), None):
            raise BatchError(outputs) if len(outputs) > 1 else error
        return outputs


class _Base:
    def __init__(
        self,
        model: str | os.PathLike[str] | None = None,
        *,
        url: str | None = None,
        api_key: str | None = None,
        revision: str | None = None,
        options: Mapping[str, Mapping[str, Any]] | None = None,
        concurrency: int = 64,
    ) -> None:
        """Loads `model` in this process: a hub id, a folder, a preset or a pipeline file. Or uses the gateway at `url`.

        `options` are by stage. `concurrency` is how many prompts run at once; the others wait.
        """
        name = model and os.fspath(model)
        if (revision or options) if url else (api_key or not name):
            raise SetupError(
                "give `model`, with any `revision` and `options`; or `url`, with any `model` and `api_key`"
            )

        def backend() -> Backend:
            if url:
                return Remote(url, name or None, api_key)
            pipeline = targets.resolve(str(name), revision)
            for stage, own in (options or {}).items():
                targets.merge(pipeline.stages[targets.find_stage([pipeline], stage)[1]].options, own)
            return Local(pipeline, Settings.read())

        self._engine = Engine(backend, concurrency)
        self._finalizer = finalizer = weakref.finalize(self, self._engine.finish)
        # The last exit handler to be registered runs first, and vLLM's would end its engine under ours.
        self._engine.opened.add_done_callback(lambda _: atexit.register(finalizer))
        self._opening()

    def _opening(self) -> None:
        pass

    def abort(self, request_id: str | None = None) -> None:
        """Stops that request, or all. Each returns what it has, with the `finish_reason` "abort". Thread-safe."""
        self._engine.abort(request_id)


class Omni(_Base):
    """Runs a model from plain code. Keyword arguments of `generate` and `stream` are the HTTP API's fields."""

    def _opening(self) -> None:
        try:
            self._engine.opened.result()
        except KeyboardInterrupt:  # a load cannot be stopped, and is not waited for
            self._finalizer.detach()
            self._engine.close()
            raise
        except Exception:
            self.close()
            raise

    def _pieces(self, batch: Sequence[Asked]) -> Generator[Piece, None, None]:
        pieces: queue.SimpleQueue[Piece] = queue.SimpleQueue()
        running, left = self._engine.start(batch, lambda *piece: pieces.put(piece)), len(batch)
        try:
            while left:
                yield (piece := pieces.get())
                left -= bool(piece[1].finish_reason)
        finally:
            running.cancel()

    def generate(
        self, prompts: Prompt | Sequence[Prompt] = "", *, progress: bool | None = None, **params: Any
    ) -> list[Output]:
        """One output for each prompt, in their order. The progress bar shows by default in a terminal or a notebook."""
        asked = asking.batch(prompts, params)
        with closing(_Batch(len(asked), progress)) as batch, closing(self._pieces(asked)) as pieces:
            for piece in pieces:
                batch.add(*piece)
        return batch.outputs()

    def stream(self, prompt: Prompt = "", **params: Any) -> Generator[Output, None, None]:
        """Pieces as they are made. Leaving the loop stops the request."""
        with closing(self._pieces([Asked.of(prompt, params)])) as pieces:
            for _, piece in pieces:
                if piece.error:
                    raise piece.error
                yield piece

    def close(self) -> None:
        """Aborts what is running, and gives the memory back."""
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncOmni(_Base):
    """`Omni` for asyncio. It loads in the background; `async with`, or the first request, waits for that."""

    async def _ready(self) -> None:
        if not (opened := self._engine.opened).done():
            await asyncio.shield(asyncio.wrap_future(opened))
        opened.result()

    async def _pieces(self, batch: Sequence[Asked]) -> AsyncGenerator[Piece, None]:
        await self._ready()
        pieces, loop = asyncio.Queue[Piece](), asyncio.get_running_loop()

        def hand_over(index: int, piece: Output) -> None:
            if not loop.is_closed():
                loop.call_soon_threadsafe(pieces.put_nowait, (index, piece))

        running, left = self._engine.start(batch, hand_over), len(batch)
        try:
            while left:
                yield (piece := await pieces.get())
                left -= bool(piece[1].finish_reason)
        finally:
            running.cancel()

    async def generate(
        self, prompts: Prompt | Sequence[Prompt] = "", *, progress: bool | None = False, **params: Any
    ) -> list[Output]:
        """One output for each prompt, in their order. Cancelling the task stops them."""
        asked = asking.batch(prompts, params)
        with closing(_Batch(len(asked), progress)) as batch:
            async with aclosing(self._pieces(asked)) as pieces:
                async for piece in pieces:
                    batch.add(*piece)
        return batch.outputs()

    async def stream(self, prompt: Prompt = "", **params: Any) -> AsyncGenerator[Output, None]:
        """Pieces as they are made. Leaving the loop stops the request."""
        async with aclosing(self._pieces([Asked.of(prompt, params)])) as pieces:
            async for _, piece in pieces:
                if piece.error:
                    raise piece.error
                yield piece

    async def close(self) -> None:
        """Aborts what is running, and gives the memory back."""
        await asyncio.to_thread(self._finalizer)

    async def __aenter__(self) -> Self:
        try:
            await self._ready()
        except Exception:
            await self.close()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()
