"""CUDA graphs, and other vendors' like them. What they wrap is ordinary code, which also runs as it is."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from stagemesh import platforms

Step = Callable[..., tuple[Tensor, ...]]


class Recorder:
    """Its graphs share their working memory, so a result is valid only until the next replay of any of them."""

    def __init__(self) -> None:
        self._pool: Any = None

    def __call__(self, step: Step, *examples: Tensor) -> Step:
        """`step` must do the same operations for any inputs of these shapes, and never read a tensor's values."""
        if not (platform := platforms.of(examples[0].device)).graph:
            return step
        buffers, device = [example.clone() for example in examples], platform.module
        side = device.Stream()
        side.wait_stream(device.current_stream())
        with device.stream(side):  # libraries choose their kernels and take their workspaces on a first call
            step(*buffers)
        device.current_stream().wait_stream(side)
        graph = getattr(device, platform.graph)()
        with device.graph(graph, self._pool, side, **platform.graph_options):
            results = step(*buffers)
        self._pool = graph.pool()

        def replay(*inputs: Tensor) -> tuple[Tensor, ...]:
            for buffer, given in zip(buffers, inputs, strict=True):
                buffer.copy_(given, non_blocking=True)
            graph.replay()
            return results

        return replay
