"""Context parallelism: each process of a group holds a share of the tokens, and attends by diffusers' Ulysses."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from diffusers import ContextParallelConfig, ParallelConfig
from diffusers.models._modeling_parallel import ContextParallelInput, ContextParallelOutput, gather_size_by_comm
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh

from stagemesh import platforms
from stagemesh.nn.placement import Placement


def plan(model: Any) -> tuple[dict[str, Any], list[str]]:
    """Which inputs of which modules are split, and after which modules the tokens are gathered."""
    if hasattr(model, "noise_refiner"):  # diffusers has no plan for Z-Image, which is three stacks of one block
        stacks, split = ("noise_refiner", "context_refiner", "layers"), ContextParallelInput(1)
        inputs = {f"{stack}.{at}": {name: split} for stack in stacks for at, name in (("0", "x"), ("*", "freqs_cis"))}
        return inputs, [f"{stack}.{len(getattr(model, stack)) - 1}" for stack in stacks]
    given, modules = model._cp_plan or {}, dict(model.named_modules())
    outputs = [name for name, one in given.items() if isinstance(one, ContextParallelOutput)]
    return {name: one for name, one in given.items() if name not in outputs}, [one for one in outputs if one in modules]


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _gather(module: Any, inputs: Any, output: Tensor) -> Tensor:
    """Takes the place of diffusers' own, which needs shares of one size unless the backend is NCCL."""
    sizes = gather_size_by_comm(output.shape[1], dist.group.WORLD)
    padded = F.pad(output, (0, 0, 0, max(sizes) - output.shape[1])).contiguous()
    dist.all_gather(shares := [torch.empty_like(padded) for _ in sizes], padded)
    return torch.cat([share[:, :size] for share, size in zip(shares, sizes, strict=True)], 1)


def split(models: list[Any], place: Placement, meeting: str, rank: int, width: int) -> None:
    """`enable_parallelism` would choose the device itself, and cannot choose a CPU."""
    own = "" if place.is_cpu else f",{place.device.type}:{platforms.of(place.device).collectives}"
    dist.init_process_group(f"cpu:gloo{own}", init_method=f"file://{meeting}", rank=rank, world_size=width)
    config = ParallelConfig(ContextParallelConfig(ulysses_degree=width, ulysses_anything=True))
    mesh = init_device_mesh(place.device.type, (1, width), mesh_dim_names=("ring", "ulysses"))
    config.setup(rank, width, place.device, mesh=mesh)
    for model in models:
        inputs, outputs = plan(model)
        model._parallel_config = config
        model._apply_context_parallel(config, inputs)
        for name in outputs:
            model.get_submodule(name).register_forward_hook(_gather)
