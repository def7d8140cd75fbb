"""The decoder of Qwen3-TTS and Qwen3-Omni: 16 codes a frame, through a transformer and convolutions, to 24 kHz."""

from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from stagemesh.checkpoint import read_json
from stagemesh.nn.linear import Linear, linear, stored
from stagemesh.nn.placement import DeviceOptions, Placement
from stagemesh.nn.weights import Weights
from stagemesh_codec.causal import Conv, ConvNeXt, Residual, Rows, Seating, Snake, Upsample, WindowedTransformer

RATE = 24000
LONGEST = 32  # frames in one piece. Its samples then fit inside a message, and so outlive this worker
Layer = Callable[[Tensor, Rows], Tensor]


def locate(path: Path) -> tuple[Path, str]:
    """The folder and the prefix of the decoder's weights. Qwen3-TTS has them in a checkpoint within its own."""
    tokenizer = path / "speech_tokenizer"
    return (tokenizer, "decoder") if tokenizer.exists() else (path, "code2wav")


def _stateless(function: Linear) -> Layer:
    return lambda x, rows: function(x)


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


class Qwen3Codec:
    def __init__(self, path: Path, options: DeviceOptions) -> None:
        folder, prefix = locate(path)
        self.omni, everything = prefix == "code2wav", Weights.open(folder, options.own_device)
        config = read_json(folder / "config.json")[f"{prefix}_config"]
        weights, self.groups = everything / prefix, config["num_quantizers"]
        # Qwen3-TTS stores it in float32, and its reference runs it in the talker's bfloat16.
        self.place = place = Placement.choose(options.own_device, options.dtype, torch.bfloat16)
        self.seating = seating = Seating(options.slots + 1, place)  # the last is for rows that pad a batch

        transformer = WindowedTransformer(weights / "pre_transformer", config, LONGEST, seating)
        self._context: list[Layer]
        if self.omni:
            table = place(weights["code_embedding.weight"]) / self.groups
            self._context = [_summed(table, self.groups), transformer]
        else:
            ends = [
                stored(weights / "pre_transformer", place, f"{end}_proj", biased=True) for end in ("input", "output")
            ]
            self._context = [
                _dequantiser(weights / "quantizer", self.groups, place), Conv(weights / "pre_conv", seating),
                _stateless(ends[0]), transformer, _stateless(ends[1]),
            ]  # fmt: skip

        self._wide: list[Layer] = []
        for i, stride in enumerate(config["upsampling_ratios"]):
            self._wide += [Upsample(weights / f"upsample.{i}.0", stride, seating)]
            self._wide += [ConvNeXt(weights / f"upsample.{i}.1", seating)]
        self._wide.append(Conv(weights / "decoder.0", seating))

        self._long: list[Layer] = []
        for i, stride in enumerate(config["upsample_rates"], 1):
            block = weights / f"decoder.{i}.block"
            self._long += [Upsample(block / 1, stride, seating, Snake.of(block / 0, place), trims_start=self.omni)]
            self._long += [Residual(block / j, dilation, seating) for j, dilation in enumerate((1, 3, 9), 2)]
        self._long += [Conv(weights / f"decoder.{i + 2}", seating, 1, Snake.of(weights / f"decoder.{i + 1}", place))]
        everything.finish("thinker.*", "talker.*", "encoder.*", "decoder.quantizer.*.input_proj.weight")

    def read(self, codes: Tensor, rows: Rows) -> Tensor:
        """The part that sees far back. It is enough for frames that will not be heard, until the last few."""
        return _through(self._context, codes, rows)

    def __call__(self, codes: Tensor, rows: Rows) -> Tensor:
        """From codes [streams, frames, groups] to samples [streams, frames * rate]."""
        x = _through(self._wide, self.read(codes, rows), rows)
        # From here the signals are larger than the weights, and a CPU does best with what fits its cache.
        size = max(1, 8 // codes.shape[1]) if self.place.is_cpu else len(x)
        parts = zip(x.split(size), rows.seats.split(size), rows.starts.split(size), strict=True)
        samples = [_through(self._long, part, Rows(seats, starts, rows.ops)) for part, seats, starts in parts]
        return torch.cat(samples)[:, :, 0].float().clamp_(-1, 1)


def _through(layers: list[Layer], x: Tensor, rows: Rows) -> Tensor:
    for layer in layers:
        x = layer(x, rows)
    return x
