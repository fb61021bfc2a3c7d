"""Linear layers with the norm before them, and the gate or the residual after them."""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

from antiphon.kernels.norm import Norm
from antiphon.kernels.triton import row
from antiphon.kernels.triton.overlap import LAUNCH, await_inputs
from antiphon.kernels.triton.tiles import Tile, multiply, store_columns

# Measured on an H100. The first that fits the rows and makes enough programs is used.
_TILES = (
    Tile(128, 128, 64, 3, warps=8),
    Tile(128, 64, 64, 6),
    Tile(64, 64, 128, 4),
    Tile(32, 64, 128, 5),
    Tile(16, 64, 128, 6),
    Tile(16, 32, 256, 4),
    Tile(16, 16, 512, 3, split=4),
)
_FEW_ROWS_TILE = Tile(8, 16, 512, 4, split=4)
_ENOUGH_PROGRAMS = 80


def _tile_for(rows: int, width: int) -> Tile:
    if rows <= _FEW_ROWS_TILE.rows:
        return _FEW_ROWS_TILE
    for tile in _TILES:
        if tile.rows <= rows and triton.cdiv(rows, tile.rows) * width >= _ENOUGH_PROGRAMS * tile.columns:
            return tile
    return _TILES[-1]


@triton.jit(do_not_specialize=["count"])
def _linear(
    inputs, weight, bias, residual, outputs, count, width, depth,
    GATED: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    first = tl.program_id(1) * COLUMNS
    rows, columns = tl.program_id(0) * ROWS + tl.arange(0, ROWS), first + tl.arange(0, COLUMNS)
    has_row, has_column = rows < count, columns < width
    await_inputs()
    if residual is not None:
        state = tl.load(residual + rows * width + columns[:, None], has_row & has_column[:, None])
    total = multiply(
        weight + columns * depth, has_column, inputs + rows * depth, has_row, depth, DEPTH, SPLIT
    )
    if bias is not None:
        total += tl.load(bias + columns, has_column)[:, None]
    if residual is not None:
        total += state
    store_columns(outputs, rows, has_row, total, first, width, GATED)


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

    def __call__(self, inputs: Tensor, residual: Tensor | None = None) -> Tensor:
        (width, depth), rows = self.weight.shape, len(inputs)
        outputs = inputs.new_empty(rows, width // 2 if self.gated else width, dtype=self.dtype)
        if rows == 1:
            (norm, epsilon), options = self.norm or (None, 0.0), row.options(width, depth)
            row.linear[triton.cdiv(width, options["COLUMNS"]),](
                inputs, self.weight, self.bias, norm, residual, outputs, width, depth, epsilon,
                self.gated, **options,
            )  # fmt: skip
        else:
            inputs, tile = normalise(inputs, self.norm) if self.norm else inputs, _tile_for(rows, width)
            # Without LAUNCH: started early, its few programs crowd onto the same multiprocessors.
            _linear[triton.cdiv(rows, tile.rows), triton.cdiv(width, tile.columns)](
                inputs, self.weight, self.bias, residual, outputs, rows, width, depth,
                self.gated, **tile.options(inputs.device),
            )  # fmt: skip
        return outputs
