"""The matrix product for several rows, on tensor cores, and how it is cut into programs."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from antiphon.kernels.gpu import shared_memory


class Tile(NamedTuple):
    """One program computes `rows` by `columns`, reading `depth` inputs at a time."""

    rows: int
    columns: int
    depth: int
    stages: int  # reads in flight
    split: int = 1  # a tile too small to share among warps has its depth divided among them
    warps: int = 4

    def programs(self, rows: int, columns: int) -> int:
        """How many cover a result of that size."""
        return triton.cdiv(rows, self.rows) * triton.cdiv(columns, self.columns)

    def options(self, device: torch.device) -> dict[str, int]:
        stages = self.stages
        if device.type == "cuda":  # smaller cards have less shared memory
            stages = min(stages, shared_memory(device) // (2 * (self.rows + self.columns) * self.depth))
        sizes = {"ROWS": self.rows, "COLUMNS": self.columns, "DEPTH": self.depth, "SPLIT": self.split}
        return {**sizes, "num_stages": stages, "num_warps": self.warps}


@triton.jit
def multiply(weights, has_column, inputs, has_row, depth, DEPTH: tl.constexpr, SPLIT: tl.constexpr):
    """[columns, rows] in float32, given pointers to the start of each column's weights and of each row."""
    if SPLIT > 1:
        along = tl.arange(0, SPLIT)[:, None, None] * (DEPTH // SPLIT) + tl.arange(0, DEPTH // SPLIT)
        total = tl.zeros((SPLIT, weights.shape[0], inputs.shape[0]), tl.float32)
    else:
        along = tl.arange(0, DEPTH)
        total = tl.zeros((weights.shape[0], inputs.shape[0]), tl.float32)
    for start in range(0, depth, DEPTH):
        at = start + along
        weight = tl.load(weights[:, None] + at, has_column[:, None] & (at < depth), 0.0)
        values = tl.load(inputs[:, None] + at, has_row[:, None] & (at < depth), 0.0)
        if weight.dtype != values.dtype:  # from FP8: the direct conversion is the slower one
            weight = weight.to(tl.float32).to(values.dtype)
        total = tl.dot(weight, tl.trans(values), total)
    return tl.sum(total, 0) if SPLIT > 1 else total


@triton.jit
def store_columns(outputs, rows, has_row, total, first, width, GATED: tl.constexpr):
    """Write `total`, which is [columns from `first`, rows]. Gating makes one column of each two."""
    total = total.T
    if GATED:
        gate, up = tl.split(tl.reshape(total, (total.shape[0], total.shape[1] // 2, 2)))
        total, first, width = gate * tl.sigmoid(gate) * up, first // 2, width // 2
    columns = first + tl.arange(0, total.shape[1])
    tl.store(outputs + rows[:, None] * width + columns, total, has_row[:, None] & (columns < width))
