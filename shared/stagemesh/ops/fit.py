"""Whether models fit this machine. Nothing is loaded, and no weights are downloaded."""

from collections import Counter
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

import psutil
from huggingface_hub import constants

from stagemesh import memory, platforms, plugins
from stagemesh.checkpoint import FILES, Checkpoint
from stagemesh.errors import SetupError
from stagemesh.graph import StageSpec
from stagemesh.memory import GB
from stagemesh.stage import Context
from stagemesh.tensors import PICKLES, RECIPES, list_tensors

Replicas = Sequence[tuple[str, StageSpec]]
PROCESS = 0.5 * GB  # a worker's libraries and activations, roughly


class Finding(NamedTuple):
    text: str
    fix: str | None = None  # None where all is well
    fatal: bool = True


def nearest_existing(path: Path) -> Path:
    """Where a folder that has not been made yet will be."""
    return next(one for one in (path, *path.absolute().parents) if one.exists())


def check(replicas: Replicas) -> Iterator[Finding]:
    for kind in dict.fromkeys(spec.kind for _, spec in replicas):
        plugins.load("stages", kind)
    stages = [(Checkpoint(spec.model, spec.revision), name) for name, spec in replicas if spec.model]
    copies = {checkpoint: count for (checkpoint, _), count in sorted(Counter(stages).items(), key=lambda pair: pair[1])}
    sizes = {checkpoint: checkpoint.sizes() for checkpoint in copies}
    if missing := sum(size.missing for size in sizes.values()):
        cache = Path(constants.HF_HUB_CACHE)
        free = psutil.disk_usage(str(nearest_existing(cache))).free
        fix = None if missing < free else "Make room, or set HF_HOME to a folder on another disk"
        yield Finding(f"{missing / GB:.1f} GiB are still to be downloaded, and {cache} has {free / GB:.0f} free", fix)
    platform = platforms.current() if find_spec("torch") else platforms.CPU
    if platform.device == "cpu":
        weights = sum(n * _in_float32(one, sizes[one].total, sizes[one].missing) for one, n in copies.items())
        needed, ram = weights + PROCESS * len(replicas), psutil.virtual_memory().total
        fix = "Use a GPU, fewer replicas or a smaller model. `--set STAGE.dtype=bfloat16` halves a stage's weights"
        text = f"In float32 the workers need up to about {needed / GB:.1f} of {ram / GB:.1f} GiB"
        yield Finding(text, fix if needed > ram else None)
    elif missing:
        weights, total = sum(size.total for size in sizes.values()), sum(map(platform.memory, range(platform.count())))
        fix = "Quantise or offload a stage, or use more devices. Once downloaded, each stage is checked exactly"
        text = f"The files hold {weights / GB:.1f} GiB, and the devices {total / GB:.1f}"
        yield Finding(text, fix if weights > memory.USABLE * total else None, fatal=False)
    else:
        yield from _plan(replicas)


def _in_float32(checkpoint: Checkpoint, size: int, missing: int) -> int:
    """What is not here yet is taken to be in 16 bits."""
    if missing or not (path := checkpoint.download()).is_dir():
        return size if checkpoint.model.endswith(".onnx") else 2 * size
    places = {file.parent for kind in ("*.safetensors", RECIPES) for file in path.rglob(kind)}
    places |= {file for file in path.iterdir() if file.suffix in PICKLES and file.name in FILES}
    places |= {file.with_name(file.name.removesuffix(f".{RECIPES}")) for file in path.glob(f"*.{RECIPES}")}
    return sum(4 * entry.count for place in places for entry in list_tensors(place).values())


def _plan(replicas: Replicas) -> Iterator[Finding]:
    """The plan that the workers will make."""
    from stagemesh.nn.placement import claim_of, device_memory

    contexts = (Context(name, spec, lambda: None, lambda: 1) for name, spec in replicas)
    claims = [claim for claim in map(claim_of, contexts) if claim]
    for claim in claims:
        try:
            budget = memory.plan(claim, claims, device_memory(claim.devices[0]))
        except SetupError as error:
            yield Finding(f"{claim.stage}: {error}", "")
        else:
            where, cache = ",".join(map(str, claim.devices)), f", {budget.cache / GB:.1f} of cache" * claim.caches
            yield Finding(f"{claim.stage} fits on device {where}: {claim.weights / GB:.1f} GiB of weights{cache}")
