"""What differs between kinds of hardware. Importing this does not import torch.

The vendors' plug-ins load themselves with torch, and give it a module such as `torch.npu` that mirrors `torch.cuda`.
"""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from stagemesh import plugins
from stagemesh.errors import SetupError


@dataclass(frozen=True)
class Platform:
    """Register an instance under the entry point `stagemesh.platforms`. A subclass may override any method."""

    name: str
    device: str  # torch's name for its devices
    visible: str | None = None  # the variable that hides devices from a process
    collectives: str = "gloo"
    loopback: str | None = None  # the variable that names the collectives' network interface
    graph: str | None = None  # the device module's class of recorded graphs
    graph_options: Mapping[str, Any] = field(default_factory=dict)
    graphs_by_default: bool = False
    driver: str | None = None  # a path that exists where such a device is installed
    install: str = ""  # how to get a torch that can use it

    @property
    def module(self) -> Any:
        import torch

        return torch.get_device_module(self.device)

    def present(self) -> bool:
        import torch

        found = torch.accelerator.current_accelerator(check_available=True)
        return self.device == "cpu" or bool(found and found.type == self.device)

    def count(self) -> int:
        """Of the devices that this process can see."""
        import torch

        return torch.accelerator.device_count()

    def dtype(self, stored: Any) -> Any:
        """The type to compute in by default. float16 is no stand-in for bfloat16: it overflows."""
        import torch

        narrow = self.device != "cpu" and (stored != torch.bfloat16 or self.module.is_bf16_supported())
        return stored if narrow else torch.float32

    def memory(self, index: int) -> int:
        return int(self.module.get_device_properties(index).total_memory)

    def reserved(self) -> int:
        """The bytes that this process has taken from the current device."""
        return 0 if self.device == "cpu" else int(self.module.memory_reserved())

    def give_back(self, above: int = 0) -> None:
        """torch keeps freed memory for its own process. This returns it, if there are more than `above` bytes."""
        if (reserved := self.reserved()) and reserved - self.module.memory_allocated() > above:
            self.module.empty_cache()

    def describe(self, index: int) -> str:
        return str(self.module.get_device_name(index))


class _Cuda(Platform):
    """torch for ROCm calls its devices `cuda` too."""

    def present(self) -> bool:
        import torch

        return super().present() and bool(torch.version.hip) == (self.name == "rocm")


_OWN_THREAD = {"capture_error_mode": "thread_local"}  # other stages of the process work on during a recording
_INDEX = "pip install --force-reinstall torch torchvision --index-url https://download.pytorch.org/whl/"

CPU = Platform("cpu", "cpu", loopback="GLOO_SOCKET_IFNAME")
CUDA = _Cuda(
    "cuda", "cuda", "CUDA_VISIBLE_DEVICES", "nccl", "NCCL_SOCKET_IFNAME", "CUDAGraph", _OWN_THREAD, True,
    "/dev/nvidiactl", "pip install --force-reinstall torch torchvision; PyPI's build needs a driver for CUDA 13",
)  # fmt: skip
ROCM = _Cuda(
    "rocm", "cuda", "HIP_VISIBLE_DEVICES", "nccl", "NCCL_SOCKET_IFNAME", "CUDAGraph", _OWN_THREAD,
    driver="/dev/kfd", install=_INDEX + "rocmX.Y, with your version of ROCm",
)  # fmt: skip
XPU = Platform(
    "xpu", "xpu", "ZE_AFFINITY_MASK", "xccl", None, "XPUGraph", driver="/sys/bus/pci/drivers/xe", install=_INDEX + "xpu"
)
NPU = Platform(
    "npu", "npu", "ASCEND_RT_VISIBLE_DEVICES", "hccl", None, "NPUGraph", _OWN_THREAD,
    driver="/dev/davinci_manager", install="install CANN, then the torch-npu whose version is your torch's",
)  # fmt: skip
MUSA = Platform(
    "musa", "musa", "MUSA_VISIBLE_DEVICES", "mccl", None, "MUSAGraph", _OWN_THREAD,
    driver="/dev/mtgpu.0", install="install the MUSA SDK, then Moore Threads' torch and torch_musa",
)  # fmt: skip


@cache
def installed() -> dict[str, Platform]:
    return {platform.name: platform for platform in plugins.load_all("platforms")}


def current() -> Platform:
    """The one that STAGEMESH_PLATFORM names, or else the accelerator that torch can use, or else the CPU."""
    if name := os.environ.get("STAGEMESH_PLATFORM"):
        if not (platform := installed().get(name)):
            raise SetupError(f"STAGEMESH_PLATFORM is {name!r}, which is not among: {', '.join(sorted(installed()))}")
        if not platform.present():
            raise SetupError(f"STAGEMESH_PLATFORM is {name!r}, but torch finds no such device. Run `stagemesh doctor`")
        return platform
    import torch

    if not (found := torch.accelerator.current_accelerator(check_available=True)):
        return CPU
    known = (one for one in installed().values() if one.device != "cpu" and one.present())
    return next(known, Platform(found.type, found.type))


def of(device: Any) -> Platform:
    """A stage may run on the CPU of a machine that has an accelerator."""
    return platform if (platform := current()).device == device.type else CPU
