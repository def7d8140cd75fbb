"""Checks and times the large families on this machine's GPU. It downloads nothing.

The checks run on tiny checkpoints. The timings are through HTTP, on random weights that are drawn on the device.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import sleep
from common import STAGEMESH, serve, show
from stagemesh.bench import load, report, workload

TESTS = Path(__file__).parents[1] / "tests"
SECONDS = 7  # of each piece of speech
LOADS = {"qwen3-tts": (1, 64, 256), "qwen3-omni": (1, 100), "qwen2.5-omni": (1, 16)}
# Each is timed at its own default size, but a video is short, and every request has at most a few steps.
DRAWN = {
    "z-image": ("image", {}), "flux": ("image", {"num_inference_steps": 8}),
    "sd3": ("image", {"num_inference_steps": 8}),
    "qwen-image": ("image", {"num_inference_steps": 4}), "stable-audio": ("sound", {"num_inference_steps": 20}),
    "wan2.2": ("video", {"num_inference_steps": 4, "num_frames": 33}),
    "wan-vace": ("video", {"num_inference_steps": 4, "num_frames": 33}),
    "helios": ("video", {"num_inference_steps": 4, "num_frames": 33}),
}  # fmt: skip
TUNINGS = {
    "plain": [], "compile": ["denoise.compile=true", "decode.compile=true"], "offload": ["denoise.offload=true"],
    "compile, fp8": ["denoise.compile=true", "denoise.quantize=fp8-dynamic"],
}  # fmt: skip


def dummy(family, folder, *options):
    subprocess.run([*STAGEMESH, "dummy", family, str(folder / family), *options], check=True)
    return str(folder / family)


def checks(folder, families):
    yield "doctor finds no fault", subprocess.run([*STAGEMESH, "doctor"]).returncode
    command = [sys.executable, "-m", "pytest", "-q", str(TESTS / "test_talker.py"), "-k", "graph"]
    yield "The talker's graphs equal its plain step", subprocess.run(command).returncode
    for family in families:
        if family != "qwen3-tts":  # its reference needs an environment of its own
            checkpoint = dummy(family, folder)
            for dtype in "float32", "bfloat16":
                command = [*STAGEMESH, "verify", checkpoint, "--dtype", dtype]
                yield f"{family} in {dtype} follows its reference", subprocess.run(command).returncode


def timings(folder, family, size, most):
    tokens = {"max_new_tokens": int(SECONDS * (50 if family == "qwen2.5-omni" else 12.5))}
    work = workload.Workload("speech", family, fields=tokens)
    if family != "qwen3-tts":
        work = workload.Workload("voice", family, fields={"max_tokens": 24, "stage_params": {"talker": tokens}})
    loads = sorted({min(most, count) for count in LOADS[family]})
    slots = [f"--set={stage}.slots={loads[-1]}" for stage in ("talker", "code2wav")]
    with serve(dummy(family, folder, "--size", size, "--no-weights"), *slots) as url:
        for count in loads:
            samples = load.run(load.Server(url), work, max(4, 2 * count), count, processes=1 + count // 64)
            summary = report.summarise(samples)
            assert not summary["failed"], summary["errors"]
            first, factor = (summary["latency"][name]["p50"] for name in ("first_audio_s", "real_time_factor"))
            yield family, count, summary["audio_seconds_per_s"], first, factor, summary["underruns"]


def drawing_timings(folder, family, size, tunings):
    checkpoint, (kind, fields) = dummy(family, folder, "--size", size, "--no-weights"), DRAWN[family]
    for tuning in tunings:
        with serve(checkpoint, *(f"--set={one}" for one in TUNINGS[tuning])) as url:
            for count in 1, 4:
                samples = load.run(load.Server(url), workload.Workload(kind, family, fields=fields), 2 * count, count)
                assert not any(sample.error for sample in samples), samples
                seconds = max(sample.end for sample in samples) - min(sample.start for sample in samples)
                yield family, tuning, count, seconds / len(samples)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=[*LOADS, *DRAWN], default=[*LOADS, *DRAWN])
    parser.add_argument("--tunings", nargs="+", choices=TUNINGS, default=["plain", "compile"])
    parser.add_argument("--only", choices=["checks", "timings"])
    parser.add_argument("--size", default="full", help="with tiny, a CPU can try this script")
    parser.add_argument("--most-streams", type=int, default=256)
    args = parser.parse_args()
    print("Device:", torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU", flush=True)
    failures = []
    if args.only != "timings":
        with tempfile.TemporaryDirectory() as folder:
            failures = list(checks(Path(folder), args.families))
        show(["Check", "Result"], [(name, "FAIL" if failed else "pass") for name, failed in failures])
    for family in args.families if args.only != "checks" else ():
        with tempfile.TemporaryDirectory() as folder:
            if family in DRAWN:
                rows = list(drawing_timings(Path(folder), family, args.size, args.tunings))
                show(["Model", "Options", "Clients", "Seconds for each result"], rows)
                continue
            rows = list(timings(Path(folder), family, args.size, args.most_streams))
        show(["Model", "Streams", "Audio s/s", "First audio, s", "Real-time factor", "Underruns"], rows)
    if args.only != "checks" and "qwen3-tts" in args.families:
        with tempfile.TemporaryDirectory() as folder:
            checkpoint = dummy("qwen3-tts", Path(folder), "--size", args.size, "--no-weights")
            show(sleep.COLUMNS, [sleep.measure(checkpoint, "speech", {"max_new_tokens": 12})])
    sys.exit(any(failed for _, failed in failures))


if __name__ == "__main__":
    main()
