"""A vocoder's attention over a sliding window of frames, with the rotation and the window's update."""

import triton
import triton.language as tl
from torch import Tensor

from antiphon.kernels.triton.overlap import LAUNCH, await_inputs

_FRAMES = 16  # in one launch
_LONGEST_WINDOW = 128


@triton.jit
def _rotated(source, at, present, cosines, signed_sines):
    other = (at + at.shape[1] // 2) % at.shape[1]
    values, partners = tl.load(source + at, present, 0.0), tl.load(source + other, present, 0.0)
    return (values * cosines + partners * signed_sines).to(values.dtype)


@triton.jit(do_not_specialize=["frames", "first", "length"])
def _attend_in_window(
    qkv, context, slots, starts, rates, outputs, frames, first, length,
    SIZE: tl.constexpr, FRAMES: tl.constexpr, LENGTH: tl.constexpr,
):  # fmt: skip
    """One head of one stream, for the frames from `first`. Its context holds keys, then values."""
    stream, head, width = tl.program_id(0), tl.program_id(1), tl.num_programs(1) * SIZE
    new, old, at = tl.arange(0, FRAMES), tl.arange(0, LENGTH), tl.arange(0, SIZE)[None, :]
    count, rows = tl.minimum(frames - first, FRAMES), (stream * frames + first + new)[:, None]
    present, source = (new < count)[:, None], qkv + rows * 3 * width + head * SIZE
    await_inputs()
    start = tl.load(starts + stream).to(tl.int32) + first
    saved = context + (tl.load(slots + stream) * length + old[:, None]) * 2 * width + head * SIZE + at
    known = (old < length) & (old >= length - start)
    old_keys, old_values = tl.load(saved, known[:, None], 0.0), tl.load(saved + width, known[:, None], 0.0)
    angles = (start + new)[:, None] * tl.load(rates + at)
    cosines, signed_sines = tl.cos(angles), tl.sin(angles)
    queries = _rotated(source, at, present, cosines, signed_sines)
    keys = _rotated(source + width, at, present, cosines, signed_sines)
    values = tl.load(source + 2 * width + at, present, 0.0)

    ages, scale = new[:, None] - new[None, :], SIZE**-0.5 * 1.4426950408889634
    near = tl.where((ages >= 0) & (ages <= length), tl.dot(queries, keys.T) * scale, -float("inf"))
    far = tl.dot(queries, old_keys.T) * scale
    far = tl.where(known[None, :] & (old[None, :] >= new[:, None]), far, -float("inf"))
    peak = tl.maximum(tl.max(near, 1), tl.max(far, 1))[:, None]
    near, far = tl.exp2(near - peak), tl.exp2(far - peak)
    mixed = tl.dot(near.to(values.dtype), values, tl.dot(far.to(values.dtype), old_values))
    total = tl.sum(near, 1) + tl.sum(far, 1)
    tl.store(outputs + rows * width + head * SIZE + at, mixed / total[:, None], present)

    tl.debug_barrier()  # the window moves within itself
    stays = ((old >= count) & (old < length))[:, None]
    tl.store(saved - count * 2 * width, old_keys, stays)
    tl.store(saved - count * 2 * width + width, old_values, stays)
    places = (length - count + new)[:, None]
    added = context + (tl.load(slots + stream) * length + places) * 2 * width + head * SIZE + at
    tl.store(added, keys, present & (places >= 0))
    tl.store(added + width, values, present & (places >= 0))


def fits(head_size: int, window: int) -> bool:
    return head_size in (16, 32, 64) and window <= _LONGEST_WINDOW


def attend_in_window(qkv: Tensor, context: Tensor, slots: Tensor, starts: Tensor, rates: Tensor) -> Tensor:
    """`qkv` has a row for each frame of each stream, and as many heads of each kind. No start is negative."""
    streams, width, length = len(slots), qkv.shape[1] // 3, context.shape[1]
    frames, outputs = len(qkv) // streams, qkv.new_empty(len(qkv), width)
    for first in range(0, frames, _FRAMES):
        _attend_in_window[streams, width // len(rates)](
            qkv, context, slots, starts, rates, outputs, frames, first, length,
            len(rates), _FRAMES, _LONGEST_WINDOW, **LAUNCH,
        )  # fmt: skip
    return outputs
