"""Who gets in, what is logged, and whose code runs."""

import base64
import json
import shutil
import time
from pathlib import Path

import httpx
import nacl.signing
import nkeys
import pytest
import trustme

from harness import SMOLLM, toy, user, write_pipeline
from stagemesh.checkpoint import Checkpoint
from stagemesh.local.broker import free_port
from toy_mesh import chain, say, start


@pytest.fixture(scope="module")
def gateways(shared_cluster):
    shared_cluster.broker()
    listed = {"allowed_hosts": '["ai.example.com"]', "allowed_origins": '["https://chat.example.com"]'}
    kinds = {"plain": {}, "listed": listed, "keyed": {"api_key": "sesame"}}
    return {name: shared_cluster.gateway(**settings) for name, settings in kinds.items()}


@pytest.mark.parametrize(
    ("kind", "headers", "status"),
    [
        ("plain", {}, 200),
        ("plain", {"Host": "localhost:8091", "Origin": "http://localhost:8091"}, 200),
        ("plain", {"Host": "[::1]:8091"}, 200),
        ("plain", {"Host": "gateway.ai.svc.cluster.local."}, 200),
        ("plain", {"Origin": "https://stranger.test"}, 403),
        ("plain", {"Origin": "null"}, 403),
        ("plain", {"Host": "localhost:8091", "Origin": "http://localhost:3000"}, 403),
        ("plain", {"Host": "rebound.test:8091", "Origin": "http://rebound.test:8091"}, 403),
        ("plain", {"Host": "127.0.0.1.rebound.test"}, 403),
        ("listed", {"Host": "AI.example.com", "Origin": "https://chat.example.com"}, 200),
        ("listed", {"Origin": "https://chat.example.com.stranger.test"}, 403),
        ("keyed", {"Host": "ai.example.com", "Origin": "app://desktop", "Authorization": "Bearer sesame"}, 200),
        ("keyed", {"Origin": "https://stranger.test"}, 401),
    ],
)
def test_web_pages_are_kept_out_unless_listed(gateways, kind, headers, status):
    reply = httpx.get(f"{gateways[kind].url}/v1/videos", headers=headers)
    assert reply.status_code == status
    assert ("access-control-allow-origin" in reply.headers) == (kind == "listed" and status == 200)
    asking = {"Origin": "https://chat.example.com", "Access-Control-Request-Method": "POST"}
    preflight = httpx.options(f"{gateways[kind].url}/v1/videos", headers=asking)
    assert preflight.is_success == (kind == "listed")


def test_an_errors_text_reaches_the_log_only_if_allowed(cluster, capfd):
    cluster.broker()
    gateway = cluster.gateway()
    for name, allowed in ("quiet", False), ("open", True):
        file = write_pipeline(cluster.folder, name, words=toy("words", output="text"))
        start(cluster, gateway, file, "words", log_error_text=allowed)
        assert gateway.request("/v1/chat/completions", {"model": name, "messages": user("crash my diary")})[0] == 500
        log = capfd.readouterr().err
        assert "ZeroDivisionError" in log and "toys.py" in log and ("my diary" in log) == allowed


def refusal(cluster, **settings):
    """Why a gateway cannot use the broker, from its first try."""
    program = "import asyncio; from stagemesh.bus.connection import *; asyncio.run(Bus.connect(Settings(), 1))"
    command, cluster.command = cluster.command, [cluster.command[0], "-c", program]
    result, cluster.command = cluster.run(**settings), command
    assert result.returncode
    return result.stderr.splitlines()[-1]


@pytest.mark.slow
def test_the_broker_over_mutual_tls(cluster):
    authority, files = trustme.CA(), {name: str(cluster.folder / name) for name in ("ca", "server", "client", "other")}
    authority.cert_pem.write_to_path(files["ca"])
    trustme.CA().cert_pem.write_to_path(files["other"])
    for name in ("server", "client"):
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(files[name])
    plain = cluster.broker()
    url = cluster.env["STAGEMESH_NATS_URL"].replace("nats:", "tls:")
    message = refusal(cluster, nats_url=url)
    assert "secure connection" in message and url[6:20] not in message  # no fall back to clear text, and no token
    plain.kill()
    plain.wait()
    tls = {"cert_file": files["server"], "key_file": files["server"], "ca_file": files["ca"], "verify": True}
    cluster.broker(lambda config: config.update(tls=tls))
    assert "must start with tls://" in refusal(cluster, nats_ca=files["ca"])
    assert "verify failed" in refusal(cluster, nats_url=url, nats_ca=files["other"], nats_cert=files["client"])
    cluster.env |= {"STAGEMESH_NATS_URL": url, "STAGEMESH_NATS_CA": files["ca"], "STAGEMESH_NATS_CERT": files["client"]}
    start(cluster, gateway := cluster.gateway(), chain(cluster), "words,upper,tone")
    say(gateway)


@pytest.mark.slow
def test_the_broker_with_a_credentials_file(cluster):
    def pair(prefix):
        seed = nkeys.encode_seed(bytes(nacl.signing.SigningKey.generate()), prefix)
        return nkeys.from_seed(bytearray(seed))

    def token(issuer, subject, **claims):
        def encode(data):
            return base64.urlsafe_b64encode(data).rstrip(b"=")

        body = {"iss": issuer.public_key.decode(), "sub": subject.public_key.decode(), "iat": int(time.time())}
        parts = {"typ": "JWT", "alg": "ed25519-nkey"}, body | {"nats": {"version": 2, **claims}}
        signed = b".".join(encode(json.dumps(part).encode()) for part in parts)
        return (signed + b"." + encode(issuer.sign(signed))).decode()

    operator, person = pair(nkeys.PREFIX_BYTE_OPERATOR), pair(nkeys.PREFIX_BYTE_USER)
    account, system = (pair(nkeys.PREFIX_BYTE_ACCOUNT) for _ in range(2))
    free = dict.fromkeys(["subs", "data", "payload"], -1)
    limits = free | dict.fromkeys(["conn", "disk_storage", "streams", "consumer", "imports", "exports"], -1)
    accounts = {
        one.public_key.decode(): token(operator, one, type="account", limits=own)
        for one, own in [(account, limits), (system, free)]
    }

    def trust(config):
        del config["authorization"]
        config |= {"operator": token(operator, operator, type="operator"), "system_account": system.public_key.decode()}
        config |= {"resolver": "MEMORY", "resolver_preload": accounts}

    cluster.broker(trust)
    cluster.env["STAGEMESH_NATS_URL"] = cluster.env["STAGEMESH_NATS_URL"].partition("@")[2]
    assert "Authorization" in refusal(cluster)
    blocks = {"NATS USER JWT": token(account, person, type="user", **free), "USER NKEY SEED": person.seed.decode()}
    (file := cluster.folder / "user.creds").write_text(
        "".join(f"-----BEGIN {name}-----\n{text}\n------END {name}------\n\n" for name, text in blocks.items())
    )
    cluster.env["STAGEMESH_NATS_CREDS"] = str(file)
    start(cluster, gateway := cluster.gateway(), chain(cluster), "words,upper,tone")
    say(gateway)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["text", "diffusion"])
def test_a_checkpoints_own_code_is_not_run(cluster, dummy, kind):
    folder, mark = cluster.folder / "model", cluster.folder / "ran"
    if kind == "text":
        folder.mkdir()
        own = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
        config = {"model_type": "own", "architectures": ["OwnForCausalLM"], "auto_map": own}
        (folder / "config.json").write_text(json.dumps(config))
        stage = {"worker": "llm", "class": "chat", "output": "text"}
    else:
        index = json.loads((shutil.copytree(dummy("z-image"), folder) / "model_index.json").read_text())
        (folder / "model_index.json").write_text(json.dumps(index | {"vae": ["own", "Model"]}))
        stage = {"worker": "diffusion", "class": "pipeline", "output": "image"}
    for place in folder, folder / "vae":
        place.mkdir(exist_ok=True)
        (place / "own.py").write_text(f"open({str(mark)!r}, 'w')")
    file = write_pipeline(cluster.folder, "m", only=stage | {"model": str(folder)})
    result = cluster.run("serve", file, "--port", str(free_port()))
    assert result.returncode == 1 and "custom code" in result.stderr and not mark.exists()


OWN_CODE = """
from transformers import LlamaConfig, LlamaForCausalLM

class Config(LlamaConfig):
    model_type = "own"

class Model(LlamaForCausalLM):
    config_class = Config
"""


@pytest.mark.slow
def test_a_checkpoints_own_code_runs_if_it_is_trusted(cluster):
    source, folder = Checkpoint(SMOLLM).download(), cluster.folder / "own"
    shutil.copytree(source, folder, copy_function=lambda old, new: Path(new).symlink_to(Path(old).resolve()))
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").unlink()
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | own))
    (folder / "own.py").write_text(OWN_CODE)
    mesh = cluster.serve("own", "--set", "llm.trust_remote_code=true", HF_MODULES_CACHE=cluster.folder / "modules")
    question = user("What is the capital of France?")
    reply = mesh.client.chat.completions.create(model="own", messages=question, temperature=0, max_tokens=10)
    assert "Paris" in reply.choices[0].message.content
