"""schemathesis against the gateway's own OpenAPI document, with a model behind every route."""

import os
import subprocess
import sys

import pytest

from harness import WHISPER, until

EXAMPLES = os.environ.get("FUZZ_EXAMPLES", "25")


@pytest.mark.slow
@pytest.mark.timeout(0)
def test_no_request_gets_a_5xx(cluster, dummy):
    cluster.broker()
    gateway = cluster.gateway()
    models = [dummy("qwen3-omni"), dummy("qwen3-tts", "Base"), dummy("z-image"), dummy("wan2.2"), dummy("stable-audio")]
    for model in (*models, WHISPER):
        cluster.painter(gateway, model)
    until(gateway.answers)
    document = gateway.request("/openapi.json")[1]
    assert len(document["paths"]) == 26

    hooks = {"SCHEMATHESIS_HOOKS": os.path.join(os.path.dirname(__file__), "fuzz_hooks.py")}
    arguments = ["--checks=not_a_server_error", f"--max-examples={EXAMPLES}", "--seed=1", "--phases=coverage,fuzzing"]
    arguments += ["--generation-database=none", "--request-timeout=120", "--suppress-health-check=all", "--no-shrink"]
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{gateway.url}/openapi.json", *arguments]
    result = subprocess.run(command, env=os.environ | hooks, cwd=cluster.folder, capture_output=True, text=True)
    print(result.stdout[-20_000:], result.stderr[-3000:])
    assert not result.returncode
    assert gateway.answers()
