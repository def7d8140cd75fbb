"""`stagemesh export`: a compose file or Helm values for any pipelines.

Both hold each pipeline whole, with its options applied and its weights pinned, so that a replica which starts next
month joins the same queues.
"""

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import yaml

from stagemesh import targets
from stagemesh.checkpoint import Checkpoint
from stagemesh.errors import SetupError
from stagemesh.graph import Pipeline

_TAKEN = ("gateway", "nats", "memory")
_RESOURCES = {"cuda": "nvidia.com/gpu", "rocm": "amd.com/gpu", "xpu": "gpu.intel.com/xe"}


class _Service(NamedTuple):
    name: str
    pipeline: Pipeline
    stages: list[str]
    least: int
    most: int


def _slug(text: str, length: int = 24) -> str:
    return re.sub("[^a-z0-9]+", "-", text.rpartition("/")[2].lower())[:length].strip("-") or "model"


def _dump(value: Any) -> str:
    return yaml.safe_dump(msgspec.to_builtins(value), sort_keys=False, default_flow_style=None, allow_unicode=True)


def _literal(text: str) -> str:
    """compose would read a dollar as the start of a variable."""
    return text.replace("$", "$$")


def _local_paths(pipeline: Pipeline) -> Iterator[Path]:
    """Its checkpoints, and any file that an option names by its absolute path, such as a LoRA."""

    def within(value: Any) -> Iterator[Path]:
        if isinstance(value, dict):
            for inner in value.values():
                yield from within(inner)
        elif isinstance(value, str) and re.fullmatch(r"/[^\n\0]{1,250}", value) and Path(value).exists():
            yield Path(value)

    for stage in pipeline.stages.values():
        yield from within(stage.options)
        if stage.model and Checkpoint(stage.model).local:
            yield (path := Path(stage.model))
            yield from [Path(f"{path}.json")] * path.is_file()


class Deployment:
    def __init__(
        self, names: Sequence[str], revision: str | None, options: Sequence[str], counts: Sequence[str], platform: str
    ) -> None:
        self._pipelines, self._platform = targets.resolve_all(names, revision, options), platform
        ranges, several = targets.count_replicas(self._pipelines, counts), len(self._pipelines) > 1
        self._services = []
        for pipeline in self._pipelines:
            for stages in pipeline.processes:
                name = _slug("-".join(stages), 32)
                name = f"{_slug(pipeline.name)}-{name}" if several or name in _TAKEN else name
                self._services.append(_Service(name, pipeline, stages, *ranges.get((pipeline.name, stages[0]), (1, 1))))
        if len({one.name for one in self._services}) < len(self._services):
            raise SetupError(f"two services would have one name: {', '.join(one.name for one in self._services)}")

    def compose(self) -> str:
        def extending(template: str) -> dict[str, Any]:
            return {"extends": {"file": "compose/templates.yaml", "service": template}}

        models = _literal(json.dumps([pipeline.name for pipeline in self._pipelines]))
        gateway = {
            "depends_on": [one.name for one in self._services],
            "environment": {"STAGEMESH_EXPECTED_MODELS": models},
        }
        services, configs = {"gateway": extending("gateway") | gateway}, {}
        for name, pipeline, stages, least, most in self._services:
            if least < most:
                raise SetupError(f"compose cannot follow the load; give {name} one count, or use `serve` or Helm")
            if least > 1 and any(pipeline.stages[stage].is_spread for stage in stages):
                raise SetupError(f"compose's replicas are alike, so those of {name} cannot each have their `devices`")
            # The name changes with the content, which is how compose knows to start the workers again.
            key = f"pipeline-{hashlib.sha256((text := _dump(pipeline)).encode()).hexdigest()[:8]}"
            configs[key] = {"content": _Block(_literal(text))}
            paths = [_literal(str(path)) for path in dict.fromkeys(_local_paths(pipeline))]
            services[name] = extending(self._platform) | {
                "command": ["worker", f"/{key}.yaml", "--stage", ",".join(stages)],
                "configs": [{"source": key, "target": f"/{key}.yaml"}],
                "scale": least,
                "volumes": [{"type": "bind", "source": path, "target": path, "read_only": True} for path in paths],
            }
        project = "-".join(["stagemesh", *(_slug(pipeline.name) for pipeline in self._pipelines)])
        file = {"name": project, "include": ["compose/base.yaml"], "services": services, "configs": configs}
        return yaml.dump(file, Dumper=_Dumper, sort_keys=False, default_flow_style=None, allow_unicode=True)

    def helm(self) -> str:
        keys = {pipeline.name: f"{_slug(pipeline.name)}-{i}" for i, pipeline in enumerate(self._pipelines)}
        stages = []
        for name, pipeline, own, least, most in self._services:
            stage: dict[str, Any] = {"name": ",".join(own), "id": name, "target": keys[pipeline.name]}
            stage |= {"autoscaling": {"min": least, "max": most}} if least < most else {"replicas": least}
            stages.append(stage | ({"gpus": 1} if self._platform in _RESOURCES else {}))
        values: dict[str, Any] = {"stages": stages, "pipelines": {keys[one.name]: one for one in self._pipelines}}
        if self._platform in _RESOURCES:
            values["workers"] = {"platform": self._platform, "gpuResource": _RESOURCES[self._platform]}
        paths = dict.fromkeys(path for pipeline in self._pipelines for path in _local_paths(pipeline))
        return "".join(f"# Mount {json.dumps(str(path))} in the pods, by workers.volumes.\n" for path in paths) + _dump(
            values
        )


class _Block(str):
    """Text that is written line by line."""


class _Dumper(yaml.SafeDumper):
    pass


_Dumper.add_representer(_Block, lambda dumper, text: dumper.represent_scalar("tag:yaml.org,2002:str", str(text), "|"))
