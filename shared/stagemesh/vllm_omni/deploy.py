"""vLLM-Omni's deploy file, read into its keys for each stage."""

from collections.abc import Callable
from pathlib import Path

from stagemesh import targets
from stagemesh.errors import SetupError
from stagemesh.vllm_omni.keys import Json

MOST_BASES = 16


def _by_id(stages: object, file: Path) -> dict[str, Json]:
    if not isinstance(stages, list) or not all(isinstance(one, dict) and "stage_id" in one for one in stages):
        raise SetupError(f"{file}: `stages` must be a list, and each needs a `stage_id`")
    return {str(one["stage_id"]): {key: value for key, value in one.items() if key != "stage_id"} for one in stages}


def _load(file: Path, depth: int = 0) -> Json:
    if not isinstance(content := targets.read_yaml(file), dict) or depth > MOST_BASES:
        raise SetupError(f"{file} is not a deploy file, or its `base_config` leads in a circle")
    if "stage_args" in content:
        raise SetupError(f"{file}: `stage_args` is an older format, which vLLM-Omni refuses too; use `stages`")
    for layer in (content, *(content.get("platforms") or {}).values()):
        layer["stages"] = _by_id(layer.get("stages") or [], file)
    base = content.pop("base_config", None)
    return targets.merge(_load(file.parent / base, depth + 1) if base else {}, content)


def read(file: Path, platform: Callable[[], str], unused: set[str]) -> tuple[Json, dict[str, Json]]:
    """The keys for every stage, and those of each by its number."""
    try:
        content = _load(file)
        if platforms := content.pop("platforms", None):
            targets.merge(content, platforms.get(platform(), {}))
        for label, connector in (content.pop("connectors", None) or {}).items():
            if connector["name"] != "SharedMemoryConnector":
                message = "tensors go by shared memory on one host, and through NATS between hosts"
                raise SetupError(f"{file}: the connector {connector['name']} ({label}) is not supported: {message}")
            unused |= set(connector.get("extra") or ())
    except (AttributeError, KeyError, TypeError):
        raise SetupError(f"{file}: `base_config`, `platforms` or `connectors` is not in vLLM-Omni's form") from None
    for key in ("pipeline", "edges"):
        if content.pop(key, None):
            raise SetupError(f"{file}: `{key}` is not supported: the graph is the checkpoint's, or a pipeline file's")
    stages = content.pop("stages")
    for stage in stages.values():
        for key in ("input_connectors", "output_connectors"):  # they can name only the one kind
            stage.pop(key, None)
    return content, stages
