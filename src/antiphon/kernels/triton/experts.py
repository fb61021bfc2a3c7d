"""A mixture of experts on stacked weights, in kernels whose grids depend on the row count alone.

A shared expert is cut into pieces the size of a routed one, which every row uses. They come first in the
stack, since their programs run longest.
"""

from collections.abc import Callable
from dataclasses import replace

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.nn import functional

from antiphon.kernels.decoder_config import ExpertsConfig
from antiphon.kernels.fp8 import quantise as quantise_fp8
from antiphon.kernels.gpu import fp8_type
from antiphon.kernels.int4 import Int4Matrix
from antiphon.kernels.norm import Norm
from antiphon.kernels.triton import int4, row
from antiphon.kernels.triton.linear import FusedLinear, normalise
from antiphon.kernels.triton.overlap import LAUNCH, await_inputs
from antiphon.kernels.triton.routing import route
from antiphon.kernels.triton.tiles import Tile, multiply, store_columns

_TILE = Tile(16, 64, 128, 4)
_FP8_TILE = Tile(16, 32, 128, 4, warps=2)  # Triton pipelines converted weights only in small tiles
_INT4_TILE = Tile(16, 128, 128, 3, warps=2)
_INT4_FEW_ROWS = 32  # up to here a queue seldom holds more than 8 pairs, so tiles of 8 rows are faster
_INT4_UP_WORDS, _INT4_DOWN_WORDS = 2048, 1024  # for each warp
_MANY_ROWS = 128  # past here a queue often holds more than 16 pairs, and each pass reads the weights again
_COMBINED_COLUMNS = 256


@triton.jit(do_not_specialize=["rows", "experts", "per_input"])
def _apply(
    inputs, weight, scales, outputs, chosen, counts, queues, rows, experts, per_input, width, depth,
    GATED: tl.constexpr, GROUP: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    """Some columns of one expert, for every pair in its queue. `GROUP` is None unless weights are 4-bit."""
    await_inputs()
    expert, first = tl.program_id(1), tl.program_id(0) * COLUMNS
    if tl.num_programs(1) < experts:  # then the grid runs over pairs
        expert = tl.load(chosen + expert)
    if expert < 0:
        return
    columns, count = first + tl.arange(0, COLUMNS), tl.load(counts + expert)
    weights = weight + expert.to(tl.int64) * width * depth + columns * depth
    for start in range(0, count, ROWS):
        places = start + tl.arange(0, ROWS)
        pairs = tl.load(queues + expert * rows + places, places < count, 0)
        sources = inputs + pairs // per_input * depth
        if GROUP is not None:
            # Past the last column it reads the last quad again, and stores nothing.
            quads = tl.minimum(first // 4 + tl.arange(0, COLUMNS // 4), width // 4 - 1)
            quads += expert.to(tl.int64) * (width // 4)
            total = int4.multiply(weight, scales, quads, sources, places < count, depth, GROUP)
        else:
            total = multiply(weights, columns < width, sources, places < count, depth, DEPTH, SPLIT)
            if scales is not None:
                total *= tl.load(scales + expert * width + columns, columns < width)[:, None]
        store_columns(outputs, pairs, places < count, total, first, width, GATED)


@triton.jit
def _combine(
    state, results, shares, outputs, counts, width,
    EXPERTS: tl.constexpr, PER_ROW: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    await_inputs()
    token, columns = tl.program_id(0), tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.load(state + token * width + columns, columns < width).to(tl.float32)
    for rank in tl.static_range(PER_ROW):
        pair = token * PER_ROW + rank
        total += tl.load(shares + pair) * tl.load(results + pair * width + columns, columns < width)
    tl.store(outputs + token * width + columns, total, columns < width)
    if token + tl.program_id(1) == 0:  # empty the queues for the next step
        experts = tl.arange(0, triton.next_power_of_2(EXPERTS))
        tl.store(counts + experts, 0, experts < EXPERTS)


class _Stack:
    """One matrix for each expert. In FP8, each of its outputs has a scale."""

    def __init__(self, like: Tensor, shape: tuple[int, int, int], fp8: bool) -> None:
        self.shape = shape
        self.weight = like.new_empty(shape, dtype=fp8_type() if fp8 else None)
        self.scales = like.new_empty(shape[:2], dtype=torch.float32) if fp8 else None

    def put(self, first: int, matrices: Tensor) -> None:
        where = slice(first, first + len(matrices))
        if self.scales is not None:
            matrices, self.scales[where] = quantise_fp8(matrices, self.weight.dtype)
        self.weight[where] = matrices


class _Int4Stack:
    """One 4-bit matrix for each expert."""

    def __init__(self, like: Tensor, shape: tuple[int, int, int], group: int) -> None:
        self.shape, (count, width, depth) = shape, shape
        self.weight = like.new_empty(count, width // 4, depth, dtype=torch.int16)
        self.scales = like.new_empty(count, width // 4, depth // group * 2, dtype=torch.int32)

    def put(self, first: int, *parts: Tensor) -> None:
        """`parts` are those of an `Int4Matrix`, each for several experts."""
        where = slice(first, first + len(parts[0]))
        words, groups = int4.pack(Int4Matrix(*(part.flatten(0, 1) for part in parts)))
        self.weight[where].view_as(words).copy_(words)
        self.scales[where].view_as(groups).copy_(groups)


class FusedExperts:
    """From one residual state to the next, once every expert has been `put`.

    `router` has a row for each routed expert, and then one for the shared expert's gate if there is one.
    Or it is a function that makes those logits, in float32, of the normalised state.
    With `int4_group`, experts are put as 4-bit matrices with groups of that size.
    """

    def __init__(
        self,
        router: Tensor | Callable[[Tensor], Tensor],
        norm: Norm,
        config: ExpertsConfig,
        *,
        fp8: bool,
        int4_group: int | None,
    ) -> None:
        self._config, self._norm, self._group, width = config, norm, int4_group, len(norm.weight)
        self._shared = triton.cdiv(config.shared_width, config.width)
        self._per_row, count = self._shared + config.active, self._shared + config.count
        self._tile = _FP8_TILE if fp8 else _TILE
        self._counts = norm.weight.new_zeros(count, dtype=torch.int32)
        self._up, self._down = (
            _Int4Stack(norm.weight, shape, int4_group) if int4_group else _Stack(norm.weight, shape, fp8)
            for shape in ((count, 2 * config.width, width), (count, width, config.width))
        )
        self._router = FusedLinear(router, dtype=torch.float32) if isinstance(router, Tensor) else router

    def __call__(self, state: Tensor, residual: Tensor | None = None) -> Tensor:
        """The update is added to `residual` if that is given, and otherwise to `state`."""
        residual = state if residual is None else residual
        return self._one_row(state, residual) if len(state) == 1 else self._many_rows(state, residual)

    def put(self, expert: int | None, *matrices: Tensor | Int4Matrix) -> None:
        """Store an expert's gate, up and down matrices. None is the shared expert."""
        first = 0 if expert is None else self._shared + expert
        parts = zip(*(one if isinstance(one, Int4Matrix) else [one] for one in matrices), strict=True)
        ups, downs = zip(*(self._pieces(*part) for part in parts), strict=True)
        self._up.put(first, *ups)
        self._down.put(first, *downs)

    def _pieces(self, gate: Tensor, up: Tensor, down: Tensor) -> tuple[Tensor, Tensor]:
        """Cut to the size of routed experts. A column is an input, or a group of them for 4-bit scales."""
        both, (inner, width), piece = torch.cat([gate, up], 1), gate.shape, self._config.width
        if missing := -inner % piece:
            both = functional.pad(both, (0, 0, 0, missing))
            down = functional.pad(down, (0, missing * down.shape[1] // inner))
        count = len(both) // piece
        return both.view(count, 2 * piece, width), down.unflatten(1, (count, -1)).transpose(0, 1)

    def _route(self, logits: Tensor, queues: Tensor | None) -> tuple[Tensor, Tensor]:
        config, pairs = self._config, len(logits) * self._per_row
        chosen, shares = self._counts.new_empty(pairs), logits.new_empty(pairs)
        route[len(logits),](
            logits, chosen, shares, self._counts, queues,
            config.count, config.active, self._shared, config.normalise, num_warps=1, **LAUNCH,
        )  # fmt: skip
        if config.scale != 1:
            shares.view(-1, self._per_row)[:, self._shared :].mul_(config.scale)
        return chosen, shares

    def _one_row(self, state: Tensor, residual: Tensor) -> Tensor:
        norm, pairs, width, inner = self._norm, self._per_row, state.shape[1], self._config.width
        hidden, outputs = state.new_empty(pairs, inner), torch.empty_like(state)
        if isinstance(self._router, FusedLinear):
            logits = replace(self._router, norm=norm)(state)
        else:
            logits = self._router(normalise(state, norm))
        chosen, shares = self._route(logits, None)
        if self._group:
            int4.experts_up[inner // 2, pairs](
                state, norm.weight, self._up.weight, self._up.scales, chosen, hidden,
                norm.epsilon, width, self._group, num_warps=int4.warps(width, _INT4_UP_WORDS), **LAUNCH,
            )  # fmt: skip
            int4.experts_down[width // 4,](
                residual, hidden, self._down.weight, self._down.scales, chosen, shares, outputs,
                pairs, inner, self._group, num_warps=int4.warps(pairs * inner, _INT4_DOWN_WORDS), **LAUNCH,
            )  # fmt: skip
            return outputs
        up, down = row.options(2 * inner * pairs, width), row.options(width, inner, pairs)
        row.experts_up[triton.cdiv(2 * inner, up["COLUMNS"]), pairs](
            state, norm.weight, self._up.weight, self._up.scales, chosen, hidden,
            2 * inner, width, norm.epsilon, **up,
        )  # fmt: skip
        row.experts_down[triton.cdiv(width, down["COLUMNS"]),](
            residual, hidden, self._down.weight, self._down.scales, chosen, shares, outputs,
            width, inner, pairs, **down,
        )  # fmt: skip
        return outputs

    def _many_rows(self, state: Tensor, residual: Tensor) -> Tensor:
        counts, per_row, tile, (rows, width) = self._counts, self._per_row, self._tile, state.shape
        pairs, experts = rows * per_row, len(counts)
        if self._group:  # it reads a group at a time, so smaller groups need more reads in flight
            tile = _INT4_TILE._replace(rows=8) if rows <= _INT4_FEW_ROWS else _INT4_TILE
            tile = tile if self._group == tile.depth else tile._replace(stages=2 * tile.stages)
        elif rows > _MANY_ROWS and tile is _TILE:  # 4-bit weights are slower in taller tiles
            tile = tile._replace(rows=32)
        # All is allocated before the queues fill, so that running out of memory leaves them empty.
        hidden, results = state.new_empty(pairs, self._config.width), state.new_empty(pairs, width)
        outputs, queues = torch.empty_like(state), counts.new_empty(experts, rows)
        normed = normalise(state, self._norm)
        chosen, shares = self._route(self._router(normed), queues)
        for stack, source, target in ((self._up, normed, hidden), (self._down, hidden, results)):
            (_, columns, depth), gated = stack.shape, stack is self._up
            _apply[triton.cdiv(columns, tile.columns), min(pairs, experts)](
                source, stack.weight, stack.scales, target, chosen, counts, queues,
                rows, experts, pairs // len(source), columns, depth, gated, self._group,
                **tile.options(state.device), **LAUNCH,
            )  # fmt: skip
        _combine[rows, triton.cdiv(width, _COMBINED_COLUMNS)](
            residual, results, shares, outputs, counts, width, experts, per_row, _COMBINED_COLUMNS, **LAUNCH
        )
        return outputs
