"""`Omni` in process and through a gateway, beside each model's own library, on the `small` dummies."""

import statistics
import subprocess
import sys
import tempfile

import tts
from common import STAGEMESH, apart, serve, show, timed
from stagemesh import Omni

FIELDS = {
    "z-image": {"size": "256x256", "num_inference_steps": 8},
    "qwen3-tts": {"voice": "serena", "max_new_tokens": 51},
}
ROUNDS = 3


def measure(generate):
    """Every prompt is new, so that no cache helps."""

    def run(count, turn):
        return timed(generate, [f"Item {i} of round {turn}, which has {count} in all." for i in range(count)])

    return [statistics.median([run(count, turn) for turn in range(ROUNDS + 1)][1:]) for count in (1, 8)]


def ours(family, **where):
    with Omni(**where) as omni:
        return measure(lambda prompts: omni.generate(prompts, progress=False, **FIELDS[family]))


def with_diffusers(checkpoint):
    from diffusers import DiffusionPipeline

    pipeline = DiffusionPipeline.from_pretrained(checkpoint)
    pipeline.set_progress_bar_config(disable=True)
    pipeline.text_encoder = pipeline.text_encoder.model  # its logits are never used
    return measure(lambda prompts: pipeline(prompts, 256, 256, 8, guidance_scale=0))


def with_qwen_tts(python, checkpoint):
    batches = [
        [[f"Item {i} of round {turn}, which has {n} in all." for i in range(n)] for turn in range(ROUNDS)]
        for n in (1, 8)
    ]
    return [seconds for _, seconds in tts.with_reference(python, checkpoint, 51, batches)]


def main(reference_python=".reference/bin/python"):
    rows = []
    with tempfile.TemporaryDirectory() as folder:
        for family in FIELDS:
            subprocess.run(
                [*STAGEMESH, "dummy", family, checkpoint := f"{folder}/{family}", "--size", "small"], check=True
            )
            rows.append((family, "Omni(model=...)", *apart(ours, family, model=checkpoint)))
            with serve(checkpoint) as url:
                rows.append((family, "Omni(url=...)", *ours(family, url=url)))
            peer = (
                apart(with_diffusers, checkpoint)
                if family == "z-image"
                else with_qwen_tts(reference_python, checkpoint)
            )
            rows.append((family, "its own library", *peer))
    show(["", "", "One prompt, s", "Eight, s"], rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
