"""Attention for a few rows, each of which names its own keys and values by their address.

So one CUDA graph serves any caches, and they need no pool. A cache is contiguous
[keys then values, heads, capacity, head size], and must outlive the launch.
"""

import triton
import triton.language as tl
from torch import Tensor

_KEYS = 128  # read at a time


@triton.jit
def _keys_and_values(addresses, extents, like, SIZE: tl.constexpr):
    """Those of this program's row and head."""
    row, head, heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    memory = tl.multiple_of(tl.load(addresses + row).to(tl.pointer_type(like.dtype.element_ty)), 16)
    length = tl.load(extents + row) * SIZE
    return memory + head * length, memory + (heads + head) * length


@triton.jit
def _append(qkv, addresses, extents, SIZE: tl.constexpr):
    row, head, width = tl.program_id(0), tl.program_id(1), tl.num_programs(1) * SIZE
    keys, values = _keys_and_values(addresses, extents, qkv, SIZE)
    source = qkv + row * 3 * width + head * SIZE + tl.arange(0, SIZE)
    last = (tl.load(extents + tl.num_programs(0) + row) - 1) * SIZE + tl.arange(0, SIZE)
    tl.store(keys + last, tl.load(source + width))
    tl.store(values + last, tl.load(source + 2 * width))


@triton.jit
def _attend_addressed(
    queries, addresses, extents, outputs, stride, bias, SIZE: tl.constexpr, KEYS: tl.constexpr
):
    row, head, rows, at = tl.program_id(0), tl.program_id(1), tl.num_programs(0), tl.arange(0, SIZE)
    keys, values = _keys_and_values(addresses, extents, queries, SIZE)
    count, unbiased = tl.load(extents + rows + row).to(tl.int32), tl.load(extents + 2 * rows + row)
    query = tl.load(queries + row * stride + head * SIZE + at).to(tl.float32) * SIZE**-0.5
    peak, total = tl.full((), -float("inf"), tl.float32), tl.zeros((), tl.float32)
    mixed = tl.zeros((SIZE,), tl.float32)
    for start in range(0, count, KEYS):
        positions = start + tl.arange(0, KEYS)
        cells, stored = positions[:, None] * SIZE + at, positions < count
        key, value = (
            tl.load(keys + cells, stored[:, None], 0.0),
            tl.load(values + cells, stored[:, None], 0.0),
        )
        scores = tl.sum(key * query, 1) + tl.where(positions < unbiased, 0.0, bias)
        scores = tl.where(stored, scores, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores))
        shares, fade = tl.exp(scores - new_peak), tl.exp(peak - new_peak)
        peak, total = new_peak, total * fade + tl.sum(shares)
        mixed = mixed * fade + tl.sum(value * shares[:, None], 0)
    tl.store(outputs + (row * tl.num_programs(1) + head) * SIZE + at, mixed / total)


def append(qkv: Tensor, heads: int, addresses: Tensor, extents: Tensor) -> None:
    """Write each row's key and value as the last that it will `attend` to."""
    _append[len(qkv), heads](qkv, addresses, extents, qkv.shape[1] // (3 * heads), num_warps=1)


def attend(queries: Tensor, heads: int, addresses: Tensor, extents: Tensor, bias: float = 0.0) -> Tensor:
    """`extents` is [3, rows]: a cache's capacity, the keys to read, and the first key that gets `bias`."""
    outputs = queries.new_empty(queries.shape)
    _attend_addressed[len(queries), heads](
        queries, addresses, extents, outputs, queries.stride(0), bias, queries.shape[1] // heads, _KEYS
    )
    return outputs
