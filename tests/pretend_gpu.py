"""Runs code that is written for a GPU on the CPU, and fails where it would mix the two devices' tensors.

It follows which device each tensor would be on, and nothing else about a GPU.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.weak import WeakIdKeyDictionary

GPU = torch.device("cuda")
MAY_MIX = {"copy_", "_has_compatible_shallow_copy_type", "module_load"}


def pretend(monkeypatch, count=1):
    """Makes torch report GPUs."""
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda check_available=False: GPU)
    monkeypatch.setattr(torch.accelerator, "device_count", lambda: count)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda: True)


def _names_gpu(value):
    return isinstance(value, torch.device | str) and str(value).startswith("cuda")


def _names_cpu(value):
    return isinstance(value, torch.device | str) and str(value) == "cpu"


class PretendGpu(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.moved = WeakIdKeyDictionary()

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        if name == "device":
            return function(*args, **kwargs)
        leaves = tree_leaves((args, kwargs))
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        there = [tensor in self.moved for tensor in tensors]
        if name == "__get__" and there[0] and function.__self__.__name__ in ("device", "is_cpu"):
            return GPU if function.__self__.__name__ == "device" else False
        assert not (name in ("numpy", "__array__") and there[0]), "numpy() of a tensor on the GPU"
        if name in ("to", "type_as", "cpu", "__set__"):  # the last is `.data = ...`
            on_gpu = any(map(_names_gpu, leaves)) or (there[-1] and name != "cpu" and not any(map(_names_cpu, leaves)))
        elif name in ("__getitem__", "__setitem__"):
            on_gpu = there[0]
            assert on_gpu or not any(there[: None if name == "__getitem__" else -1]), "a GPU index into a CPU tensor"
        else:
            on_gpu = any(map(_names_gpu, leaves)) or (any(there) and not _names_cpu(kwargs.get("device")))
            mixed = any(there) and any(not gpu and t.ndim for t, gpu in zip(tensors, there, strict=True))
            assert not mixed or name in MAY_MIX, f"{name} of tensors on both devices"
        args, kwargs = tree_map(lambda leaf: torch.device("cpu") if _names_gpu(leaf) else leaf, (args, kwargs))
        result = function(*args, **kwargs)
        if name in ("to", "type_as", "cpu") and result is tensors[0] and on_gpu != there[0]:
            result = result.clone()
        outputs = tensors[:1] if name == "__set__" else [] if name == "copy_" else tree_leaves(result)
        if on_gpu and name != "_parse_to":
            self.moved.update((output, True) for output in outputs if isinstance(output, torch.Tensor))
        return (GPU, *result[1:]) if name == "_parse_to" and on_gpu else result
