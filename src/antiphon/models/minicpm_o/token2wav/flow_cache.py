"""The flow decoder's attention cache: a slot for each stream on the device, and a map of it on the host."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from antiphon.checkpoints.weights import Weights
from antiphon.kernels.placement import Placement

CHUNK = 25  # codes
LOOK_AHEAD = 3  # codes
LONGEST_CHUNK = CHUNK + LOOK_AHEAD - 1  # a last one keeps no codes back
FRAMES_PER_CODE = 2
MOST_VOICE_CODES = 250

_RECENT = 100  # frames that are cached beyond the number in the voice's clip
MOST_CACHED = MOST_VOICE_CODES * FRAMES_PER_CODE + _RECENT
CELLS = MOST_CACHED + LONGEST_CHUNK * FRAMES_PER_CODE + 1  # the last one takes what is padding


class Slots:
    """Tensors whose first dimension is the slot. A slot holds garbage until it is cleared or copied to."""

    def __init__(self, count: int, placement: Placement) -> None:
        self._count, self._placement = count, placement
        self._tensors: list[Tensor] = []

    def allocate(self, *shape: int) -> Tensor:
        device, dtype = self._placement.device, self._placement.dtype
        self._tensors.append(torch.empty(self._count, *shape, device=device, dtype=dtype))
        return self._tensors[-1]

    def clear(self, slot: int) -> None:
        for tensor in self._tensors:
            tensor[slot] = 0

    def copy(self, source: int, target: int) -> None:
        for tensor in self._tensors:
            tensor[target] = tensor[source]


class CacheAccess(NamedTuple):
    """How one step reads and writes its rows' slots."""

    slots: Tensor  # [rows]
    cells: Tensor  # [rows, keys]: what attention sees, in order and ending with the step's own; -1 is padding
    rows: Tensor  # [rows, 1]: their numbers
    ends: Tensor  # [rows, longest tail]: counts on from how many of the step's positions are not padding

    @classmethod
    def of(cls, slots: Tensor, cells: Tensor, positions: int) -> "CacheAccess":
        rows, tail = (torch.arange(n, device=cells.device) for n in (len(cells), 2 * FRAMES_PER_CODE))
        return cls(slots, cells, rows[:, None], (cells[:, -positions:] >= 0).sum(1, keepdim=True) + tail)

    def append(self, memory: Tensor, new: Tensor) -> Tensor:
        """Store the step's [rows, positions, ...] in [slots, CELLS, ...], and return all that it sees."""
        slots = self.slots[:, None]
        memory[slots, self.cells[:, -new.shape[1] :]] = new
        return memory[slots, self.cells]

    def padding(self, dtype: torch.dtype) -> Tensor:
        """To be added to attention scores."""
        bias = torch.zeros_like(self.cells, dtype=dtype).masked_fill(self.cells < 0, -torch.inf)
        return bias[:, None, None]


class Convolution:
    """Along the second dimension, with channels last."""

    def __init__(self, weights: Weights, width: int, kernel: int) -> None:
        self._kernel = kernel
        self._weight = weights.tensor("weight", width, width, kernel).mT.flatten(1)
        self._bias = weights.tensor("bias", width)

    def __call__(self, inputs: Tensor) -> Tensor:
        length = inputs.shape[1] - self._kernel + 1
        taps = torch.cat([inputs[:, tap : tap + length] for tap in range(self._kernel)], -1)
        return self.of_windows(taps)

    def of_windows(self, taps: Tensor) -> Tensor:
        """Given each position's inputs side by side."""
        return functional.linear(taps, self._weight, self._bias)

    def causal(self, tails: Tensor, inputs: Tensor, access: CacheAccess) -> Tensor:
        """Causal, going on from the inputs that `tails` has kept for each slot."""
        joined = torch.cat([tails[access.slots], inputs], 1)
        tails[access.slots] = joined[access.rows, access.ends[:, : self._kernel - 1]]
        return self(joined)


@dataclass(frozen=True)
class CacheMap:
    """The cells that a stream's three kinds of attention see, in order."""

    voice_frames: int
    codes: tuple[int, ...] = ()  # the encoder's first layers
    frames: tuple[int, ...] = ()  # its later layers
    estimates: tuple[int, ...] = ()

    @property
    def kinds(self) -> tuple[tuple[int, ...], ...]:
        return self.codes, self.frames, self.estimates

    def free_cells(self, codes: int) -> list[tuple[int, ...]]:
        """Where each kind can put a chunk of so many codes."""
        counts = (codes, codes * FRAMES_PER_CODE, codes * FRAMES_PER_CODE)
        unused = (sorted(set(range(CELLS - 1)).difference(used)) for used in self.kinds)
        return [tuple(free[:count]) for free, count in zip(unused, counts, strict=True)]

    def after(self, count: int) -> "CacheMap":
        """Which cells are evicted follows from how the makers pack their caches, and changes the sound."""
        codes, frames, estimates = self.free_cells(count)
        twice = self._trimmed((self.codes + codes) * 2)
        return CacheMap(
            self.voice_frames,
            twice[: len(twice) // 2],
            self._trimmed(self.frames + frames),
            self._trimmed(estimates + self.estimates),
        )

    def _trimmed(self, cells: tuple[int, ...]) -> tuple[int, ...]:
        fits = len(cells) <= self.voice_frames + _RECENT
        return cells if fits else cells[: self.voice_frames] + cells[-_RECENT:]


def lay_out(
    cache_maps: Sequence[CacheMap], counts: Sequence[int], longest: int, *, fixed: bool
) -> list[Tensor]:
    """Each kind's cells, for chunks of `counts` codes padded to `longest`. `fixed` is for a CUDA graph."""
    fresh = [cache_map.free_cells(count) for cache_map, count in zip(cache_maps, counts, strict=True)]
    layouts = []
    for kind, rate in enumerate((1, FRAMES_PER_CODE, FRAMES_PER_CODE)):
        known = [cache_map.kinds[kind] for cache_map in cache_maps]
        before = MOST_CACHED * rate // FRAMES_PER_CODE if fixed else max(map(len, known))
        cells = torch.full((len(cache_maps), before + longest * rate), -1)
        for row, old, new in zip(cells.numpy(), known, fresh, strict=True):
            row[before - len(old) : before + len(new[kind])] = old + new[kind]
        layouts.append(cells)
    return layouts
