"""A call to a transformer as rows, one for each guidance branch, which can be batched with any others of their kind."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils._pytree import tree_leaves

from stagemesh_diffusion.arguments import Json
from stagemesh_diffusion.catalog import Family

VALUES_PER_TOKEN = 64  # in most families, and near enough in the others


def _latents(kwargs: Json) -> Any:
    return kwargs["x"] if "x" in kwargs else kwargs["hidden_states"]


def split(kwargs: Json, family: Family) -> list[Json]:
    count, times = len(_latents(kwargs)), kwargs.get("timestep")
    if times is not None and times.ndim == 2 and (times == times[:, :1]).all():
        # Wan2.2 gives each token a time of its own, and would work out six modulations for each, in every block.
        kwargs = kwargs | {"timestep": times[:, 0]}

    def part(name: str, value: Any, i: int) -> Any:
        batched = isinstance(value, Tensor | list) and name not in family.shared and len(value) == count
        return value[i : i + 1] if batched else value

    return [{name: part(name, value, i) for name, value in kwargs.items()} for i in range(count)]


def tokens(row: Json) -> int:
    return max(1, int(_latents(row)[0].numel()) // VALUES_PER_TOKEN)


def kind(row: Json, family: Family, pads: bool) -> Hashable:
    def sign(name: str, leaf: Any) -> Any:
        if not isinstance(leaf, Tensor):
            return leaf
        if name in family.shared:
            return leaf.shape, leaf.float().numpy().tobytes()
        return None if pads and name == family.ragged else leaf.shape

    return tuple((name, *(sign(name, leaf) for leaf in tree_leaves(row[name]))) for name in sorted(row))


def merge(rows: Sequence[Json], family: Family, shortest: int = 1) -> Json:
    """Ragged texts are padded to one length, and to `shortest`, so that each of several devices has a token."""
    merged = {}
    for name, first in rows[0].items():
        if name in family.shared or not isinstance(first, Tensor | list):
            merged[name] = first
        elif isinstance(first, list):
            merged[name] = [item for row in rows for item in row[name]]
        elif name != family.ragged:
            merged[name] = torch.cat([row[name] for row in rows])
    if family.ragged and family.ragged not in merged:
        texts = [row[family.ragged][0] for row in rows]
        lengths = torch.tensor([len(text) for text in texts])
        longest = max(shortest, int(lengths.max()))
        merged[family.ragged] = torch.stack([F.pad(text, (0, 0, 0, longest - len(text))) for text in texts])
        if lengths.min() < longest:
            merged[f"{family.ragged}_mask"] = torch.arange(longest) < lengths[:, None]
    return merged


def join(outputs: Sequence[Tensor], kwargs: Json) -> Any:
    """What the transformer would have returned for `kwargs`, from the outputs of its rows."""
    return list(outputs) if isinstance(_latents(kwargs), list) else torch.stack(list(outputs))
