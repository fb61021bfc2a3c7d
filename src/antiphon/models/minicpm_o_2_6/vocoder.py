"""The stage that turns frames into audio as the makers stream it: in chunks that overlap and cross-fade."""

from collections.abc import Sequence

import numpy as np
import torch

from antiphon.engine.prompt import Samples
from antiphon.engine.streams import Stream
from antiphon.engine.tickets import Ticket
from antiphon.kernels.graphs import Graphed, to_host
from antiphon.kernels.placement import Placement
from antiphon.models.minicpm_o_2_6.codec import Codec
from antiphon.models.minicpm_o_2_6.config import CODEBOOKS, FRAME_SAMPLES
from antiphon.models.minicpm_o_2_6.sampling import Frame
from antiphon.models.minicpm_o_2_6.talker import CHUNK
from antiphon.stages.speech.vocoder import Vocoder, VocoderJob

_BATCH_SIZES = (1, 4, 16, 32)
_OVERLAP = 4  # frames that are held back, and decoded again with the next chunk
_HELD = _OVERLAP * FRAME_SAMPLES
_FADE_IN = np.arange(1, _HELD + 1, dtype=np.float32) / (_HELD + 1)


class ChunkJob(VocoderJob):
    def __init__(self, frames: Stream[Frame], text: Stream[str], speed: float, ticket: Ticket) -> None:
        super().__init__(frames, text, speed, ticket)
        self.done = 0  # frames
        self.held: Samples = np.zeros(0, np.float32)


class ChunkVocoder(Vocoder[ChunkJob, Samples]):
    """Each chunk is decoded by itself, so a job needs no slot. A chunk that is not full is the last."""

    max_batch = _BATCH_SIZES[-1]

    def __init__(self, codec: Codec, placement: Placement) -> None:
        super().__init__(placement.lane)
        self._graph = Graphed(codec, placement.device)

    @torch.inference_mode()
    def warm_up(self) -> None:
        for rows in reversed(_BATCH_SIZES) if self._graph.captures else ():
            self._decode([[]] * rows)

    def ready(self, job: ChunkJob) -> bool:
        return job.frames.ended or len(job.frames.items) >= job.done + CHUNK

    @torch.inference_mode()
    def step(self, jobs: list[ChunkJob]) -> Sequence[Samples]:
        chunks = [job.frames.items[max(job.done - _OVERLAP, 0) : job.done + CHUNK] for job in jobs]
        return self._decode(chunks)

    def record(self, job: ChunkJob, samples: Samples) -> None:
        new = (len(samples) - len(job.held)) // FRAME_SAMPLES
        if not new:
            job.emit(job.held, last=True)
            return
        if job.done:
            samples[:_HELD] = job.held + (samples[:_HELD] - job.held) * _FADE_IN
        job.done, job.held = job.done + new, samples[-_HELD:]
        job.emit(samples[:-_HELD] if new == CHUNK else samples, last=new < CHUNK)

    def _decode(self, chunks: list[list[Frame]]) -> list[Samples]:
        rows = self._graph.size_for(len(chunks), _BATCH_SIZES)
        frames, lengths = np.zeros((rows, _OVERLAP + CHUNK, CODEBOOKS), np.int64), np.zeros(rows, np.int64)
        for row, chunk in enumerate(chunks):
            frames[row, : len(chunk)], lengths[row] = np.reshape(chunk, (-1, CODEBOOKS)), len(chunk)
        waves = to_host(self._graph(torch.from_numpy(frames), torch.from_numpy(lengths))).numpy()
        return [wave[: len(chunk) * FRAME_SAMPLES].copy() for wave, chunk in zip(waves, chunks, strict=False)]
