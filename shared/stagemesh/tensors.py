"""The list of a checkpoint's tensors, read without loading any."""

import math
from pathlib import Path

import msgspec
from msgspec import Struct

from stagemesh.errors import SetupError

INDEX, SINGLE = "model.safetensors.index.json", "model.safetensors"
RECIPES = "random_weights.json"  # stands in for the weights of `stagemesh dummy --no-weights`
PICKLES = ".pt", ".pth"
_BYTES = {"F64": 8, "I64": 8, "F32": 4, "I32": 4, "F16": 2, "BF16": 2, "I16": 2}


class Entry(Struct, omit_defaults=True):
    """A tensor in a file, or else a recipe for a random one."""

    dtype: str = ""  # as safetensors writes it
    shape: tuple[int, ...] = ()
    file: str | None = None
    seed: int = 0
    mean: float = 0
    std: float = 0
    rows: int | None = None  # those past this many are zero
    blank: int | None = None  # and so is this one
    values: list[float] | None = None  # of a table that is not learned

    @property
    def count(self) -> int:
        return math.prod(self.shape)

    @property
    def size(self) -> int:
        return self.count * _BYTES.get(self.dtype, 1)


class _Index(Struct):
    weight_map: dict[str, str]


def is_file(place: Path) -> bool:
    """Tensors are found by their folder, or by their file where a folder holds several models."""
    return place.suffix in (".safetensors", *PICKLES) and not place.is_dir()


def recipes_of(place: Path) -> Path:
    return place.with_name(f"{place.name}.{RECIPES}") if is_file(place) else place / RECIPES


def list_tensors(folder: Path) -> dict[str, Entry]:
    """Only torch can look into a pickle, so that counts as one tensor with no name."""
    path, entries = recipes_of(folder), {}
    try:
        if path.exists():
            return msgspec.json.decode(path.read_bytes(), type=dict[str, Entry])
        if is_file(path := folder) and folder.suffix in PICKLES:
            return {"": Entry("F32", (folder.stat().st_size // 4,), str(folder))}
        files = {SINGLE} if (folder / SINGLE).exists() else {one.name for one in folder.glob("*.safetensors")}
        if (path := folder / INDEX).exists():
            files = set(msgspec.json.decode(path.read_bytes(), type=_Index).weight_map.values())
        for path in [folder] if is_file(folder) else sorted(folder / file for file in files or [SINGLE]):
            with path.open("rb") as stream:
                header = stream.read(min(int.from_bytes(stream.read(8), "little"), path.stat().st_size))
            for name, entry in msgspec.json.decode(header, type=dict[str, Entry]).items():
                entries[name] = Entry(entry.dtype, entry.shape, str(path))
    except (OSError, msgspec.DecodeError) as error:
        raise SetupError(f"cannot read {path}: {error}") from None
    entries.pop("__metadata__", None)
    return entries
