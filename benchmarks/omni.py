"""Qwen3-Omni `small`: the time for 32 spoken answers through HTTP, beside transformers.

python benchmarks/omni.py
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

import torch
import transformers

from common import STAGEMESH, serve, show, timed
from stagemesh.bench import load, report, workload


def reference(checkpoint, conversations, tokens, frames):
    """The seconds for one request after another, and for all as one batch."""
    model = transformers.Qwen3OmniMoeForConditionalGeneration.from_pretrained(checkpoint, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(checkpoint)

    def answer(batch):
        texts = processor.apply_chat_template(batch, add_generation_prompt=True, tokenize=False)
        inputs = processor(texts, padding=True, return_tensors="pt")
        _, audio = model.generate(**inputs, thinker_max_new_tokens=tokens, talker_max_new_tokens=frames + 1)
        assert [sound.numel() for sound in audio] == [frames * 1920 - 555] * len(batch)

    answer(conversations[:1])
    return sum(timed(answer, [one]) for one in conversations), timed(answer, conversations)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--frames", type=int, default=50)
    parser.add_argument("--alone", action="store_true", help="leave transformers out")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = str(Path(folder, "omni"))
        subprocess.run([*STAGEMESH, "dummy", "qwen3-omni", checkpoint, "--size", "small"], check=True)
        fields = {"max_tokens": args.tokens, "stage_params": {"talker": {"max_new_tokens": args.frames + 1}}}
        work = workload.Workload("voice", "omni", fields=fields)
        with serve(checkpoint) as url:
            summary = report.summarise(load.run(load.Server(url), work, args.requests, args.requests))
        assert not summary["failed"], summary["errors"]
        seconds = {"Stagemesh": summary["seconds"]}
        if not args.alone:
            conversations = [work.request(i)[1]["json"]["messages"] for i in range(args.requests)]
            times = reference(checkpoint, conversations, args.tokens, args.frames)
            seconds |= zip(("transformers, in turn", "transformers, one batch"), times, strict=True)
    show(["", "Seconds", "Stagemesh's share"], [(k, v, f"{summary['seconds'] / v:.1%}") for k, v in seconds.items()])


if __name__ == "__main__":
    main()
