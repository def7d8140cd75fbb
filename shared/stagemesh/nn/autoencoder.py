"""The autoencoder of latent diffusion and VQGAN, under its original names. Its weights say which parts it has.

Tensors are [frames, channels, height, width], with channels last in memory. HunyuanImage's convolutions also run along
time, where it sees a picture as four frames; those are sums of flat ones, which leave out the padding.
"""

from collections.abc import Callable
from functools import partial, reduce

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from stagemesh.nn.placement import Placement
from stagemesh.nn.weights import Weights

Layer = Callable[[Tensor], Tensor]


def chain(*layers: Layer) -> Layer:
    return lambda x: reduce(lambda value, layer: layer(value), layers, x)


SAME = chain()


def from_pixels(pixels: object) -> Tensor:
    """From an image of bytes to [1, 3, height, width] between -1 and 1."""
    return torch.from_numpy(np.array(pixels)).permute(2, 0, 1)[None] / 255 * 2 - 1


def as_batch_norm(x: Tensor, groups: int, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    """Group norm of one image, for a GPU. There torch's own turns the channels back to the front, and gives each group
    to one multiprocessor. Batch norm's kernels do neither, and the channels' statistics add up to their group's."""
    means, variances = (one.view(groups, -1) for one in torch.batch_norm_update_stats(x, None, None, 0))
    between, mean = torch.var_mean(means, 1, correction=0, keepdim=True)
    mean, variance = (one.expand_as(means).flatten() for one in (mean, variances.mean(1, True) + between))
    return torch.native_batch_norm(x, weight.float(), bias.float(), mean, variance, False, 0, eps)[0]


def norm(weights: Weights, place: Placement, eps: float = 1e-6) -> Layer:
    weight, bias = place(weights["weight"]), place(weights["bias"])

    def apply(x: Tensor) -> Tensor:
        whole = x.permute(0, 2, 3, 1).flatten(0, 1)[None].permute(0, 3, 1, 2)  # the frames share their statistics
        out = (as_batch_norm if x.is_cuda else F.group_norm)(whole, 32, weight, bias, eps)
        return torch.unflatten(out[0], 1, (len(x), -1)).transpose(0, 1)

    return apply


def _laid_out(weight: Tensor, place: Placement) -> Tensor:
    return place(weight).contiguous(memory_format=torch.channels_last)


def conv(weights: Weights, place: Placement) -> Layer:
    weight, bias = weights["weight"], place(weights["bias"])
    taps = [_laid_out(tap, place) for tap in (weight.unbind(2) if weight.ndim == 5 else [weight])]
    flat = partial(F.conv2d, padding=weight.shape[-1] // 2)

    def apply(x: Tensor) -> Tensor:
        out = flat(x, taps[len(taps) // 2], bias)
        if len(taps) > 1 and len(x) > 1:
            out[1:] += flat(x[:-1], taps[0])
            out[:-1] += flat(x[1:], taps[2])
        return out

    return apply


def activated(norms: Weights, convs: Weights, place: Placement, eps: float = 1e-6) -> Layer:
    return chain(norm(norms, place, eps), partial(F.silu, inplace=True), conv(convs, place))


def _residual(weights: Weights, place: Placement) -> Layer:
    inner = chain(*(activated(weights / f"norm{i}", weights / f"conv{i}", place) for i in (1, 2)))
    skip = conv(weights / "nin_shortcut", place) if "nin_shortcut.bias" in weights else SAME
    return lambda x: inner(x).add_(skip(x))


def _middle(weights: Weights, place: Placement) -> Layer:
    own = weights / "mid.attn_1"
    normed, (*qkv, out) = norm(own / "norm", place), (conv(own / name, place) for name in ("q", "k", "v", "proj_out"))

    def attend(x: Tensor) -> Tensor:
        y, (frames, channels, height, width) = normed(x), x.shape
        query, key, value = (one(y).permute(0, 2, 3, 1).reshape(1, 1, -1, channels) for one in qkv)
        heard = F.scaled_dot_product_attention(query, key, value)
        return out(heard.view(frames, height, width, channels).permute(0, 3, 1, 2)).add_(x)

    return chain(_residual(weights / "mid.block_1", place), attend, _residual(weights / "mid.block_2", place))


def _blocks(level: Weights, place: Placement) -> list[Layer]:
    return [_residual(level / "block" / i, place) for i in range((level / "block").count("conv1.bias"))]


def _halving(weights: Weights, place: Placement) -> Layer:
    weight, bias = _laid_out(weights["weight"], place), place(weights["bias"])
    return lambda x: F.conv2d(F.pad(x, (0, 1, 0, 1)), weight, bias, 2)


def _doubling(weights: Weights, place: Placement) -> Layer:
    """A convolution of repeated pixels. Summing the taps that meet one pixel leaves four products in nine."""
    weight = F.conv2d(weights["weight"].float().flatten(0, 1)[:, None].cpu(), torch.ones(1, 1, 2, 2), padding=1)
    bias = place(weights["bias"])
    weight = _laid_out(weight.view(len(bias), -1, 4, 4).flip(2, 3).transpose(0, 1), place)
    return lambda x: F.conv_transpose2d(x, weight, bias, 2, 1)


def _folded(x: Tensor, time: int) -> Tensor:
    """Each 2 by 2 pixels of `time` frames become channels."""
    frames, channels, height, width = x.shape
    parts = x.view(frames // time, time, channels, height // 2, 2, width // 2, 2).permute(0, 3, 5, 1, 4, 6, 2)
    return parts.flatten(3).permute(0, 3, 1, 2)


def _unfolded(x: Tensor, time: int) -> Tensor:
    frames, _, height, width = x.shape
    parts = x.view(frames, time, 2, 2, -1, height, width).permute(0, 1, 5, 2, 6, 3, 4)
    return parts.reshape(frames * time, 2 * height, 2 * width, -1).permute(0, 3, 1, 2)


def _with_shortcut(layer: Layer, fold: Layer = SAME, unfold: Layer = SAME) -> Layer:
    """DC-AE's way to change size: the input is added back, with its channels averaged or repeated to fit."""

    def apply(x: Tensor) -> Tensor:
        out, x = fold(layer(x)), fold(x)
        if out.shape[1] < x.shape[1]:
            return unfold(out.add_(x.unflatten(1, (out.shape[1], -1)).mean(2)))
        return unfold(out.add_(x.repeat_interleave(out.shape[1] // x.shape[1], 1)))

    return apply


def encoder(weights: Weights, place: Placement, timed: bool = False) -> Layer:
    """From one frame to moments or codes. A `timed` one is HunyuanImage's, whose last two steps also halve the time."""
    count = (weights / "down").count("block.0.conv1.bias")
    layers: list[Layer] = [lambda x: _laid_out(x.expand(4 if timed else 1, -1, -1, -1), place)]
    layers.append(conv(weights / "conv_in", place))
    for i in range(count):
        layers += _blocks(level := weights / "down" / i, place)
        if i < count - 1 and timed:
            fold = partial(_folded, time=1 + (i >= count - 3))
            layers.append(_with_shortcut(conv(level / "downsample.conv", place), fold))
        elif i < count - 1:
            layers.append(_halving(level / "downsample.conv", place))
    last = activated(weights / "norm_out", weights / "conv_out", place)
    layers += [_middle(weights, place), _with_shortcut(last) if timed else last]
    return chain(*layers, *([conv(weights / "quant_conv", place)] if "quant_conv.bias" in weights else []))


def decoder(weights: Weights, place: Placement, timed: bool = False) -> Layer:
    """From latents to one frame."""
    count, first = (weights / "up").count("block.0.conv1.bias"), conv(weights / "conv_in", place)
    layers: list[Layer] = [partial(_laid_out, place=place)]
    layers += [conv(weights / "post_quant_conv", place)] if "post_quant_conv.bias" in weights else []
    layers += [_with_shortcut(first) if timed else first, _middle(weights, place)]
    for i in range(count):
        layers += _blocks(level := weights / "up" / (i if timed else count - 1 - i), place)
        if i < count - 1 and timed:
            unfold = partial(_unfolded, time=1 + (i < 2))
            layers.append(_with_shortcut(conv(level / "upsample.conv", place), unfold=unfold))
        elif i < count - 1:
            layers.append(_doubling(level / "upsample.conv", place))
    return chain(*layers, activated(weights / "norm_out", weights / "conv_out", place), lambda x: x[-1:])


def sampled(moments: Tensor, generator: torch.Generator) -> Tensor:
    mean, log_variance = moments.float().chunk(2, 1)
    noise = torch.randn(mean.shape, generator=generator).to(mean.device)
    return mean + (log_variance.clamp(-30, 20) / 2).exp() * noise
