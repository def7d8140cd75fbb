"""Checks and times the large families on this machine's GPU. It downloads nothing.

The checks run on tiny checkpoints. The timings are through HTTP, on random weights that are drawn on the device.
"""

import argparse
import dataclasses
import json
import math
import os
import random
import statistics
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import numpy as np
import torch

import families
import omni
import sleep
from common import STAGEMESH, apart, serve, show, timed
from stagemesh import targets
from stagemesh.bench import load, report
from stagemesh.bench.workload import Workload
from stagemesh.nn.placement import find_device
from stagemesh.tensors import RECIPES

TESTS = Path(__file__).parents[1] / "tests"
DRAWN = {
    "z-image": {"num_inference_steps": 8, "guidance_scale": 0},
    "wan2.2": {"num_inference_steps": 20, "guidance_scale": 5, "num_frames": 33},
}
OTHERS = "qwen2.5-omni", "qwen-image", "flux", "sd3", "wan-vace", "helios", "stable-audio"
COMPILED = ["denoise.compile=true"]
TUNINGS = {
    "plain": [], "compile": COMPILED, "cudnn": [*COMPILED, "denoise.attention=_native_cudnn"],
    "offload": ["denoise.offload=true"], "fp8": [*COMPILED, "denoise.quantize=fp8-dynamic"],
    "lossy": [*COMPILED, "denoise.quantize=fp8-dynamic", "denoise.step_cache=0.08"],
}  # fmt: skip


@dataclasses.dataclass(frozen=True)
class Speeches(Workload):
    """Of 4 to 10 s."""

    def request(self, number):
        path, arguments = super().request(number)
        return path, {"json": arguments["json"] | {"max_new_tokens": random.Random(number).randint(51, 126)}}


def dummy(family, folder, *options):
    subprocess.run([*STAGEMESH, "dummy", family, str(folder / family), *options], check=True)
    return str(folder / family)


def checks(folder, args):
    commands = {
        "doctor finds no fault": [*STAGEMESH, "doctor"],
        "Kernels and graphs equal the plain steps": [sys.executable, "-m", "pytest", "-q", TESTS / "test_recorded.py"],
    }
    for family in ("qwen3-omni", *DRAWN, *OTHERS * args.every_family):  # Qwen3-TTS's reference needs its own packages
        verify = [*STAGEMESH, "verify", dummy(family, folder), "--dtype"]
        commands |= {f"{family} in {one} follows its reference": [*verify, one] for one in ("float32", "bfloat16")}
    rows = [(name, "FAIL" if subprocess.run(command).returncode else "pass") for name, command in commands.items()]
    show(["Check", "Result"], rows)
    return any(result == "FAIL" for _, result in rows)


def tts(folder, args):
    checkpoint, rows = dummy("qwen3-tts", folder, "--size", args.size, "--no-weights"), []
    for replicas in 1, 2:  # a second replica has the device while the first is busy on the host
        options = [f"--set={name}.{one}" for name in ("talker", "code2wav") for one in (
            "dtype=bfloat16", f"slots={-(-max(args.streams) // replicas)}"
        )]  # fmt: skip
        options += [f"--replicas={name}={replicas}" for name in ("talker", "code2wav")]
        start = time.monotonic()
        with serve(checkpoint, f"--gateways={max(1, os.cpu_count() // 4)}", *options) as url:
            while len(json.load(urllib.request.urlopen(f"{url}/mesh"))["workers"]) < 2 * replicas:
                time.sleep(0.5)
            started = time.monotonic() - start
            for count in args.streams:
                work, processes = Speeches("speech", "qwen3-tts"), 1 + count // 128
                summary = report.summarise(load.run(load.Server(url), work, 8 + 4 * count, count, processes=processes))
                assert not summary["failed"], summary["errors"]
                first, factor = (summary["latency"][name]["p50"] for name in ("first_audio_s", "real_time_factor"))
                rate, underruns = summary["audio_seconds_per_s"], summary["underruns"]
                rows.append((replicas, started, count, rate, 1000 * first, factor, underruns))
                print(*rows[-1], flush=True)
    show(["Replicas", "Start, s", "Streams", "Audio s/s", "First audio, ms", "Real-time factor", "Underruns"], rows)


def cut_thinker(checkpoint, layers):
    config, recipes = (json.loads(Path(checkpoint, name).read_text()) for name in ("config.json", RECIPES))
    text = config["thinker_config"]["text_config"]
    gone = tuple(f"thinker.model.layers.{i}." for i in range(layers, text["num_hidden_layers"]))
    text["num_hidden_layers"] = min(layers, text["num_hidden_layers"])
    Path(checkpoint, "config.json").write_text(json.dumps(config))
    Path(checkpoint, RECIPES).write_text(json.dumps({k: v for k, v in recipes.items() if not k.startswith(gone)}))


def spoken_answers(folder, args):
    checkpoint = dummy("qwen3-omni", folder, "--size", args.size, "--no-weights")
    cut_thinker(checkpoint, args.thinker_layers)
    slots = [f"--set={name}.slots={args.requests}" for name in ("thinker", "talker", "code2wav")]
    omni.compare("qwen3-omni", checkpoint, args.requests, 24, 88, slots, args.in_turn)


def with_diffusers(checkpoint, fields, rounds):
    """With every weight on the device, and no file to encode."""
    from stagemesh_diffusion.checks import Comparison

    pipeline = Comparison(Path(checkpoint), "auto").pipeline().to(find_device(None))

    def draw(prompt):
        seed = torch.Generator("cpu").manual_seed(0)
        return pipeline(prompt=prompt, **fields, generator=seed, output_type="np", return_dict=False)[0][0] * 255

    return draw("a cup"), statistics.median(timed(draw, f"a cup, no. {i}") for i in range(rounds))


def drawings(folder, args):
    from stagemesh_diffusion.checks import Comparison

    rows = []
    for family in args.drawn:
        fields, checkpoint = DRAWN[family], dummy(family, folder, "--size", args.size, "--no-weights")
        comparison = Comparison(Path(checkpoint), "auto")
        route, body = comparison.requests["prompt"]
        fields = fields | {key: body[key] for key in ("width", "height")}
        expected, theirs = apart(with_diffusers, checkpoint, fields, args.rounds)
        for tuning in args.tunings:
            with serve(checkpoint, *(f"--set={one}" for one in TUNINGS[tuning])) as url:

                def draw(prompt, asked=body | fields | {"seed": 0}, url=f"{url}/{route}"):
                    data, headers = json.dumps(asked | {"prompt": prompt}), {"Content-Type": "application/json"}
                    return urllib.request.urlopen(urllib.request.Request(url, data.encode(), headers)).read()

                error = np.mean((comparison.decode(draw("a cup")) - expected) ** 2)
                ours = statistics.median(timed(draw, f"a cup, no. {i}") for i in range(args.rounds))
            rows.append((family, tuning, ours, theirs, f"{theirs / ours:.2f}x", 10 * math.log10(255**2 / error)))
            print(*rows[-1], flush=True)
    show(["Model", "Options", "Stagemesh, s", "diffusers, s", "Lead", "PSNR against it, dB"], rows)


def sleeping(folder, args):
    checkpoint = dummy("qwen3-tts", folder, "--size", args.size, "--no-weights")
    show(sleep.COLUMNS, [sleep.measure(checkpoint, "speech", {"max_new_tokens": 12})])


def other_families(folder, args):
    """Each must give what its makers' code gave on a CPU. HunyuanImage is timed `small`, as it needs six devices."""
    rows = []
    for family in families.WORK:
        stages = targets.resolve(tiny := dummy(family, folder)).stages
        with serve(tiny, *(f"--set={name}.dtype=float32" for name in stages)) as url:
            print(family, "differs from its record in", families.differing(url, family) or "nothing", flush=True)
        size = "small" if args.size == "tiny" or "hunyuan" in family else args.size  # tiny ones refuse the work
        with serve(dummy(family, folder / "timed", "--size", size, "--no-weights")) as url:
            rates = zip(families.WORK[family], families.measure(url, family, 8), strict=True)
            rows += [(family, kind, rate) for kind, (rate, _) in rates]
    show(["Model", "Request", "Requests/s at 8 clients"], rows)


PARTS = {
    "checks": checks, "tts": tts, "omni": spoken_answers, "diffusion": drawings, "sleep": sleeping,
    "families": other_families,
}  # fmt: skip

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--size", default="full", help="with tiny, a CPU can try this script")
    parser.add_argument("--every-family", action="store_true", help="check those that are not timed too")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 64, 256, 512, 768])
    parser.add_argument("--requests", type=int, default=100, help="to Qwen3-Omni")
    parser.add_argument("--in-turn", type=int, help="how many of them transformers also takes one by one; all if unset")
    parser.add_argument("--thinker-layers", type=int, default=48, help="fewer, but over 24, if it does not fit")
    parser.add_argument("--tunings", nargs="+", choices=TUNINGS, default=["plain", "compile", "lossy"])
    parser.add_argument("--drawn", nargs="+", choices=DRAWN, default=list(DRAWN))
    parser.add_argument("--rounds", type=int, default=3)
    args, failed = parser.parse_args(), False
    os.environ |= {"STAGEMESH_LOG_MB": "4096", "STAGEMESH_MAX_WAITING": "1024"}
    print("Device:", torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU", flush=True)
    for part in args.parts:
        with tempfile.TemporaryDirectory() as folder:
            failed |= bool(PARTS[part](Path(folder), args))
    sys.exit(failed)
