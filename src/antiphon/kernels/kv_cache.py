"""Paged keys and values: one pool for a model, one cache for each sequence."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from antiphon.errors import RequestError
from antiphon.kernels.decoder_config import DecoderConfig
from antiphon.kernels.placement import Placement

PAGE = 16  # tokens
_FIELDS = 3  # of a token in `Layout.index`, before its pages


class PoolFull(RequestError):
    def __init__(self) -> None:
        super().__init__("the server has no cache memory left for this reply", "server_overloaded")


def bytes_per_token(config: DecoderConfig, placement: Placement) -> int:
    return config.layers * 2 * config.kv_heads * config.head_size * placement.dtype.itemsize


class Pool:
    """`memory` is [layers, keys then values by head, slots, head size]. Its last page is scratch."""

    def __init__(self, config: DecoderConfig, placement: Placement, tokens: int, context: int) -> None:
        self.context = context
        self.table_width = -(-context // PAGE)
        self.scratch_page = -(-tokens // PAGE)
        shape = (config.layers, 2 * config.kv_heads, (self.scratch_page + 1) * PAGE, config.head_size)
        # On a CPU, untouched pages cost no memory.
        allocate = torch.zeros if placement.cuda else torch.empty
        self.memory = allocate(shape, device=placement.device, dtype=placement.dtype)
        self._users = np.zeros(self.scratch_page, np.int32)

    @property
    def pages(self) -> int:
        return len(self._users)

    @property
    def used_pages(self) -> int:
        return int(np.count_nonzero(self._users))

    def count_unshared(self, pages: NDArray[np.int64], holders: NDArray[np.intp]) -> int:
        """How many of the pages have no users but that many known holders."""
        return int(np.count_nonzero(self._users[pages] == holders))

    def take(self, after: int | None) -> int:
        """A free page: if possible the one after `after`, since adjacent pages are read as one piece."""
        if after is not None and after + 1 < len(self._users) and not self._users[after + 1]:
            page = after + 1
        elif len(roomy := np.flatnonzero(self._users[:: self.table_width] == 0)):
            page = int(roomy[0]) * self.table_width
        elif len(free := np.flatnonzero(self._users == 0)):
            page = int(free[len(free) // 2])
        else:
            raise PoolFull
        self._users[page] = 1
        return page

    def share(self, pages: list[int]) -> None:
        self._users[pages] += 1

    def release(self, pages: list[int]) -> None:
        self._users[pages] -= 1

    def is_shared(self, page: int) -> bool:
        return bool(self._users[page] > 1)


Places = NDArray[np.int64]  # [tokens, 3]: rotary time, row and column


def grid_places(rows: int, columns: int) -> Places:
    """Of an image's tokens, row by row. They take one moment."""
    return np.indices((1, rows, columns)).reshape(3, -1).T


class Grid(NamedTuple):
    """The tokens of an image or a video in a sequence. None lies further on than there are tokens."""

    start: int
    places: Places  # from where the text before them left off


class Cache:
    """The first `length` positions of one sequence."""

    def __init__(self, pool: Pool) -> None:
        self.pool = pool
        self.pages: list[int] = []
        self.length = 0
        self.grids: Sequence[Grid] = ()  # in order; its owner sets them before their tokens are appended

    def places(self, count: int) -> Places:
        """Of the next tokens. The axes differ only in a grid, and text goes on from its last token."""
        places = np.arange(self.length, self.length + count)[:, None].repeat(3, 1)
        shift = 0
        for start, own in self.grids:
            first = start - self.length  # as a row of `places`
            low, high = max(first, 0), max(first + len(own), 0)
            if low < min(high, count):
                places[low:high] = own[low - first : count - first] + start + shift
            skipped = int(own[-1].max()) + 1 - len(own)
            places[high:] += skipped
            shift += skipped
        return places

    def reserve(self, count: int) -> None:
        """Make room for `count` more tokens, or raise PoolFull."""
        if self.length + count > self.pool.context:
            raise RequestError(f"the context holds {self.pool.context} tokens", "context_length_exceeded")
        while len(self.pages) * PAGE < self.length + count:
            self.pages.append(self.pool.take(self.pages[-1] if self.pages else None))

    def rewind(self, length: int) -> None:
        """Keep at most `length` tokens: fewer if it falls inside a shared page, which is never rewritten."""
        length = min(length, self.length)
        if length % PAGE and self.pool.is_shared(self.pages[length // PAGE]):
            length -= length % PAGE
        kept = -(-length // PAGE)
        self.pool.release(self.pages[kept:])
        del self.pages[kept:]
        self.length = length

    def adopt(self, other: "Cache", length: int) -> None:
        """Start over from the whole pages among another cache's first `length` tokens."""
        self.rewind(0)
        self.pages = other.pages[: min(length, other.length) // PAGE]
        self.pool.share(self.pages)
        self.length = len(self.pages) * PAGE


Span = tuple[Cache, int]  # a sequence, and how many of a step's tokens continue it


@dataclass(frozen=True)
class Layout:
    """Where each token of a step belongs. All that a captured graph needs is in one tensor."""

    index: Tensor  # int32 [tokens, 3 + table width]: position, slot, rotary row, then the sequence's pages
    # In a step that reads from a grid, token n uses the rotary row `context + n`, to be made from these.
    places: Tensor | None = None
    decoding: bool = False  # it is known that no two tokens are of one sequence

    @classmethod
    def append(cls, pool: Pool, spans: Sequence[Span], rows: int | None = None) -> "Layout":
        """Grow the caches by their spans, on the host. Rows beyond the spans aim at the scratch page."""
        for cache, count in spans:
            cache.reserve(count)
        total = sum(count for _, count in spans)
        index = np.full((rows or total, _FIELDS + pool.table_width), pool.scratch_page, np.int32)
        positions: list[int] = []
        shifted = []
        for cache, count in spans:
            span = slice(len(positions), len(positions) + count)
            index[span, _FIELDS : _FIELDS + len(cache.pages)] = cache.pages
            if cache.grids:
                shifted.append((span, cache.places(count)))
            positions.extend(range(cache.length, cache.length + count))
            cache.length += count
        index[:, 0] = index[:, 2] = positions + [0] * (len(index) - total)
        page, offset = np.divmod(index[:, 0], PAGE)
        index[:, 1] = index[np.arange(len(index)), _FIELDS + page] * PAGE + offset
        return cls(torch.from_numpy(index), _shift(index, shifted, pool.context) if shifted else None)

    @property
    def positions(self) -> Tensor:
        return self.index[:, 0]

    @property
    def slots(self) -> Tensor:
        return self.index[:, 1]

    @property
    def rotary_rows(self) -> Tensor:
        return self.index[:, 2]

    @property
    def tables(self) -> Tensor:
        return self.index[:, _FIELDS:]


def _shift(
    index: NDArray[np.int32], shifted: list[tuple[slice, NDArray[np.int64]]], context: int
) -> Tensor | None:
    """Set the rotary rows of a step in which some sequences have grids. Returns `Layout.places`."""
    places = index[:, :1].repeat(3, 1)
    for span, moved in shifted:
        places[span] = moved
    if (places == places[:, :1]).all():
        index[:, 2] = places[:, 0]
        return None
    index[:, 2] = context + np.arange(len(index))
    return torch.from_numpy(places).long()
