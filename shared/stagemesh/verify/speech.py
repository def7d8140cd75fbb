"""Verifies a model that speaks.

The reference is made to follow the served tokens and codes, and says at each one how far it is from its own greedy
choice. If it never is, the two are equal. Otherwise the distance tells a near-tie, which rounding decides, from a
fault.
"""

import asyncio
import base64
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import nats
import numpy as np
from nats.aio.msg import Msg

from stagemesh.bus import wire
from stagemesh.bus.logs import Record
from stagemesh.check import Check, Json
from stagemesh.errors import SetupError
from stagemesh.messages import Codes, Cutoff, Text
from stagemesh.verify.server import post, serving

HEADINGS = "Case", "Tokens and codes", "Not equal", "Widest gap", "Audio error", "SNR, dB"


class Result(NamedTuple):
    case: str
    choices: int  # tokens and codes
    different: int
    widest_gap: float  # between the logits of the reference's choice and ours
    audio_error: float | None
    decibels: float | None
    passed: bool


async def _record(arguments: Sequence[str], cases: dict[str, Json], folder: Path) -> list[Json]:
    """The audio comes through HTTP. Token ids and codes, which no reply holds, are read from the broker."""
    served: list[Json] = []

    async def overhear(message: Msg) -> None:
        stage, case = message.subject.rpartition(".")[2], served[-1]
        for entry in msgspec.msgpack.decode(message.data, type=Record).entries:
            data = memoryview(entry.payload if isinstance(entry.payload, bytes) else b"")
            if (stage, entry.type) == ("thinker", "Text"):
                case["tokens"].append(wire.unpack(data, Text).token)
            elif (stage, entry.type) == ("talker", "Codes") and not (codes := wire.unpack(data, Codes)).silent:
                case["frames"] += codes.frames
            elif (stage, entry.type) == ("talker", "Cutoff"):
                case["cut"] = wire.unpack(data, Cutoff).reached

    async with serving(arguments, folder / "data") as (session, url), await nats.connect(url) as connection:
        await connection.subscribe("sm.live.>", cb=overhear)
        await connection.flush()
        for name, body in cases.items():
            served.append({"name": name, "body": body, "tokens": [], "frames": [], "cut": False})
            data = await post(session, name, "audio/speech" if "input" in body else "chat/completions", body)
            if "input" not in body:
                data = base64.b64decode(json.loads(data)["choices"][0]["message"].get("audio", {}).get("data", ""))
            np.save(folder / f"served-{len(served) - 1}.npy", np.frombuffer(data, "<i2") / 32768)
            await connection.flush()
    return served


def _judge(name: str, gaps: list[float], ours: Any, theirs: Any, exact: bool, check: Check) -> Result:
    error = decibels = None
    sounds_right = len(ours) == len(theirs)
    if sounds_right and len(ours):
        error = float(np.abs(ours - theirs).max())
        decibels = float(10 * np.log10(np.sum(theirs**2) / np.sum((ours - theirs) ** 2)))
        least = check.least_decibels if exact else 25
        sounds_right = decibels >= least if least else error <= 1e-4
    second, widest = np.sort([0.0, 0.0, *gaps])[-2:].tolist()  # NaN sorts last, and passes no bound
    passed = sounds_right and (widest <= 1e-3 if exact else second <= 0.5 and widest <= max(0.5, check.stray_gap))
    return Result(name, len(gaps), sum(gap > 0 for gap in gaps), widest, error, decibels, passed)


def verify(check: Check, path: Path, arguments: Sequence[str], dtype: str, python: Path | None) -> list[Result]:
    reference = [
        str(python or sys.executable),
        "-c",
        f"import importlib.util as u; exit(not u.find_spec({check.needs!r}))",
    ]
    if check.needs and subprocess.run(reference).returncode:
        raise SetupError(
            "the reference pins other versions than ours, so it needs an environment of its own:\n"
            f"  python -m venv reference && reference/bin/pip install {check.needs.replace('_', '-')}\n"
            "Then add --reference-python reference/bin/python"
        )
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        served = asyncio.run(_record(arguments, check.cases, folder))
        (folder / "served.json").write_text(json.dumps(served))
        command = [reference[0], str(check.script), str(path), temporary, dtype]
        if subprocess.run(command, env=os.environ | {"PYTHONSAFEPATH": "1"}, stdout=sys.stderr).returncode:
            raise SetupError("the reference failed; its error is above")
        results = []
        for i, name in enumerate(check.cases):
            ours, theirs = np.load(folder / f"served-{i}.npy"), np.load(folder / f"reference-{i}.npz")
            results.append(_judge(name, theirs["gaps"].tolist(), ours, theirs["audio"], bool(theirs["exact"]), check))
    return results
