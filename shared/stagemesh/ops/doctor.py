"""`stagemesh doctor`: what this machine has, and the fix for each thing that would stop it serving."""

import asyncio
import importlib
import os
import platform
import re
import subprocess
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path

import psutil
from packaging.requirements import Requirement
from rich import get_console
from rich.markup import escape

from stagemesh import connections, platforms, targets
from stagemesh.bus.registry import unserved
from stagemesh.errors import SetupError
from stagemesh.local import broker
from stagemesh.memory import GB
from stagemesh.ops import control, fit
from stagemesh.ops.fit import Finding
from stagemesh.runtime import cpu
from stagemesh.settings import MB, Settings

_SHOWN = ("stagemesh", "torch", "transformers", "diffusers", "vllm", "onnxruntime", "nats-py")
_LEAST_NATS = (2, 9)
_GET_NATS = "Install nats-server 2.9 or later: sudo apt-get install nats-server. Or give --nats-url"


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _versions() -> Iterator[Finding]:
    found = (f"{name} {version}" for name in _SHOWN if (version := _version(name)))
    yield Finding(", ".join([f"Python {platform.python_version()}", *found]))
    for name, allowed in {(one.name, one.specifier) for one in map(Requirement, metadata.requires("stagemesh") or ())}:
        if (version := _version(name)) and not allowed.contains(version, prereleases=True):
            yield Finding(f"{name} {version} is not {allowed}", f"pip install '{name}{allowed}'")
    if find_spec("torchvision"):
        try:
            importlib.import_module("torchvision")
        except Exception as error:
            yield Finding(f"torchvision does not load: {error}", "Install it together with torch, from the same index")


def _shown(one: platforms.Platform) -> str:
    return f"{one.visible}={os.environ[one.visible]!r}" if one.visible and one.visible in os.environ else ""


def _hardware() -> Iterator[Finding]:
    ram = psutil.virtual_memory()
    yield Finding(f"{cpu.available()} cores, {ram.total / GB:.1f} GiB of memory, {ram.available / GB:.1f} free")
    if not find_spec("torch"):
        yield Finding("No torch: this install runs a gateway. For models, pip install '.[all]'")
        return
    import torch

    forced = os.environ.get("STAGEMESH_PLATFORM")
    for one in platforms.installed().values():
        if not one.present() and (one.name == forced or (one.driver and Path(one.driver).exists() and not forced)):
            hidden = _shown(one) and f"Check {_shown(one)}. Or: "
            reach = "Give this user, or its container, access to the device. Or: "
            yield Finding(f"torch finds no {one.name} device", f"{hidden or reach}{one.install}", fatal=bool(forced))
    current = platforms.current()
    shown = _shown(current) and f", {_shown(current)}"
    kind, graphs = (
        str(current.dtype(torch.bfloat16)).removeprefix("torch."),
        "on" if current.graphs_by_default else "off",
    )
    yield Finding(f"Platform {current.name}{shown}: {kind}, collectives by {current.collectives}, graphs {graphs}")
    for index in range(0 if current.device == "cpu" else current.count()):
        name = f"Device {index}: {current.describe(index)}, {current.memory(index) / GB:.1f} GiB"
        try:
            ones = torch.ones(8, 8, device=f"{current.device}:{index}")
            (ones @ ones).sum().item()
            yield Finding(name)
        except RuntimeError as error:
            yield Finding(f"{name}, cannot compute: {error}", f"If it has free memory: {current.install}")


def _own_broker(settings: Settings) -> Iterator[Finding]:
    if not (program := broker.find_program()):
        yield Finding("nats-server is not on PATH", _GET_NATS)
    else:
        yield _nats_version(subprocess.run([program, "--version"], capture_output=True, text=True).stdout, program)
    nearest = fit.nearest_existing(settings.data_dir)
    free, needed = psutil.disk_usage(str(nearest)).free, 4 * settings.log_mb * MB / 0.75  # JetStream's share of a disk
    fine = os.access(nearest, os.W_OK) and free > needed
    fix = None if fine else f"Give a --data-dir that can be written and has {needed / GB:.1f} GiB free"
    yield Finding(f"Data folder {settings.data_dir}, {free / GB:.0f} GiB free", fix)
    try:
        connections.listen(settings).close()
    except SetupError as error:
        yield Finding(str(error), "", fatal=False)


def _nats_version(text: str, where: str) -> Finding:
    version = tuple(map(int, re.findall(r"\d+", text)[:3]))
    return Finding(
        f"nats-server {'.'.join(map(str, version))} at {where}", _GET_NATS if version < _LEAST_NATS else None
    )


async def _running_broker(settings: Settings) -> list[Finding]:
    async with control.connect(settings) as (bus, registry):
        began, nc = time.monotonic(), bus.nc
        await nc.flush()
        where = f"{nc.connected_url and nc.connected_url.hostname}, {1000 * (time.monotonic() - began):.1f} ms away"
        found = [_nats_version(str(nc.connected_server_version), where)]
        if nc.max_payload < MB:
            found.append(Finding(f"Its max_payload is {nc.max_payload} bytes", "Set it to 1 MB or more"))
        account, needed = await bus.js.account_info(), 4 * settings.log_mb * MB
        if 0 <= (limit := account.limits.max_storage) < needed:
            found.append(Finding(f"Its store is limited to {limit >> 20} MB", "Raise that, or lower STAGEMESH_LOG_MB"))
        workers = await registry.workers()
        for model in registry.models().values():
            if missing := ",".join(unserved(model, workers)):
                fix = f"Unless it scales to zero: start `stagemesh worker TARGET --stage {missing}`, or `retire` it"
                found.append(Finding(f"{model.name} has no replica of {missing}", fix, fatal=False))
            else:
                found.append(Finding(f"{model.name} has a replica of every stage"))
        return found


def _broker(settings: Settings) -> Iterable[Finding]:
    if not settings.nats_url and not (settings.data_dir / "run" / broker.URL_FILE).exists():
        return _own_broker(settings)
    try:
        return asyncio.run(_running_broker(settings))
    except SetupError as error:
        return [Finding(str(error), "Start it with JetStream (nats-server -js), and check the URL and the credentials")]


def examine(
    settings: Settings, names: Sequence[str], revision: str | None, options: Sequence[str], counts: Sequence[str]
) -> bool:
    """Prints the report. Returns whether nothing in it would stop a mesh."""

    def models() -> Iterable[Finding]:
        pipelines = targets.resolve_all(names, revision, options)
        return fit.check(targets.replicas(pipelines, targets.count_replicas(pipelines, counts)))

    sections: dict[str, Callable[[], Iterable[Finding]]] = {
        "Versions": _versions, "Hardware": _hardware, "Broker": partial(_broker, settings),
        **({"Models": models} if names else {}),
    }  # fmt: skip
    console, healthy = get_console(), True
    for title, section in sections.items():
        console.print(f"[bold]{title}")
        for text, fix, fatal in _guarded(section):
            mark = "[green]ok  [/]" if fix is None else "[red]FAIL[/]" if fatal else "[yellow]warn[/]"
            lines = f"  {mark} {escape(text)}" + (f"\n       Fix: {escape(fix)}" if fix else "")
            console.print(lines, highlight=False, soft_wrap=True)
            healthy &= fix is None or not fatal
    return healthy


def _guarded(section: Callable[[], Iterable[Finding]]) -> Iterator[Finding]:
    try:
        yield from section()
    except SetupError as error:  # its text has the fix
        yield Finding(str(error), "")
    except (ImportError, OSError, RuntimeError) as error:
        yield Finding(f"{type(error).__name__}: {error}", "pip install --force-reinstall -c constraints.txt '.[all]'")
