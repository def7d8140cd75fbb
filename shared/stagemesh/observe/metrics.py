"""Prometheus metrics. Each process counts its own, and hands them over the broker to whoever asks."""

from collections.abc import Iterable, Sequence
from typing import Any

import prometheus_client
from msgspec import Struct
from prometheus_client import CollectorRegistry, Counter, Histogram, Metric, ProcessCollector

prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
_OWN = CollectorRegistry()
ProcessCollector(namespace="stagemesh", registry=_OWN)

_STAGE = ("model", "stage")
_SECONDS = (0.001, 0.005, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300, 900)


def _counter(name: str, text: str, labels: Sequence[str] = _STAGE) -> Counter:
    return Counter(name, text, labels, "stagemesh", registry=_OWN)


def _histogram(name: str, text: str, labels: Sequence[str] = _STAGE, buckets: Sequence[float] = _SECONDS) -> Histogram:
    return Histogram(name, text, labels, "stagemesh", registry=_OWN, buckets=buckets)


QUEUE_WAIT = _histogram("queue_wait_seconds", "From a job's arrival in the queue until the stage has it.")
FIRST_CHUNK = _histogram("first_chunk_seconds", "From when the stage has a job until its first output.")
JOB_SECONDS = _histogram("job_seconds", "From when the stage has a job until its end.")
BATCH_SIZE = _histogram("batch_size", "Jobs in a replica's hands, at each step.", buckets=[2**n for n in range(9)])
JOBS = _counter("jobs", "Jobs that have ended.", (*_STAGE, "outcome"))
TOKENS = _counter("tokens", "Tokens that finished jobs have read and written.", (*_STAGE, "kind"))
FAILOVERS = _counter("failovers", "Jobs taken over from a replica that died or left.")
TRANSFER = _counter("transfer_bytes", "A stage's output, in messages or through the connector.", (*_STAGE, "via"))
PULLED = _counter("pulled_bytes", "Large payloads that came over the broker, for want of shared memory.", ())

REQUESTS = _counter("http_requests", "Exchanges that have ended. 499 is a client that left first.", ("route", "status"))
REQUEST_SECONDS = _histogram("http_seconds", "From a request's headers until the end of its reply.", ("route",))
FIRST_TOKEN = _histogram("first_token_seconds", "From a request's headers until its first text.")
FIRST_AUDIO = _histogram("first_audio_seconds", "From a request's headers until its first audio.")
REAL_TIME = _histogram(
    "real_time_factor",
    "A reply's time over its audio's length.",
    buckets=(0.05, 0.1, 0.2, 0.35, 0.5, 0.75, 1, 1.5, 2, 5),
)
AUDIO = _counter("audio_seconds", "Audio that has been made.")
UNDERRUNS = _counter("underruns", "Times that a live listener's player ran dry.")


class Family(Struct, array_like=True):
    name: str
    text: str
    kind: str
    samples: list[tuple[str, dict[str, str], float]]


def collect(process: str) -> list[Family]:
    """Each series names its process, so that one which restarts resets only its own."""
    return [
        Family(
            metric.name, metric.documentation, metric.type,
            [(one.name, one.labels | {"process": process}, one.value) for one in metric.samples],
        )
        for metric in _OWN.collect()
    ]  # fmt: skip


def gauge(name: str, text: str, values: Iterable[tuple[dict[str, str], float]]) -> Family:
    return Family(f"stagemesh_{name}", text, "gauge", [(f"stagemesh_{name}", *value) for value in values])


class Page:
    """Several processes' families as one page."""

    def __init__(self, families: Iterable[Family]) -> None:
        self._metrics: dict[str, Any] = {}
        for family in families:
            metric = self._metrics.setdefault(family.name, Metric(family.name, family.text, family.kind))
            for sample in family.samples:
                metric.add_sample(*sample)

    def collect(self) -> Iterable[Metric]:
        return self._metrics.values()

    def text(self) -> bytes:
        return prometheus_client.generate_latest(self)
