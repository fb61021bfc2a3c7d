"""How a step of Whisper's decoder attends to each sequence's text and audio."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from antiphon.layers.transformer import attend, split_heads

PADDING_STRIDE = 8  # one position in so many stands for the rest of the padding


def join(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


def padding_mask(window: int, padded: Tensor) -> Tensor | None:
    """Gives each sample of the padding the weight of all the positions that it stands for."""
    if padded.shape[3] == window:
        return None
    mask = padded.new_zeros(1, padded.shape[3])
    mask[:, window:].fill_(math.log(PADDING_STRIDE))
    return mask


@dataclass
class Cache:
    """One sequence's keys and values, each layer's as contiguous [2, 1, heads, positions, head size]."""

    audio: list[Tensor]
    window: int  # the positions of `audio` before the padding's
    text: Tensor
    length: int = 0  # lower it to rewind
    queries: list[Tensor] | None = None  # if it is a list, each layer adds its queries of the audio

    @cached_property
    def audio_mask(self) -> Tensor | None:
        return padding_mask(self.window, self.audio[0])

    @cached_property
    def addresses(self) -> list[int]:
        """Each layer's text, and then its audio."""
        return [part.data_ptr() for parts in zip(self.text, self.audio, strict=True) for part in parts]


class Attention(Protocol):
    """Made once for a step, then called by each layer with its projections of all the rows."""

    def to_text(self, layer: int, qkv: Tensor) -> Tensor:
        """Also stores the rows' keys and values."""

    def to_audio(self, layer: int, queries: Tensor) -> Tensor: ...


class PlainAttention:
    """One sequence after another. `causal` is the mask of a whole context."""

    def __init__(self, heads: int, lengths: list[int], caches: Sequence[Cache], causal: Tensor) -> None:
        self._heads, self._lengths, self._caches = heads, lengths, caches
        spans = [(cache.length, cache.length + count) for cache, count in zip(caches, lengths, strict=True)]
        self._masks = [causal[start:end, :end].clone() if end - start > 1 else None for start, end in spans]

    def to_text(self, layer: int, qkv: Tensor) -> Tensor:
        attended = []
        parts = split_heads(qkv, 3, self._heads).split_with_sizes(self._lengths, 3)
        for part, count, cache, mask in zip(parts, self._lengths, self._caches, self._masks, strict=True):
            known = cache.text[layer].narrow(3, 0, cache.length + count)
            known.narrow(3, cache.length, count).copy_(part[1:])
            attended.append(attend(part[0], known[0], known[1], mask))
        return join(attended)

    def to_audio(self, layer: int, queries: Tensor) -> Tensor:
        attended = []
        parts = split_heads(queries, 1, self._heads)[0].split_with_sizes(self._lengths, 2)
        for query, cache in zip(parts, self._caches, strict=True):
            keys, values = cache.audio[layer]
            attended.append(attend(query, keys, values, cache.audio_mask))
            if cache.queries is not None:
                cache.queries.append(query)
        return join(attended)


class FusedAttention:
    """The twin of `PlainAttention` that a CUDA graph can hold, since all that varies is in its `index`."""

    def __init__(self, heads: int, index: Tensor) -> None:
        from antiphon.kernels.triton import addressed_attention

        self._kernels, self._heads = addressed_attention, heads
        self.tokens, self.positions = index[:2]
        self._text, self._audio, self._addresses = index[2:5], index[5:8], index[8:]

    @staticmethod
    def index(tokens: Sequence[Sequence[int]], caches: Sequence[Cache]) -> Tensor:
        """A column for each row: its token and position, the extents of both caches, and their addresses."""
        columns = []
        for own, cache in zip(tokens, caches, strict=True):
            capacity, heard = cache.text.shape[4], cache.audio[0].shape[3]
            assert cache.length + len(own) <= capacity, "the kernel would write past the cache"
            columns += [
                (token, end - 1, capacity, end, end, heard, heard, cache.window, *cache.addresses)
                for end, token in enumerate(own, cache.length + 1)
            ]
        return torch.from_numpy(np.array(columns, np.int64).T.copy())

    def to_text(self, layer: int, qkv: Tensor) -> Tensor:
        place = self._heads, self._addresses[2 * layer], self._text
        self._kernels.append(qkv, *place)
        return self._kernels.attend(qkv.chunk(3, 1)[0], *place)

    def to_audio(self, layer: int, queries: Tensor) -> Tensor:
        place = self._heads, self._addresses[2 * layer + 1], self._audio
        return self._kernels.attend(queries, *place, math.log(PADDING_STRIDE))
