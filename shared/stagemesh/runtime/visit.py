"""One job's stay at a stage, as metrics, a span, a line of the log and a part of the timeline."""

import logging
import time
from collections import deque

from stagemesh.bus.jobs import Delivery
from stagemesh.bus.logs import Writer
from stagemesh.bus.timeline import REMEMBERED, Stay
from stagemesh.messages import End, Request, Usage
from stagemesh.observe import metrics
from stagemesh.observe.traces import Span, Value
from stagemesh.stage import Output

log = logging.getLogger(__name__)

OUTCOMES = ("done", "error", "cancelled", "moved")


class Meters:
    """One stage's series. They exist from the start, or Prometheus would miss each one's first increase."""

    def __init__(self, model: str, stage: str) -> None:
        self.model, self.stage = labels = model, stage
        self.wait, self.first, self.seconds, self.batch = (
            one.labels(*labels)
            for one in (metrics.QUEUE_WAIT, metrics.FIRST_CHUNK, metrics.JOB_SECONDS, metrics.BATCH_SIZE)
        )
        self.recent: deque[Stay] = deque(maxlen=REMEMBERED)
        self.failovers = metrics.FAILOVERS.labels(*labels)
        self.jobs = {outcome: metrics.JOBS.labels(*labels, outcome) for outcome in OUTCOMES}
        self.read, self.written = (metrics.TOKENS.labels(*labels, kind) for kind in ("input", "output"))
        self.inline, self.large = (metrics.TRANSFER.labels(*labels, via) for via in ("message", "connector"))


class Visit:
    def __init__(self, meters: Meters, request: Request, delivery: Delivery | None) -> None:
        """A job that was handed over inside its process has no delivery."""
        self._meters, self._began = meters, time.monotonic()
        self._fields: dict[str, Value] = {"request": request.id, "model": meters.model, "stage": meters.stage}
        self._tokens, now = [0, 0], time.time()
        meters.recent.append(stay := Stay(request.id, meters.model, meters.stage, now, now))
        self._stay = stay
        if delivery and delivery.count > 1:
            meters.failovers.inc()
            self._fields["delivery"] = delivery.count
            log.warning("request %s is taken over at stage %s", request.id, meters.stage, extra=self._fields)
        elif delivery:
            meters.wait.observe(wait := max(0, now - delivery.queued_at))
            stay.queued -= wait
            self._fields["wait_seconds"] = round(wait, 4)
            Span(f"{meters.stage} queue", request.trace, began=stay.queued).end({})
        self._span = Span(meters.stage, request.trace, "CONSUMER")

    def saw(self, output: Output) -> None:
        if isinstance(output, End):
            self._stay.ended, self._stay.outcome = time.time(), output.outcome
        elif isinstance(chunk := output[1], Usage):
            self._tokens = [self._tokens[0] + chunk.input_tokens, self._tokens[1] + chunk.output_tokens]
        elif not self._stay.first_output:
            self._stay.first_output = time.time()
            self._meters.first.observe(time.monotonic() - self._began)
            self._span.event("first chunk")

    def end(self, writer: Writer) -> None:
        meters, seconds = self._meters, time.monotonic() - self._began
        outcome = writer.end.outcome if writer.end else "moved"
        self._stay.ended, self._stay.outcome = self._stay.ended or time.time(), outcome
        meters.jobs[outcome].inc()
        meters.seconds.observe(seconds)
        amounts = *self._tokens, writer.inline_bytes, writer.large_bytes
        for counter, amount in zip((meters.read, meters.written, meters.inline, meters.large), amounts, strict=True):
            counter.inc(amount)
        fields = self._fields | {"outcome": outcome}
        self._span.end({f"stagemesh.{key}": value for key, value in fields.items()}, failed=outcome == "error")
        fields |= {"seconds": round(seconds, 4), **self._span.fields}
        log.info("request %s at %s: %s in %.3f s", fields["request"], meters.stage, outcome, seconds, extra=fields)
