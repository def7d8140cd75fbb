"""Entry points: how the core finds the services, and anyone else's additions, without importing them."""

from importlib.metadata import entry_points
from typing import Any

from stagemesh import typos
from stagemesh.errors import SetupError


def load(group: str, name: str) -> Any:
    found = entry_points(group=f"stagemesh.{group}")
    if name not in found.names:
        known = sorted(found.names)
        raise SetupError(f"{name!r} is not among the installed {group}: {', '.join(known)}.{typos.hint(name, known)}")
    try:
        return found[name].load()
    except ModuleNotFoundError as error:
        raise SetupError(
            f"{name} needs the package {error.name!r}. Install Stagemesh with its extras: pip install '.[all]'"
        ) from None


def load_all(group: str) -> list[Any]:
    return [entry.load() for entry in entry_points(group=f"stagemesh.{group}")]
