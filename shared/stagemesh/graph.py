"""Pipelines as data, and the choice of stages for one request. No I/O."""

import re
import secrets
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import Any

from msgspec import Struct, field

from stagemesh import typos
from stagemesh.canvas import Canvas
from stagemesh.errors import RequestError
from stagemesh.messages import INPUT, Brief, Chunk, Modality, Params, Step, Task

GIVES: dict[Task, tuple[Modality, ...]] = {
    "chat": ("text", "image"), "completion": ("text",), "speech": ("audio",), "transcription": ("transcript",),
    "image": ("image",), "video": ("video",), "sound": ("audio",),
}  # fmt: skip


class StageSpec(Struct, forbid_unknown_fields=True, omit_defaults=True):
    worker: str
    cls: str = field(name="class")
    model: str | None = None
    revision: str | None = None
    inputs: list[str] = field(default_factory=lambda: [INPUT])
    output: Modality | None = None
    process: str | None = None  # `serve` runs the stages that share this label in one process
    options: dict[str, Any] = field(default_factory=dict)

    @property
    def kind(self) -> str:
        """The name of its class's entry point."""
        return f"{self.worker}.{self.cls}"

    @property
    def is_spread(self) -> bool:
        """Whether a replica has to be told its number, to find its devices."""
        return "devices" in self.options


class Pipeline(Struct, forbid_unknown_fields=True):
    """A checked DAG, with `stages` in an order in which each follows its inputs."""

    name: str
    stages: dict[str, StageSpec]

    def __post_init__(self) -> None:
        for name, stage in self.stages.items():
            # Names become parts of NATS subjects.
            if not re.fullmatch(r"[A-Za-z0-9][\w-]{0,63}", name, re.ASCII) or name == INPUT:
                raise ValueError(f"{name!r} cannot name a stage: use letters, digits, - and _, and not {INPUT!r}")
            if not stage.inputs:
                raise ValueError(f"stage {name!r} has no inputs")
            for source in stage.inputs:
                if source != INPUT and source not in self.stages:
                    others = ", ".join(other for other in (INPUT, *self.stages) if other != name)
                    raise ValueError(f"stage {name!r} reads {source!r}, which is not a stage; use one of: {others}")
        try:
            order = list(TopologicalSorter({name: stage.inputs for name, stage in self.stages.items()}).static_order())
        except CycleError as error:
            raise ValueError(f"stages form a cycle: {' -> '.join(error.args[1])}") from None
        self.stages = {name: self.stages[name] for name in order if name != INPUT}
        outputs = [stage.output for stage in self.stages.values() if stage.output]
        if not outputs or len(set(outputs)) < len(outputs):
            raise ValueError("at least one stage must have an `output`, and no two the same")
        read = {source for stage in self.stages.values() for source in stage.inputs}
        for name, stage in self.stages.items():
            if not stage.output and name not in read:
                raise ValueError(f"stage {name!r} has no `output` and no stage reads it")

    @property
    def processes(self) -> list[list[str]]:
        """The stages, grouped as they run."""
        groups: dict[object, list[str]] = {}
        for name, stage in self.stages.items():
            groups.setdefault(stage.process or (name,), []).append(name)
        return list(groups.values())


class Description(Struct, frozen=True):
    """What a loaded stage can do. A request passes by a stage that has no part in it."""

    tasks: tuple[Task, ...]
    accepts: tuple[Modality, ...] = ()  # the client's media that it understands
    only_with: Modality | None = None  # it runs only if the client sent this
    parameters: tuple[str, ...] = ()  # the fields of Params that it honours
    voices: tuple[str, ...] = ()
    sample_rate: int | None = None  # of the audio that it accepts
    context_length: int | None = None
    video_fps: float | None = None  # it wants pictures at this rate and their sound, rather than a few stills
    canvas: Canvas | None = None  # of the stage at which an image, a video or a sound starts
    loras: tuple[str, ...] = ()


class Node(Struct):
    inputs: list[str]
    output: Modality | None
    description: Description


class Plan(Struct):
    steps: dict[str, Step]
    outputs: dict[Modality, str]  # the stage whose log holds each modality


class Model(Struct):
    """A pipeline as its workers have published it, `nodes` in graph order."""

    name: str
    fingerprint: str
    created: float
    nodes: dict[str, Node]

    @property
    def voices(self) -> list[str]:
        return list(dict.fromkeys(voice for node in self.nodes.values() for voice in node.description.voices))

    @property
    def sample_rate(self) -> int:
        return next((rate for node in self.nodes.values() if (rate := node.description.sample_rate)), 16000)

    @property
    def video_fps(self) -> float | None:
        return next((fps for node in self.nodes.values() if (fps := node.description.video_fps)), None)

    @property
    def outputs(self) -> list[Modality]:
        return [node.output for node in self.nodes.values() if node.output]

    @property
    def canvas(self) -> Canvas | None:
        return next((canvas for node in self.nodes.values() if (canvas := node.description.canvas)), None)

    @property
    def tasks(self) -> list[Task]:
        """Those that a client can ask of it."""
        made = {(task, node.output) for node in self.nodes.values() for task in node.description.tasks}
        return [task for task, kinds in GIVES.items() if any((task, kind) in made for kind in kinds)]

    def honouring(self, parameter: str) -> Description | None:
        return next((n.description for n in self.nodes.values() if parameter in n.description.parameters), None)

    def plan(
        self,
        task: Task,
        media: set[Modality],
        wanted: list[Modality],
        params: dict[str, Any],
        by_stage: dict[str, dict[str, Any]] | None = None,
    ) -> Plan:
        """Picks the stages that turn `media` into `wanted`, and gives each of `params` to one that honours it."""
        able = {
            name: node
            for name, node in self.nodes.items()
            if task in node.description.tasks and node.description.only_with in (None, *media)
        }
        outputs = {node.output: name for name, node in able.items() if node.output and node.output in wanted}
        for modality in wanted:
            if modality not in outputs:
                param = "modalities" if task == "chat" and modality != "text" else "model"
                raise RequestError(f"Model {self.name!r} gives no {modality} for {task} requests.", param)

        sources: dict[str, list[str]] = {INPUT: [INPUT]}  # what a reader of each stage really reads
        steps = {}
        for name, node in self.nodes.items():
            inputs = list(dict.fromkeys(source for edge in node.inputs for source in sources[edge]))
            sources[name] = [name] if name in able else inputs
            steps[name] = Step(inputs, Params(), bulk=node.output in ("audio", "image"))
        needed = set(outputs.values())
        for name in reversed(steps):
            if name in needed:
                needed.update(steps[name].inputs)
        steps = {name: step for name, step in steps.items() if name in needed}

        for modality in sorted(media):
            if not any(modality in able[name].description.accepts for name in steps):
                raise RequestError(f"Model {self.name!r} does not accept {modality} input.", "messages")
        # In a chain of language models, `max_tokens` and the like are meant for the one whose text the client reads.
        ranked = [*outputs.values(), *reversed(steps)]
        for key, value in params.items():
            owner = next((name for name in ranked if key in able[name].description.parameters), None)
            if owner is None:
                raise RequestError(f"Model {self.name!r} does not support `{key}`.", key, code="unsupported_parameter")
            setattr(steps[owner].params, key, value)
        for name, own in (by_stage or {}).items():
            if name not in steps:
                message = f"This request runs no stage {name[:100]!r}; it runs {', '.join(steps)}."
                raise RequestError(message + typos.hint(name, steps), "stage_params")
            for key, value in own.items():
                if key not in able[name].description.parameters:
                    param = f"stage_params.{name}.{key}"
                    raise RequestError(f"Stage {name!r} does not support `{key}`.", param, code="unsupported_parameter")
                setattr(steps[name].params, key, value)
        for name, step in steps.items():
            if (lora := step.params.lora) and lora.name not in (listed := able[name].description.loras):
                known = f"This model has {', '.join(listed)}." if listed else "This model has none."
                raise RequestError(f"No LoRA is named {lora.name[:100]!r}. {known}", "lora")
        return Plan(steps, outputs)

    def fit(self, plan: Plan, brief: Brief, shared: bool = False) -> Params:
        """Holds a plan against the limits of its diffusion stage, and returns what that stage will use.

        `shared` says that the brief's images may be meant for an earlier stage, as in a chat.
        """
        params = Params()
        for name, step in plan.steps.items():
            if canvas := self.nodes[name].description.canvas:
                reaches = INPUT in step.inputs or canvas.primed
                if not reaches and (brief.images or brief.video) and not shared:
                    raise RequestError(f"In this pipeline no image or video reaches {name!r}, only a prompt.", "image")
                params = canvas.fit(step.params, Brief("its words") if shared and not reaches else brief)
        return params


def numbered(stages: Mapping[str, StageSpec | Node], encoders: Collection[str]) -> list[list[str]]:
    """The stages as vLLM-Omni counts them. A diffusion model, from one of `encoders` on, is a single one."""
    groups: list[list[str]] = []
    for name, stage in stages.items():
        own = [group for group in groups if group[0] in encoders and group[-1] in stage.inputs]
        own[0].append(name) if own else groups.append([name])
    return groups


def first_seed(seed: int | None) -> int:
    return secrets.randbits(53) if seed is None else seed  # a video job shows it, and JavaScript must not round it


@dataclass(frozen=True)
class Work:
    """A checked request, ready to run: once for each (input, seed), which are OpenAI's choices."""

    model: Model
    task: Task
    plan: Plan
    choices: Sequence[tuple[Chunk, int]]

    @staticmethod
    def of(model: Model, task: Task, plan: Plan, inputs: Sequence[Chunk], seed: int | None, n: int = 1) -> "Work":
        """`n` choices of each input, seeded `seed`, `seed + 1` and so on."""
        first = first_seed(seed)
        return Work(model, task, plan, [(chunk, (first + i) % 2**63) for chunk in inputs for i in range(n)])
