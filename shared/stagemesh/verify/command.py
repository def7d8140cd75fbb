"""Finds a checkpoint's checks, and shows their results."""

from collections.abc import Sequence
from pathlib import Path

from rich.console import Console
from rich.table import Table

from stagemesh import plugins, targets
from stagemesh.checkpoint import Checkpoint
from stagemesh.errors import SetupError
from stagemesh.verify import media, speech

Results = list[speech.Result] | list[media.Result]


def verify(target: str, revision: str | None, overrides: Sequence[str], dtype: str, python: Path | None) -> Results:
    pipeline = targets.resolve(target, revision)
    checkpoints = {Checkpoint(stage.model, stage.revision) for stage in pipeline.stages.values() if stage.model}
    if len(checkpoints) != 1:
        raise SetupError("verify takes one checkpoint, and this pipeline has several")
    (checkpoint,) = checkpoints
    settings = [*(f"{stage}.dtype={dtype}" for stage in pipeline.stages), *overrides]
    arguments = [target, *(["--revision", revision] if revision else []), *(f"--set={one}" for one in settings)]
    if "_class_name" not in (config := checkpoint.config()):
        make, path = plugins.load("checks", config.get("model_type", "")), checkpoint.download()
        return speech.verify(make(path), path, arguments, dtype, python)
    if python:
        raise SetupError("--reference-python is for Qwen3-TTS; diffusers is already installed here")
    return media.verify(plugins.load("checks", "diffusers")(checkpoint.download(), dtype), arguments)


def show(results: Results) -> None:
    table = Table(*(speech if isinstance(results[0], speech.Result) else media).HEADINGS, "")
    for name, *numbers, passed in results:
        cells = ("-" if n is None else f"{n:.3g}" if isinstance(n, float) else str(n) for n in numbers)
        table.add_row(name, *cells, "pass" if passed else "FAIL")
    Console().print(table)
