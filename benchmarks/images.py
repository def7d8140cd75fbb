"""Z-Image `small` through HTTP, beside plain diffusers and vLLM-Omni.

python benchmarks/images.py --peer 'COMMAND {checkpoint} {port}'
"""

import argparse
import json
import shlex
import statistics
import subprocess
import tempfile
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from common import STAGEMESH, running, serve, show, timed
from stagemesh.bench.workload import Workload
from stagemesh.local.broker import free_port

CLIENTS = 4
SHORT = 64  # tokens: enough for every prompt here, so that a peer spends next to nothing on padding


def draw(url, work, number, **fields):
    path, arguments = work.request(number)
    request = urllib.request.Request(
        url + path, json.dumps(arguments["json"] | fields).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.urlopen(request) as reply:
        assert json.load(reply)["data"][0]["b64_json"]


def through_http(url, work, rounds):
    """The median time alone, and images a second with clients that start a fraction of that time apart."""
    alone = statistics.median([timed(draw, url, work, i) for i in range(rounds + 1)][1:])

    def client(i):
        time.sleep(i * alone / CLIENTS)
        for j in range(rounds):
            draw(url, work, 1000 * (i + 1) + j)

    with ThreadPoolExecutor(CLIENTS) as pool:
        return alone, CLIENTS * rounds / timed(lambda: list(pool.map(client, range(CLIENTS))))


def overtaking(url, work):
    """A first-come queue would make the short job wait for the rest of the long one."""
    long, short = (timed(draw, url, work, i, num_inference_steps=steps) for i, steps in enumerate((50, 4)))
    with ThreadPoolExecutor() as pool:
        pool.submit(draw, url, work, 2, num_inference_steps=50)
        time.sleep(head_start := long / 10)
        return timed(draw, url, work, 3, num_inference_steps=4), long - head_start + short


def with_diffusers(checkpoint, work, side, steps, rounds):
    """Its four prompts are all there at the start, and its images are not encoded: both are in its favour."""
    import torch
    from diffusers import DiffusionPipeline
    from torch.utils.flop_counter import FlopCounterMode

    pipeline = DiffusionPipeline.from_pretrained(checkpoint)
    pipeline.set_progress_bar_config(disable=True)
    pipeline.text_encoder = pipeline.text_encoder.model  # its logits are never used

    def run(count, tokens):
        prompts = [work.request(i)[1]["json"]["prompt"] for i in range(count)]
        pipeline(prompts, side, side, steps, guidance_scale=0, max_sequence_length=tokens)

    for name, tokens in ("diffusers", 512), ("diffusers, prompts not padded", SHORT):
        alone, batch = (statistics.median([timed(run, n, tokens) for _ in range(rounds + 1)][1:]) for n in (1, CLIENTS))
        yield name, alone, CLIENTS / batch
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH), FlopCounterMode(display=False) as counter:
        run(1, SHORT)
    x, weight = torch.randn(2048, 2048), torch.ops.mkldnn._reorder_linear_weight(torch.randn(2048, 2048), 2048)
    best = min(timed(torch.ops.mkldnn._linear_pointwise, x, weight, None, "none", [], "") for _ in range(30))
    work, speed = counter.get_total_flops() / 1e9, 2 * 2048**3 / best / 1e9
    yield f"Limit: {work:.0f} GFLOP at {speed:.0f} a second", work / speed, speed / work


def lighten(folder):
    """The peers spend half of a request on the prompt's padding, which is far less of a real model's time."""
    from transformers import Qwen3Config, Qwen3ForCausalLM

    sizes = {"intermediate_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 32}
    config = Qwen3Config(vocab_size=320, hidden_size=256, num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    Qwen3ForCausalLM(config).save_pretrained(folder)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", help="a command that serves {checkpoint} on {port}")
    parser.add_argument("--light-encoder", action="store_true", help="leave next to no work to the text encoder")
    parser.add_argument("--side", type=int, default=256)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--rounds", type=int, default=10)
    args = parser.parse_args()
    fields = {"size": f"{args.side}x{args.side}", "num_inference_steps": args.steps, "guidance_scale": 0}
    with tempfile.TemporaryDirectory() as folder:
        checkpoint, work = str(Path(folder, "z")), Workload("image", "z", fields=fields)
        subprocess.run([*STAGEMESH, "dummy", "z-image", checkpoint, "--size", "small"], check=True)
        if args.light_encoder:
            lighten(Path(checkpoint, "text_encoder"))
        with serve(checkpoint) as url:
            rows, (ours, queued) = [("Stagemesh", *through_http(url, work, args.rounds))], overtaking(url, work)
        if args.peer:
            port = free_port()
            with running(shlex.split(args.peer.format(checkpoint=checkpoint, port=port)), port) as (_, url):
                rows.append(
                    ("vLLM-Omni", *through_http(url, Workload("image", checkpoint, fields=fields), args.rounds))
                )
        rows += with_diffusers(checkpoint, work, args.side, args.steps, args.rounds)
    show(["", "One request, s", f"Images/s, {CLIENTS} clients"], rows)
    print(f"4 steps behind 50: {ours:.2f} s, against {queued:.2f} s in a first-come queue ({ours / queued:.0%})")


if __name__ == "__main__":
    main()
