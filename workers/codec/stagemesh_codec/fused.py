"""The causal convolutions as Triton kernels. Their signals are far larger than their weights, so passes are saved."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stagemesh import platforms

FLAT = 2048  # the elements of one program of `join`
Wave = tuple[Tensor, Tensor] | tuple[None, None]  # a snake's frequencies and heights


@triton.jit
def _snake(x: tl.tensor, frequency: tl.tensor, height: tl.tensor, channels: tl.tensor) -> tl.tensor:
    if frequency is not None:
        # The square of a sine to 1e-6, in a quarter of the instructions of `tl.sin`.
        turns = x.to(tl.float32) * (tl.load(frequency + channels).to(tl.float32) * 0.31830989)
        rest = turns - tl.floor(turns + 0.5)
        s = rest * rest
        wave = s * (9.8695691 + s * (-32.466854 + s * (42.664088 + s * (-29.524501 + s * 10.74234))))
        x = (x + wave * tl.load(height + channels)).to(x.dtype)
    return x


@triton.jit
def join(
    out: tl.tensor, x: tl.tensor, tails: tl.tensor, seats: tl.tensor, frequency: tl.tensor, height: tl.tensor,
    old: int, new: int, CHANNELS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """`old` and `new` are the elements of one stream, in `tails` and in `x`."""
    stream, at = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    given = tl.load(x + stream * new + (at - old), (at >= old) & (at < old + new), 0)
    tail = tl.load(tails + tl.load(seats + stream) * old + at, at < old, 0)
    joined = tl.where(at < old, tail, _snake(given, frequency, height, at % CHANNELS))
    tl.store(out + stream * (old + new) + at, joined, at < old + new)


@triton.jit(do_not_specialize=["count", "length", "taps", "dilation"])
def convolve(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, bias: tl.tensor, frequency: tl.tensor, height: tl.tensor,
    residual: tl.tensor, count: int, length: int, taps: int, dilation: int, inputs: int, outputs: int,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, PRECISION: tl.constexpr,
) -> None:  # fmt: skip
    """A product that reads its rows where they lie. `count` is the samples of all streams, and `length` of each."""
    across, deep = tl.cdiv(outputs, COLUMNS), tl.cdiv(inputs, DEPTH)
    rows = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)[:, None]
    columns = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS)[None, :]
    real, channels, along = rows % count, columns % outputs, tl.arange(0, DEPTH)
    left = x + (real + real // length * (taps - 1) * dilation) * inputs + along[None, :]
    right, sums = weight + channels * taps * inputs + along[:, None], tl.zeros((ROWS, COLUMNS), tl.float32)
    for step in range(taps * deep):
        tap, start = step // deep, step % deep * DEPTH
        samples = tl.load(left + (tap * dilation * inputs + start), along[None, :] < inputs - start, 0)
        taken = tl.load(right + (tap * inputs + start), along[:, None] < inputs - start, 0)
        sums = tl.dot(samples, taken, sums, input_precision=PRECISION)
    sums = _snake(sums + tl.load(bias + channels), frequency, height, channels)
    at, inside = rows * outputs + columns, (rows < count) & (columns < outputs)
    if residual is not None:
        sums += tl.load(residual + at, inside, 0)
    tl.store(out + at, sums.to(out.dtype.element_ty), inside)


def joined(tails: Tensor, seats: Tensor, x: Tensor, wave: Wave) -> Tensor:
    (streams, length, channels), past = x.shape, tails.shape[1]
    out = x.new_empty(streams, past + length, channels)
    sizes = past * channels, length * channels, channels, FLAT
    join[triton.cdiv(out[0].numel(), FLAT), streams](out, x.contiguous(), tails, seats.contiguous(), *wave, *sizes)
    return out


def _tiles(count: int, inputs: int, outputs: int, taps: int) -> tuple[int, int, int, int, int]:
    """The rows, columns and bytes of depth of a program, its warps, and the loads that it keeps in flight."""
    if outputs <= 16:
        return 128, 16, 64, 4, 3
    if count * outputs < 1 << 20 or outputs < 64:
        return 64, 32, 128, 4, 4
    return 128, 64 if outputs == 192 else 128, 64 if inputs % 64 else 128, 4, 3


def convolved(
    x: Tensor, weight: Tensor, bias: Tensor, dilation: int, wave: Wave, residual: Tensor | None, wide: bool = False
) -> Tensor:
    """`weight` is [outputs, taps, inputs], and `x` begins with the past. A `wide` result is in float32."""
    outputs, taps, inputs = weight.shape
    length = x.shape[1] - (taps - 1) * dilation
    if outputs == dilation == 1 < taps:  # as outputs, the taps read the signal once
        assert wave[0] is residual is None
        each = convolved(x, weight.view(taps, 1, inputs), bias.new_zeros(taps), 1, wave, None, wide=True)
        return each.as_strided((len(x), length, taps), (each.stride(0), taps, taps + 1)).sum(2, True).add_(bias)
    out = x.new_empty(len(x), length, outputs, dtype=torch.float32 if wide else x.dtype)
    rows, columns, depth, warps, stages = _tiles(count := len(x) * length, inputs, outputs, taps)
    # Triton's default cuts float32 short and does not round it, and that adds up over the layers.
    precision = "tf32x3" if platforms.of(x.device) is platforms.CUDA and x.dtype == torch.float32 else None
    convolve[(triton.cdiv(count, rows) * triton.cdiv(outputs, columns),)](
        out, x.contiguous(), weight, bias, *wave, residual, count, length, taps, dilation, inputs, outputs,
        rows, columns, depth // x.element_size(), precision, num_warps=warps, num_stages=stages,
    )  # fmt: skip
    return out
