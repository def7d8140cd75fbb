"""An Omni model at size `small`: the time for many spoken answers through HTTP, beside transformers."""

import argparse
import subprocess
import tempfile
from pathlib import Path

import torch
import transformers

from common import STAGEMESH, serve, show, timed
from stagemesh.bench import load, report, workload

MODELS = {"qwen3-omni": "Qwen3OmniMoeForConditionalGeneration", "qwen2.5-omni": "Qwen2_5OmniForConditionalGeneration"}


def reference(family, checkpoint, conversations, tokens, speech_tokens, samples):
    """The seconds for one request after another, and for all as one batch."""
    model = getattr(transformers, MODELS[family]).from_pretrained(checkpoint, dtype=torch.float32)
    processor = transformers.AutoProcessor.from_pretrained(checkpoint)

    def answer(batch):
        texts = processor.apply_chat_template(batch, add_generation_prompt=True, tokenize=False)
        inputs = processor(texts, padding=True, return_tensors="pt")
        _, audio = model.generate(**inputs, thinker_max_new_tokens=tokens, talker_max_new_tokens=speech_tokens)
        assert (sum(map(len, audio)) if len(batch) > 1 else audio.numel()) == samples * len(batch)

    answer(conversations[:1])
    return sum(timed(answer, [one]) for one in conversations), timed(answer, conversations)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", choices=MODELS, default="qwen3-omni")
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--speech-tokens", type=int, default=51)
    parser.add_argument("--alone", action="store_true", help="leave transformers out")
    args = parser.parse_args()
    transformers.logging.set_verbosity_error()
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = str(Path(folder, "omni"))
        subprocess.run([*STAGEMESH, "dummy", args.family, checkpoint, "--size", "small"], check=True)
        fields = {"max_tokens": args.tokens, "stage_params": {"talker": {"max_new_tokens": args.speech_tokens}}}
        work = workload.Workload("voice", "omni", fields=fields)
        with serve(checkpoint) as url:
            answers = load.run(load.Server(url), work, args.requests, args.requests)
            summary, alone = map(report.summarise, (answers, load.run(load.Server(url), work, 3, 1, warmup=0)))
        assert not summary["failed"], summary["errors"]
        seconds = {"Stagemesh": summary["seconds"]}
        if not args.alone:
            conversations = [work.request(i)[1]["json"]["messages"] for i in range(args.requests)]
            times = reference(
                args.family,
                checkpoint,
                conversations,
                args.tokens,
                args.speech_tokens,
                round(answers[0].audio_seconds * 24000),
            )
            seconds |= zip(("transformers, in turn", "transformers, one batch"), times, strict=True)
    show(["", "Seconds", "Stagemesh's share"], [(k, v, f"{summary['seconds'] / v:.1%}") for k, v in seconds.items()])
    first, whole = (alone["latency"][name]["p50"] for name in ("first_audio_s", "jct_s"))
    print(f"One request alone: first audio after {first:.2f} s, and all after {whole:.2f} s")


if __name__ == "__main__":
    main()
