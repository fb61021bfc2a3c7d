"""The whole encoder as one CUDA graph, since launching its kernels takes far longer than running them."""

from collections.abc import Sequence

import torch
from torch import Tensor

from antiphon.kernels.graphs import Graphed, bucket
from antiphon.kernels.linear import Linear
from antiphon.models.parakeet.encoder import MOST_FRAMES, SAMPLES_PER_FRAME, SUBSAMPLING, Encoder, features

_BATCH_FRAMES = 1024  # the most in a batch, with their padding
_LENGTHS = (32, 64, 128, 256, MOST_FRAMES)
_BATCH_SIZES = (1, 2, 4, 8, 16, 32)


def most_clips(samples: int) -> int:
    """In a batch whose longest clip has so many samples."""
    return _BATCH_FRAMES // bucket(-(-samples // SAMPLES_PER_FRAME), _LENGTHS)


class GraphedEncoder:
    """Pads batches to a few shapes. `project` follows the last layer."""

    def __init__(self, encoder: Encoder, project: Linear, device: torch.device) -> None:
        self._encoder, self._project = encoder, project
        self._graph = Graphed(self._encode, device)

    def capture(self) -> None:
        for length in reversed(_LENGTHS):
            for size in reversed(_BATCH_SIZES):
                if size * length <= _BATCH_FRAMES:
                    self._graph(*self._blank(size, length))

    def __call__(self, clips: Sequence[Tensor]) -> list[Tensor]:
        """Each clip's rows, from its samples on the CPU."""
        spectra = [features(samples, self._encoder.bins) for samples in clips]
        lengths = [-(-len(own) // SUBSAMPLING) for own in spectra]
        batch, counts = self._blank(bucket(len(clips), _BATCH_SIZES), bucket(max(lengths), _LENGTHS))
        for number, own in enumerate(spectra):
            batch[number, : len(own)], counts[number] = own, len(own)
        rows = self._graph(batch, counts).clone()
        return [own[:length] for own, length in zip(rows, lengths, strict=False)]

    def _blank(self, size: int, length: int) -> tuple[Tensor, Tensor]:
        """Spare clips have one frame, since attention needs something to attend to."""
        return torch.zeros(size, length * SUBSAMPLING, self._encoder.bins), torch.ones(size, dtype=torch.long)

    def _encode(self, spectra: Tensor, counts: Tensor) -> Tensor:
        rows = self._encoder.subsample(spectra, counts)
        padding = torch.arange(rows.shape[1], device=rows.device) * SUBSAMPLING >= counts[:, None]
        for layer in self._encoder.layers:
            rows = layer(rows, padding)
        return self._project(rows)
