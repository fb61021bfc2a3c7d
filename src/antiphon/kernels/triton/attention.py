"""Paged attention for any mix of prefill and decode rows.

One program serves a key head for a few adjacent tokens of one sequence, over one part of their context.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from antiphon.kernels.decoder_config import DecoderConfig
from antiphon.kernels.kv_cache import PAGE, Layout
from antiphon.kernels.norm import Norm
from antiphon.kernels.triton.overlap import LAUNCH, await_inputs

_PAGE = tl.constexpr(PAGE)
_LEAST_PART = tl.constexpr(128)  # positions
_MOST_PARTS = 32
_PROGRAMS = 1024  # contexts are split until there are about this many


class _Tile(NamedTuple):
    queries: int
    keys: int  # read at a time
    stages: int
    warps: int


# Measured on an H100.
_SHORT_CONTEXT = _Tile(16, 16, 1, 1)
_FEW_ROWS = _Tile(16, 128, 1, 4)
_MANY_ROWS = _Tile(64, 64, 3, 4)
_MANY_SEQUENCES = _Tile(16, 32, 2, 1)


@triton.jit(do_not_specialize=["stride", "heads", "kv_heads"])
def _prepare(qkv, norm, rotary, index, memory, stride, slots, heads, kv_heads, epsilon, SIZE: tl.constexpr):
    """One head of one token: norm and rotation, then queries stay in `qkv` and the rest goes to the cache."""
    row, head, at = tl.program_id(0), tl.program_id(1), tl.arange(0, SIZE)
    slot, turn = tl.load(index + row * stride + 1), tl.load(index + row * stride + 2)
    cos, sin = tl.load(rotary + turn * 2 * SIZE + at), tl.load(rotary + (turn * 2 + 1) * SIZE + at)
    gains = None if norm is None else tl.load(norm + tl.minimum(head, heads + kv_heads - 1) * SIZE + at)
    source = qkv + (row * (heads + 2 * kv_heads) + head) * SIZE
    await_inputs()
    values = tl.load(source + at).to(tl.float32)
    if head < heads + kv_heads:
        if norm is not None:
            values *= gains * tl.rsqrt(tl.sum(values * values) / SIZE + epsilon)
        values = values * cos + tl.gather(values, at ^ (SIZE // 2), 0) * sin
    if head < heads:
        tl.store(source + at, values)
    else:
        tl.store(memory + ((head - heads).to(tl.int64) * slots + slot) * SIZE + at, values)


@triton.jit
def _part_length(position, parts):
    """The same for every position in a page."""
    return tl.cdiv(position + 1, parts * _LEAST_PART) * _LEAST_PART


@triton.jit(do_not_specialize=["rows", "stride"])
def _attend(
    qkv, index, memory, outputs, log_sums, rows, stride, slots,
    GROUP: tl.constexpr, SIZE: tl.constexpr, TOKENS: tl.constexpr, QUERIES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    row, kv_head, part = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    kv_heads, parts = tl.num_programs(1), tl.num_programs(2)
    lanes, at = tl.arange(0, QUERIES), tl.arange(0, SIZE)[None, :]
    token, head = lanes // GROUP, kv_head * GROUP + lanes % GROUP
    entry = index + row * stride
    position, slot = tl.load(entry), tl.load(entry + 1)
    previous = tl.load(entry - stride + 1, row > 0, -2)
    # Adjacent slots of one page belong to one sequence. The first row of such a run serves it all.
    mine = tl.load(entry + token * stride + 1, (row + token < rows) & (token < TOKENS), -1) == slot + token
    mine &= position % TOKENS + token < TOKENS
    length = _part_length(position, parts)
    if ((position % TOKENS != 0) & (previous == slot - 1)) | (part * length > position):
        return
    sources = qkv + ((row + token) * (GROUP + 2) * kv_heads + head) * SIZE
    end = tl.minimum((part + 1) * length, position + tl.max(tl.where(mine, token, 0)) + 1)
    keys = memory + kv_head.to(tl.int64) * slots * SIZE
    values = keys + kv_heads.to(tl.int64) * slots * SIZE
    peak, total = tl.full((QUERIES,), -float("inf"), tl.float32), tl.zeros((QUERIES,), tl.float32)
    mixed = tl.zeros((QUERIES, SIZE), tl.float32)
    await_inputs()
    queries = tl.load(sources[:, None] + at, mine[:, None], 0.0)
    for start in range(part * length, end, KEYS):
        positions = start + tl.arange(0, KEYS)
        pages = tl.load(entry + 3 + positions // _PAGE, positions < end, 0)
        cells, stored = (pages * _PAGE + positions % _PAGE)[:, None] * SIZE + at, (positions < end)[:, None]
        scores = tl.dot(queries, tl.load(keys + cells, stored, 0.0).T) * (SIZE**-0.5 * 1.4426950408889634)
        scores = tl.where(positions[None, :] <= position + token[:, None], scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shares, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * fade + tl.sum(shares, 1)
        mixed = tl.dot(shares.to(queries.dtype), tl.load(values + cells, stored, 0.0), mixed * fade[:, None])
    targets = ((row + token) * GROUP * kv_heads + head) * parts + part
    tl.store(outputs + targets[:, None] * SIZE + at, mixed / total[:, None], mine[:, None])
    tl.store(log_sums + targets, peak + tl.log2(total), mine)


@triton.jit(do_not_specialize=["stride", "parts"])
def _merge(partial, log_sums, index, outputs, stride, parts, SIZE: tl.constexpr, PARTS: tl.constexpr):
    head = tl.program_id(0) * tl.num_programs(1) + tl.program_id(1)
    position, part, at = tl.load(index + tl.program_id(0) * stride), tl.arange(0, PARTS), tl.arange(0, SIZE)
    used, pieces = part * _part_length(position, parts) <= position, head * parts + part
    await_inputs()
    logs = tl.load(log_sums + pieces, used, -float("inf"))
    values = tl.load(partial + pieces[:, None] * SIZE + at, used[:, None], 0.0)
    shares = tl.exp2(logs - tl.max(logs))
    tl.store(outputs + head * SIZE + at, tl.sum(values * shares[:, None], 0) / tl.sum(shares))


@triton.jit
def _turned(source, norm, heads, present, turn, epsilon, SIZE: tl.constexpr):
    """Some `heads` of one token, normalised and rotated. `turn` points at its cosines, and then its sines."""
    at = tl.arange(0, SIZE)[None, :]
    own, other = heads * SIZE + at, heads * SIZE + (at + SIZE // 2) % SIZE
    values, partners = tl.load(source + own, present, 0.0), tl.load(source + other, present, 0.0)
    cosines, sines = tl.load(turn + at), tl.load(turn + SIZE + at)
    if norm is None:
        turned = values * cosines + partners * sines
    else:
        turned = values * cosines * tl.load(norm + own, present, 0.0)
        turned += partners * sines * tl.load(norm + other, present, 0.0)
        turned *= tl.rsqrt(tl.sum(values.to(tl.float32) * values, 1, keep_dims=True) / SIZE + epsilon)
    return turned.to(values.dtype)


@triton.jit(do_not_specialize=["stride"])
def _attend_in_page(
    qkv, norm, rotary, index, memory, outputs, stride, slots, epsilon, GROUP: tl.constexpr, SIZE: tl.constexpr
):
    """All of attention for one key head, where each row has a sequence of its own that fits a page."""
    row, kv_head, kv_heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    lanes, at = tl.arange(0, _PAGE)[:, None], tl.arange(0, SIZE)[None, :]
    entry, heads = index + row * stride, GROUP * kv_heads
    position, slot, turn = tl.load(entry), tl.load(entry + 1), rotary + tl.load(entry + 2) * 2 * SIZE
    key_cells = memory + (kv_head.to(tl.int64) * slots + slot - position + lanes) * SIZE + at
    value_cells = key_cells + kv_heads.to(tl.int64) * slots * SIZE
    keys = tl.load(key_cells, lanes < position, 0.0, cache_modifier=".cg")
    values = tl.load(value_cells, lanes < position, 0.0, cache_modifier=".cg")
    source, new, group = qkv + row * (GROUP + 2) * kv_heads * SIZE, lanes == position, kv_head * GROUP + lanes
    await_inputs()
    queries = _turned(source, norm, group, lanes < GROUP, turn, epsilon, SIZE)
    keys += _turned(source, norm, heads + kv_head + 0 * lanes, new, turn, epsilon, SIZE)
    values += tl.load(source + (heads + kv_heads + kv_head + 0 * lanes) * SIZE + at, new, 0.0)
    scores = tl.dot(queries, keys.T) * (SIZE**-0.5 * 1.4426950408889634)
    scores = tl.where(tl.arange(0, _PAGE)[None, :] <= position, scores, -float("inf"))
    shares = tl.exp2(scores - tl.max(scores, 1, keep_dims=True))
    mixed = tl.dot(shares.to(values.dtype), values) / tl.sum(shares, 1, keep_dims=True)
    tl.store(outputs + (row * heads + group) * SIZE + at, mixed, lanes < GROUP)
    tl.store(key_cells, keys, new)
    tl.store(value_cells, values, new)


def fits(config: DecoderConfig) -> bool:
    return config.head_size in (16, 32, 64, 128) and config.heads // config.kv_heads <= _FEW_ROWS.queries


class FusedAttention:
    def __init__(self, config: DecoderConfig, layout: Layout, rotary: Tensor) -> None:
        self._config, self._index, self._rotary = config, layout.index, rotary
        rows, context = len(layout.index), layout.tables.shape[1] * PAGE
        wanted = _PROGRAMS // (rows * config.kv_heads)
        self._parts = max(1, min(wanted, _MOST_PARTS, context // _LEAST_PART.value))
        self._in_page = layout.decoding and context == PAGE
        self._tile = _SHORT_CONTEXT if context <= 2 * PAGE else _FEW_ROWS if rows <= 16 else _MANY_ROWS
        if layout.decoding and rows * config.kv_heads >= _PROGRAMS // 2:
            self._tile, self._parts = _MANY_SEQUENCES, 1

    def __call__(self, qkv: Tensor, norm: Norm | None, memory: Tensor) -> Tensor:
        heads, kv_heads, size = self._config.heads, self._config.kv_heads, self._config.head_size
        index, parts, tile, group = self._index, self._parts, self._tile, heads // kv_heads
        rows, stride, slots = len(qkv), index.stride(0), memory.shape[1]
        weight, epsilon = norm or (None, 0.0)
        if self._in_page:
            outputs = qkv.new_empty(rows, heads * size)
            _attend_in_page[rows, kv_heads](
                qkv, weight, self._rotary, index, memory, outputs, stride, slots, epsilon, group, size,
                num_warps=2, **LAUNCH,
            )  # fmt: skip
            return outputs
        _prepare[rows, heads + 2 * kv_heads](
            qkv, weight, self._rotary, index, memory, stride, slots, heads, kv_heads, epsilon, size,
            num_warps=1, **LAUNCH,
        )  # fmt: skip
        partial = qkv.new_empty(rows, heads * parts * size)
        log_sums = qkv.new_empty(rows, heads, parts, dtype=torch.float32)
        tokens = min(PAGE, tile.queries // triton.next_power_of_2(group))
        _attend[rows, kv_heads, parts](
            qkv, index, memory, partial, log_sums, rows, stride, slots, group, size, tokens,
            tile.queries, tile.keys, num_stages=tile.stages, num_warps=tile.warps, **LAUNCH,
        )  # fmt: skip
        if parts == 1:
            return partial
        outputs = qkv.new_empty(rows, heads * size)
        _merge[rows, heads](
            partial, log_sums, index, outputs, stride, parts, size, _MOST_PARTS, num_warps=2, **LAUNCH
        )
        return outputs
