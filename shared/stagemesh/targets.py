"""Turns the TARGET of a command into a pipeline whose weights are pinned."""

import hashlib
import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import yaml
from msgspec.structs import replace

from stagemesh import plugins, typos
from stagemesh.checkpoint import Checkpoint
from stagemesh.errors import SetupError
from stagemesh.graph import Pipeline, StageSpec

PRESETS = Path(__file__).parent / "presets"
MAX_REPLICAS = 256


class _Loader(yaml.SafeLoader):
    """Refuses a repeated key, where PyYAML would silently drop the first of two stages."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        keys = [key.value for key, _ in node.value]
        for key in keys:
            if keys.count(key) > 1:
                raise yaml.MarkedYAMLError(problem=f"{key!r} is given twice", problem_mark=node.start_mark)
        return super().construct_mapping(node, deep)


def resolve(target: str, revision: str | None = None) -> Pipeline:
    preset = PRESETS / f"{target}.yaml"
    file = preset if target.isidentifier() and preset.exists() else Path(target)
    if revision and file.exists():
        raise SetupError(f"--revision is for hub ids, not {target!r}; in a pipeline file, give a stage a `revision`")
    pipeline = _read(file) if file.suffix.lower() in (".yaml", ".yml") else _recognise(Checkpoint(target, revision))
    for stage in pipeline.stages.values():
        if stage.model:
            checkpoint = Checkpoint(stage.model, stage.revision)
            if checkpoint.local:
                stage.model = str(Path(stage.model).absolute())
            else:
                stage.revision = checkpoint.identity()
    return pipeline


def read_yaml(file: Path) -> Any:
    try:
        return yaml.load(file.read_bytes(), _Loader)
    except (OSError, yaml.YAMLError) as error:
        raise SetupError(f"{file}: {' '.join(str(error).split())}") from None


def _read(file: Path) -> Pipeline:
    pipeline = typos.convert(read_yaml(file), Pipeline, str(file))
    for stage in pipeline.stages.values():
        if stage.model and (beside := file.parent / Path(stage.model).expanduser()).exists():
            stage.model = str(beside)
    return pipeline


def _recognise(checkpoint: Checkpoint) -> Pipeline:
    config = checkpoint.config()
    for family in plugins.load_all("families"):
        if stages := family(config):
            for stage in stages.values():
                stage.model, stage.revision = checkpoint.model, checkpoint.revision
            path = Path(checkpoint.model).absolute()
            name = path.name if checkpoint.local or checkpoint.model.count("/") > 1 else checkpoint.model
            return Pipeline(name.removesuffix(".onnx"), stages)
    raise SetupError(f"no installed model family recognises {checkpoint.model!r} ({config.get('architectures')})")


def fingerprint(pipeline: Pipeline) -> str:
    """Changes with the name, the graph and the weights. Options may differ between replicas, so they do not count."""
    stages = [
        (name, s.worker, s.cls, s.inputs, s.output, s.model and Checkpoint(s.model, s.revision).identity())
        for name, s in sorted(pipeline.stages.items())
    ]
    return hashlib.sha256(msgspec.json.encode([pipeline.name, stages])).hexdigest()[:16]


def match(stages: Iterable[tuple[str, str]], reference: str) -> tuple[str, str]:
    """Looks up STAGE or PIPELINE/STAGE among pairs of those names."""
    every = {"/".join(pair): pair for pair in stages}
    matches = [full for full, (_, name) in every.items() if reference in (full, name)]
    if len(matches) != 1:
        problem = "is ambiguous" if matches else "is not a stage"
        raise SetupError(f"{reference!r} {problem}; use one of: {', '.join(matches or every) or '(there are none)'}")
    return every[matches[0]]


def find_stage(pipelines: Sequence[Pipeline], reference: str) -> tuple[Pipeline, str]:
    owner, stage = match(((pipeline.name, name) for pipeline in pipelines for name in pipeline.stages), reference)
    return next(pipeline for pipeline in pipelines if pipeline.name == owner), stage


def resolve_all(names: Sequence[str], revision: str | None, assignments: Sequence[str]) -> list[Pipeline]:
    pipelines = [resolve(name, revision) for name in names]
    if len({pipeline.name for pipeline in pipelines}) < len(pipelines):
        raise SetupError(f"two targets have the same name: {', '.join(pipeline.name for pipeline in pipelines)}")
    override(pipelines, assignments)
    return pipelines


def count_replicas(pipelines: Sequence[Pipeline], assignments: Sequence[str]) -> dict[tuple[str, str], tuple[int, int]]:
    """Reads each STAGE=N or STAGE=MIN:MAX. The count of a stage is that of all in its process."""
    counts: dict[tuple[str, str], tuple[int, int]] = {}
    for assignment in (piece.strip() for given in assignments for piece in given.split(",")):
        found = re.fullmatch(r"(.+)=(\d{1,9})(?::(\d{1,9}))?", assignment)
        if not (found and (least := int(found[2])) <= (most := int(found[3] or least)) <= MAX_REPLICAS):
            raise SetupError(f"expected STAGE=N or STAGE=MIN:MAX, from 0 to {MAX_REPLICAS}, not {assignment!r}")
        pipeline, stage = find_stage(pipelines, found[1])
        (group,) = (group for group in pipeline.processes if stage in group)
        counts |= {(pipeline.name, name): (least, most) for name in group}
    return counts


def replicas(
    pipelines: Sequence[Pipeline], counts: Mapping[tuple[str, str], tuple[int, int]]
) -> list[tuple[str, StageSpec]]:
    """Every replica that one machine may run at once."""
    return [
        (f"{pipeline.name}/{name}", replace(spec, options=spec.options | ({"replica": i} if spec.is_spread else {})))
        for pipeline in pipelines
        for name, spec in pipeline.stages.items()
        for i in range(max(1, *counts.get((pipeline.name, name), (1, 1))))
    ]


def nest(keys: Sequence[str], value: Any) -> Any:
    return {keys[0]: nest(keys[1:], value)} if keys else value


def merge(base: dict[str, Any], over: Mapping[str, Any]) -> dict[str, Any]:
    """In place, and to any depth."""
    for key, value in over.items():
        below = base[key] if isinstance(base.get(key), dict) else {}
        base[key] = merge(dict(below), value) if isinstance(value, Mapping) else value
    return base


def read_assignment(assignment: str) -> tuple[str, list[str], Any]:
    path, equals, value = assignment.partition("=")
    prefix, slash, rest = path.rpartition("/")
    stage, *keys = rest.split(".")
    if not equals or not keys:
        raise SetupError(f"--set takes STAGE.OPTION=VALUE, not {assignment!r}")
    try:
        return prefix + slash + stage, keys, yaml.safe_load(value)
    except yaml.YAMLError as error:
        raise SetupError(f"--set {assignment}: {' '.join(str(error).split())}") from None


def override(pipelines: Sequence[Pipeline], assignments: Sequence[str]) -> None:
    """Applies each STAGE.OPTION=VALUE, where OPTION may be dotted and VALUE is YAML."""
    for assignment in assignments:
        stage, keys, value = read_assignment(assignment)
        pipeline, name = find_stage(pipelines, stage)
        options = pipeline.stages[name].options
        try:
            for key in keys[:-1]:
                options = options.setdefault(key, {})
            options[keys[-1]] = value
        except (TypeError, AttributeError) as error:
            raise SetupError(f"--set {assignment}: {error}") from None
