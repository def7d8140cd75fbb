"""An Omni model at size `small`: the time for many spoken answers through HTTP, beside transformers."""

import argparse
import subprocess
import tempfile
from pathlib import Path

import torch
import transformers

from common import STAGEMESH, apart, serve, show, timed
from stagemesh.bench import load, report, workload
from stagemesh.nn.placement import find_device, find_dtype
from stagemesh.nn.weights import Weights
from stagemesh.tensors import RECIPES

MODELS = {"qwen3-omni": "Qwen3OmniMoeForConditionalGeneration", "qwen2.5-omni": "Qwen2_5OmniForConditionalGeneration"}


def load_reference(family, checkpoint):
    kind, device = getattr(transformers, MODELS[family]), find_device(None)
    dtype = find_dtype(device, "auto", torch.bfloat16)
    if not Path(checkpoint, RECIPES).exists():
        return kind.from_pretrained(checkpoint, dtype=dtype).to(device)
    with device:
        model = kind._from_config(kind.config_class.from_pretrained(checkpoint), dtype=dtype).eval()
    model.generation_config = transformers.GenerationConfig.from_pretrained(checkpoint)
    weights = Weights.open(Path(checkpoint), device)
    for name, tensor in model.state_dict().items():
        if name in weights:  # all but the experts, which transformers stacks, and which keep its own random values
            tensor.copy_(weights[name])
    return model


def reference(family, checkpoint, conversations, tokens, speech_tokens, samples, in_turn):
    """The seconds for the first `in_turn` one after another, and for all as one batch."""
    transformers.logging.set_verbosity_error()
    model, processor = load_reference(family, checkpoint), transformers.AutoProcessor.from_pretrained(checkpoint)

    def answer(batch):
        texts = processor.apply_chat_template(batch, add_generation_prompt=True, tokenize=False)
        inputs = processor(texts, padding=True, return_tensors="pt").to(model.device)
        _, audio = model.generate(**inputs, thinker_max_new_tokens=tokens, talker_max_new_tokens=speech_tokens)
        assert sum(one.cpu().numel() for one in audio) == samples * len(batch)

    answer(conversations[:1])
    return sum(timed(answer, [one]) for one in conversations[:in_turn]), timed(answer, conversations)


def compare(family, checkpoint, requests, tokens, speech_tokens, options=(), in_turn=None):
    fields = {"max_tokens": tokens, "stage_params": {"talker": {"max_new_tokens": speech_tokens}}}
    work, in_turn = workload.Workload("voice", Path(checkpoint).name, fields=fields), min(requests, in_turn or requests)
    with serve(checkpoint, *options) as url:
        answers = load.run(load.Server(url), work, requests, requests)
        summary, alone = map(report.summarise, (answers, load.run(load.Server(url), work, 3, 1, warmup=0)))
    assert not summary["failed"], summary["errors"]
    first, whole = (alone["latency"][name]["p50"] for name in ("first_audio_s", "jct_s"))
    print(f"One request alone: first audio after {first:.2f} s, and all after {whole:.2f} s", flush=True)
    conversations = [work.request(i)[1]["json"]["messages"] for i in range(requests)]
    samples, ours = round(answers[0].audio_seconds * 24000), summary["seconds"]
    turns, batch = apart(reference, family, checkpoint, conversations, tokens, speech_tokens, samples, in_turn)
    rows = [
        ("Stagemesh", requests, ours, ""),
        ("transformers, in turn", in_turn, turns, f"{ours / turns:.1%}" if in_turn == requests else ""),
        ("transformers, one batch", requests, batch, f"{ours / batch:.1%}"),
    ]
    show(["", "Requests", "Seconds", "Stagemesh's share"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--family", choices=MODELS, default="qwen3-omni")
    parser.add_argument("--requests", type=int, default=32)
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--speech-tokens", type=int, default=51)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run([*STAGEMESH, "dummy", args.family, folder, "--size", "small"], check=True)
        compare(args.family, folder, args.requests, args.tokens, args.speech_tokens)
