"""Causal layers that decode a batch of streams piece by piece, equal to decoding each whole.

Tensors are [streams, time, channels]. Each layer keeps what it needs of the past in a buffer with a seat for each
stream. Nothing here reads a tensor's values on the host.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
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


Layer = Callable[[Tensor, Rows], Tensor]


def through(layers: Iterable[Layer], x: Tensor, rows: Rows) -> Tensor:
    for layer in layers:
        x = layer(x, rows)
    return x


def stateless(function: Callable[[Tensor], Tensor]) -> Layer:
    return lambda x, rows: function(x)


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


class Snake(NamedTuple):
    frequency: Tensor
    height: Tensor

    @classmethod
    def of(cls, weights: Weights, place: Placement) -> "Snake":
        return cls(place(weights["alpha"].float().exp()), place(1 / (weights["beta"].float().exp() + 1e-9)))

    @classmethod
    def plain(cls, weights: Weights, place: Placement) -> "Snake":
        alpha = weights["alpha"].float().flatten()
        return cls(place(alpha), place(1 / (alpha + 1e-9)))

    def apply(self, x: Tensor) -> Tensor:
        wave = x * self.frequency
        if wave.is_cpu and wave.dtype == torch.float32:
            np.sin(wave.numpy(), out=wave.numpy())  # nearly three times as fast as torch's
        else:
            wave.sin_()
        return torch.addcmul(x, wave.mul_(wave), self.height, out=wave)


class Past:
    """Puts a stream's last samples before its next ones, which first go through `snake`."""

    def __init__(self, length: int, channels: int, seating: Seating, snake: Snake | None = None) -> None:
        self._tails, self._length, self._blank = seating.buffer(length, channels), length, seating.blank
        assert length or not snake
        self._snake = snake
        seating.reach += length / seating.rate

    def __call__(self, x: Tensor, rows: Rows) -> Tensor:
        if not self._length:
            return x
        if rows.ops is PLAIN:
            x = torch.cat([self._tails.index_select(0, rows.seats), self._snake.apply(x) if self._snake else x], 1)
        else:
            from stagemesh_codec.fused import joined

            x = joined(self._tails, rows.seats, x, self._snake or (None, None))
        if self._blank:
            x.narrow(1, self._length, self._blank).mul_(rows.starts.view(-1, 1, 1) > 0)
        self._tails.index_copy_(0, rows.seats, x[:, -self._length :])
        return x


class Conv:
    def __init__(
        self,
        weights: Weights,
        seating: Seating,
        dilation: int = 1,
        before: Snake | None = None,
        after: Snake | None = None,
    ) -> None:
        (weight, bias), place = self._read(weights), seating.place
        _, self._taps, inputs = weight.shape
        self._dilation, self._after = dilation, after
        self._past = Past((self._taps - 1) * dilation, inputs, seating, before)
        self._linear = None
        if place.is_cpu and (self._taps <= 2 or (inputs >= WIDE and dilation == 1)):
            self._linear = linear(weight.flatten(1).contiguous(), bias, place)
        else:
            self._weight, self._bias = place(weight).contiguous(), place(bias)

    def _read(self, weights: Weights) -> tuple[Tensor, Tensor]:
        """The weight as [outputs, taps, inputs], and the bias."""
        return weights["weight"].transpose(1, 2), weights["bias"]

    def __call__(self, x: Tensor, rows: Rows, residual: Tensor | None = None) -> Tensor:
        x = self._past(x, rows)
        if rows.ops is not PLAIN:
            from stagemesh_codec.fused import convolved

            return convolved(x, self._weight, self._bias, self._dilation, self._after or (None, None), residual)
        if self._linear:
            x = self._linear(x.unfold(1, self._taps, 1).transpose(2, 3).flatten(2).contiguous())
        else:
            x, weight = (one[:, None].permute(0, 3, 1, 2) for one in (x, self._weight))
            x = F.conv2d(x, weight, self._bias, dilation=(1, self._dilation))[:, :, 0].transpose(1, 2)
        x = self._after.apply(x) if self._after else x
        return x if residual is None else x.add_(residual)


class Upsample(Conv):
    """A transposed convolution, as a plain one that gives all the samples of a step."""

    def __init__(
        self, weights: Weights, stride: int, seating: Seating, before: Snake | None = None, trims_start: bool = False
    ) -> None:
        self._stride = stride
        super().__init__(weights, seating, before=before)
        seating.rate *= stride
        seating.blank = (seating.blank + (self._taps - 1) * trims_start) * stride

    def _read(self, weights: Weights) -> tuple[Tensor, Tensor]:
        weight = weights["weight"].unflatten(2, (-1, self._stride)).flip(2).permute(3, 1, 2, 0)
        return weight.flatten(0, 1), weights["bias"].repeat(self._stride)

    def __call__(self, x: Tensor, rows: Rows, residual: Tensor | None = None) -> Tensor:
        return super().__call__(x, rows, residual).reshape(len(x), x.shape[1] * self._stride, -1)


class Downsample(Conv):
    """A strided convolution, as a plain one that reads all the samples of a step."""

    def __init__(self, weights: Weights, stride: int, seating: Seating) -> None:
        self._stride = stride
        super().__init__(weights, seating)

    def _read(self, weights: Weights) -> tuple[Tensor, Tensor]:
        return weights["weight"].transpose(1, 2).unflatten(1, (-1, self._stride)).flatten(2), weights["bias"]

    def __call__(self, x: Tensor, rows: Rows, residual: Tensor | None = None) -> Tensor:
        return super().__call__(x.reshape(len(x), x.shape[1] // self._stride, -1), rows, residual)


class Residual:
    def __init__(self, convs: Sequence[Weights], snakes: Iterable[Snake], dilation: int, seating: Seating) -> None:
        self._first, self._second = Conv(convs[0], seating, dilation, *snakes), Conv(convs[1], seating)

    def __call__(self, x: Tensor, rows: Rows) -> Tensor:
        return self._second(self._first(x, rows), rows, x)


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
