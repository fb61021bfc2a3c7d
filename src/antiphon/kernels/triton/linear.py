"""Linear layers with the norm before them, and the gate or the residual after them."""

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from antiphon.kernels.norm import Norm
from antiphon.kernels.triton import row
from antiphon.kernels.triton.overlap import LAUNCH, await_inputs
from antiphon.kernels.triton.tiles import Tile, multiply, store_columns

# Measured on an H200. The first that fits the rows and makes enough programs is used.
_TILES = (
    Tile(128, 128, 64, 3, warps=8),
    Tile(128, 64, 64, 6),
    Tile(64, 128, 64, 6),
    Tile(64, 64, 128, 4),
    Tile(32, 64, 128, 5),
)
_ENOUGH_PROGRAMS = 80
_FEW_ROWS_TILE = Tile(16, 64, 128, 6)  # if it makes 64 programs
_NARROW_TILES = Tile(8, 16, 512, 4, split=4), Tile(16, 16, 512, 3, split=4)
_ONE_WAVE = 128  # programs
_LIBRARY_ROWS, _LIBRARY_PRODUCTS = 128, 10**9  # from both on, cuBLAS is faster even with a pass afterwards
_GATE_BLOCK = 1024


def _tile_for(rows: int, width: int) -> Tile:
    for tile in _TILES:
        if tile.rows <= rows and tile.programs(rows, width) >= _ENOUGH_PROGRAMS:
            return tile
    if _FEW_ROWS_TILE.programs(rows, width) >= _ONE_WAVE // 2:
        return _FEW_ROWS_TILE
    short, tall = _NARROW_TILES
    return short if rows <= short.rows or short.programs(rows, width) <= _ONE_WAVE else tall


@triton.jit
def _multiply_normalised(weights, has_column, inputs, has_row, depth, epsilon, DEPTH: tl.constexpr):
    """As `multiply`, after a norm without gains, whose scale factors out of the sum."""
    total = tl.zeros((weights.shape[0], inputs.shape[0]), tl.float32)
    squares = tl.zeros((inputs.shape[0], DEPTH), tl.float32)
    for start in range(0, depth, DEPTH):
        at = start + tl.arange(0, DEPTH)
        weight = tl.load(weights[:, None] + at, has_column[:, None] & (at < depth), 0.0)
        values = tl.load(inputs[:, None] + at, has_row[:, None] & (at < depth), 0.0)
        total = tl.dot(weight, tl.trans(values), total)
        squares += values.to(tl.float32) * values.to(tl.float32)
    return total * tl.rsqrt(tl.sum(squares, 1) / depth + epsilon)[None, :]


@triton.jit(do_not_specialize=["count"])
def _linear(
    inputs, weight, bias, residual, outputs, count, width, depth, epsilon,
    GATED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    first = tl.program_id(1) * COLUMNS
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), first + tl.arange(0, COLUMNS)
    has_row, has_column = rows < count, columns < width
    weights, sources = weight + columns * depth, inputs + rows * depth
    await_inputs()
    if residual is not None:
        state = tl.load(residual + rows * width + columns[:, None], has_row & has_column[:, None])
    if epsilon is None:
        total = multiply(weights, has_column, sources, has_row, depth, DEPTH, SPLIT)
    else:
        total = _multiply_normalised(weights, has_column, sources, has_row, depth, epsilon, DEPTH)
    if bias is not None:
        total += tl.load(bias + columns, has_column)[:, None]
    if residual is not None:
        total += state
    store_columns(outputs, rows, has_row, total, first, width, GATED)


@triton.jit
def _gate(pairs, outputs, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * 2 * BLOCK + tl.arange(0, 2 * BLOCK)
    await_inputs()
    gate, up = tl.split(tl.reshape(tl.load(pairs + at, at < 2 * count).to(tl.float32), (BLOCK, 2)))
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(outputs + at, gate * tl.sigmoid(gate) * up, at < count)


@triton.jit
def _normalise(inputs, norm, outputs, width, epsilon, WIDTH: tl.constexpr):
    columns = tl.arange(0, WIDTH)
    at, inside = tl.program_id(0) * width + columns, columns < width
    gains = tl.load(norm + columns, inside)
    await_inputs()
    values = tl.load(inputs + at, inside, 0.0).to(tl.float32)
    tl.store(outputs + at, values * gains * tl.rsqrt(tl.sum(values * values) / width + epsilon), inside)


def normalise(inputs: Tensor, norm: Norm) -> Tensor:
    (rows, width), outputs = inputs.shape, torch.empty_like(inputs)
    padded = triton.next_power_of_2(width)
    _normalise[rows,](inputs, norm.weight, outputs, width, norm.epsilon, padded, **LAUNCH)
    return outputs


@dataclass(frozen=True)
class FusedLinear:
    weight: Tensor
    bias: Tensor | None = None
    norm: Norm | None = None
    gated: bool = False  # the weight's rows then alternate between gate and up
    dtype: torch.dtype | None = None  # of the result, if not that of the inputs
    folded: bool = False  # the norm's gains are all 1

    def folding_gains(self) -> "FusedLinear":
        """With the norm's gains as part of the weights, so that a few rows need no pass for the norm."""
        assert self.norm
        ones = Norm(torch.ones_like(self.norm.weight), self.norm.epsilon)
        return replace(self, weight=self.weight * self.norm.weight, norm=ones, folded=True)

    def __call__(self, inputs: Tensor, residual: Tensor | None = None) -> Tensor:
        (width, depth), rows = self.weight.shape, len(inputs)
        if rows >= _LIBRARY_ROWS and rows * width * depth >= _LIBRARY_PRODUCTS and not self.dtype:
            return self._by_library(inputs, residual)
        outputs = inputs.new_empty(rows, width // 2 if self.gated else width, dtype=self.dtype)
        if rows == 1:
            (norm, epsilon), options = self.norm or (None, 0.0), row.options(width, depth)
            row.linear[triton.cdiv(width, options["COLUMNS"]),](
                inputs, self.weight, self.bias, norm, residual, outputs, width, depth, epsilon,
                self.gated, **options,
            )  # fmt: skip
            return outputs
        tile, own_epsilon = _tile_for(rows, width), None
        if self.norm and self.folded and tile.rows <= 32 and tile.split == 1:
            own_epsilon = self.norm.epsilon
        elif self.norm:
            inputs = normalise(inputs, self.norm)
        # Without LAUNCH: started early, its few programs crowd onto the same multiprocessors.
        _linear[triton.cdiv(rows, tile.rows), triton.cdiv(width, tile.columns)](
            inputs, self.weight, self.bias, residual, outputs, rows, width, depth, own_epsilon,
            self.gated, **tile.options(inputs.device),
        )  # fmt: skip
        return outputs

    def _by_library(self, inputs: Tensor, residual: Tensor | None) -> Tensor:
        sums = functional.linear(
            normalise(inputs, self.norm) if self.norm else inputs, self.weight, self.bias
        )
        if not self.gated:
            return sums if residual is None else sums.add_(residual)
        outputs = sums.new_empty(len(sums), sums.shape[1] // 2)
        count = outputs.numel()
        _gate[triton.cdiv(count, _GATE_BLOCK),](sums, outputs, count, _GATE_BLOCK, **LAUNCH)
        return outputs
