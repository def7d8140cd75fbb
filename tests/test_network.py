"""Every service on a host of its own."""

import json
import os
import subprocess

import pytest

import network
from harness import Cluster, until
from stagemesh import targets
from stagemesh.dummy import write

pytestmark = [pytest.mark.timed, pytest.mark.skipif(os.geteuid() != 0, reason="network namespaces need root")]


@pytest.mark.parametrize(
    ("family", "kind", "fields", "streams"),
    [
        (None, "voice", {"max_tokens": 60}, 1),
        (None, "speech", {}, 2),
        ("qwen3-tts", "speech", {"max_new_tokens": 100}, 2),
        ("qwen3-omni", "voice", {"max_tokens": 30, "stage_params": {"talker": {"max_new_tokens": 100}}}, 1),
    ],
)
def test_speech_has_no_underrun_with_5_ms_between_the_services(tmp_path, family, kind, fields, streams):
    target = str(tmp_path / family) if family else "demo"
    if family:
        write(family, tmp_path / family, "tiny", None, 0, True)
    pipeline = targets.resolve(target)
    for stage in pipeline.stages.values():
        targets.Checkpoint(stage.model, stage.revision).download()
    url, settings = f"http://{network.address(1)}:8091", {"HF_HUB_OFFLINE": 1, "allow_no_key": 1}
    with (
        network.hosts(3 + len(pipeline.stages), 0.005) as (broker, gateway, client, *others),
        Cluster(tmp_path, nats_url=f"nats://{network.address(0)}:4222", **settings) as cluster,
    ):
        cluster.spawn([*broker, "nats-server", "--jetstream", f"--store_dir={tmp_path}", f"--log={tmp_path}/log"])
        cluster.spawn([*gateway, *cluster.command, "gateway", "--host=0.0.0.0"])
        for name, host in zip(pipeline.stages, others, strict=True):
            cluster.worker(target, name, prefix=host)
        curl = [*client, "curl", "--silent", "--fail", "--output", "/dev/null", "--write-out", "%{time_connect}"]
        probe = until(
            lambda: (done := subprocess.run([*curl, f"{url}/health"], capture_output=True)).returncode == 0 and done
        )
        assert float(probe.stdout) > 0.01
        bench = [
            f"--task={kind}",
            f"--url={url}/v1",
            "--requests=12",
            f"--concurrency={streams}",
            f"--json={tmp_path}/result",
        ]
        subprocess.run([*client, *cluster.command, "bench", *bench, f"--extra={json.dumps(fields)}"], check=True)
    summary = json.loads((tmp_path / "result").read_text())
    assert (summary["completed"], summary["underruns"]) == (12, 0) and summary["audio_seconds_per_s"]
