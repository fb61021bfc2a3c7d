"""Attention without a cache or a causal mask, over sequences that lie end to end."""

import triton
import triton.language as tl
from torch import Tensor

from antiphon.kernels.decoder_config import DecoderConfig
from antiphon.kernels.norm import Norm

_BLOCK = 64  # of queries, and of keys
_HEADS = 8  # turned by one program


@triton.jit
def _turn(qkv, norm, rotary, index, turned, stride, count, epsilon, SIZE: tl.constexpr, HEADS: tl.constexpr):
    """Norm and rotation for some of the `count` query and key heads of one row."""
    row, heads = tl.program_id(0), tl.program_id(1) * HEADS + tl.arange(0, HEADS)[:, None]
    at, present = tl.arange(0, SIZE // 2)[None, :], heads < count
    angles, cells = rotary + tl.load(index + row * 4 + 2) * 2 * SIZE + at, heads * SIZE + at
    first = tl.load(qkv + row * stride + cells, present, 0.0).to(tl.float32)
    second = tl.load(qkv + row * stride + cells + SIZE // 2, present, 0.0).to(tl.float32)
    if norm is not None:
        scale = tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / SIZE + epsilon)
        first *= scale * tl.load(norm + cells, present, 0.0)
        second *= scale * tl.load(norm + cells + SIZE // 2, present, 0.0)
    cosines, sines = tl.load(angles), tl.load(angles + SIZE + SIZE // 2)
    target = turned + row * count * SIZE + cells
    tl.store(target, first * cosines - second * sines, present)
    tl.store(target + SIZE // 2, second * cosines + first * sines, present)


@triton.jit(do_not_specialize=["count"])
def _attend_packed(
    qkv, turned, index, outputs, count, GROUP: tl.constexpr, SIZE: tl.constexpr, BLOCK: tl.constexpr
):
    """One head for a block of rows, which reads only the sequences that those rows belong to."""
    head, heads = tl.program_id(1), tl.num_programs(1)
    kv_heads, at = heads // GROUP, tl.arange(0, SIZE)[None, :]
    rows = tl.minimum(tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), count - 1)
    firsts, ends = tl.load(index + rows * 4), tl.load(index + rows * 4 + 3)
    queries = tl.load(turned + (rows * (heads + kv_heads) + head)[:, None] * SIZE + at)
    keys = turned + (heads + head // GROUP) * SIZE + at
    values = qkv + (heads + kv_heads + head // GROUP) * SIZE + at
    # Not infinite, since a row may have no key in the first blocks. Its first own key fades those to 0.
    peak, total = tl.full((BLOCK,), -1e30, tl.float32), tl.zeros((BLOCK,), tl.float32)
    mixed = tl.zeros((BLOCK, SIZE), tl.float32)
    for start in range(tl.min(firsts), tl.max(ends), BLOCK):
        columns = start + tl.arange(0, BLOCK)
        cells = tl.minimum(columns, count - 1)[:, None] * SIZE
        scores = tl.dot(queries, tl.load(keys + cells * (heads + kv_heads)).T)
        scores *= SIZE**-0.5 * 1.4426950408889634
        own = (columns[None, :] >= firsts[:, None]) & (columns[None, :] < ends[:, None])
        scores = tl.where(own, scores, -1e30)
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        shares, fade = tl.exp2(scores - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * fade + tl.sum(shares, 1)
        block = tl.load(values + cells * (heads + 2 * kv_heads))
        mixed = tl.dot(shares.to(queries.dtype), block, mixed * fade[:, None])
    inside = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK) < count
    tl.store(outputs + (rows * heads + head)[:, None] * SIZE + at, mixed / total[:, None], inside[:, None])


class FusedPackedAttention:
    """The twin of `PackedAttention`, which a CUDA graph can hold."""

    def __init__(self, config: DecoderConfig, index: Tensor, rotary: Tensor) -> None:
        self._config, self._index, self._rotary = config, index, rotary

    def __call__(self, qkv: Tensor, norm: Norm | None) -> Tensor:
        heads, kv_heads, size = self._config.heads, self._config.kv_heads, self._config.head_size
        rows, index, (weight, epsilon) = len(qkv), self._index, norm or (None, 0.0)
        turned, outputs = qkv.new_empty(rows, heads + kv_heads, size), qkv.new_empty(rows, heads * size)
        _turn[rows, triton.cdiv(heads + kv_heads, _HEADS)](
            qkv, weight, self._rotary, index, turned, qkv.stride(0), heads + kv_heads, epsilon, size, _HEADS,
            num_warps=2,
        )  # fmt: skip
        _attend_packed[triton.cdiv(rows, _BLOCK), heads](
            qkv, turned, index, outputs, rows, heads // kv_heads, size, _BLOCK, num_stages=2
        )
        return outputs
