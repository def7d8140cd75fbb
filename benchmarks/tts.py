"""Qwen3-TTS `small`, streamed through HTTP, beside `qwen-tts` and vLLM-Omni.

python benchmarks/tts.py --reference-python .reference/bin/python --peer 'COMMAND {checkpoint} {port}'
"""

import argparse
import json
import shlex
import subprocess
import tempfile
from pathlib import Path

from common import STAGEMESH, running, serve, show
from stagemesh.bench import load, report, workload
from stagemesh.local.broker import free_port

# The reference gives whole files, so its first audio comes with its last.
REFERENCE = """
import json, sys, time, torch
from qwen_tts import Qwen3TTSModel
model = Qwen3TTSModel.from_pretrained(sys.argv[1], dtype=torch.float32)
def run(texts):
    start = time.monotonic()
    sounds, rate = model.generate_custom_voice(texts, "serena", max_new_tokens=int(sys.argv[2]))
    return sum(map(len, sounds)) / rate, time.monotonic() - start
for batches in json.load(sys.stdin):
    run(batches[0])
    audio, seconds = map(sum, zip(*map(run, batches)))
    print("result", audio / seconds, seconds / len(batches))
"""


def through_http(name, url, work, streams, rounds):
    for count in streams:
        summary = report.summarise(load.run(load.Server(url), work, count * rounds, count, warmup=count))
        assert not summary["failed"], summary["errors"]
        first = summary["latency"]["first_audio_s"]["mean"]
        yield name, count, summary["audio_seconds_per_s"], first, summary["underruns"]


def with_reference(python, checkpoint, tokens, batches):
    """For each list of batches: audio seconds a second, and the mean seconds of a batch."""
    command = [python, "-c", REFERENCE, checkpoint, str(tokens)]
    lines = subprocess.run(command, input=json.dumps(batches), text=True, capture_output=True, check=True).stdout
    return [list(map(float, line.split()[1:])) for line in lines.splitlines() if line.startswith("result")]


def plot(rows, file):
    from matplotlib import pyplot

    with pyplot.rc_context({"svg.fonttype": "none", "svg.hashsalt": ""}):
        figure, axes = pyplot.subplots(figsize=(7, 3.6), layout="constrained")
        for name in dict.fromkeys(row[0] for row in rows):
            streams, rates, firsts = zip(*(row[1:4] for row in rows if row[0] == name), strict=True)
            axes.plot(rates, firsts, "o-", label=name)
            for count, *point in zip(streams, rates, firsts, strict=True):
                axes.annotate(count, point, xytext=(5, -9), textcoords="offset points", fontsize=8)
        axes.set(xlabel="Audio seconds a second, at that many streams", ylabel="First audio, s", yscale="log", xlim=0)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.legend()
        figure.savefig(file, metadata={"Date": None, "Creator": None})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--reference-python", help="a Python that has qwen-tts")
    parser.add_argument("--peer", help="a command that serves {checkpoint} on {port}")
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 8])
    parser.add_argument("--frames", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--plot", metavar="FILE", help="draws the first audio against the load")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = str(Path(folder, "tts"))
        subprocess.run([*STAGEMESH, "dummy", "qwen3-tts", checkpoint, "--size", "small"], check=True)

        def work(model):
            return workload.Workload("speech", model, fields={"voice": "serena", "max_new_tokens": args.frames + 1})

        with serve(checkpoint) as url:
            rows = list(through_http("Stagemesh", url, work("tts"), args.streams, args.rounds))
        if args.peer:
            port = free_port()
            with running(shlex.split(args.peer.format(checkpoint=checkpoint, port=port)), port) as (_, url):
                rows += through_http("vLLM-Omni", url, work(checkpoint), args.streams, args.rounds)
        if args.reference_python:
            texts = [work("").request(i)[1]["json"]["input"] for i in range(max(args.streams) * args.rounds)]
            batches = [[texts[i * count : (i + 1) * count] for i in range(args.rounds)] for count in args.streams]
            results = with_reference(args.reference_python, checkpoint, args.frames + 1, batches)
            rows += [("qwen-tts", n, *result, "") for n, result in zip(args.streams, results, strict=True)]
    show(["Server", "Streams", "Audio s/s", "First audio, s", "Underruns"], rows)
    if args.plot:
        plot(rows, args.plot)


if __name__ == "__main__":
    main()
