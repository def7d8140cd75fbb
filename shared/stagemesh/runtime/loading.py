"""Loads some stages of a pipeline into this process."""

import logging

import msgspec

from stagemesh.graph import Pipeline, StageSpec
from stagemesh.runtime.cpu import Cores, spin_briefly
from stagemesh.runtime.host import Host
from stagemesh.runtime.visit import Meters
from stagemesh.settings import Settings

log = logging.getLogger(__name__)


def _neighbours(pipeline: Pipeline, stages: list[str], name: str, settings: Settings) -> list[tuple[str, StageSpec]]:
    """`serve` lists every replica on the machine. Without it, the stages of one checkpoint are taken to share one."""
    if settings.replica_list:
        replicas = msgspec.json.decode(settings.replica_list.read_bytes(), type=list[tuple[str, StageSpec]])
        own = [i for i, (label, _) in enumerate(replicas) if label == f"{pipeline.name}/{name}"]
        del replicas[own[pipeline.stages[name].options.get("replica", 0) % len(own)]]
        return replicas
    model = pipeline.stages[name].model
    return [
        (other, spec)
        for other, spec in pipeline.stages.items()
        if other != name and (other in stages or (settings.shared_gpu and spec.model == model))
    ]


async def load_stages(pipeline: Pipeline, stages: list[str], settings: Settings, hosts: dict[str, Host]) -> None:
    """Fills `hosts` as it goes, so that the caller can close them if a later one fails."""
    tell = log.debug if settings.replica_list else log.info  # `serve` does that itself
    for name in stages:  # one by one: imports and model loaders are not thread-safe
        spec, neighbours = pipeline.stages[name], _neighbours(pipeline, stages, name, settings)
        if any(other.model == spec.model for _, other in neighbours):
            spin_briefly()
        tell("loading %s/%s", pipeline.name, name)
        hosts[name] = Host(Meters(pipeline.name, name), spec, Cores(settings.data_dir), neighbours)
        await hosts[name].start()
    tell("ready for jobs")
