"""EMOVA's SPIRAL encoder, from 16 kHz speech to units of 40 ms, with repeats left out."""

import math
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor

from stagemesh.nn.autoencoder import Layer, chain
from stagemesh.nn.encoder import encoder, layer_norm
from stagemesh.nn.linear import stored
from stagemesh.nn.placement import Placement
from stagemesh.nn.weights import Weights

RATE, HOP, LEVELS = 16000, 160, 8
NAMES = "layers", "layer_norm", "self_attn_layer_norm", "final_layer_norm", "fc1", "fc2"


def _conv(weights: Weights, stride: int, place: Placement) -> Layer:
    weight, bias = place(weights["conv.conv.weight"]), place(weights["conv.conv.bias"])
    norm, taps = layer_norm(weights / "norm", place, 1e-5), weight.shape[-1]

    def apply(x: Tensor) -> Tensor:
        x = norm(F.conv1d(F.pad(x.T, (taps // 2 - stride + 1, taps // 2 + stride - 1)), weight, bias, stride).T)
        return x.relu() if taps > 1 else x

    return apply


def _transformer(weights: Weights, place: Placement) -> Layer:
    lengths, directions, bias = (place(weights[f"pos_conv.0.{name}"]) for name in ("weight_g", "weight_v", "bias"))
    weight, encode = (
        torch._weight_norm(directions, lengths, 2),
        encoder(weights, NAMES, len(bias) // 64, 1e-5, "none", place),
    )
    return lambda x: encode(x + F.gelu(F.conv1d(x.T, weight, bias, padding=64, groups=16).T[:-1]), len(x))


def spiral(weights: Weights, place: Placement) -> Callable[[Tensor], list[int]]:
    window, bank = (place(weights[f"encoder.wav2spec.featurizer.{name}"]) for name in ("window", "fb"))
    blocks, last = weights / "encoder.feature_encoder.block_modules", stored(weights, place, "pre_quant")
    parts = (
        _transformer(blocks / i, place) if i in (3, 6) else _conv(blocks / i, 1 + (i < 2), place) for i in range(7)
    )
    network, half = chain(*parts, last), (LEVELS - 1) * 0.999 / 2

    def encode(samples: Tensor) -> list[int]:
        x = place(samples / (samples.abs().max() + 1e-5))
        x = torch.cat([x[:1], x[1:] - 0.97 * x[:-1]])
        power = torch.stft(x, 512, HOP, len(window), window, return_complex=True).abs().square()
        mel = (bank[0] @ power + 2**-24).log().T[: -(-len(x) // HOP)]
        z = network((mel - mel.mean(0)) / (mel.std(0) + 1e-5)).cpu()
        digits = ((z + math.tan(0.5 / half)).tanh() * half - 0.5).round().long() + LEVELS // 2
        units: list[int] = (digits @ LEVELS ** torch.arange(z.shape[1])).unique_consecutive().tolist()
        return units

    return encode
