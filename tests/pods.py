"""Runs the containers of a rendered chart as local processes, as a kubelet would but for paths, names and ports."""

import base64
import os
import re
import subprocess
import sys
import urllib.request
from contextlib import suppress
from pathlib import Path

import yaml

from harness import ROOT
from stagemesh.local.broker import free_port

CHART = ROOT / "helm/stagemesh"
PORTS = "4222|6222|8222|8091|8092"


def render(folder, *values):
    files = [Path(folder, f"values-{i}.yaml") for i in range(len(values))]
    for file, content in zip(files, values, strict=True):
        file.write_text(yaml.safe_dump(content))
    command = ["helm", "template", "r", CHART, "--namespace=n", *(f"--values={file}" for file in files)]
    if (result := subprocess.run(command, capture_output=True, text=True)).returncode:
        raise ValueError(result.stderr)
    return {(one["kind"], one["metadata"]["name"]): one for one in yaml.safe_load_all(result.stdout) if one}


class Pods:
    def __init__(self, cluster, objects):
        self.cluster, self.objects, self._ports, self._pods = cluster, objects, {}, {}

    def secret(self, name, key, optional=False):
        data = self.objects["Secret", name]["data"]
        return None if optional and key not in data else base64.b64decode(data[key]).decode()

    def port(self, pod, number):
        return self._ports.setdefault((pod, int(number)), free_port())

    def local(self, text, pod="", mounts=None):
        def port(found):
            host = found[1] and found[1].removesuffix("-gateway") + "-gateway-0" * found[1].endswith("-gateway")
            return f"{'127.0.0.1:' * bool(host)}{self.port(host or pod, found[2])}"

        text = re.sub(rf"(?:([\w-]+)\.[\w.-]*svc:|\b)({PORTS})\b", port, text).replace("0.0.0.0", "127.0.0.1")
        for path, folder in (mounts or {}).items():
            text = re.sub(rf'(^|"){path}\b', rf"\g<1>{folder}", text)
        return text

    def start(self, kind, name, number=0):
        pod, spec = f"{name}-{number}", self.objects[kind, name]["spec"]["template"]["spec"]
        (container,), env, mounts = spec["containers"], {}, {}
        volumes = {volume["name"]: volume for volume in spec["volumes"]}
        for mount in container["volumeMounts"]:
            if "emptyDir" not in volumes.get(mount["name"], {}):
                mounts[mount["mountPath"]] = self.cluster.folder / pod / mount["name"]
        for mount in (mount for mount in container["volumeMounts"] if mount["mountPath"] in mounts):
            (folder := mounts[mount["mountPath"]]).mkdir(parents=True, exist_ok=True)
            source = volumes.get(mount["name"], {}).get("configMap")
            for file, text in self.objects["ConfigMap", source["name"]]["data"].items() if source else ():
                (folder / file).write_text(self.local(text, pod, mounts) + "\nhost: 127.0.0.1" * (file == "nats.conf"))

        def expand(text):
            return re.sub(
                r"\$\$|\$\((\w+)\)", lambda m: env.get(m[1], m[0]) if m[1] else "$", self.local(text, pod, mounts)
            )

        for variable in container["env"]:
            source = variable.get("valueFrom", {})
            value = self.secret(**source["secretKeyRef"]) if "secretKeyRef" in source else pod
            if (value := value if source else expand(variable["value"])) is not None:
                env[variable["name"]] = value
        env["PATH"] = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
        self._pods[pod] = container
        self.cluster.processes.append(subprocess.Popen(map(expand, container["command"]), env=self.cluster.env | env))
        return self.cluster.processes[-1]

    def start_all(self):
        counts = {
            key: one["spec"].get("replicas", 0)
            for key, one in self.objects.items()
            if "template" in one.get("spec", ())
        }
        return {f"{key[1]}-{i}": self.start(*key, i) for key, count in counts.items() for i in range(count)}

    def passes(self, pod, probe):
        container = self._pods[pod]
        asked = container[probe]["httpGet"]
        (number,) = (one["containerPort"] for one in container["ports"] if one["name"] == asked["port"])
        with (
            suppress(OSError),
            urllib.request.urlopen(f"http://127.0.0.1:{self.port(pod, number)}{asked['path']}", timeout=5),
        ):
            return True
        return False
