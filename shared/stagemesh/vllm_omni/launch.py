"""From the rest of `serve`'s command line to pipelines, replicas and settings."""

import importlib.util
import logging
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from stagemesh import platforms, targets, typos
from stagemesh.errors import SetupError
from stagemesh.graph import Pipeline, StageSpec, numbered
from stagemesh.vllm_omni import deploy, keys
from stagemesh.vllm_omni.keys import Json

log = logging.getLogger(__name__)

_SHORT = {
    "-tp": "tensor_parallel_size",
    "-pp": "pipeline_parallel_size",
    "-dp": "data_parallel_size",
    "-q": "quantization",
}
_SWITCH = re.compile(
    r"(enable|disable|use|vae_use|enforce)_.*|headless|trust_remote_code|async_.*|step_execution|log_stats"
)
_SETTINGS = {"allowed_origins": "allowed_origins", "api_server_count": "gateways"}
_OWN = ("deploy_config", "stage_overrides", "default_sampling_params", "served_model_name", *_SETTINGS)
_NESTED = ("engine_args", "engine_extras", "parallel_config")


def _on_vllm(spec: StageSpec) -> bool:
    if (engine := spec.options.get("engine", "auto")) != "auto":
        return bool(engine == "vllm")
    return bool(importlib.util.find_spec("vllm")) and platforms.current().device != "cpu"


def _numbered(pipeline: Pipeline) -> dict[str, list[str]]:
    encoders = [name for name, spec in pipeline.stages.items() if spec.kind == "diffusion.encode"]
    return {str(i): group for i, group in enumerate(numbered(pipeline.stages, encoders))}


def _flag(key: str) -> str:
    return f"--{key.replace('_', '-')}"


def _flattened(layer: Json) -> Json:
    parts = [layer, *(layer[key] for key in _NESTED if isinstance(layer.get(key), dict))]
    return {str(key): value for part in parts for key, value in part.items() if key not in _NESTED}


class Launch:
    def __init__(self, arguments: Sequence[str], own_flags: Sequence[str]) -> None:
        self._targets: list[str] = []
        self._flags: Json = {}
        self._own_flags = own_flags
        self.replicas: list[str] = []
        self.environments: dict[str, dict[str, str]] = {}
        rest = list(arguments)
        while rest:
            self._read_flag(word, rest) if (word := rest.pop(0)).startswith("-") else self._targets.append(word)
        self._targets += [str(self._flags.pop("model"))] if "model" in self._flags else []
        self.settings = {ours: self._flags.pop(theirs, None) for theirs, ours in _SETTINGS.items()}

    def _read_flag(self, word: str, rest: list[str]) -> None:
        flag, equals, text = word.partition("=")
        key = _SHORT.get(flag) or flag.lstrip("-").replace("-", "_")
        plain = key.removeprefix("no_")
        if plain not in (*keys.KNOWN, *_OWN) and not keys.refusal(key):  # it may yet be one of vLLM's many
            known = [*self._own_flags, *map(_flag, (*keys.KNOWN, *_OWN))]
            if advice := typos.hint(flag, known, 0.88 if len(flag) > 12 else 0.8):
                raise SetupError(f"{flag} is not known.{advice}")
        if not equals and (_SWITCH.fullmatch(plain) or not rest or rest[0].startswith("--")):
            self._flags[key if keys.refusal(key) else plain] = plain == key or bool(keys.refusal(key))
            return
        text = text if equals else rest.pop(0)
        try:
            is_name = key in ("model", "served_model_name", "deploy_config")
            self._flags[key] = text if is_name else yaml.safe_load(text)
        except yaml.YAMLError:
            raise SetupError(f"the value of {flag} is not valid JSON") from None

    def resolve(self, revision: str | None, assignments: Sequence[str], omni: bool) -> list[Pipeline]:
        if not self._targets or (self._flags and len(self._targets) > 1):
            flags = ", ".join(map(_flag, self._flags))
            raise SetupError(f"give exactly one TARGET with {flags}, or see --help")
        pipelines = targets.resolve_all(self._targets, revision, assignments)
        name = self._flags.pop("served_model_name", None)
        if self._flags:
            self._translate(pipelines[0])
            targets.override(pipelines, assignments)  # our own flags have the last word
        for pipeline, target in zip(pipelines, self._targets, strict=True):
            pipeline.name = name or (target if omni and Path(target).is_dir() else pipeline.name)
        return pipelines

    def _by_stage(self, flag: str) -> dict[str, Json]:
        given = self._flags.pop(flag, {})
        if not isinstance(given, dict) or not all(isinstance(one, dict) for one in given.values()):
            raise SetupError(f'{_flag(flag)} takes JSON such as {{"0": {{"max_num_seqs": 8}}}}')
        return {str(number): own for number, own in given.items()}

    def _translate(self, pipeline: Pipeline) -> None:
        unused, groups, file = set[str](), _numbered(pipeline), self._flags.pop("deploy_config", None)
        common, stages = deploy.read(Path(str(file)), lambda: platforms.current().name, unused) if file else ({}, {})
        overrides, sampling = self._by_stage("stage_overrides"), self._by_stage("default_sampling_params")
        targets.merge(overrides, {number: {"default_sampling_params": own} for number, own in sampling.items()})
        for number in (stages.keys() | overrides.keys()) - groups.keys():
            listed = "; ".join(f"{i} is {', '.join(group)}" for i, group in groups.items())
            raise SetupError(f"{pipeline.name} has no stage {number}: {listed}")
        taken: dict[tuple[str, str], bool] = {}  # by key and name. One that is given for all may suit only some
        for number, group in groups.items():
            merged, own = Json(), set[str]()
            for i, layer in enumerate((common, stages.get(number, {}), self._flags, overrides.get(number, {}))):
                targets.merge(merged, flat := _flattened(layer))
                own = own | flat.keys() if i % 2 else own - flat.keys()
            translator = keys.Translator({name: pipeline.stages[name] for name in group}, _on_vllm, unused)
            for key, value in sorted(merged.items(), key=lambda pair: pair[0] == "num_gpus"):
                name = f"`{key}` of stage {number}" if key in own else _flag(key) if key in self._flags else f"`{key}`"
                suits = value is None or self._place(key, value, group, name) or translator.apply(key, value, name)
                taken[key, name] = taken.get((key, name), False) or suits
        for key, name in (pair for pair, suits in taken.items() if not suits):
            if key in keys.KNOWN:
                raise SetupError(f"{name} is not for {pipeline.name}'s stages, on the engines that they use here")
            raise SetupError(f"{name} is not known, or needs the vLLM engine.{typos.hint(key, keys.KNOWN, 0.8)}")
        if unused:
            log.warning("Stagemesh has no need of these, and does not use them: %s", ", ".join(sorted(unused)))

    def _place(self, key: str, value: Any, group: list[str], name: str) -> bool:
        if key == "num_replicas":
            self.replicas.append(f"{group[len(group) // 2]}={value}")  # of a diffusion model, `denoise`
        elif key == "env" and not isinstance(value, dict):
            raise SetupError(f"{name} must map variables to their values")
        elif key == "env":
            self.environments |= {stage: {str(k): str(v) for k, v in value.items()} for stage in group}
        # There, device 0 of a machine with no accelerator is its CPU.
        return key in ("num_replicas", "env") or (
            key == "devices" and str(value) == "0" and platforms.current().device == "cpu"
        )
