"""For a flow decoder that keeps each stream's keys, values and last inputs in a slot.

Its states are [rows, frames, passes, width]. A row's `cells` say where its keys lie, and end with those of
its frames. Padding has the cell -1.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

MOST_FRAMES = 64

_KEYS = 128  # read at a time


@triton.jit
def _layer_norm(values, scale, shift, epsilon):
    at, values = tl.arange(0, values.shape[1])[None, :], values.to(tl.float32)
    centred = values - tl.sum(values, 1, keep_dims=True) / values.shape[1]
    centred *= tl.rsqrt(tl.sum(centred * centred, 1, keep_dims=True) / values.shape[1] + epsilon)
    return centred * tl.load(scale + at) + tl.load(shift + at)


@triton.jit(do_not_specialize=["frames", "cached"])
def _attend_to_cells(
    qkv, query_scale, query_shift, key_scale, key_shift, memory, slots, cells, outputs,
    frames, cached, slot_stride, epsilon, SIZE: tl.constexpr, FRAMES: tl.constexpr, KEYS: tl.constexpr,
):  # fmt: skip
    row, half, head = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    passes, width = tl.num_programs(1), tl.num_programs(2) * SIZE
    lanes, at = tl.arange(0, FRAMES), head * SIZE + tl.arange(0, SIZE)[None, :]
    places, real = ((row * frames + lanes) * passes + half)[:, None], (lanes < frames)[:, None]
    sources = qkv + places * 3 * width + at
    dtype: tl.constexpr = qkv.dtype.element_ty
    queries = _layer_norm(tl.load(sources, real, 0.0), query_scale, query_shift, epsilon).to(dtype)
    keys = _layer_norm(tl.load(sources + width, real, 0.0), key_scale, key_shift, epsilon).to(dtype)
    values = tl.load(sources + 2 * width, real, 0.0)
    cells += row * (cached + frames)
    own = tl.load(cells + cached + lanes, lanes < frames, -1).to(tl.int32)
    memory += tl.load(slots + row) * slot_stride + half * width
    tl.store(memory + own[:, None] * 2 * passes * width + at, keys, own[:, None] >= 0)
    tl.store(memory + (own[:, None] * 2 + 1) * passes * width + at, values, own[:, None] >= 0)

    scale = SIZE**-0.5 * 1.4426950408889634
    scores = tl.where(own[None, :] >= 0, tl.dot(queries, keys.T) * scale, -float("inf"))
    peak = tl.max(scores, 1)
    shares = tl.exp2(scores - peak[:, None])
    total, mixed = tl.sum(shares, 1), tl.dot(shares.to(dtype), values)
    for start in range(0, cached, KEYS):
        numbers = start + tl.arange(0, KEYS)
        old = tl.load(cells + numbers, numbers < cached, -1).to(tl.int32)
        stored = memory + old[:, None] * 2 * passes * width + at
        far = tl.dot(queries, tl.load(stored, old[:, None] >= 0, 0.0).T) * scale
        far = tl.where(old[None, :] >= 0, far, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(far, 1))
        far, fade = tl.exp2(far - new_peak[:, None]), tl.exp2(peak - new_peak)
        peak, total = new_peak, total * fade + tl.sum(far, 1)
        old_values = tl.load(stored + passes * width, old[:, None] >= 0, 0.0)
        mixed = tl.dot(far.to(dtype), old_values, mixed * fade[:, None])
    tl.store(outputs + places * width + at, mixed / total[:, None], real)


def attend_to_cells(
    qkv: Tensor, norms: tuple[Tensor, ...], epsilon: float, memory: Tensor, slots: Tensor, cells: Tensor
) -> Tensor:
    """`norms` are the scale and shift of the queries' layer norm, and then the keys'.

    `memory` is [slots, cells, 2, passes * heads, size], and takes the new keys and values.
    """
    (rows, frames, passes, triple), size = qkv.shape, memory.shape[-1]
    outputs = qkv.new_empty(rows, frames, passes, triple // 3)
    _attend_to_cells[rows, passes, triple // 3 // size](
        qkv, *norms, memory, slots, cells, outputs,
        frames, cells.shape[1] - frames, memory.stride(0), epsilon, size, MOST_FRAMES, _KEYS, num_stages=2,
    )  # fmt: skip
    return outputs


@triton.jit
def _spread(windows, values, frame, frames, stride):
    """An input is the last of three in its own frame's window, and earlier in the next two."""
    for tap in tl.static_range(3):
        target = tl.full((1, 1), 2 - tap, tl.int32) + frame
        tl.store(windows + target * stride + tap * values.shape[1], values, (target >= 0) & (target < frames))


@triton.jit
def _norm_to_windows(
    hidden, update, gate, scale, shift, tails, slots, counts, windows, slot_stride, count_stride, epsilon,
    MISH: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    row, frame, half = tl.program_id(0), tl.program_id(1), tl.program_id(2)
    frames, passes, at = tl.num_programs(1), tl.num_programs(2), tl.arange(0, WIDTH)[None, :]
    own = ((row * frames + frame) * passes + half) * WIDTH + at
    values = tl.load(hidden + own).to(tl.float32)
    if update is not None:
        values += tl.load(gate + at).to(tl.float32) * tl.load(update + own)
        tl.store(hidden + own, values)
    values = _layer_norm(values, scale, shift, epsilon)
    if MISH:
        grown = tl.exp(tl.minimum(values, 20.0))
        values *= grown * (grown + 2) / (grown * (grown + 2) + 2)
    windows += (row * frames * passes + half) * 3 * WIDTH + at
    _spread(windows, values, frame, frames, passes * 3 * WIDTH)
    # The program that replaces one of the two kept inputs is the only one to read it.
    kept = frame + 2 - tl.load(counts + row * count_stride).to(tl.int32)
    if (kept >= 0) & (kept < 2):
        tail = tails + tl.load(slots + row) * slot_stride + (kept * passes + half) * WIDTH + at
        _spread(windows, tl.load(tail), kept - 2, frames, passes * 3 * WIDTH)
        tl.debug_barrier()
        tl.store(tail, values)


def norm_to_windows(
    hidden: Tensor,
    change: tuple[Tensor, Tensor] | None,
    norm: tuple[Tensor, Tensor, float],
    tails: Tensor,
    slots: Tensor,
    counts: Tensor,
    *,
    mish: bool = False,
) -> Tensor:
    """The inputs of a causal convolution of three taps, side by side: the layer norm of `hidden`.

    `change` is an update and its gate, which are first added in place. `tails` is [slots, 2, passes, width],
    and takes the last two of each row's `counts` frames.
    """
    (rows, frames, passes, width), (scale, shift, epsilon) = hidden.shape, norm
    windows = torch.empty(rows, frames, passes, 3 * width, device=hidden.device, dtype=tails.dtype)
    _norm_to_windows[rows, frames, passes](
        hidden, *(change or (None, None)), scale, shift, tails, slots, counts, windows,
        tails.stride(0), counts.stride(0), epsilon, mish, width, num_warps=2,
    )  # fmt: skip
    return windows
