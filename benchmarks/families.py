"""CosyVoice3, Fish Speech, BAGEL, Dynin-Omni and HunyuanImage `small`, through HTTP, beside their makers' code.

python benchmarks/families.py --peer 'COMMAND {family} {checkpoint} {port}' [FAMILY ...]

The peer is a server of OpenAI's shape around that code, which has to be installed apart.
"""

import argparse
import shlex
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import STAGEMESH, running, serve, show
from stagemesh.local.broker import free_port

sys.path.append(str(Path(__file__).parents[1] / "tests"))
from makers import CASES, ask, chat, drawing, matches, picture, recorded, recording, speech, summary

VOICE = {"ref_audio": recording(4, 24000), "ref_text": "This is what was said in the recording."}
SAID = "Number {} is ready, and waits at the second window."
TWO_STEPS = {"token2text": {"num_inference_steps": 2}}
WORK = {  # from a request's number, so that no two share a prompt or a picture
    "fish-s2": {"speech": lambda i: speech(SAID.format(i), 60, sample_rate=44100)},
    "cosyvoice3": {
        "streamed": lambda i: speech(SAID.format(i), 100, **VOICE),
        "whole": lambda i: speech(SAID.format(i), 100, non_streaming_mode=True, **VOICE),
    },
    "bagel": {
        "question": lambda i: chat(picture(280, 210, i), "What is in it?", max_tokens=48),
        "drawing": lambda i: drawing(f"{i} cups on a table", size="256x256", num_inference_steps=12),
        "edit": lambda i: drawing(f"paint {i} of them red", picture(256, 256, i), num_inference_steps=6),
    },
    "hunyuan-image-3": {
        "question": lambda i: chat(picture(280, 210, i), "What is in it?", max_tokens=48),
        "drawing": lambda i: drawing(f"{i} cups on a table", size="256x256", bot_task="image", num_inference_steps=6),
    },
    "dynin-omni": {
        "text": lambda i: chat(f"What follows {i}?", max_tokens=32),
        "drawing": lambda i: drawing(f"{i} cups on a table", num_inference_steps=2),
        "speech": lambda i: speech(SAID.format(i), 32, sample_rate=22050, stage_params=TWO_STEPS),
    },
}  # fmt: skip


def differing(url, family):
    replies = {name: summary(ask(url.removesuffix("/v1"), family, *case)) for name, case in CASES[family]().items()}
    return [name for name, reply in replies.items() if not matches(reply, recorded(family)[name])]


def measure(url, family, clients):
    """For each kind of request: how many a second, and the mean length of a reply."""

    def one(make, number):
        route, body = make(number)
        return len(ask(url.removesuffix("/v1"), family, route, body | {"seed": number}))

    for make in WORK[family].values():
        one(make, clients)
        start = time.monotonic()
        with ThreadPoolExecutor(clients) as pool:
            lengths = list(pool.map(one, [make] * clients, range(clients)))
        yield clients / (time.monotonic() - start), sum(lengths) / clients


def compare(family, folder, peer, clients):
    if not (checkpoint := folder / family).exists():
        subprocess.run([*STAGEMESH, "dummy", family, checkpoint, "--size", "small"], check=True)
    with serve(checkpoint) as url:
        ours = list(measure(url, family, clients))
    theirs = [(float("nan"),) * 2] * len(ours)
    if peer:
        command = shlex.split(peer.format(family=family, checkpoint=checkpoint, port=(port := free_port())))
        with running(command, port) as (_, url):
            theirs = list(measure(url, family, clients))
    for kind, (rate, length), (peer_rate, peer_length) in zip(WORK[family], ours, theirs, strict=True):
        yield family, kind, rate, peer_rate, rate / peer_rate, length / peer_length


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("families", nargs="*", choices=WORK)
    parser.add_argument("--peer")
    parser.add_argument("--clients", type=int, default=8)
    parser.add_argument("--checkpoints", type=Path, help="a folder in which to keep them")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        place = given.checkpoints or Path(scratch)
        rows = [row for one in given.families or WORK for row in compare(one, place, given.peer, given.clients)]
    show(["family", "request", "requests/s", "makers'", "ratio", "replies' length, ours over theirs"], rows)
