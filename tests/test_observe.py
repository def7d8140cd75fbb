"""Metrics, traces, logs, profiles and the live view."""

import json
import pstats
import re
import signal
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest

from harness import ROOT, SPOKEN, toy, until, user, write_pipeline
from toy_mesh import chain, endless, say, speak_through, start


@pytest.fixture
def collector(cluster):
    """The spans that an OTLP collector has been sent, each with its service's name."""
    spans = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            batch = ExportTraceServiceRequest.FromString(self.rfile.read(int(self.headers["Content-Length"])))
            for source in batch.resource_spans:
                (name,) = (one.value.string_value for one in source.resource.attributes if one.key == "service.name")
                spans.extend((name, span) for scope in source.scope_spans for span in scope.spans)
            self.send_response_only(200)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        cluster.env["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://127.0.0.1:{server.server_port}"
        yield spans
        server.shutdown()


@pytest.mark.slow
def test_any_gateway_gives_the_metrics_of_the_whole_mesh(cluster):
    cluster.broker()
    gateway, other = cluster.gateway(), cluster.gateway(api_key="secret")
    assert other.request("/metrics")[0] == 401
    other.key = "secret"
    start(cluster, gateway, chain(cluster), "words", "words", "upper,tone")
    say(gateway)
    until(lambda: other.metric("tokens_total", stage="words", kind="output") == 8)  # counted once the job is stored
    assert other.metric("failovers_total") == other.metric("first_audio_seconds_count") == 0
    speak_through(gateway, lambda: gateway.signal_active("words"))
    until(gateway.idle)
    expected = [
        (1, "failovers_total", {"stage": "words"}), (0, "failovers_total", {"stage": "upper"}),
        (2, "jobs_total", {"stage": "upper", "outcome": "done"}), (2, "queue_wait_seconds_count", {"stage": "upper"}),
        (2, "first_token_seconds_count", {"model": "chain"}), (1, "first_audio_seconds_count", {"stage": "tone"}),
        (1, "real_time_factor_count", {}), (pytest.approx(1.5), "audio_seconds_total", {}),
        (2, "http_requests_total", {"route": "POST /v1/chat/completions", "status": "200"}),
        (1, "replicas", {"stage": "words", "state": "awake"}), (0, "transfer_bytes_total", {"via": "connector"}),
    ]  # fmt: skip
    assert [(other.metric(name, **labels), name, labels) for _, name, labels in expected] == expected
    assert other.metric("underruns_total") >= 1  # the failover's pause is longer than all of the audio
    assert other.metric("transfer_bytes_total", stage="tone") > 150 * 240 * 4
    page, board = httpx.get(f"{gateway.url}/metrics").text, (ROOT / "helm/stagemesh/files/dashboard.json").read_text()
    drawn = set(re.findall(r"stagemesh_\w+", json.dumps(json.loads(board))))
    assert len(drawn) > 15 and drawn <= set(re.findall(r"^stagemesh_\w+", page, re.MULTILINE))


@pytest.mark.slow
def test_depth_batch_size_and_large_payloads(cluster, elsewhere):
    cluster.broker()
    gateway = cluster.gateway()
    file = write_pipeline(cluster.folder, "chain", words=toy("words", output="text", delay=0.005, slots=2))
    start(cluster, gateway, file, "words")
    file = write_pipeline(cluster.folder, "big", blobs=toy("blobs"), digest=toy("digest", ["blobs"], "text"))
    start(cluster, gateway, file, "blobs")
    start(cluster, gateway, file, "digest", prefix=elsewhere)
    with ThreadPoolExecutor() as pool, endless(gateway), endless(gateway):
        waiting = pool.submit(say, gateway)
        until(lambda: gateway.metric("queue_depth", stage="words") == 1)
        assert [gateway.metric(name, stage="words") for name in ("active_jobs", "slots", "load")] == [2, 2, 3]
        assert gateway.metric("batch_size_sum", stage="words") > gateway.metric("batch_size_count", stage="words")
        with subprocess.Popen(
            [*cluster.command, "ps", "--watch"], env=cluster.env | {"COLUMNS": "120"}, stdout=-1
        ) as ps:
            rows = (line.decode().split() for line in ps.stdout if line.startswith(b"chain/words"))
            assert next(row for row in rows if row[5] != "-")[1:6] == ["1", "2", "1", "0.0", "2.0"]
            ps.send_signal(signal.SIGINT)
    waiting.result()
    gateway.client.chat.completions.create(model="big", messages=user("1000000"))
    until(gateway.idle)
    assert 10**6 < gateway.metric("transfer_bytes_total", via="connector") == gateway.metric("pulled_bytes_total")


def test_a_trace_and_the_logs_follow_a_request_and_hold_nothing_of_it(cluster, collector, capfd):
    cluster.env["STAGEMESH_LOG_FORMAT"] = "json"
    cluster.broker()
    gateway, trace, caller = cluster.gateway(), "ab" * 16, "cd" * 8
    workers = start(cluster, gateway, chain(cluster), "words", "upper,tone")
    create = gateway.client.chat.completions.with_raw_response.create
    headers = {"traceparent": f"00-{trace}-{caller}-01"}
    request = create(model="chain", messages=user("my diary"), extra_headers=headers, **SPOKEN).request_id
    body = {"model": "chain", "messages": user("crash my diary"), "n": 1}
    failed = httpx.post(f"{gateway.url}/v1/chat/completions", json=body, headers={"traceparent": "nonsense"})
    assert httpx.get(f"{gateway.url}/my diary").status_code == 404
    until(gateway.idle)
    for process in (gateway.process, *workers):  # what they have not sent yet goes as they leave
        process.terminate()
        process.wait()

    spans = {span.name: (service, span) for service, span in collector if span.trace_id.hex() == trace}
    _, root = spans.pop("POST /v1/chat/completions")
    assert root.parent_span_id.hex() == caller and [one.name for one in root.events] == ["first token", "first audio"]
    assert set(spans) == {"words queue", "words", "upper queue", "upper", "tone"}
    assert {span.parent_span_id for _, span in spans.values()} == {root.span_id}
    assert spans["tone"][0] == "stagemesh chain/upper,tone" and request in str(spans["tone"][1].attributes)
    assert {span.name for _, span in collector if span.status.code} == {"POST /v1/chat/completions", "words", "upper"}

    lines = [json.loads(line) for line in capfd.readouterr().err.splitlines()]
    own = [line for line in lines if line.get("request") == request]
    assert {line.get("stage") or line["status"] for line in own} == {"words", "upper", "tone", 200}
    assert {line["trace_id"] for line in own} == {trace}
    (error,) = (line for line in lines if "ZeroDivisionError" in line.get("error", ""))
    assert error["request"] == failed.headers["x-request-id"] and "diary" not in str([lines, collector])


@pytest.mark.slow
def test_a_profile_shows_what_a_stage_does_and_disturbs_no_request(cluster):
    cluster.broker()
    start(cluster, gateway := cluster.gateway(), chain(cluster), "words", "upper,tone")
    results = []
    with endless(gateway):
        speak_through(gateway, lambda: results.append(cluster.run("profile", "words", "--seconds=0.5", "-o", "out")))
    calls = pstats.Stats(str(cluster.folder / results[0].stdout.strip())).stats
    assert any(file.endswith("toys.py") and name == "run" for file, _, name in calls)
    assert "use one of: chain/words" in cluster.run("profile", "talker").stderr
