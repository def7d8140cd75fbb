"""The compose files and the Helm chart, with no container engine."""

import json
import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
import yaml

from harness import COMPOSE, ROOT, Gateway, until
from pods import CHART, Pods, render
from stagemesh import targets
from toy_mesh import chain, speak_through

pytestmark = pytest.mark.slow

PROBES = ("startupProbe", "livenessProbe", "readinessProbe")


@pytest.fixture
def clone(tmp_path):
    shutil.copytree(ROOT / "compose", tmp_path / "compose", symlinks=True)
    shutil.copy(ROOT / "compose.yaml", tmp_path)
    return tmp_path


def configure(clone, file="compose.yaml", **variables):
    command, env = [*COMPOSE, "--file", file, "config", "--format=json"], {"PATH": os.environ["PATH"], **variables}
    return json.loads(subprocess.check_output(command, cwd=clone, env=env))


@pytest.mark.parametrize("family", [None, "qwen3-omni", "qwen3-tts", "z-image", "wan2.2"])
def test_each_compose_file_has_a_service_for_each_stage_and_publishes_only_the_gateway(clone, dummy, family):
    services = configure(clone, f"compose/gpu/{family}.yaml" if family else "compose.yaml")["services"]
    stages = list(targets.resolve(str(dummy(family)) if family else "demo").stages)
    assert set(services) == {"nats", "memory", "gateway", *stages} == {"gateway", *services["gateway"]["depends_on"]}
    assert [(name, port["host_ip"]) for name, one in services.items() for port in one.get("ports", ())] == [
        ("gateway", "127.0.0.1")
    ]
    assert all(one["healthcheck"]["test"] and one["cap_drop"] == ["ALL"] for one in services.values())
    assert "EXTRAS" not in services["gateway"]["build"].get("args", {})
    for name in stages:
        assert services[name]["command"][2:] == ["--stage", name] and services[name]["ipc"] == "service:memory"
        assert ("nvidia" in str(services[name].get("deploy"))) == bool(family)


@pytest.mark.parametrize("file", ["compose.yaml", "compose/gpu/z-image.yaml"])
def test_a_gateway_that_is_published_widely_needs_a_key(clone, cluster, file):
    (clone / ".env").write_text("STAGEMESH_HOST=0.0.0.0\r\nSTAGEMESH_PORT=9000\r\nSTAGEMESH_LOG_FORMAT=json\r\n")
    gateway = configure(clone, file)["services"]["gateway"]
    assert (gateway["ports"][0]["published"], gateway["environment"]["STAGEMESH_LOG_FORMAT"]) == ("9000", "json")
    published = gateway["environment"]["STAGEMESH_PUBLISHED_HOST"]
    assert "anyone who can reach" in cluster.run(*gateway["command"], published_host=published).stderr
    with (clone / ".env").open("a") as env:
        env.write("STAGEMESH_API_KEY=saved\n")
    for variables, key in ({}, "saved"), ({"STAGEMESH_API_KEY": "typed"}, "typed"):
        assert configure(clone, file, **variables)["services"]["gateway"]["environment"]["STAGEMESH_API_KEY"] == key


@pytest.mark.parametrize("platform", ["cpu", "cuda", "rocm", "xpu"])
def test_an_exported_compose_file_holds_the_pipeline_as_it_was_given(clone, cluster, dummy, platform):
    folder, text = shutil.copytree(dummy("z-image"), clone / "my $HOME: model"), "$5, ${PATH} and\n  Zoë"
    arguments = [str(folder), chain(cluster), f"--platform={platform}", "--replicas=denoise=2"]
    exported = cluster.run("export", "compose", *arguments, f"--set=words.note={json.dumps(text)}")
    (clone / "mine.yaml").write_text(exported.stdout)
    config = json.loads(json.dumps(configure(clone, "mine.yaml")).replace("$$", "$"))
    denoise, words = config["services"]["my-home-model-denoise"], config["services"]["chain-words"]
    assert denoise["scale"] == 2 and str(folder) in [volume["source"] for volume in denoise["volumes"]]
    assert denoise["environment"].get("STAGEMESH_PLATFORM", "cpu") == platform
    pipeline = yaml.safe_load(config["configs"][words["configs"][0]["source"]]["content"])
    assert (
        pipeline["stages"]["words"]["options"]["note"] == text and words["command"][1] == words["configs"][0]["target"]
    )


def test_the_chart_lints_and_refuses_what_it_would_not_honour(tmp_path):
    subprocess.run(["helm", "lint", "--strict", CHART], check=True)
    mistakes = {
        "replcas": {"stages": [{"name": "llm", "replcas": 2}]},
        "not both": {"stages": [{"name": "llm", "replicas": 2, "autoscaling": {"max": 2}}]},
        "give the stage an `id`": {"stages": [{"name": "llm"}, {"name": "llm", "target": "a/b"}]},
        "under `pipelines`": {"target": "mine.yaml"},
        "needs nats.url": {"nats": {"bundled": False}},
        "set nats.bundled": {"nats": {"url": "nats://broker"}},
        "set by the chart": {"settings": {"api_key": "k"}},
    }
    for message, values in mistakes.items():
        with pytest.raises(ValueError, match=message):
            render(tmp_path, values)


def test_the_chart_gives_gpus_budgets_and_an_external_broker_and_keeps_secrets_in_the_secret(tmp_path):
    stages = [{"name": "thinker", "gpus": 2, "options": {"system": "$(HF_TOKEN)"}}, {"name": "talker", "replicas": 0}]
    hidden = {"secrets": {"apiKey": "hush", "hfToken": "hush"}, "nats": {"bundled": False, "url": "nats://hush@broker"}}
    monitoring = {"scrapeConfig": True, "dashboard": True, "labels": {"release": "prometheus"}}
    objects = render(
        tmp_path, hidden | {"target": "a/b", "revision": "abc", "stages": stages, "monitoring": monitoring}
    )
    deployments = {name: one["spec"] for (kind, name), one in objects.items() if kind == "Deployment"}
    assert {name: one["replicas"] for name, one in deployments.items()} == {
        "r-gateway": 2,
        "r-thinker": 1,
        "r-talker": 0,
    }
    assert {name for kind, name in objects if kind in ("PodDisruptionBudget", "StatefulSet")} == set(deployments)
    (thinker,), (talker,) = (deployments[name]["template"]["spec"]["containers"] for name in ("r-thinker", "r-talker"))
    assert (thinker["resources"], talker["resources"]) == ({"limits": {"nvidia.com/gpu": 2}}, {})
    assert thinker["command"][2:] == ["a/b", "--stage=thinker", "--revision=abc", '--set=thinker.system="$$(HF_TOKEN)"']
    assert "hush" not in str(objects) and Pods(None, objects).secret("r", "nats-url") == "nats://hush@broker"
    assert json.loads(objects["ConfigMap", "r-dashboard"]["data"]["stagemesh.json"])["panels"]


@pytest.mark.parametrize("brokers", [1, 3])
def test_the_rendered_chart_serves_scales_from_zero_and_drains(cluster, brokers):
    def load():
        """As KEDA asks."""
        (trigger,) = objects["ScaledObject", "r-tone"]["spec"]["triggers"]
        (secret,) = objects["TriggerAuthentication", trigger["authenticationRef"]["name"]]["spec"]["secretTargetRef"]
        headers = {"Authorization": f"Bearer {pods.secret(secret['name'], secret['key'])}"}
        return httpx.get(pods.local(trigger["metadata"]["url"]), headers=headers).json()[
            trigger["metadata"]["valueLocation"]
        ]

    values = yaml.safe_load(cluster.run("export", "helm", chain(cluster), "--replicas=words=2,tone=0:4").stdout)
    objects = render(cluster.folder, values, {"nats": {"replicas": brokers}, "gateway": {"replicas": 1}})
    processes = (pods := Pods(cluster, objects)).start_all()
    until(lambda: all(pods.passes(pod, probe) for pod in processes for probe in PROBES))
    gateway = Gateway(processes["r-gateway-0"], pods.port("r-gateway-0", 8091), pods.secret("r", "api-key"))
    assert httpx.get(f"{gateway.url}/v1/models").status_code == 401 and load() == 1
    tone = pods.start("Deployment", "r-tone")
    until(gateway.answers)
    tone.terminate()
    assert tone.wait() == 0 and until(lambda: not load()) and pods.passes("r-gateway-0", "readinessProbe")

    def evict():
        for pod in ("r-gateway-0", "r-upper-0"):
            processes[pod].terminate()

    with ThreadPoolExecutor() as pool:
        reply = pool.submit(speak_through, gateway, evict, 600)
        until(load)
        pods.start("Deployment", "r-tone")
    reply.result()
    assert processes["r-upper-0"].wait() == 0
