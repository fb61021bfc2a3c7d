"""A causal convolution over chunks of streams, with the residual and the snake that follow it.

It is a matrix product whose windows are read in place, from the chunk and from each stream's left context.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from antiphon.kernels.triton.overlap import LAUNCH, await_inputs
from antiphon.kernels.triton.tiles import Tile

# Measured on an H200. The first that fits the layer and makes enough programs is used.
_ANY_TILE = Tile(64, 32, 32, 4)
_TILES = (
    Tile(128, 128, 64, 3),
    Tile(128, 64, 64, 4),
    Tile(128, 128, 32, 4),
    Tile(64, 64, 64, 4),
    Tile(128, 32, 32, 4),
    Tile(64, 32, 128, 4),
    _ANY_TILE,
    Tile(16, 32, 256, 4),
)
_ENOUGH_PROGRAMS = 120
_SAVED_CHANNELS = 32


def _tile_for(count: int, width: int, channels: int, taps: int) -> Tile:
    def fits(tile: Tile) -> bool:
        spare_columns = 32 if taps > 1 else 31  # a single tap's time goes to its outputs
        deep_enough = channels % tile.depth == 0 and (tile.depth > 32 or channels % 128 != 0)
        return deep_enough and tile.rows <= max(count, 16) and -width % tile.columns <= spare_columns

    fitting = list(filter(fits, _TILES)) or [_ANY_TILE]
    return next((tile for tile in fitting if tile.programs(count, width) >= _ENOUGH_PROGRAMS), fitting[-1])


@triton.jit
def _sine_squared(angles):
    """Within 2e-6. The library's sine would take longer than a narrow layer's products."""
    turns = angles * 0.3183098861837907
    turns -= tl.floor(turns + 0.5)
    square = turns * turns
    sine = turns * (3.14158197 + square * (-5.16714112 + square * (2.54188527 - square * 0.55460407)))
    return sine * sine


@triton.jit(do_not_specialize=["count", "steps", "taps", "dilation", "lead_in"])
def _convolve(
    inputs, context, slots, fresh, weight, bias, residual, frequency, gain, sums, activated,
    count, steps, channels, width, period, taps, dilation, lead_in,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr, DEPTH: tl.constexpr, SPLIT: tl.constexpr,
):  # fmt: skip
    across = tl.cdiv(width, COLUMNS)  # programs that read the same inputs run together
    rows = tl.program_id(0) // across * ROWS + tl.arange(0, ROWS)
    columns, at = tl.program_id(0) % across * COLUMNS + tl.arange(0, COLUMNS), tl.arange(0, DEPTH)
    has_row, has_column = rows < count, columns < width
    stream, step, length = rows // steps, rows % steps, (taps - 1) * dilation
    await_inputs()
    own = inputs + rows * channels
    if context is not None:
        slot = tl.load(slots + stream, has_row, 0).to(tl.int32)
        earlier = context + ((slot + 1) * length + step) * channels
        audible = tl.where(tl.load(fresh + stream, has_row, 0) != 0, lead_in, -length)
    weights = weight + columns * (taps * channels)
    total = tl.zeros((ROWS, COLUMNS), tl.float32)
    blocks = tl.cdiv(channels, DEPTH)
    for block in range(taps * blocks):
        tap, channel = block // blocks, block % blocks * DEPTH + at
        back, inside = length - tap * dilation, channel < channels
        offsets = channel[None, :] - back * channels
        sources, present = own[:, None] + offsets, has_row
        if context is not None:
            sources = tl.where((step < back)[:, None], earlier[:, None] + offsets, sources)
            present &= step - back >= audible
        values = tl.load(sources, present[:, None] & inside[None, :], 0.0)
        cells = weights[None, :] + (tap * channels + channel)[:, None]
        total = tl.dot(values, tl.load(cells, inside[:, None] & has_column[None, :], 0.0), total)
    total += tl.load(bias + columns, has_column)[None, :]
    targets, wanted = rows[:, None] * width + columns[None, :], has_row[:, None] & has_column[None, :]
    if residual is not None:
        total += tl.load(residual + targets, wanted)
    if sums is not None:
        tl.store(sums + targets, total, wanted)
    if activated is not None:
        wave = _sine_squared(total * tl.load(frequency + columns % period)[None, :])
        tl.store(activated + targets, total + tl.load(gain + columns % period)[None, :] * wave, wanted)


@triton.jit(do_not_specialize=["steps", "length", "lead_in"])
def _save_context(
    inputs, context, slots, fresh, steps, channels, length, lead_in,
    LENGTH: tl.constexpr, CHANNELS: tl.constexpr,
):  # fmt: skip
    stream, channel = tl.program_id(0), tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
    kept = tl.arange(0, LENGTH)[:, None]
    step, wanted = steps - length + kept, (kept < length) & (channel < channels)
    await_inputs()
    saved = context + (tl.load(slots + stream) * length + kept) * channels + channel
    audible = wanted & (step >= tl.where(tl.load(fresh + stream) != 0, lead_in, -length))
    old = tl.load(saved + steps * channels, audible & (step < 0), 0.0)
    new = tl.load(inputs + (stream * steps + step) * channels + channel, audible & (step >= 0), 0.0)
    tl.debug_barrier()  # a short chunk moves the context within itself
    tl.store(saved, tl.where(step < 0, old, new), wanted)


def convolve(
    chunk: Tensor,
    weight: Tensor,
    bias: Tensor,
    context: Tensor,
    slots: Tensor,
    fresh: Tensor,
    *,
    dilation: int = 1,
    lead_in: int = 0,
    residual: Tensor | None = None,
    snake: tuple[Tensor, Tensor] | None = None,
    keep_sums: bool = True,
) -> tuple[Tensor, Tensor]:
    """The sums and their snake, as `Convolution` gives them. If only one is made, it is given twice.

    `weight` is [outputs, taps * channels]. `context` is [slots, steps, channels], and is brought up to date.
    `snake` is the frequency and the gain, which repeat along the outputs.
    """
    chunk, (streams, steps, channels) = chunk.contiguous(), chunk.shape
    width, length, count = len(weight), context.shape[1], streams * steps
    sums = chunk.new_empty(streams, steps, width)
    activated = torch.empty_like(sums) if snake and keep_sums else sums
    frequency, gain = snake or (None, None)
    taps = weight.shape[1] // channels
    tile = _tile_for(count, width, channels, taps)
    _convolve[tile.programs(count, width),](
        chunk, context if length else None, slots, fresh, weight, bias, residual, frequency, gain,
        sums if keep_sums else None, activated if snake else None,
        count, steps, channels, width, len(snake[0]) if snake else width, taps,
        dilation, lead_in, **tile.options(chunk.device), **LAUNCH,
    )  # fmt: skip
    if length:
        _save_context[streams, triton.cdiv(channels, _SAVED_CHANNELS)](
            chunk, context, slots, fresh, steps, channels, length, lead_in,
            max(triton.next_power_of_2(length), 64), _SAVED_CHANNELS, **LAUNCH,
        )  # fmt: skip
    return sums, activated
