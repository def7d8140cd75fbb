"""CUDA graphs, and other vendors' like them. What they wrap is ordinary code, which also runs as it is."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stagemesh import platforms
from stagemesh.errors import SetupError
from stagemesh.nn.placement import Placement

Tensors = Sequence[Tensor]
Step = Callable[..., Tensors]


def wanted(option: bool | None, place: Placement) -> bool:
    """From a stage's option `graphs`."""
    if option and place.is_cpu:
        raise SetupError("option `graphs` needs an accelerator, and this stage runs on the CPU")
    return platforms.of(place.device).graphs_by_default if option is None else option


def sizes_to(most: int) -> list[int]:
    """Numbers of rows to record. They lie closer from 128 on, where a row of padding costs as much as a real one."""
    steps = [1, 2, 4, 8, 16, 24, 32, 48, 64, 96]
    steps += (size << shift for shift in range(most.bit_length()) for size in (128, 160, 192, 224))
    return [*(size for size in steps if size < most), most]


def agree(found: Tensor, expected: Tensor) -> bool:
    """Whether an accelerated result is the plain one, but for the rounding of their type."""
    tolerance = 1e-2 if expected.dtype == torch.float32 else 0.1  # cuDNN's float32 has only ten bits
    return bool((found.float() - expected.float()).norm() <= tolerance * expected.float().norm())


def later(result: Tensor) -> Callable[[], Tensor]:
    """Starts a copy to the host. The function that it returns waits for that, and for no work that came after."""
    if not (platform := platforms.of(result.device)).graph:
        return result.cpu
    copy, done = result.to("cpu", non_blocking=True), platform.module.Event()
    done.record()

    def wait() -> Tensor:
        done.synchronize()
        return copy

    return wait


class Recorder:
    """Its graphs share their working memory, so a result is valid only until the next replay of any of them."""

    def __init__(self, device: torch.device) -> None:
        self.device, self._platform = device, platforms.of(device)
        self._pool: Any = None
        self._side: Any = None  # one for all: cuBLAS keeps a workspace for each stream

    def __call__(self, run: Callable[[], Tensors]) -> Callable[[], Tensors]:
        if not (platform := self._platform).graph:
            return run
        device = platform.module
        self._side = self._side or device.Stream()
        self._side.wait_stream(device.current_stream())
        with device.stream(self._side):  # kernels are chosen and compiled on a first call
            run()
        device.current_stream().wait_stream(self._side)
        graph = getattr(device, platform.graph)()
        with device.graph(graph, self._pool, self._side, **platform.graph_options):
            results = run()
        self._pool = graph.pool()

        def replay() -> Tensors:
            graph.replay()
            return results

        return replay


class Graphs:
    """A step, recorded for several numbers of rows. It must treat rows apart, and never read a tensor's values.

    `blank` has one row of each input, which pads a batch and changes no stream's state.
    """

    def __init__(self, recorder: Recorder, step: Step, blank: Tensors, sizes: Sequence[int]) -> None:
        self.sizes, self._step, self._device = sorted(sizes), step, recorder.device
        self._pins = bool(platforms.of(self._device).graph)  # a large copy from other memory waits for the device
        self._blank = [row.to(self._device) for row in blank]
        self._buffers = [torch.stack([row] * max(sizes)) for row in self._blank]
        # The largest comes first, so that the others fit in its memory.
        self._replays = {size: self._record(recorder, size) for size in reversed(self.sizes)}

    def _record(self, recorder: Recorder, size: int) -> Callable[[], Tensors]:
        return recorder(lambda: self._step(*(buffer[:size] for buffer in self._buffers)))

    def __call__(self, *inputs: Tensor) -> Tensors:
        """More rows than any graph has run as ordinary code."""
        if (rows := len(inputs[0])) > self.sizes[-1]:
            return self._step(*(given.to(self._device) for given in inputs))
        size = next(size for size in self.sizes if size >= rows)
        for buffer, given, blank in zip(self._buffers, inputs, self._blank, strict=True):
            buffer[:rows].copy_(given.contiguous().pin_memory() if self._pins and given.is_cpu else given, True)
            if rows < size:
                buffer[rows:size] = blank
        return [result[:rows].clone() for result in self._replays[size]()]
