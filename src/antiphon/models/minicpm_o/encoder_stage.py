"""Encodes speech a second at a time. A finished second never changes, so the thinker reads it at once."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from antiphon.engine.prompt import INPUT_RATE, Samples, VoiceClip
from antiphon.kernels.graphs import Graphed
from antiphon.layers import mel
from antiphon.models.minicpm_o.encoder import FRAMES, AudioEncoder
from antiphon.models.minicpm_o.token2wav.voice_prompt import resampled
from antiphon.stages.decoder.block import EmbeddingBlock
from antiphon.stages.encoder import Block, EncoderJob, IncrementalEncoder

DELAY = 560  # samples of silence that the makers put first, so that a chunk's last frames are whole
_MARGIN = 2  # frames before a chunk that its first ones overlap

# Mels are floored by the loudest sound in a buffer, once that is long enough. When full it loses its start.
_FIRST_FLOORED, _BUFFER_CHUNKS, _SLIDE = 4, 29, 10


def first_buffered(number: int) -> int:
    """The earliest chunk whose peak counts for this one."""
    return max((number - _BUFFER_CHUNKS) // _SLIDE + 1, 0) * _SLIDE


def floored(power: Tensor, peak: float, number: int) -> Tensor:
    return mel.normalise(power, torch.tensor(peak if number >= _FIRST_FLOORED else -torch.inf))


def clip_mels(clip: VoiceClip, encoder: AudioEncoder) -> Tensor:
    samples = resampled(clip, INPUT_RATE)
    mels = mel.log_mel(functional.pad(samples, (0, 2 * mel.WINDOW)), encoder.bins)
    frames = min(-(-len(samples) // mel.HOP), 2 * len(encoder.positions))
    return mels[:, :frames].to(encoder.placement.device)


class ChunkEncoder(IncrementalEncoder):
    """A pass over all the chunks so far gives what a cache would, and holds no memory between passes."""

    def __init__(self, encoder: AudioEncoder, frame: Tensor) -> None:
        """`frame` is the embeddings of the two tokens that enclose audio."""
        self.lane = encoder.placement.lane
        self.block_samples = INPUT_RATE
        self._model, self._frame = encoder, frame.cpu()
        self._sizes, self._window = encoder.window_sizes, encoder.window_sizes[-1]
        self._graph = Graphed(encoder, encoder.placement.device)

    @torch.inference_mode()
    def capture(self) -> None:
        for size in reversed(self._sizes) if self._graph.captures else ():
            self._graph(torch.zeros(size, self._model.bins, FRAMES))

    def count(self, samples: int) -> int:
        return -(-samples // INPUT_RATE)

    @torch.inference_mode()
    def step(self, jobs: list[EncoderJob]) -> Sequence[None]:
        (job,) = jobs
        numbers = range(len(job.made), min(job.count, len(job.made) + self._window))
        for number in numbers:
            reach = min(len(job.samples), (number + 1) * INPUT_RATE)
            if number not in job.known or job.known[number].reach != reach:
                job.known[number] = self._chunk(job.samples, number, reach, job.known)
        if blocks := [job.known[number] for number in numbers]:
            job.made += self._encode_window(blocks)
        return [None]

    @torch.inference_mode()
    def encode_clip(self, clip: VoiceClip) -> EmbeddingBlock:
        """A voice clip is encoded in one pass, without chunks."""
        return self._framed(self._model(clip_mels(clip, self._model)[None])[0].cpu())

    def _chunk(self, samples: Samples, number: int, reach: int, known: dict[int, Block]) -> Block:
        margin = _MARGIN if number else 0
        start = number * INPUT_RATE - DELAY - margin * mel.HOP
        padded = np.pad(samples[max(start, 0) : reach], (max(-start, 0), (number + 1) * INPUT_RATE - reach))
        power = mel.log_power(torch.from_numpy(padded), self._model.bins)[:, margin:]
        earlier = (known[other].peak for other in range(first_buffered(number), number))
        peak, power = max([float(power.max()), *earlier]), power[:, :FRAMES]
        return Block(reach, power, float(power.max()), floored(power, peak, number))

    def _encode_window(self, blocks: list[Block]) -> list[EmbeddingBlock]:
        if fresh := [number for number, block in enumerate(blocks) if not block.vectors]:
            mels = torch.stack([block.mels for block in blocks if block.mels is not None])
            for number, rows in zip(fresh, self._graph.padded(self._sizes, mels)[fresh].cpu(), strict=True):
                blocks[number].vectors = self._framed(rows)
        return [block.vectors for block in blocks if block.vectors]

    def _framed(self, rows: Tensor) -> EmbeddingBlock:
        return EmbeddingBlock(torch.cat([self._frame[:1], rows, self._frame[1:]]))
