"""One denoiser over several devices, with a process for each.

Guidance parallelism deals a step's branches out to groups of devices. Within a group, context parallelism splits each
branch's tokens. The stage itself holds no device and joins no collective, so it
cannot hang in one, and it can replace a team whose members have fallen out of step.
"""

import io
import os
import subprocess
import sys
import tempfile
from multiprocessing.connection import Connection, Pipe, wait
from typing import Any

import msgspec
import torch
from torch import Tensor

from stagemesh import platforms
from stagemesh.errors import EngineDead, RequestError, SetupError
from stagemesh.graph import StageSpec
from stagemesh.messages import End, Lora
from stagemesh.stage import Context
from stagemesh_diffusion import rows, splitting, tuning
from stagemesh_diffusion.denoiser import Batch, DenoiseOptions, Denoiser
from stagemesh_diffusion.source import TRANSFORMERS, Source


def _send(pipe: Connection, message: Any) -> None:
    torch.save(message, buffer := io.BytesIO())
    pipe.send_bytes(buffer.getbuffer())


def _receive(pipe: Connection) -> Any:
    return torch.load(io.BytesIO(pipe.recv_bytes()), weights_only=True)


class Team:
    def __init__(self, context: Context, source: Source, options: DenoiseOptions) -> None:
        if options.step_cache:
            raise SetupError("option `step_cache` cannot go with several devices, which would disagree on what to skip")
        outline = next(source.outlines[part] for part in TRANSFORMERS if part in source.outlines)
        if options.context_parallel > 1 and not splitting.plan(outline)[0]:
            raise SetupError(f"option `context_parallel`: diffusers cannot split {type(outline).__name__}")
        self._spec, self._devices, self._width = context.spec, options.team, options.context_parallel
        self._members: dict[Connection, subprocess.Popen[bytes]] = {}
        self._start()

    def _start(self) -> None:
        loopback = {one.loopback: "lo" for one in (platforms.CPU, platforms.of(self._devices[0])) if one.loopback}
        threads = str(max(1, torch.get_num_threads() // len(self._devices)))
        self._meeting = tempfile.TemporaryDirectory()
        for i, device in enumerate(self._devices):
            ours, theirs = Pipe()
            with theirs:
                self._members[ours] = subprocess.Popen(
                    [sys.executable, "-P", "-m", __name__, str(theirs.fileno())],
                    pass_fds=[theirs.fileno()], env=loopback | dict(os.environ) | {"OMP_NUM_THREADS": threads},
                )  # fmt: skip
            _send(
                ours,
                [
                    msgspec.to_builtins(self._spec),
                    str(device),
                    f"{self._meeting.name}/{i // self._width}",
                    i % self._width,
                ],
            )
        try:
            self._gather(list(self._members))
        except (RequestError, EngineDead) as error:
            self.close()
            raise SetupError(str(error)) from None

    def _gather(self, pipes: list[Connection]) -> list[Any]:
        """Returns at the first failure within a group, whose other members may be waiting for that one."""
        replies: dict[Any, Any] = {}
        while len(replies) < len(pipes) and not (
            self._width > 1 and any(isinstance(r, dict) for r in replies.values())
        ):
            for pipe in wait([pipe for pipe in pipes if pipe not in replies]):
                try:
                    replies[pipe] = _receive(pipe)  # type: ignore[arg-type]
                except (EOFError, OSError):
                    self.close()
                    raise EngineDead("a process of the denoiser's team has died") from None
        for reply in replies.values():
            if isinstance(reply, dict):
                end = msgspec.convert(reply, End)
                raise tuning.OutOfMemory() if end.code == "out_of_memory" else RequestError(end.message, status=500)
        return [replies[pipe] for pipe in pipes]

    def __call__(self, batch: Batch) -> list[Tensor]:
        if self._width > 1 and rows.tokens(batch.rows[0]) < 3 * self._width:  # a token may count for up to three
            raise RequestError(f"This size is too small to be shared among {self._width} devices.", "size")
        if not self._members:
            try:
                self._start()
            except SetupError as error:
                raise EngineDead(str(error)) from None
        groups = min(len(self._devices) // self._width, len(batch.rows))
        pipes = list(self._members)[: groups * self._width]
        for i, pipe in enumerate(pipes):
            try:
                _send(pipe, [batch.part, msgspec.to_builtins(batch.lora), list(batch.rows[i // self._width :: groups])])
            except OSError:
                break  # `_gather` will find it gone
        try:
            outputs = self._gather(pipes)[:: self._width]
        except RequestError:
            if self._width > 1:
                self.close()
            raise
        return [outputs[i % groups][i // groups] for i in range(len(batch.rows))]

    def forget(self, request: str) -> None: ...

    def close(self) -> None:
        for pipe, process in self._members.items():
            process.kill()
            process.wait()
            pipe.close()
        self._members.clear()
        self._meeting.cleanup()


def _join(spec: Any, device: str, meeting: str, rank: int) -> Denoiser:
    context = Context("denoise", msgspec.convert(spec, StageSpec), lambda: None, lambda: 1)
    options = context.options(DenoiseOptions)
    place, width = tuning.placement(options, torch.device(device)), options.context_parallel
    denoiser = Denoiser(Source.of(context, TRANSFORMERS), options, place)
    if width > 1:
        splitting.split(list(denoiser.models.values()), place, meeting, rank, width)
    return denoiser


def _serve(pipe: Connection) -> None:
    denoiser = rank = None
    while True:
        message = _receive(pipe)
        try:
            if denoiser:
                outputs = denoiser(Batch(message[0], msgspec.convert(message[1], Lora | None), message[2]))
                reply: Any = [] if rank else outputs
            else:
                denoiser, rank, reply = _join(*message), message[-1], []
        except RequestError as error:
            reply = msgspec.to_builtins(End.of(error))
        except Exception as error:
            reply = msgspec.to_builtins(End("error", str(error)[:1000]))
        _send(pipe, reply)


if __name__ == "__main__":
    try:
        _serve(Connection(int(sys.argv[1])))
    except (EOFError, OSError, KeyboardInterrupt):
        os._exit(0)  # the stage has gone, and an orderly exit could wait for the other members
