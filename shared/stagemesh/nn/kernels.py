"""Triton kernels for a step that a graph replays. With few rows, its time goes on the number of launches.

Each computes in float32, and is compared with the plain code at warm-up. Only that path imports this module.
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from stagemesh import platforms
from stagemesh.nn.decoder import Experts, Norm, Ops
from stagemesh.nn.linear import Linear, Matrix
from stagemesh.nn.rotary import Turns

FLAT = 1024  # the elements of one program, in a kernel that treats each alike
FEW, TILE, WARPS = 2, 8192, 4  # the rows that `thin_product` takes, and the weights in each of its programs


@cache
def overlaps(device: torch.device) -> bool:
    """Whether a kernel can start before the last one ends. Triton's option for that is `launch_pdl`."""
    return platforms.of(device) is platforms.CUDA and torch.cuda.get_device_capability(device) >= (9, 0)


@triton.jit
def take_turn(launch_pdl: tl.constexpr) -> None:
    """Waits for the last kernel's results, and lets the next one start. Before this, only weights may be read."""
    if launch_pdl:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def thin_product(
    out: tl.tensor, x: tl.tensor, weight: tl.tensor, bias: tl.tensor, norm: tl.tensor, residual: tl.tensor,
    eps: float, OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, GATED: tl.constexpr, COLUMNS: tl.constexpr,
    BLOCK: tl.constexpr, launch_pdl: tl.constexpr,
) -> None:  # fmt: skip
    """A few outputs of one row, with the norm before them and the gate or the sum after them."""
    row, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    along, real = tl.arange(0, BLOCK)[None, :], columns < OUTPUTS
    at, inside = weight + columns[:, None] * INPUTS + along, real[:, None] & (along < INPUTS)
    first = tl.load(at, inside, 0)
    second = tl.load(at + OUTPUTS * INPUTS, inside, 0) if GATED else first
    gains = 1.0 if norm is None else tl.load(norm + along, along < INPUTS, 0)
    take_turn(launch_pdl)
    given = tl.load(x + row * INPUTS + along, along < INPUTS, 0).to(tl.float32)
    shrink = 1.0 if norm is None else tl.rsqrt(tl.sum(given * given) / INPUTS + eps)
    given *= gains
    sums = tl.sum(first * given, 1) * shrink
    if bias is not None:
        sums += tl.load(bias + columns, real, 0)
    if GATED:
        sums = sums / (1 + tl.exp(-sums)) * tl.sum(second * given, 1) * shrink
    if residual is not None:
        sums += tl.load(residual + row * OUTPUTS + columns, real, 0)
    tl.store(out + row * OUTPUTS + columns, sums.to(out.dtype.element_ty), real)


@triton.jit
def turn_heads(
    qk: tl.tensor, weight: tl.tensor, cos: tl.tensor, sin: tl.tensor, stride: int, turns_stride: int, eps: float,
    HEADS: tl.constexpr, HALF: tl.constexpr, HEAD_BLOCK: tl.constexpr, BLOCK: tl.constexpr, launch_pdl: tl.constexpr,
) -> None:  # fmt: skip
    """In place, with one program for each token. A head's two halves turn into each other."""
    token, heads, dims = tl.program_id(0).to(tl.int64), tl.arange(0, HEAD_BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    own, inside = heads * 2 * HALF + dims, (heads < HEADS) & (dims < HALF)
    at = qk + token * stride + own
    take_turn(launch_pdl)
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


def _thin(x: Tensor, layer: Matrix, norm: Norm | None, residual: Tensor | None, gated: bool = False) -> Tensor:
    (rows, inputs), outputs = x.shape, len(layer.weight) >> gated
    out, block = x.new_empty(rows, outputs), triton.next_power_of_2(inputs)
    gains, eps, columns = norm and norm.weight, norm.eps if norm else 0.0, max(1, TILE // block >> gated)
    thin_product[rows, triton.cdiv(outputs, columns)](
        out, x.contiguous(), layer.weight, layer.bias, gains, residual, eps, outputs, inputs, gated, columns, block,
        launch_pdl=overlaps(x.device), num_warps=WARPS,
    )  # fmt: skip
    return out


class Fused(Ops):
    def normed(self, x: Tensor, norm: Norm, layer: Linear, gated: bool = False) -> Tensor:
        assert isinstance(layer, Matrix)
        if len(x) > FEW or (gated and layer.bias is not None):
            return super().normed(x, norm, layer, gated)
        return _thin(x, layer, norm, None, gated)

    def added(self, x: Tensor, layer: Linear, given: Tensor, scale: Tensor | None = None) -> Tensor:
        assert isinstance(layer, Matrix)
        if scale is not None or layer.bias is not None:
            return super().added(x, layer, given, scale)
        return x.addmm_(given, layer.weight.T) if len(x) > FEW else _thin(given, layer, None, x.contiguous())

    def turn(self, qk: Tensor, norm: Norm | None, turns: Turns) -> Tensor:
        (tokens, heads, dim), (weight, eps) = qk.shape, (norm.weight, norm.eps) if norm else (None, 0.0)
        cos, sin = (part.expand(tokens, 1, dim) for part in turns)
        blocks = triton.next_power_of_2(heads), triton.next_power_of_2(dim // 2)
        given = qk, weight, cos, sin, qk.stride(0), cos.stride(0), eps
        turn_heads[(tokens,)](*given, heads, dim // 2, *blocks, launch_pdl=overlaps(qk.device))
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


FUSED = Fused()
