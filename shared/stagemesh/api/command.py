"""`stagemesh generate`."""

import logging
import mimetypes
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import yaml

from stagemesh import targets
from stagemesh.api.omni import Omni
from stagemesh.api.outputs import AUDIO_SUFFIXES, Output
from stagemesh.errors import RequestError, SetupError

KINDS = {".txt": "text", ".md": "text", ".json": "text"} | dict.fromkeys(AUDIO_SUFFIXES, "audio")
KINDS |= dict.fromkeys((".png", ".jpg", ".jpeg", ".webp"), "image") | dict.fromkeys((".mp4", ".mkv"), "video")
_WORDS = ("negative_prompt", "instructions", "ref_text", "voice", "language", "size", "aspect_ratio", "system", "stop")


def _fields(assignments: Sequence[str], inputs: Sequence[Path], output: Path | None) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for assignment in assignments:
        key, equals, value = assignment.partition("=")
        if not equals:
            raise SetupError(f"--param takes FIELD=VALUE, not {assignment!r}")
        try:  # YAML would make "no" false, 16:9 a number, and cut a sentence at its #
            parsed = value if key in _WORDS and value[:1] != "[" else yaml.safe_load(value)
        except yaml.YAMLError:
            raise SetupError(f"--param {key}: its value is not YAML; put it in quotes") from None
        targets.merge(fields, targets.nest(key.split("."), parsed))
    for file in inputs:
        kind = KINDS.get(file.suffix.lower()) or (mimetypes.guess_type(file)[0] or "").partition("/")[0]
        if kind not in ("image", "audio", "video") or not isinstance(fields.setdefault(kind, []), list):
            raise SetupError(f"{file} is not named as an image, a recording or a video; try --param image={file}")
        fields[kind].append(file)
    if output and not (output.suffix.lower() in KINDS and output.parent.is_dir()):
        raise SetupError(f"{output} must be in a folder that exists, and end in one of {', '.join(KINDS)}")
    kind = KINDS[output.suffix.lower()] if output else "text"
    video = {"output_format": output.suffix[1:].lower()} if output and kind == "video" else {}
    return {"modalities": [kind]} | video | fields


def _save(result: Output, file: Path) -> None:
    kind = KINDS[file.suffix.lower()]
    made: list[Any] = result.images if kind == "image" else [getattr(result, kind)]
    if not made or made[0] is None:
        raise SetupError(f"the model gave no {kind}")
    for i, one in enumerate(made):
        one.save(path := file.with_stem(f"{file.stem}-{i}") if len(made) > 1 else file)
        print(f"{path} (seed {result.seed + i})", file=sys.stderr)


def generate(
    prompt: str,
    output: Path | None,
    inputs: Sequence[Path],
    params: Sequence[str],
    overrides: Sequence[str],
    **omni: Any,
) -> None:
    fields, options = _fields(params, inputs, output), dict[str, Any]()
    for stage, keys, value in map(targets.read_assignment, overrides):
        targets.merge(options, targets.nest([stage, *keys], value))
    if not sys.stderr.isatty():  # like the progress bar, word of each stage's loading is for a person
        logging.getLogger("stagemesh").setLevel(logging.WARNING)
    if prompt == "-":
        prompt = sys.stdin.read().removeprefix("\ufeff").rstrip("\n")
    try:
        with Omni(options=options, **omni) as model:
            if output:
                (result,) = model.generate(prompt, **fields)
                _save(result, output)
            for piece in [result] if output else model.stream(prompt, **fields):
                print(piece.text, end="\n" if piece.finish_reason and (piece.text or not output) else "", flush=True)
    except RequestError as error:
        advice = " The suffix of --output chooses what is made." * (error.param == "modalities")
        raise SetupError(error.message + advice) from None
    except OSError as error:
        raise SetupError(str(error)) from None
