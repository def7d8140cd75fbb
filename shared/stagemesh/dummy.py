"""`stagemesh dummy`: a checkpoint with a real model's layout and seeded random weights.

A family writes its configs and lists its tensors. They are drawn by fan-in, so that every weight shapes the output:
with a library's default initialisation, speech is silence and a comparison of it shows nothing.
"""

import json
import math
import zlib
from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, Literal

import msgspec

from stagemesh import plugins
from stagemesh.checkpoint import PIPELINE, read_json
from stagemesh.errors import SetupError
from stagemesh.tensors import INDEX, PICKLES, SINGLE, Entry, is_file, recipes_of

Size = Literal["tiny", "small", "full"]
Shapes = dict[str, tuple[int, ...]]
Rules = dict[str, dict[str, float]]
Layout = dict[str, dict[str, Entry]]  # the tensors of each folder, or of each file
SHARD = 4 << 30


def write_json(file: Path, content: Any) -> None:
    file.parent.mkdir(exist_ok=True)
    file.write_text(json.dumps(content, indent=1) + "\n")


def pick[T](size: Size, tiny: T, small: T, full: T) -> T:
    return {"tiny": tiny, "small": small, "full": full}[size]


def biased(name: str, outputs: int, *rest: int) -> Shapes:
    """A linear layer, a convolution or a norm."""
    return {f"{name}.weight": (outputs, *rest), f"{name}.bias": (outputs,)}


def under(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def normed(name: str, *shape: int, bias: int | None = None) -> Shapes:
    """A convolution with weight norm."""
    lengths = shape[0], *[1] * len(shape[1:])
    parts = {"parametrizations.weight.original0": lengths, "parametrizations.weight.original1": shape}
    return under(name, parts | {"bias": (bias or shape[0],)})


def choose_variant(variant: str | None, variants: Sequence[str]) -> str:
    """The first is the default."""
    for known in variants:
        if (variant or known).lower().replace("-", "").replace("_", "") == known.lower().replace("-", ""):
            return known
    raise SetupError(f"unknown variant {variant!r}; this family has {', '.join(variants)}")


def recipes(shapes: Shapes, dtype: str, special: Mapping[str, Mapping[str, float]]) -> dict[str, Entry]:
    """`special` maps patterns of names to a `gain` on the usual spread, a `mean`, a `std`, `rows` or `blank`."""
    entries = {}
    for name, shape in shapes.items():
        rule = {key: value for glob, one in special.items() if fnmatchcase(name, glob) for key, value in one.items()}
        mean, std = (1, 0.1) if name.endswith("weight") else (0, 0.05)  # a vector is a norm's weight, or like a bias
        if len(shape) > 1:
            mean, std = 0, rule.get("gain", 1) / math.prod(shape[1:]) ** 0.5
        rows, blank = (int(rule[key]) if key in rule else None for key in ("rows", "blank"))
        entries[name] = Entry(dtype, shape, None, 0, rule.get("mean", mean), rule.get("std", std), rows, blank)
    return entries


def write(family: str, folder: Path, size: Size, variant: str | None, seed: int, weights: bool) -> int:
    """Returns the number of parameters."""
    make = plugins.load("dummies", family)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise SetupError(f"{folder} is not empty")
        layout: Layout = make(folder, size, variant)
        for part, entries in layout.items():
            for name, entry in entries.items():
                entry.seed = zlib.crc32(f"{seed}/{part if (folder / PIPELINE).exists() else ''}{name}".encode())
            save(folder / part, entries, weights)
    except OSError as error:
        raise SetupError(f"cannot write {folder}: {error}") from None
    return sum(entry.count for entries in layout.values() for entry in entries.values())


def save(folder: Path, entries: dict[str, Entry], weights: bool) -> None:
    import safetensors.torch
    import torch
    from rich.progress import track

    from stagemesh.nn.weights import random_tensor

    if not weights:
        recipes_of(folder).write_bytes(msgspec.json.encode(entries))
        return
    if is_file(folder):
        tensors = {name: random_tensor(entry, torch.device("cpu")) for name, entry in entries.items()}
        (torch.save if folder.suffix in PICKLES else safetensors.torch.save_file)(tensors, folder)
        return
    shards: list[list[str]] = []
    total = 0
    for name, entry in entries.items():
        if total >= len(shards) * SHARD:
            shards.append([])
        shards[-1].append(name)
        total += entry.size
    from_diffusers = (folder.parent / PIPELINE).exists() and "_class_name" in read_json(folder / "config.json")
    stem = "diffusion_pytorch_" if from_diffusers else ""
    files = [f"{stem}model-{i:05}-of-{len(shards):05}.safetensors" for i in range(1, len(shards) + 1)]
    for file, names in track(list(zip(files, shards, strict=True)), "Writing", disable=len(shards) == 1):
        tensors = {name: random_tensor(entries[name], torch.device("cpu")) for name in names}
        safetensors.torch.save_file(tensors, folder / (file if len(shards) > 1 else stem + SINGLE), {"format": "pt"})
    if len(shards) > 1:
        places = {name: file for file, names in zip(files, shards, strict=True) for name in names}
        write_json(folder / (stem + INDEX), {"metadata": {"total_size": total}, "weight_map": places})
