"""Stands in for CUDA capture where there is no GPU, with Triton's interpreter for the kernels.

A replay runs the recorded operations on the same memory and none of the Python, as a graph does.
"""

from dataclasses import replace
from functools import partial

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

NEED_THE_HOST = ("_local_scalar_dense", "item", "is_nonzero", "nonzero", "bincount", "lift_fresh", "masked_select")


def _memory(values):
    return {leaf.untyped_storage().data_ptr() for leaf in tree_leaves(values) if isinstance(leaf, torch.Tensor)}


class Tape(TorchDispatchMode):
    recording = None

    def __init__(self):
        super().__init__()
        self.steps = []

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        assert function.overloadpacket.__name__ not in NEED_THE_HOST, function
        run = partial(function, *args, **(kwargs or {}))
        result = run()

        def refill():
            for old, new in zip(tree_leaves(result), tree_leaves(run()), strict=True):
                old.copy_(new)

        if function._schema.is_mutable:
            self.steps.append(run)
        elif not _memory(result) & _memory(args):  # a view needs no replay
            self.steps.append(refill)
        return result


def record(recorder, run):
    with Tape() as Tape.recording:
        results = run()
    steps, Tape.recording = Tape.recording.steps, None

    def replay():
        for step in steps:
            step()
        return results

    return replay


def install(monkeypatch):
    import triton.language as tl
    from triton.runtime.interpreter import InterpretedFunction, interpreter_builder

    launch, inner_call = InterpretedFunction.run, InterpretedFunction.__call__

    def run(*args, **kwargs):
        if Tape.recording:
            Tape.recording.steps.append(partial(launch, *args, **kwargs))
        with _disable_current_modes():
            return launch(*args, **kwargs)

    def call(function, *args, **kwargs):
        """Triton patches its language anew for each call within a kernel, which is most of the interpreter's time."""
        patched = not tl.core.is_builtin(tl.core.full)
        return function.rewrite()(*args, **kwargs) if patched else inner_call(function, *args, **kwargs)

    monkeypatch.setattr(InterpretedFunction, "run", run)
    monkeypatch.setattr(InterpretedFunction, "__call__", call)
    monkeypatch.setattr(interpreter_builder, "options", replace(interpreter_builder.options, sanitize_overflow=False))
    monkeypatch.setattr("stagemesh.nn.graphs.Recorder.__call__", record)
