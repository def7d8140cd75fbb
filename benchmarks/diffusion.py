"""Each diffusion family's `small` dummy through HTTP, beside plain diffusers, on cases of `stagemesh verify`."""

import argparse
import itertools
import json
import statistics
import subprocess
import tempfile
import urllib.request
from pathlib import Path

from common import STAGEMESH, serve, show, timed
from stagemesh_diffusion.checks import Comparison

FAMILIES = "z-image", "qwen-image", "flux", "sd3", "wan2.2", "wan-vace", "helios", "stable-audio"
SERIAL = itertools.count(1000)


def post(url, route, body):
    text = "input" if "input" in body else "prompt"
    body = body | {text: f"{body[text][:-4]}{next(SERIAL)}"}  # as long as it was, and new to the cache
    body = {key: value for key, value in body.items() if key != "output_format"}  # an MP4, as users get
    request = urllib.request.Request(f"{url}/{route}", json.dumps(body).encode(), {"Content-Type": "application/json"})
    with urllib.request.urlopen(request) as reply:
        reply.read()


def medians(rounds, url, comparison, name):
    """The two take turns, so that a change in the machine's speed reaches both. The first round is a warm-up."""
    case = comparison.requests[name]
    pairs = [(timed(post, url, *case), timed(comparison.reference, name)) for _ in range(rounds + 1)]
    return map(statistics.median, zip(*pairs[1:], strict=True))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--families", nargs="+", choices=FAMILIES, default=FAMILIES)
    parser.add_argument("--rounds", type=int, default=3)
    args, rows = parser.parse_args(), []
    for family in args.families:
        with tempfile.TemporaryDirectory() as folder:
            subprocess.run([*STAGEMESH, "dummy", family, folder, "--size", "small"], check=True)
            comparison = Comparison(Path(folder), "float32")
            with serve(folder) as url:
                for name in filter(comparison.requests.get, ("guidance", "image")):
                    ours, theirs = medians(args.rounds, url, comparison, name)
                    rows.append((family, name, ours, theirs, f"{theirs / ours:.1f}x"))
    show(["Family", "Case", "Stagemesh, s", "diffusers, s", "Lead"], rows)


if __name__ == "__main__":
    main()
