"""Fish Speech's causal DAC: 10 codes a frame, at 44.1 kHz. Its checkpoint has no config, so sizes come from shapes."""

import math
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from stagemesh.nn.layouts import from_fish
from stagemesh.nn.placement import DeviceOptions, Placement
from stagemesh.nn.weights import Weights
from stagemesh_codec import causal
from stagemesh_codec.causal import Conv, ConvNeXt, Downsample, Layer, Residual, Rows, Seating, Snake, Upsample
from stagemesh_codec.codec import CausalCodec

FILE, RATE, PIECE = "codec.pth", 44100, 16
_BUFFERS = "*.freqs_cis", "*.causal_mask"
_DECODER = "decoder.*", "quantizer.post_module.*", "quantizer.upsample.*"
_ENCODER = "encoder.*", "quantizer.pre_module.*", "quantizer.downsample.*", "*.in_proj.*"


def _transformer(weights: Weights, window: int, longest: int, seating: Seating) -> Layer:
    heads, layers = len(weights["norm.weight"]) // 64, (weights / "layers").count("ffn_norm.weight")
    given = {"n_layer": layers, "n_head": heads, "n_local_heads": heads, "head_dim": 64}
    weights, config = from_fish(weights, given | {"norm_eps": 1e-5, "rope_base": 10000})
    return causal.WindowedTransformer(weights, config | {"sliding_window": window}, longest, seating)


def _residuals(block: Weights, first: int, seating: Seating) -> list[Layer]:
    units = [(block / f"{first + i}.block", dilation) for i, dilation in enumerate((1, 3, 9))]
    return [
        Residual([one / "1.conv", one / "3.conv"], (Snake.plain(one / i, seating.place) for i in (0, 2)), by, seating)
        for one, by in units
    ]


def _books(weights: Weights) -> list[Weights]:
    rest = weights / "quantizer.quantizer.quantizers"
    first = weights / "quantizer.semantic_quantizer.quantizers.0"
    return [first, *(rest / i for i in range(rest.count("codebook.weight")))]


def _table(book: Weights, place: Placement) -> Tensor:
    return place(F.linear(book["codebook.weight"], book["out_proj.weight"][:, :, 0], book["out_proj.bias"]))


def _width(conv: Weights) -> int:
    return conv["weight"].shape[2]


class Dac(CausalCodec):
    rate, longest = RATE, PIECE

    @staticmethod
    def locate(path: Path) -> tuple[Path, str]:
        return path / FILE, ""

    def __init__(self, path: Path, options: DeviceOptions) -> None:
        super().__init__(path, options)
        place, seating = self.place, self.seating
        weights = Weights.open(path / FILE, place.device).unnormed()
        tables = [_table(book, place) for book in _books(weights)]
        self.groups, table, sizes = len(tables), torch.cat(tables), place.indices(list(map(len, tables)))
        last, offsets = sizes - 1, sizes.cumsum(0) - sizes  # the talker can choose codes that the later books lack
        self._context = [
            lambda codes, rows: F.embedding(codes.minimum(last) + offsets, table).sum(2),
            _transformer(weights / "quantizer.post_module", 128, PIECE, seating),
        ]
        ups, model = weights / "quantizer.upsample", weights / "decoder.model"
        for up in (ups / i for i in range(ups.count("1.gamma"))):
            self._wide += [Upsample(up / "0.conv", _width(up / "0.conv"), seating), ConvNeXt(up / 1, seating)]
        self._wide.append(Conv(model / "0.conv", seating))
        for block in (model / f"{i}.block" for i in range(1, 5)):
            up, snake = block / "1.conv", Snake.plain(block / 0, place)
            self._long += [Upsample(up, _width(up) // 2, seating, snake), *_residuals(block, 2, seating)]
        self._long += [Conv(model / "6.conv", seating, 1, Snake.plain(model / 5, place)), causal.stateless(torch.tanh)]
        weights.finish(*_ENCODER, *_BUFFERS)


class DacEncoder:
    """It takes a recording a piece at a time, so memory does not grow with its length."""

    def __init__(self, path: Path, place: Placement) -> None:
        weights, self._seating = Weights.open(path / FILE, place.device).unnormed(), (seating := Seating(1, place))
        model, downs = weights / "encoder.block", weights / "quantizer.downsample"
        self._layers: list[Layer] = [Conv(model / "0.conv", seating)]
        strides = [_width(model / f"{i}.block.4.conv") // 2 for i in range(1, 5)]
        for i, stride in enumerate(strides, 1):
            block = model / f"{i}.block"
            snake = causal.stateless(Snake.plain(block / 3, place).apply)
            self._layers += [*_residuals(block, 0, seating), snake, Downsample(block / "4.conv", stride, seating)]
        factors = [_width(downs / f"{i}.0.conv") for i in range(downs.count("1.gamma"))]
        self._hop, finer = math.prod(strides + factors), math.prod(factors)
        early = _transformer(model / "4.block.5", 512, PIECE * finer, seating)
        self._layers += [
            lambda x, rows: early(x, Rows(rows.seats, rows.starts * finer)),
            Conv(model / "6.conv", seating, 1, Snake.plain(model / 5, place)),
        ]
        for i, factor in enumerate(factors):
            self._layers += [Downsample(downs / f"{i}.0.conv", factor, seating), ConvNeXt(downs / f"{i}.1", seating)]
        self._layers.append(_transformer(weights / "quantizer.pre_module", 128, PIECE, seating))
        self._books = [
            (place(book["in_proj.weight"][:, :, 0]), place(book["in_proj.bias"]),
             F.normalize(place(book["codebook.weight"])), _table(book, place))
            for book in _books(weights)
        ]  # fmt: skip
        weights.finish(*_DECODER, *_BUFFERS)

    def __call__(self, samples: Tensor) -> list[list[int]]:
        place, codes = self._seating.place, []
        self._seating.clear(0)
        pieces = F.pad(place(samples), (0, -len(samples) % self._hop)).view(1, -1, 1).split(PIECE * self._hop, 1)
        rows = (Rows(place.indices([0]), place.indices([i * PIECE])) for i in range(len(pieces)))
        rest = torch.cat([causal.through(self._layers, *pair)[0] for pair in zip(pieces, rows, strict=True)])
        for weight, bias, directions, table in self._books:
            codes.append((F.linear(rest, weight, bias) @ directions.T).argmax(1))
            rest = rest - table[codes[-1]]
        frames: list[list[int]] = torch.stack(codes, 1).tolist()
        return frames
