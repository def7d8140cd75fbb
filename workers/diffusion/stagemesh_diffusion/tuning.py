"""The options that any of these stages applies to its models: placement, quantisation, offload and compilation."""

from collections.abc import Callable, Sequence
from typing import Any, Literal

import torch
from diffusers.models.normalization import RMSNorm
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from stagemesh import memory, platforms
from stagemesh.errors import RequestError, SetupError
from stagemesh.nn.linear import pack_linears
from stagemesh.nn.placement import DeviceOptions, Placement, thread_sharer
from stagemesh.stage import Context
from stagemesh_diffusion import zimage
from stagemesh_diffusion.source import Folder

_QUANTISERS = {
    "int8": "Int8WeightOnlyConfig", "int8-dynamic": "Int8DynamicActivationInt8WeightConfig",
    "fp8": "Float8WeightOnlyConfig", "fp8-dynamic": "Float8DynamicActivationFloat8WeightConfig",
}  # fmt: skip


class ModelOptions(DeviceOptions):
    compile: bool = False
    offload: bool = False


class LinearOptions(ModelOptions):
    """For models that are mostly attention and linear layers, which a VAE is not."""

    attention: str | None = None
    quantize: Literal["int8", "int8-dynamic", "fp8", "fp8-dynamic"] | None = None


def placement(options: ModelOptions, device: torch.device | None = None) -> Placement:
    """Several of these checkpoints are stored in float32, though their makers run them in bfloat16."""
    torch.set_grad_enabled(False)
    place = Placement.choose(device or options.own_device, options.dtype, torch.bfloat16)
    if options.offload and place.is_cpu:
        raise SetupError("option `offload` moves weights off an accelerator, and this stage runs on the CPU")
    return place


def claim(context: Context, options: ModelOptions, parts: Sequence[str], gigabytes: int) -> memory.Claim | None:
    """`gigabytes` is an estimate of the activations."""
    if (device := options.own_device).type == "cpu":
        return None
    width = 1 if isinstance(options, LinearOptions) and options.quantize else 4 if options.dtype == "float32" else 2
    weights = 0 if options.offload else Folder(context.model_path(parts)).count(parts) * width
    return memory.Claim(context.name, [device.index or 0], weights, caches=False, room=gigabytes * memory.GB)


def tune(model: Any, options: ModelOptions, place: Placement) -> Any:
    quantize = options.quantize if isinstance(options, LinearOptions) else None
    if options.compile and type(model).__name__ == "ZImageTransformer2DModel" and model.config.qk_norm:
        zimage.make_real(model)
    if isinstance(options, LinearOptions) and options.attention:
        _set_attention(model, options.attention)
    _fuse_norms(model)
    if quantize:
        _quantize(model, quantize, place)
    if options.offload:
        offload(model, place)
    else:
        model.to(place.device)
    if options.compile and getattr(model, "_repeated_blocks", None):
        model.compile_repeated_blocks()  # one block's code serves them all, so a start takes seconds and not minutes
    elif options.compile:
        model.compile()
    elif place.is_cpu and place.dtype == torch.float32 and not quantize:  # 16-bit models keep some layers wider
        pack_linears(model, place)
    return model


def _fuse_norms(model: nn.Module) -> None:
    """torch's own is one kernel on a GPU. diffusers' is six, most of them in float32."""
    for name, layer in list[tuple[str, Any]](model.named_modules()):
        if type(layer) is RMSNorm and layer.weight is not None and layer.bias is None:
            model.set_submodule(name, fused := nn.RMSNorm(layer.dim, layer.eps, device="meta"))
            fused.weight = layer.weight


def share_cores(context: Context, options: ModelOptions, place: Placement, *models: nn.Module) -> None:
    """Before each block, since another stage's work starts and ends in far less than one of these models' calls."""
    share = thread_sharer(context.cores, options.threads)
    if not place.is_cpu:  # what is left for the CPU is small, and would lose more at a barrier than it gains
        torch.set_num_threads(options.threads or min(8, torch.get_num_threads()))
        return
    for model in models:
        stacks = [] if options.compile else [one for one in model.modules() if isinstance(one, nn.ModuleList)]
        for module in (model, *(block for stack in stacks for block in stack if next(block.children(), None))):
            module.register_forward_pre_hook(torch.compiler.disable(lambda *_: share()))


def offload(model: nn.Module, place: Placement) -> None:
    """Each layer's weights come to the device for as long as it computes, while the next layer's are on their way."""
    from diffusers.hooks import apply_group_offloading

    ahead = place.device.type in ("cuda", "xpu")
    apply_group_offloading(model.cpu(), place.device, offload_type="leaf_level", use_stream=ahead)


def _set_attention(model: Any, backend: str) -> None:
    try:
        if hasattr(model, "set_attn_implementation"):  # from transformers
            model.set_attn_implementation(backend)
        elif any(hasattr(getattr(module, "processor", None), "_attention_backend") for module in model.modules()):
            model.set_attention_backend(backend)
        else:
            raise ValueError(f"{type(model).__name__} has only PyTorch's own attention")
    except (ValueError, RuntimeError, ImportError) as error:
        raise SetupError(f"option `attention`: {error}") from None


def _quantize(model: nn.Module, scheme: str, place: Placement) -> None:
    from torchao import quantization

    def in_block(module: nn.Module, name: str) -> bool:
        """The layers at either end are small and the most sensitive."""
        return isinstance(module, nn.Linear) and "lora_" not in name and any(map(str.isdigit, name.split(".")))

    if scheme == "fp8-dynamic" and (
        platforms.of(place.device) is not platforms.CUDA or torch.cuda.get_device_capability() < (8, 9)
    ):
        raise SetupError("option `quantize`: fp8-dynamic needs an NVIDIA GPU of compute capability 8.9 or more")
    quantization.quantize_(model, getattr(quantization, _QUANTISERS[scheme])(), in_block)


def give_back(place: Placement) -> None:
    """After a large request, the other stages on the device need its memory."""
    platforms.of(place.device).give_back(above=4 * memory.GB)


def moved[T](tree: T, device: torch.device | str) -> T:
    result: T = tree_map_only(Tensor, lambda tensor: tensor.to(device), tree)
    return result


class Runner:
    """Runs a model's work. It compares compiled code with plain code once, and names a lack of memory."""

    def __init__(self, options: ModelOptions, place: Placement) -> None:
        self._unchecked, self._tolerance = options.compile, 1e-3 if place.dtype == torch.float32 else 0.1

    def __call__[T](self, work: Callable[[], T]) -> T:
        try:
            result = moved(work(), "cpu")
            if self._unchecked:
                self._unchecked = False
                with torch.compiler.set_stance("force_eager"):
                    self._compare(result, moved(work(), "cpu"))
            return result
        except (MemoryError, RuntimeError) as error:
            # On a CPU it is a plain RuntimeError, from torch's allocator or from oneDNN's.
            signs = ("can't allocate memory", "out of memory", "could not execute a primitive", "bad_alloc")
            if not isinstance(error, MemoryError | torch.OutOfMemoryError) and not any(s in str(error) for s in signs):
                raise
        raise OutOfMemory  # out here, the traceback has let go of the activations

    def _compare(self, compiled: Any, plain: Any) -> None:
        for ours, theirs in zip(tree_leaves(compiled), tree_leaves(plain), strict=True):
            if (
                isinstance(ours, Tensor)
                and not (ours.float() - theirs.float()).norm() <= self._tolerance * theirs.float().norm()
            ):
                raise RequestError("The compiled model disagrees with the plain one; turn `compile` off.", status=500)


class OutOfMemory(RequestError):
    def __init__(self) -> None:
        message = "This request needs more memory than the server has. Ask for a smaller size or fewer frames."
        super().__init__(message, "size", 413, "out_of_memory")
