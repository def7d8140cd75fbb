"""A checkpoint's tensors by name. Each is read when it is asked for, so a stage touches only its own."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatchcase
from functools import cache, partial
from itertools import count
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor, nn

from stagemesh.errors import SetupError
from stagemesh.tensors import Entry, list_tensors

DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "I64": torch.int64}


def random_tensor(entry: Entry, device: torch.device) -> Tensor:
    if entry.values:
        return torch.tensor(entry.values).view(entry.shape).to(device, DTYPES[entry.dtype])
    generator = torch.Generator(device).manual_seed(entry.seed)
    tensor = torch.randn(entry.shape, generator=generator, device=device).mul_(entry.std).add_(entry.mean)
    if entry.rows is not None:
        tensor[entry.rows :] = 0
    if entry.blank is not None:
        tensor[entry.blank] = 0
    return tensor.to(DTYPES[entry.dtype])


def read_pickle(file: Path) -> Any:
    """Tensors and plain containers; no code is run."""
    try:
        return torch.load(file, "cpu", weights_only=True)
    except (OSError, RuntimeError, UnpicklingError) as error:
        raise SetupError(f"cannot read {file}: {error}") from None


@dataclass(frozen=True)
class Weights:
    """`weights / "model"` is a view of the names under that prefix."""

    origin: str
    _names: frozenset[str]
    _unread: set[str]
    _read: Callable[[str], Tensor]
    _prefix: str = ""

    @classmethod
    def open(cls, folder: Path, device: torch.device) -> "Weights":
        """Tensors stay mapped from their files. Random ones are made on `device`."""
        if "" in (entries := list_tensors(folder)):  # a pickle, which a trainer may have wrapped
            saved = read_pickle(folder)
            tensors = {name.removeprefix("generator."): one for name, one in saved.get("state_dict", saved).items()}
            return cls(str(folder), frozenset(tensors), set(tensors), tensors.__getitem__)
        opened: Callable[[str], Any] = cache(lambda file: safe_open(file, "pt"))

        def read(name: str) -> Tensor:
            entry = entries[name]
            try:
                return opened(entry.file).get_tensor(name) if entry.file else random_tensor(entry, device)
            except SafetensorError as error:
                raise SetupError(f"cannot read {entry.file}: {error}") from None

        return cls(str(folder), frozenset(entries), set(entries), read)

    @classmethod
    def take(cls, tensors: dict[str, Tensor]) -> "Weights":
        """Each can be read once, which lets go of it."""
        return cls("the model", frozenset(tensors), set(tensors), tensors.pop)

    def __truediv__(self, name: str | int) -> "Weights":
        return replace(self, _prefix=f"{self._prefix}{name}.")

    def __contains__(self, name: str) -> bool:
        return self._prefix + name in self._names

    def __iter__(self) -> Iterator[str]:
        return (name.removeprefix(self._prefix) for name in self._names if name.startswith(self._prefix))

    def __getitem__(self, name: str) -> Tensor:
        self.require([name])
        self._unread.discard(self._prefix + name)
        return self._read(self._prefix + name)

    def derive(self, makers: Mapping[str, Callable[[], Tensor]]) -> "Weights":
        """With more tensors, each made when it is asked for. So another layout can be read as one of ours."""
        made, read = {self._prefix + name: make for name, make in makers.items()}, self._read
        return replace(self, _names=self._names.union(made), _read=lambda name: made.get(name, partial(read, name))())

    def unnormed(self) -> "Weights":
        """With the plain `weight` of each layer that was trained with weight norm."""

        def fold(lengths: str, directions: str) -> Tensor:
            return torch._weight_norm(self[directions].float(), self[lengths].float())

        forms = ("weight_g", "weight_v"), ("parametrizations.weight.original0", "parametrizations.weight.original1")
        stems = [(name.removesuffix(g), g, v) for name in self._names for g, v in forms if name.endswith(g)]
        return self.derive({f"{stem}weight": partial(fold, stem + g, stem + v) for stem, g, v in stems})

    def count(self, name: str) -> int:
        """Of the layers numbered from 0 that each have this tensor."""
        return next(index for index in count() if f"{index}.{name}" not in self)

    def require(self, names: Iterable[str]) -> None:
        if missing := [self._prefix + name for name in names if name not in self]:
            raise SetupError(f"{self.origin} lacks these weights: {_some(missing)}")

    def fill[M: nn.Module](self, module: M, rename: Callable[[str], str] = str) -> M:
        """Loads a module that was built without values. `rename` gives the stored name of each of its tensors."""
        wanted = module.state_dict()
        self.require(map(rename, wanted))
        try:
            module.load_state_dict({name: self[rename(name)] for name in wanted}, assign=True)
        except RuntimeError as error:
            raise SetupError(f"{self.origin}, under {self._prefix}: {error}") from None
        return module.eval().requires_grad_(False)

    def finish(self, *skipped: str) -> None:
        """Checks that every tensor in the checkpoint was read, but for those that match a pattern in `skipped`."""
        if unexpected := [name for name in self._unread if not any(fnmatchcase(name, glob) for glob in skipped)]:
            raise SetupError(f"{self.origin} has weights that its model has no place for: {_some(unexpected)}")


def _some(names: list[str]) -> str:
    return ", ".join(sorted(names)[:8]) + (f" and {len(names) - 8} more" if len(names) > 8 else "")
