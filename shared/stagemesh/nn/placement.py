"""Where a stage computes: its device, type, threads and share of the device's memory."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple

import msgspec
import numpy as np
import torch
from torch import Tensor

from stagemesh import memory, platforms, plugins
from stagemesh.errors import SetupError
from stagemesh.stage import Context, Options
from stagemesh.tensors import list_tensors

Positive = Annotated[int, msgspec.Meta(ge=1)]
DType = Literal["auto", "float32", "bfloat16", "float16"]
ROW_BYTES = 2 << 20  # of activations, for each stream in a step


class Spread(Options):
    """`devices` deals the devices out to a stage's replicas in turn, to each as many as it needs."""

    devices: list[int | str] | int | str | None = None  # numbers among the visible ones, or torch's names
    replica: Annotated[int, msgspec.Meta(ge=0)] = 0  # which one this is; `serve` sets it

    def share(self, width: int, device: str | None) -> list[torch.device]:
        """This replica's. With no list, it has `device`, or else the first ones."""
        if self.devices is None:
            first = find_device(device)
            return [first] * width if width == 1 or first.type == "cpu" else list(map(find_device, range(width)))
        listed = self.devices if isinstance(self.devices, list) else str(self.devices).split(",")
        if device or not listed or len(listed) % width:
            raise SetupError(f"option `devices` takes the place of `device`, and must list {width} for each replica")
        start, found = self.replica * width % len(listed), [find_device(name) for name in listed]
        return found[start : start + width]


class DeviceOptions(Spread):
    device: str | None = None
    dtype: DType = "auto"
    threads: Positive | None = None
    slots: Positive = 64

    @property
    def own_device(self) -> torch.device:
        return self.share(1, self.device)[0]


class Placement(NamedTuple):
    device: torch.device
    dtype: torch.dtype

    @classmethod
    def choose(cls, device: torch.device, dtype: DType, stored: torch.dtype) -> "Placement":
        if device.index is not None and device.type != "cpu":
            platforms.of(device).module.set_device(device)  # for this thread; graphs and Triton go by it
        return cls(device, find_dtype(device, dtype, stored))

    @classmethod
    def spread(cls, devices: Sequence[torch.device], dtype: DType, stored: torch.dtype) -> list["Placement"]:
        first = cls.choose(devices[0], dtype, stored)
        return [first._replace(device=device) for device in devices]

    @property
    def is_cpu(self) -> bool:
        return self.device.type == "cpu"

    def __call__(self, tensor: Tensor) -> Tensor:
        return tensor.detach().to(self.device, self.dtype)

    def indices(self, values: Sequence[Any]) -> Tensor:
        """Indexing by a list would make the host wait for all the work that the device has in hand."""
        return torch.from_numpy(np.array(values, np.int64)).to(self.device, non_blocking=True)

    def rows(self, table: Tensor, ids: Sequence[int]) -> Tensor:
        return table.index_select(0, self.indices(ids))


def find_dtype(device: torch.device, name: str, stored: torch.dtype) -> torch.dtype:
    dtype: torch.dtype = platforms.of(device).dtype(stored) if name == "auto" else getattr(torch, name)
    return dtype


def find_device(name: str | int | None) -> torch.device:
    platform = platforms.current()
    given = platform.device if name is None else str(name).strip()
    if given.isdecimal() and platform.device == "cpu":
        raise SetupError(f"there is no device {given}: torch finds no accelerator. Run `stagemesh doctor`")
    try:
        device = torch.device(f"{platform.device}:{given}" if given.isdecimal() else given)
    except RuntimeError as error:
        raise SetupError(f"option `device`: {error}") from None
    if device.type != "cpu" and not (device.type == platform.device and (device.index or 0) < platform.count()):
        shown = platform.visible and os.environ.get(platform.visible)
        hint = f"; devices count from 0 among those of {platform.visible}={shown}" if shown else ""
        raise SetupError(f"option `device`: this machine has no {device}{hint}")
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
    context: Context, options: DeviceOptions, folder: Path, prefixes: tuple[str, ...], caches: bool, room: int = 0
) -> memory.Claim | None:
    if (device := options.own_device).type == "cpu":
        return None
    weights, room = weight_bytes(folder, prefixes, options.dtype), room + options.slots * ROW_BYTES
    return memory.Claim(context.name, [device.index or 0], weights, caches, room=room)


def claim_spread(
    context: Context, devices: Sequence[torch.device], folder: Path, dtype: DType, caches: bool
) -> memory.Claim | None:
    """For a model that reads and draws images, with its layers dealt out over `devices`."""
    if devices[0].type == "cpu":
        return None
    weights = weight_bytes(folder, ("",), dtype) // len(devices)
    return memory.Claim(context.name, [device.index or 0 for device in devices], weights, caches, room=4 * memory.GB)


def claim_of(context: Context) -> memory.Claim | None:
    found: memory.Claim | None = plugins.load("stages", context.spec.kind).claim(context)
    return found


def budget(context: Context) -> memory.Budget | None:
    """None for a stage on the CPU, or with its device to itself."""
    if not context.neighbours or not (own := claim_of(context)):
        return None
    others = [claim_of(Context(name, spec, context.wake, context.cores)) for name, spec in context.neighbours]
    if not (sharing := [other for other in others if other and set(other.devices) & set(own.devices)]):
        return None
    return memory.plan(own, [own, *sharing], device_memory(own.devices[0]))


def device_memory(index: int) -> int:
    return platforms.current().memory(index)
