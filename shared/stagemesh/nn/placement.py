"""Where a stage computes: its device, type, threads and share of the device's memory."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import msgspec
import torch
from torch import Tensor

from stagemesh import memory, plugins
from stagemesh.errors import SetupError
from stagemesh.stage import Context, Options
from stagemesh.tensors import list_tensors

Positive = Annotated[int, msgspec.Meta(ge=1)]
DType = Literal["auto", "float32", "bfloat16", "float16"]


class DeviceOptions(Options):
    device: str | None = None
    dtype: DType = "auto"
    threads: Positive | None = None
    slots: Positive = 64


class Placement(NamedTuple):
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def choose(cls, device: str | None, dtype: DType, stored: torch.dtype) -> "Placement":
        found = find_device(device)
        if found.index is not None and found.type != "cpu":
            torch.accelerator.set_device_index(found)  # for this thread; graphs and Triton go by it
        auto = torch.float32 if found.type == "cpu" else stored
        return cls(found, auto if dtype == "auto" else getattr(torch, dtype))

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    def __call__(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self.device, self.dtype)


def find_device(name: str | None) -> torch.device:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    try:
        device = torch.device(name or accelerator or "cpu")
    except RuntimeError as error:
        raise SetupError(f"option `device`: {error}") from None
    present = accelerator and device.type == accelerator.type and (device.index or 0) < torch.accelerator.device_count()
    if device.type != "cpu" and not present:
        raise SetupError(f"option `device`: this machine has no {name}")
    return device


def thread_sharer(cores: Callable[[], int], most: int | None) -> Callable[..., None]:
    """Call the result before each step. It leaves `spare` of the machine's cores alone, even if they are idle now."""
    every = torch.get_num_threads()

    def share(spare: int = 0) -> None:
        if (threads := min(cores(), most or max(1, every - spare))) != torch.get_num_threads():
            torch.set_num_threads(threads)

    return share


def weight_bytes(folder: Path, prefixes: tuple[str, ...], dtype: DType) -> int:
    entries = [entry for name, entry in list_tensors(folder).items() if name.startswith(prefixes)]
    return sum(entry.size if dtype == "auto" else entry.count * getattr(torch, dtype).itemsize for entry in entries)


def claim(
    context: Context, options: DeviceOptions, folder: Path, prefixes: tuple[str, ...], caches: bool
) -> memory.Claim | None:
    if (device := find_device(options.device)).type == "cpu":
        return None
    return memory.Claim(context.name, [device.index or 0], weight_bytes(folder, prefixes, options.dtype), caches)


def budget(context: Context) -> memory.Budget | None:
    """None for a stage on the CPU, or with its device to itself."""

    def claim_of(stage: Context) -> memory.Claim | None:
        found: memory.Claim | None = plugins.load("stages", f"{stage.spec.worker}.{stage.spec.cls}").claim(stage)
        return found

    if not context.neighbours or not (own := claim_of(context)):
        return None
    others = [claim_of(Context(name, spec, context.wake, context.cores)) for name, spec in context.neighbours]
    if not (sharing := [other for other in others if other and set(other.devices) & set(own.devices)]):
        return None
    return memory.plan(own, [own, *sharing], device_memory(own.devices[0]))


def device_memory(index: int) -> int:
    return int(torch.get_device_module().get_device_properties(index).total_memory)
