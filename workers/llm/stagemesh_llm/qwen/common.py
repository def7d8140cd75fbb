"""What the Qwen talkers share."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from stagemesh.checkpoint import read_json
from stagemesh.nn.decoder import HEAD_NORMS, Decoder
from stagemesh.nn.linear import Linear, stored
from stagemesh.nn.placement import Placement
from stagemesh.nn.weights import Weights
from stagemesh_llm.talker.model import Talker, text_projection
from stagemesh_llm.talker.predictor import Predictor
from stagemesh_llm.talker.stage import TalkerOptions


def sampling_defaults(path: Path, prefix: str, **reference: Any) -> dict[str, Any]:
    """The checkpoint's values, and where it has none, those in the reference's code."""
    file = path / "generation_config.json"
    given = read_json(file) if file.exists() else {}
    for switch, temperature in (
        (f"{prefix}do_sample", f"{prefix}temperature"),
        ("subtalker_dosample", "subtalker_temperature"),
    ):
        given |= {temperature: 0} if given.get(switch) is False else {}
    return {key: given.get(prefix + key, value) for key, value in reference.items()}


def qwen3_talker(
    weights: Weights,
    config: Mapping[str, Any],
    options: TalkerOptions,
    filler: torch.Tensor,
    defaults: dict[str, Any],
    parts: Sequence[str] = (),
) -> Talker:
    """Qwen3-TTS and Qwen3-Omni differ here only in their decoder's layers."""
    table, text = weights["model.codec_embedding.weight"], config.get("text_config", config)
    place = Placement.choose(options.own_device, options.dtype, table.dtype)
    inner, own = weights / "code_predictor", config["code_predictor_config"]
    later = range(own["num_code_groups"] - 1)
    tables = [place(table), *(place(inner[f"model.codec_embedding.{i}.weight"]) for i in later)]
    narrow: Linear = lambda x: x  # noqa: E731
    if table.shape[1] != own["hidden_size"]:
        narrow = stored(inner, place, "small_to_mtp_projection", biased=True)
    predictor = Predictor(
        Decoder(inner / "model", own, place, HEAD_NORMS), own, place, list(map(narrow, tables[:-1])),
        [stored(inner, place, f"lm_head.{i}") for i in later], narrow,
    )  # fmt: skip
    return Talker(
        place, text, Decoder(weights / "model", text, place, (*HEAD_NORMS, *parts)),
        stored(weights, place, "codec_head"), tables, predictor, codes=predictor.vocabulary,
        ends=[config["codec_eos_token_id"]], frame_rate=12.5, defaults=defaults,
        project=text_projection(weights / "text_projection", place), filler=filler,
    )  # fmt: skip
