"""CUDA graphs. What they wrap is ordinary code, which also runs as it is."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

Step = Callable[..., tuple[Tensor, ...]]


class Recorder:
    """Its graphs share their working memory, so a result is valid only until the next replay of any of them."""

    def __init__(self) -> None:
        self._pool: Any = None

    def __call__(self, step: Step, *examples: Tensor) -> Step:
        """`step` must do the same operations for any inputs of these shapes, and never read a tensor's values."""
        if not examples[0].is_cuda:
            return step
        buffers = [example.clone() for example in examples]
        side = torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):  # libraries choose their kernels and take their workspaces on a first call
            step(*buffers)
        torch.cuda.current_stream().wait_stream(side)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, self._pool, side, capture_error_mode="thread_local"):
            results = step(*buffers)
        self._pool = graph.pool()

        def replay(*inputs: Tensor) -> tuple[Tensor, ...]:
            for buffer, given in zip(buffers, inputs, strict=True):
                buffer.copy_(given, non_blocking=True)
            graph.replay()
            return results

        return replay
