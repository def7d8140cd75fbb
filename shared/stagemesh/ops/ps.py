"""`stagemesh ps`: the stages as a table, once or live."""

import asyncio
import time
from collections import defaultdict, deque
from contextlib import suppress

import nats.errors
from rich import get_console
from rich.live import Live
from rich.markup import escape
from rich.table import Table

from stagemesh.bus.census import Census
from stagemesh.bus.registry import Registry
from stagemesh.observe.metrics import Family
from stagemesh.ops.control import connect
from stagemesh.settings import Settings

WINDOW = 10  # looks, a second apart, that the rates are taken over
_RATES = ("JOBS/S", "BATCH", "QUEUED", "1ST OUT", "FAILOVERS")

Counts = dict[tuple[str, str, str], float]  # by the stage, the sample's name and its other labels


async def _rows(registry: Registry) -> dict[str, list[str]]:
    """A stage is shown even while the others of its model are loading."""
    workers, rows = await registry.workers(), {}
    waiting = {f"{one.model}/{one.stage}": one.waiting for one in await registry.stages(workers)}
    replicas = [(f"{worker.pipeline}/{stage}", worker, stage) for worker in workers for stage in worker.stages]
    for name in dict.fromkeys([*waiting, *(name for name, *_ in replicas)]):
        own = [(worker, worker.replica(stage)) for served, worker, stage in replicas if served == name]
        places = [f"{w.host}:{w.pid}" + f"({one.state})" * (one.state != "awake") for w, one in own]
        counts = len(own), sum(one.active for _, one in own), waiting.get(name, 0)
        rows[name] = [*map(str, counts), " ".join(places)]
    return rows


def _table(rows: dict[str, list[str]], *last: str) -> Table:
    table = Table("STAGE", "REPLICAS", "ACTIVE", "WAITING", *last, box=None, pad_edge=False, collapse_padding=True)
    table.columns[0].overflow = "fold"
    for name, cells in rows.items():
        table.add_row(*map(escape, (name, *cells)))
    return table


def _counts(families: list[Family]) -> Counts:
    return {
        (f"{labels['model']}/{labels['stage']}", name.removeprefix("stagemesh_"), str(labels)): value
        for family in families
        for name, labels, value in family.samples
        if "stage" in labels and "le" not in labels
    }


def _rates(stage: str, before: Counts, after: Counts, seconds: float) -> list[str]:
    grown, failovers = defaultdict[str, float](float), 0.0
    for key, value in after.items():
        if key[0] == stage:
            grown[key[1]] += max(0, value - before.get(key, 0))
            failovers += value * (key[1] == "failovers_total")

    def mean(name: str, form: str, scale: float = 1) -> str:
        return form.format(scale * grown[f"{name}_sum"] / count) if (count := grown[f"{name}_count"]) else "-"

    waits = (mean(f"{name}_seconds", "{:.0f} ms", 1000) for name in ("queue_wait", "first_chunk"))
    return [f"{grown['jobs_total'] / max(1, seconds):.1f}", mean("batch_size", "{:.1f}"), *waits, f"{failovers:.0f}"]


async def show(settings: Settings, watch: bool) -> None:
    async with connect(settings) as (bus, registry):
        console = get_console()
        if not watch:
            table = _table(await _rows(registry), "PROCESSES")
            table.columns[0].no_wrap = True
            return console.print(table)
        census, looks = Census(bus, registry), deque[tuple[float, Counts]](maxlen=WINDOW + 1)
        with Live(auto_refresh=False) as live:
            while True:
                view: Table | str = "The broker cannot be reached."
                with suppress(nats.errors.Error):
                    looks.append((time.monotonic(), _counts(await census.ask_processes())))
                    (start, before), (end, after), rows = looks[0], looks[-1], await _rows(registry)
                    for name, cells in rows.items():
                        asleep = cells.pop().count("(asleep)")
                        cells[0] += f" ({asleep} asleep)" * bool(asleep)
                        cells += _rates(name, before, after, end - start)
                    view = _table(rows, *_RATES)
                if console.is_terminal:
                    live.update(view, refresh=True)
                else:
                    console.print(view, "")
                await asyncio.sleep(1)
