"""OpenTelemetry spans. The SDK is imported only where its standard variables name a collector."""

import os
import time
from typing import Any

from stagemesh.errors import SetupError

Value = str | int | float
_provider: Any = None


def start(service: str) -> None:
    global _provider
    if not _setting("ENDPOINT"):
        return
    if _setting("PROTOCOL") not in (None, "http/protobuf"):
        raise SetupError("traces are sent as http/protobuf. Unset OTEL_EXPORTER_OTLP_PROTOCOL, and give that port")
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    _provider = TracerProvider(resource=Resource.create({"service.name": os.getenv("OTEL_SERVICE_NAME") or service}))
    _provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))


def _setting(name: str) -> str | None:
    return os.getenv(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.getenv(f"OTEL_EXPORTER_OTLP_{name}") or None


def flush() -> None:
    if _provider:
        _provider.force_flush(2000)


class Span:
    """Does nothing where there is no collector, but hands its parent on: a later process may have one."""

    def __init__(self, name: str, parent: dict[str, str], kind: str = "INTERNAL", began: float | None = None) -> None:
        """`parent`, like `context`, holds W3C's `traceparent` and `tracestate`."""
        self.context, self._span = parent, None
        if _provider:
            from opentelemetry import trace
            from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

            carrier, nanoseconds = TraceContextTextMapPropagator(), int((began or time.time()) * 1e9)
            tracer, self.context = _provider.get_tracer("stagemesh"), {}
            self._span = tracer.start_span(name, carrier.extract(parent), trace.SpanKind[kind], start_time=nanoseconds)
            carrier.inject(self.context, trace.set_span_in_context(self._span))

    @property
    def fields(self) -> dict[str, Value]:
        """For a line of the log."""
        return {"trace_id": f"{self._span.get_span_context().trace_id:032x}"} if self._span else {}

    def event(self, name: str) -> None:
        if self._span:
            self._span.add_event(name)

    def end(self, attributes: dict[str, Value], failed: bool = False, name: str | None = None) -> None:
        if self._span:
            from opentelemetry.trace import StatusCode

            self._span.set_attributes(attributes)
            if failed:
                self._span.set_status(StatusCode.ERROR)
            if name:
                self._span.update_name(name)
            self._span.end()
