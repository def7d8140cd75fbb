"""The thread and the event loop behind one `Omni`. With those, it works alike in a script and a notebook."""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Callable, Coroutine, Sequence
from concurrent.futures import Future
from contextlib import aclosing
from typing import Any

from stagemesh.api.backends import Backend
from stagemesh.api.outputs import Output
from stagemesh.api.prompts import MEDIA, Asked
from stagemesh.errors import RequestError, SetupError

Sink = Callable[[int, Output], None]  # takes a prompt's index, and a piece of its output


class Engine:
    """Its plain methods may be called from any thread."""

    def __init__(self, backend: Callable[[], Backend], concurrency: int) -> None:
        if concurrency < 1:
            raise SetupError("`concurrency` must be at least 1")
        self._loop, self._room = asyncio.new_event_loop(), asyncio.Semaphore(concurrency)
        self._tasks: dict[asyncio.Task[None], str] = {}  # with the id of each one's request
        self._backend: Backend | None = None
        self._closed: Future[None] | None = None
        self._thread = threading.Thread(target=self._serve, name="stagemesh", daemon=True)
        self._thread.start()
        self.opened = self._submit(self._open(backend))

    def _serve(self) -> None:
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.get_loop().run_forever()

    def _submit[T](self, coroutine: Coroutine[Any, Any, T]) -> Future[T]:
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop)

    async def _open(self, backend: Callable[[], Backend]) -> None:
        self._backend = backend()
        await self._backend.open()

    def start(self, batch: Sequence[Asked], sink: Sink) -> Future[None]:
        """Each prompt's last piece has its `finish_reason`. Cancelling the future stops them all."""
        if self._closed:
            raise SetupError("this Omni is closed")
        return self._submit(self._run_all(batch, sink))

    def abort(self, request_id: str | None) -> None:
        def cancel() -> None:
            for task, name in self._tasks.items():
                if request_id in (None, name):
                    task.cancel()

        if not self._closed:
            self._loop.call_soon_threadsafe(self._loop.call_soon, cancel)  # after a batch that is just starting

    def close(self) -> Future[None]:
        if not self._closed:
            self._closed = self._submit(self._close())
            self._closed.add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._loop.stop))
        return self._closed

    def finish(self) -> None:
        """Closes, and waits for that. The garbage collector may call this on one of our own threads, which must not."""
        closed = self.close()
        if not threading.current_thread().name.startswith("stage"):
            closed.result()
            self._thread.join()

    async def _close(self) -> None:
        self.opened.cancel()
        for task in (tasks := list(self._tasks)):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        if self._backend:
            await self._backend.close()

    async def _run_all(self, batch: Sequence[Asked], sink: Sink) -> None:
        def start(index: int, asked: Asked) -> asyncio.Task[None]:
            last = Output(asked.id, asked.fields.get("seed", 0), finish_reason="stop")

            def end(task: asyncio.Task[None]) -> None:
                del self._tasks[task]
                if task.cancelled():
                    last.finish_reason = "abort"
                elif error := task.exception():
                    last.finish_reason, last.error = "error", _as_request_error(error)
                sink(index, last)

            task = asyncio.create_task(self._run(asked, last, lambda piece: sink(index, piece)))
            self._tasks[task] = asked.id
            task.add_done_callback(end)
            return task

        await asyncio.gather(*(start(*one) for one in enumerate(batch)), return_exceptions=True)

    async def _run(self, asked: Asked, last: Output, send: Callable[[Output], None]) -> None:
        assert self._backend
        async with self._room:
            body = await asyncio.to_thread(asked.body) if asked.fields.keys() & MEDIA else asked.fields
            later: defaultdict[int, list[Output]] = defaultdict(list)  # several images come in their seeds' order
            blank, written = vars(Output(last.request_id, last.seed)), False  # usage is the text's, if there is any
            async with aclosing(self._backend.events(body)) as events:
                async for choice, modality, chunks in events:
                    written |= modality == "text"
                    piece = Output(last.request_id, last.seed)
                    piece.take(modality, chunks or (), counted=modality == "text" or not written)
                    if piece.finish_reason and last.finish_reason == "stop":
                        last.finish_reason = piece.finish_reason
                    last.input_tokens += 0 if choice else piece.input_tokens
                    last.output_tokens += piece.output_tokens
                    piece.finish_reason, piece.input_tokens, piece.output_tokens = None, 0, 0
                    if choice:
                        later[choice] += [piece] if piece.images else []
                    elif vars(piece) != blank:
                        send(piece)
            for choice in sorted(later):
                for piece in later[choice]:
                    send(piece)


def _as_request_error(error: BaseException) -> RequestError:
    if isinstance(error, RequestError):
        return error
    wrapped = RequestError(f"{type(error).__name__}: {error}", status=500)
    wrapped.__cause__ = error
    return wrapped
