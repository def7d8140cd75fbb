"""Triton kernels for a step that a graph replays. With few rows, its time goes on the number of launches.

Each computes in float32, and is compared with the plain code at warm-up. Only that path imports this module.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from stagemesh.nn.decoder import Experts, Norm, Ops
from stagemesh.nn.rotary import Turns

FLAT = 1024  # the elements of one program, in a kernel that treats each alike


@triton.jit
def add_norm(
    sums: tl.tensor, out: tl.tensor, x: tl.tensor, update: tl.tensor, scale: tl.tensor, weight: tl.tensor, eps: float,
    SIZE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    columns = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0).to(tl.int64) * SIZE + columns, columns < SIZE
    added = tl.load(update + at, inside, 0).to(tl.float32)
    if scale is not None:
        added *= tl.load(scale + columns, inside, 0).to(tl.float32)
    total = (tl.load(x + at, inside, 0).to(tl.float32) + added).to(sums.dtype.element_ty)
    tl.store(sums + at, total, inside)
    row = total.to(tl.float32)
    normed = row * tl.rsqrt(tl.sum(row * row, 0) / SIZE + eps) * tl.load(weight + columns, inside, 0).to(tl.float32)
    tl.store(out + at, normed.to(out.dtype.element_ty), inside)


@triton.jit
def turn_heads(
    qk: tl.tensor, weight: tl.tensor, cos: tl.tensor, sin: tl.tensor, stride: int, turns_stride: int, eps: float,
    HEADS: tl.constexpr, HALF: tl.constexpr, HEAD_BLOCK: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """In place, with one program for each token. A head's two halves turn into each other."""
    token, heads, dims = tl.program_id(0).to(tl.int64), tl.arange(0, HEAD_BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    own, inside = heads * 2 * HALF + dims, (heads < HEADS) & (dims < HALF)
    at = qk + token * stride + own
    low, high = tl.load(at, inside, 0).to(tl.float32), tl.load(at + HALF, inside, 0).to(tl.float32)
    if weight is not None:
        shrink = tl.rsqrt(tl.sum(low * low + high * high, 1) / (2 * HALF) + eps)[:, None]
        low *= shrink * tl.load(weight + own, inside, 0).to(tl.float32)
        high *= shrink * tl.load(weight + own + HALF, inside, 0).to(tl.float32)
    cosine = tl.load(cos + token * turns_stride + HALF + dims, dims < HALF, 0).to(tl.float32)
    sine = tl.load(sin + token * turns_stride + HALF + dims, dims < HALF, 0).to(tl.float32)
    tl.store(at, (low * cosine - high * sine).to(qk.dtype.element_ty), inside)
    tl.store(at + HALF, (high * cosine + low * sine).to(qk.dtype.element_ty), inside)


@triton.jit
def gate(out: tl.tensor, gate_up: tl.tensor, SIZE: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    at, inside = gate_up + row * 2 * SIZE + columns, columns < SIZE
    first, up = tl.load(at, inside, 0).to(tl.float32), tl.load(at + SIZE, inside, 0).to(tl.float32)
    tl.store(out + row * SIZE + columns, (first / (1 + tl.exp(-first)) * up).to(out.dtype.element_ty), inside)


@triton.jit
def grouped_product(
    out: tl.tensor, x: tl.tensor, weights: tl.tensor, order: tl.tensor, bounds: tl.tensor, USES: tl.constexpr,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each block of an expert's outputs. `order` lists the rows of `out` by expert, and `bounds` says
    where each expert's begin. Each row of `x` serves `USES` of them. An expert that nobody chose is never read."""
    expert, columns = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[None, :]
    matrix, end = weights + (expert * OUTPUTS + columns) * INPUTS, tl.load(bounds + expert + 1)
    for first in range(tl.load(bounds + expert), end, ROWS):
        places = first + tl.arange(0, ROWS)[:, None]
        rows, sums = tl.load(order + places, places < end, 0), tl.zeros((ROWS, BLOCK), tl.float32)
        for start in range(0, INPUTS, BLOCK):
            along = start + tl.arange(0, BLOCK)
            left = tl.load(x + rows // USES * INPUTS + along[None, :], along[None, :] < INPUTS, 0)
            right = tl.load(matrix + along[:, None], (along[:, None] < INPUTS) & (columns < OUTPUTS), 0)
            sums = tl.dot(left, right, sums, input_precision="ieee")
        tl.store(out + rows * OUTPUTS + columns, sums.to(out.dtype.element_ty), (places < end) & (columns < OUTPUTS))


@triton.jit
def snake(
    out: tl.tensor, x: tl.tensor, frequency: tl.tensor, height: tl.tensor, count: int, CHANNELS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    given = tl.load(x + at, at < count, 0).to(tl.float32)
    wave = tl.sin(given * tl.load(frequency + at % CHANNELS).to(tl.float32))
    result = given + wave * wave * tl.load(height + at % CHANNELS).to(tl.float32)
    tl.store(out + at, result.to(out.dtype.element_ty), at < count)


class Fused(Ops):
    def add_norm(self, x: Tensor, update: Tensor, scale: Tensor | None, norm: Norm) -> tuple[Tensor, Tensor]:
        sums, out, size = x.new_empty(x.shape), x.new_empty(x.shape), x.shape[1]
        given = x.contiguous(), update.contiguous(), scale, norm.weight, norm.eps
        add_norm[(len(x),)](sums, out, *given, size, triton.next_power_of_2(size), num_warps=8)
        return sums, out

    def turn(self, qk: Tensor, norm: Norm | None, turns: Turns) -> Tensor:
        (tokens, heads, dim), (weight, eps) = qk.shape, (norm.weight, norm.eps) if norm else (None, 0.0)
        cos, sin = (part.expand(tokens, 1, dim) for part in turns)
        blocks = triton.next_power_of_2(heads), triton.next_power_of_2(dim // 2)
        turn_heads[(tokens,)](qk, weight, cos, sin, qk.stride(0), cos.stride(0), eps, heads, dim // 2, *blocks)
        return qk

    def gate(self, gate_up: Tensor) -> Tensor:
        out = gate_up.new_empty(len(gate_up), size := gate_up.shape[1] // 2)
        gate[len(out), triton.cdiv(size, FLAT)](out, gate_up.contiguous(), size, FLAT)
        return out

    def mix(self, experts: Experts, x: Tensor, chosen: Tensor, weights: Tensor) -> Tensor:
        gate_up, down = experts.stacked
        ranked, order = chosen.flatten().sort(stable=True)
        bounds = torch.searchsorted(ranked, torch.arange(len(down) + 1, device=x.device), out_int32=True)
        rows = 16 if len(order) <= 16 * len(down) else 64

        def product(x: Tensor, matrices: Tensor) -> Tensor:
            count, outputs, inputs = matrices.shape
            out, sizes = x.new_empty(len(order), outputs), (len(order) // len(x), outputs, inputs, rows, 64)
            grouped_product[triton.cdiv(outputs, 64), count](out, x.contiguous(), matrices, order, bounds, *sizes)
            return out

        each = product(self.gate(product(x, gate_up)), down)
        return torch.bmm(weights[:, None], each.unflatten(0, chosen.shape))[:, 0]

    def snake(self, x: Tensor, frequency: Tensor, height: Tensor) -> Tensor:
        out, count = x.new_empty(x.shape), x.numel()
        snake[(triton.cdiv(count, FLAT),)](out, x.contiguous(), frequency, height, count, len(height), FLAT)
        return out


FUSED = Fused()
