"""The vocoder for causal codecs, which decodes frames in chunks that grow from one frame."""

from collections.abc import Sequence
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from antiphon.codecs.resample import Resampler
from antiphon.engine.prompt import Samples
from antiphon.engine.reply import OUTPUT_RATE
from antiphon.engine.streams import Stream
from antiphon.engine.tickets import Ticket
from antiphon.kernels.graphs import Graphed, to_host
from antiphon.kernels.placement import Placement
from antiphon.layers.predictor import Frame
from antiphon.stages.speech.vocoder import Vocoder, VocoderJob

_BATCH_SIZES = (1, 4, 8, 16, 32, 64)
_USUAL_BATCH = 16
_SHORT_CHUNK, LONG_CHUNK = 1, 4  # frames
_PREFIX_CHUNK = 64
_SHORT_CHUNKS = 6  # after these, the listener has enough to play while a long one is made
_FRAMES_BEFORE_LONGEST = 22  # likewise for the longest

Latent = tuple[float, ...]  # a frame of a codec that takes numbers in the place of codes


class Codec(Protocol):
    """A family's causal decoder. It keeps each stream's state in the slot that `CodecVocoder` names."""

    groups: int
    samples_per_frame: int
    lead_in: int  # samples to drop from the start of a signal

    def __call__(self, codes: Tensor, slots: Tensor, starts: Tensor) -> Tensor:
        """[rows, frames, groups] to [rows, samples]. Each row follows the `starts` frames in its slot."""


class CodecJob(VocoderJob):
    """Its frames are each a `Frame` of codes or a `Latent`."""

    rate = OUTPUT_RATE  # of its codec's samples

    def __init__(self, frames: Stream[Any], text: Stream[str], speed: float, ticket: Ticket) -> None:
        super().__init__(frames, text, speed, ticket)
        self.resampler = Resampler(self.rate, OUTPUT_RATE)
        self.first_chunk: Stream[None] = Stream()  # ends when that has been decoded
        self.outputs = [*self.outputs, self.first_chunk]
        self.prefix: Sequence[Frame | Latent] = ()  # of a voice prompt: decoded first, but not heard
        self.primed = 0  # frames of the prefix
        self.done = 0  # frames
        self.chunk = 0  # the size of the one that has been gathered

    @property
    def chunk_frames(self) -> int:
        return _SHORT_CHUNK if self.done < _SHORT_CHUNKS else LONG_CHUNK

    @property
    def priming(self) -> bool:
        return self.primed < len(self.prefix)

    @property
    def waiting(self) -> int:
        return len(self.frames.items) - self.done


class CodecVocoder(Vocoder[CodecJob, tuple[int, Samples]]):
    """Batches jobs whose next chunks are the same size, and replays a CUDA graph for each batch shape.

    With `overlap`, it has a lane and a CUDA stream of its own on a GPU.
    """

    def __init__(
        self,
        codec: Codec,
        placement: Placement,
        *,
        overlap: bool = False,
        dtype: DTypeLike = np.int64,
        slots: int | None = None,
        longest_chunk: int | None = None,
        max_batch: int = _USUAL_BATCH,
        step_frames: int = 0,
    ) -> None:
        """A batch is larger than the usual one only while all its chunks have at most `step_frames`."""
        self.max_batch, self._step_frames = max_batch, step_frames
        self._longest_chunk = longest_chunk  # for speech that is well under way
        self._dtype = dtype  # of frames
        super().__init__(placement.lane, slots or placement.slots)
        if overlap:
            self._overlap(placement)
        self._codec = codec
        self._device = placement.device
        self._graph = Graphed(codec, placement.device)
        # On a GPU, frames that have piled up cost little more than one.
        self._catching_up: Sequence[int] = ()
        if longest_chunk and self._graph.captures:
            self._catching_up = 2 * longest_chunk, longest_chunk, LONG_CHUNK

    @torch.inference_mode()
    def warm_up(self) -> None:
        sizes = {*self._catching_up, self._longest_chunk or LONG_CHUNK, LONG_CHUNK, _SHORT_CHUNK}
        for frames in sorted(sizes, reverse=True):
            for rows in self._batch_sizes(frames)[::-1] if self._graph.captures else (1,):
                with self._on_own_stream():
                    to_host(self._graph(*map(torch.from_numpy, self._blank(rows, frames))))

    def ready(self, job: CodecJob) -> bool:
        has_room = job.slot is not None or bool(self._free_slots)
        return has_room and (job.priming or job.frames.ended or job.waiting >= self._chunk(job))

    def gather(self, jobs: list[CodecJob]) -> list[CodecJob]:
        batch: list[CodecJob] = []
        size = self._chunk(jobs[0])
        most = self._batch_sizes(size)[-1]
        for job in jobs[:1] if jobs[0].priming else [job for job in jobs if not job.priming]:
            if len(batch) < most and self._chunk(job) == size and self.ready(job):
                if job.slot is None:
                    job.slot = self._free_slots.pop()
                job.chunk = size
                batch.append(job)
        return batch

    @torch.inference_mode()
    def step(self, jobs: list[CodecJob]) -> Sequence[tuple[int, Samples]]:
        with self._on_own_stream():
            return [self._prime(jobs[0])] if jobs[0].priming else self._decode(jobs)

    def _chunk(self, job: CodecJob) -> int:
        """It may grow at any time, as frames arrive from another lane."""
        size = (job.done >= _FRAMES_BEFORE_LONGEST and self._longest_chunk) or job.chunk_frames
        for long in self._catching_up:
            if size < long <= job.waiting:
                return long
        return size

    def _batch_sizes(self, frames: int) -> Sequence[int]:
        most = min(max(self._step_frames // frames, _USUAL_BATCH), self.max_batch)
        return [rows for rows in _BATCH_SIZES if rows <= most]

    def _decode(self, jobs: list[CodecJob]) -> list[tuple[int, Samples]]:
        size = jobs[0].chunk
        chunks = [job.frames.items[job.done : job.done + size] for job in jobs]
        rows = self._graph.size_for(len(jobs), self._batch_sizes(size))
        codes, slots, starts = self._blank(rows, size)
        slots[: len(jobs)] = [job.slot for job in jobs]
        starts[: len(jobs)] = [job.primed + job.done for job in jobs]
        for row, chunk in zip(codes, chunks, strict=False):
            if chunk:
                row[: len(chunk)] = chunk  # the model is causal, so what pads a last chunk changes nothing
        waves = to_host(self._graph(*map(torch.from_numpy, (codes, slots, starts)))[: len(jobs)]).numpy()
        lead_in, frame = self._codec.lead_in, self._codec.samples_per_frame
        return [
            (len(chunk), job.resampler.process(wave[0 if job.done else lead_in : len(chunk) * frame].copy()))
            for job, chunk, wave in zip(jobs, chunks, waves, strict=True)
        ]

    def record(self, job: CodecJob, result: tuple[int, Samples]) -> None:
        frames, samples = result
        if job.priming:
            job.primed += frames
            return
        job.done += frames
        last = job.frames.ended and not job.waiting
        if last:
            samples = np.concatenate([samples, job.resampler.flush()])
        job.emit(samples, last=last)
        job.first_chunk.end()

    def _prime(self, job: CodecJob) -> tuple[int, Samples]:
        """Long chunks of any length, which no graph would fit."""
        chunk = job.prefix[job.primed : job.primed + _PREFIX_CHUNK]
        self._codec(*(torch.tensor([row], device=self._device) for row in (chunk, job.slot, job.primed)))
        return len(chunk), np.zeros(0, np.float32)

    def _blank(self, rows: int, frames: int) -> tuple[NDArray[Any], ...]:
        """Spare rows write to the codec's one extra slot."""
        codes = np.zeros((rows, frames, self._codec.groups), self._dtype)
        return codes, np.full(rows, self.slots, np.int64), np.zeros(rows, np.int64)
