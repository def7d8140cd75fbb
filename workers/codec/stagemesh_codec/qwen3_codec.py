"""The decoder of Qwen3-TTS and Qwen3-Omni: 16 codes a frame, through a transformer and convolutions, to 24 kHz."""

from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from stagemesh.checkpoint import read_json
from stagemesh.nn.linear import linear, stored
from stagemesh.nn.placement import DeviceOptions, Placement
from stagemesh.nn.weights import Weights
from stagemesh_codec.causal import (
    Conv,
    ConvNeXt,
    Layer,
    Residual,
    Seating,
    Snake,
    Upsample,
    WindowedTransformer,
    stateless,
)
from stagemesh_codec.codec import CausalCodec


def _summed(table: Tensor, groups: int) -> Layer:
    offsets = torch.arange(groups, device=table.device) * (len(table) // groups)
    return lambda codes, rows: F.embedding(codes + offsets, table).sum(2)


def _dequantiser(weights: Weights, groups: int, place: Placement) -> Layer:
    """The first codebook has a projection of its own, and the others share one."""
    first, rest = weights / "rvq_first", weights / "rvq_rest"
    books = [first / "vq.layers.0._codebook", *(rest / f"vq.layers.{i}._codebook" for i in range(groups - 1))]
    tables = [place(book["embedding_sum"] / book["cluster_usage"].clamp(min=1e-5)[:, None]) for book in books]
    lookups = _summed(tables[0], 1), _summed(torch.cat(tables[1:]), groups - 1)
    project = linear(torch.cat([part["output_proj.weight"][:, :, 0] for part in (first, rest)], 1), None, place)
    return lambda codes, rows: project(
        torch.cat([lookups[0](codes[..., :1], rows), lookups[1](codes[..., 1:], rows)], 2)
    )


def _residual(weights: Weights, dilation: int, seating: Seating) -> Residual:
    snakes = (Snake.of(weights / name, seating.place) for name in ("act1", "act2"))
    return Residual([weights / "conv1.conv", weights / "conv2.conv"], snakes, dilation, seating)


class Qwen3Codec(CausalCodec):
    rate, longest = 24000, 32

    @staticmethod
    def locate(path: Path) -> tuple[Path, str]:
        """Qwen3-TTS has them in a checkpoint within its own."""
        tokenizer = path / "speech_tokenizer"
        return (tokenizer, "decoder") if tokenizer.exists() else (path, "code2wav")

    def __init__(self, path: Path, options: DeviceOptions) -> None:
        super().__init__(path, options)
        (folder, prefix), place, seating = self.locate(path), self.place, self.seating
        omni, everything = prefix == "code2wav", Weights.open(folder, place.device)
        config = read_json(folder / "config.json")[f"{prefix}_config"]
        weights, self.groups = everything / prefix, config["num_quantizers"]

        transformer = WindowedTransformer(weights / "pre_transformer", config, self.longest, seating)
        if omni:
            self.tasks = ("chat",)
            table = place(weights["code_embedding.weight"]) / self.groups
            self._context = [_summed(table, self.groups), transformer]
        else:
            ends = [
                stored(weights / "pre_transformer", place, f"{end}_proj", biased=True) for end in ("input", "output")
            ]
            self._context = [
                _dequantiser(weights / "quantizer", self.groups, place), Conv(weights / "pre_conv.conv", seating),
                stateless(ends[0]), transformer, stateless(ends[1]),
            ]  # fmt: skip

        for i, stride in enumerate(config["upsampling_ratios"]):
            self._wide += [Upsample(weights / f"upsample.{i}.0.conv", stride, seating)]
            self._wide += [ConvNeXt(weights / f"upsample.{i}.1", seating)]
        self._wide.append(Conv(weights / "decoder.0.conv", seating))

        for i, stride in enumerate(config["upsample_rates"], 1):
            block = weights / f"decoder.{i}.block"
            self._long += [Upsample(block / "1.conv", stride, seating, Snake.of(block / 0, place), trims_start=omni)]
            self._long += [_residual(block / j, dilation, seating) for j, dilation in enumerate((1, 3, 9), 2)]
        snake = Snake.of(weights / f"decoder.{i + 1}", place)
        self._long.append(Conv(weights / f"decoder.{i + 2}.conv", seating, 1, snake))
        everything.finish("thinker.*", "talker.*", "encoder.*", "decoder.quantizer.*.input_proj.weight")
