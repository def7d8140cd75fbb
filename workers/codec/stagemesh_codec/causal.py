"""Causal layers that decode a batch of streams piece by piece, equal to decoding each whole.

Tensors are [streams, time, channels]. Each layer keeps what it needs of the past in a buffer with a seat for each
stream. Nothing here reads a tensor's values on the host.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from stagemesh.nn.decoder import PLAIN, SCALES, Decoder, Ops
from stagemesh.nn.linear import linear, stored
from stagemesh.nn.placement import Placement
from stagemesh.nn.rotary import Rotary
from stagemesh.nn.weights import Weights

WIDE = 512  # input channels from which reading the weights costs more than unfolding the input


class Rows(NamedTuple):
    """The streams of one batch."""

    seats: Tensor
    starts: Tensor  # frames decoded before this piece
    ops: Ops = PLAIN


class Seating:
    """Makes the layers' buffers, and follows the stream's geometry as they are built, from first to last."""

    def __init__(self, count: int, place: Placement) -> None:
        self.count, self.place = count, place
        self.rate = 1  # samples for each frame
        self.blank = 0  # samples at a stream's start that the one-shot decode cuts off
        self.reach = 0.0  # how many frames back the convolutions see
        self._buffers: list[Tensor] = []

    def buffer(self, *shape: int) -> Tensor:
        self._buffers.append(torch.empty(self.count, *shape, dtype=self.place.dtype, device=self.place.device))
        return self._buffers[-1]

    def clear(self, seat: int) -> None:
        torch._foreach_zero_([buffer[seat] for buffer in self._buffers])


class Past:
    """Puts a stream's last samples before its next ones."""

    def __init__(self, length: int, channels: int, seating: Seating) -> None:
        self._tails, self._length, self._blank = seating.buffer(length, channels), length, seating.blank
        seating.reach += length / seating.rate

    def __call__(self, x: Tensor, rows: Rows) -> Tensor:
        if not self._length:
            return x
        x = torch.cat([self._tails.index_select(0, rows.seats), x], 1)
        if self._blank:
            x.narrow(1, self._length, self._blank).mul_(rows.starts.view(-1, 1, 1) > 0)
        self._tails.index_copy_(0, rows.seats, x[:, -self._length :])
        return x


class Conv:
    def __init__(self, weights: Weights, seating: Seating, dilation: int = 1) -> None:
        weight, bias, place = weights["conv.weight"], weights["conv.bias"], seating.place
        self._width, self._dilation = weight.shape[2], dilation
        self._past = Past((self._width - 1) * dilation, weight.shape[1], seating)
        self._linear = None
        if self._width == 1 or (weight.shape[1] >= WIDE and dilation == 1):
            self._linear = linear(weight.transpose(1, 2).flatten(1), bias, place)
        else:
            self._weight = place(weight)[:, :, None].contiguous(memory_format=torch.channels_last)
            self._bias = place(bias)

    def __call__(self, x: Tensor, rows: Rows) -> Tensor:
        x = self._past(x, rows)
        if self._linear:
            return self._linear(x.unfold(1, self._width, 1).transpose(2, 3).flatten(2).contiguous())
        out = F.conv2d(x[:, None].permute(0, 3, 1, 2), self._weight, self._bias, dilation=(1, self._dilation))
        return out[:, :, 0].transpose(1, 2)


class Upsample:
    """A transposed convolution, as one product that gives all the samples of a step."""

    def __init__(self, weights: Weights, stride: int, seating: Seating, trims_start: bool = False) -> None:
        weight = weights["conv.weight"]
        channels, self._channels, width = weight.shape
        self._steps = width // stride
        self._past = Past(self._steps - 1, channels, seating)
        matrix = weight.unflatten(2, (self._steps, stride)).flip(2).permute(3, 1, 2, 0).flatten(2).flatten(0, 1)
        self._linear = linear(matrix.contiguous(), weights["conv.bias"].repeat(stride), seating.place)
        seating.rate *= stride
        seating.blank = seating.blank * stride + (width - stride if trims_start else 0)

    def __call__(self, x: Tensor, rows: Rows) -> Tensor:
        steps = self._past(x, rows).unfold(1, self._steps, 1).transpose(2, 3).flatten(2).contiguous()
        return self._linear(steps).view(len(x), -1, self._channels)


class Snake:
    def __init__(self, weights: Weights, place: Placement) -> None:
        self._frequency = place(weights["alpha"].float().exp())
        self._height = place(1 / (weights["beta"].float().exp() + 1e-9))

    def __call__(self, x: Tensor, rows: Rows) -> Tensor:
        return rows.ops.snake(x, self._frequency, self._height)


class Residual:
    def __init__(self, weights: Weights, dilation: int, seating: Seating) -> None:
        self._first = Snake(weights / "act1", seating.place), Conv(weights / "conv1", seating, dilation)
        self._second = Snake(weights / "act2", seating.place), Conv(weights / "conv2", seating)

    def __call__(self, x: Tensor, rows: Rows) -> Tensor:
        y = x
        for snake, conv in self._first, self._second:
            y = conv(snake(y, rows), rows)
        return y.add_(x)


class ConvNeXt:
    def __init__(self, weights: Weights, seating: Seating) -> None:
        place, taps = seating.place, weights["dwconv.conv.weight"][:, 0]
        self._past = Past(taps.shape[1] - 1, len(taps), seating)
        self._taps, self._bias = place(taps).T.contiguous(), place(weights["dwconv.conv.bias"])
        self._norm = place(weights["norm.weight"]), place(weights["norm.bias"])
        self._up, self._down = (stored(weights, place, name, biased=True) for name in ("pwconv1", "pwconv2"))
        self._scale = place(weights["gamma"])

    def __call__(self, x: Tensor, rows: Rows) -> Tensor:
        y = (self._past(x, rows).unfold(1, len(self._taps), 1).transpose(2, 3) * self._taps).sum(2).add_(self._bias)
        y = self._down(F.gelu(self._up(F.layer_norm(y, y.shape[2:], *self._norm, eps=1e-6))))
        return torch.addcmul(x, y, self._scale)


class WindowedTransformer:
    """Keys and values lie in a ring that holds one window and one piece of at most `longest` frames."""

    def __init__(self, weights: Weights, config: Mapping[str, Any], longest: int, seating: Seating) -> None:
        self._decoder, self._window = Decoder(weights, config, seating.place, SCALES), config["sliding_window"]
        layers, _, heads, dim = self._decoder.shape
        self._rotary = Rotary.of(config, dim, seating.place)
        self._ring = torch.arange(self._window - 1 + longest, device=seating.place.device)
        self._caches = [[seating.buffer(len(self._ring), heads, dim) for _ in range(2)] for _ in range(layers)]

    def __call__(self, x: Tensor, rows: Rows) -> Tensor:
        streams, frames, _ = x.shape
        size = len(self._ring)
        positions = rows.starts[:, None] + self._ring[:frames]
        places = (rows.seats[:, None] * size + positions % size).flatten()
        ago = (positions[:, :, None] - self._ring) % size  # a later frame of this piece seems to be past the window
        visible = (ago < self._window) & (ago <= positions[:, :, None])
        mask = torch.where(visible, 0, -torch.inf).to(x.dtype)[:, None]

        def attend(layer: int, query: Tensor, *new: Tensor) -> Tensor:
            for cache, given in zip(self._caches[layer], new, strict=True):
                cache.flatten(0, 1).index_copy_(0, places, given)
            keys, values = (cache.index_select(0, rows.seats).transpose(1, 2) for cache in self._caches[layer])
            query = query.unflatten(0, (streams, frames)).transpose(1, 2)
            heard = F.scaled_dot_product_attention(query, keys, values, mask, enable_gqa=True)
            return heard.transpose(1, 2).reshape(streams * frames, -1)

        turns = self._rotary(positions.flatten())
        return self._decoder(x.flatten(0, 1), turns, attend, rows.ops).view(streams, frames, -1)
