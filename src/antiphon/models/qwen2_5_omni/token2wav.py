"""The stage that turns codes into audio, a chunk of blocks at a time, with one more block as a look ahead."""

from collections.abc import Iterable, Sequence

import numpy as np
import torch
from torch import Tensor

from antiphon.engine.prompt import Samples, Voicing
from antiphon.engine.reply import OUTPUT_RATE
from antiphon.engine.streams import Stream
from antiphon.engine.tickets import Priority, Ticket
from antiphon.kernels.graphs import Graphed, to_host
from antiphon.kernels.placement import Placement
from antiphon.layers.predictor import Frame
from antiphon.models.qwen2_5_omni.bigvgan import BigVGAN
from antiphon.models.qwen2_5_omni.flow import FlowDecoder
from antiphon.stages.speech.vocoder import Vocoder, VocoderJob

SHORT_CHUNK, LONG_CHUNK = 1, 4  # blocks
_SHORT_CHUNKS = 5  # after these, even 16 listeners have enough to play while their long ones are made
_BATCH_SIZES = (1, 2, 4, 8, 16)
_STEP_BLOCKS = 32  # more would only keep other work waiting
_AMPLE_SLACK = 0.4  # seconds of audio left, with which a job can wait a long chunk for a fuller batch
_FADE = np.sin(np.linspace(0, np.pi / 2, OUTPUT_RATE // 100, dtype=np.float32)) ** 2


def block_noise(seed: int, block: int, frames: int, bins: int) -> Tensor:
    """The same whether the block is a look ahead or is heard."""
    return torch.from_numpy(np.random.default_rng([seed, block]).standard_normal((frames, bins), np.float32))


class Token2WavJob(VocoderJob):
    def __init__(
        self, codes: Stream[Frame], text: Stream[str], voice: Tensor, voicing: Voicing, ticket: Ticket
    ) -> None:
        super().__init__(codes, text, voicing.speed, ticket)
        self.voice = voice
        seed = voicing.sampling.seed
        self.seed = int(np.random.default_rng().integers(2**63)) if seed is None else seed % 2**64
        self.done = 0  # blocks
        self.context: tuple[Tensor, Tensor] | None = None  # of the last block: the flow's keys, and its mels
        self.tail: Samples = np.zeros(0, np.float32)  # how the last chunk would have gone on

    @property
    def chunk(self) -> int:
        return SHORT_CHUNK if self.done < _SHORT_CHUNKS and not self.ticket.patient else LONG_CHUNK


class Token2Wav(Vocoder[Token2WavJob, Samples]):
    """Runs the flow decoder and BigVGAN as one CUDA graph. It needs no slots: jobs hold their state."""

    max_batch = _BATCH_SIZES[-1]

    def __init__(self, flow: FlowDecoder, bigvgan: BigVGAN, placement: Placement) -> None:
        super().__init__(placement.lane)
        self._flow, self._bigvgan = flow, bigvgan
        self._block_codes = flow.block // flow.repeats
        self._block_samples = flow.block * bigvgan.samples_per_frame
        self._empty_context = flow.empty_cache(), torch.zeros(flow.block, flow.bins, device=placement.device)
        self._graph = Graphed(self._decode, placement.device)

    def warm_up(self) -> None:
        job = Token2WavJob(
            Stream.of((0,)), Stream(), self._flow.no_voice(), Voicing(), Ticket(Priority.OFFLINE)
        )
        for chunk in (LONG_CHUNK, SHORT_CHUNK) if self._graph.captures else ():
            for rows in reversed(_BATCH_SIZES):
                if rows * chunk <= _STEP_BLOCKS:
                    self._run([job] * rows, chunk)

    def ready(self, job: Token2WavJob) -> bool:
        return self._lacking(job) <= 0

    def gather(self, jobs: list[Token2WavJob]) -> list[Token2WavJob]:
        chunk = jobs[0].chunk
        return [job for job in jobs if job.chunk == chunk][: self._most_rows(chunk)]

    def waits_for(self, job: Token2WavJob, others: Iterable[Token2WavJob]) -> bool:
        """A step of one row takes as long as a dozen codes do, and a second row adds only a third to it."""
        if job.frames.ended:
            return False
        blocks = job.chunk if job.ticket.slack() > _AMPLE_SLACK else 1
        longest_wait = blocks * self._block_codes + self._lacking(job)  # in codes
        lacking = [self._lacking(other) for other in others if other.chunk == job.chunk]
        has_room = 1 + sum(codes <= 0 for codes in lacking) < self._most_rows(job.chunk)
        return has_room and any(0 < codes < longest_wait for codes in lacking)

    def step(self, jobs: list[Token2WavJob]) -> Sequence[Samples]:
        return self._run(jobs, jobs[0].chunk)

    def record(self, job: Token2WavJob, wave: Samples) -> None:
        """`wave` runs on into the look ahead, unless the speech ends first."""
        samples, tail = np.split(wave, [job.chunk * self._block_samples])
        seam = len(job.tail)
        samples[:seam] = job.tail + (samples[:seam] - job.tail) * _FADE[:seam]
        job.done, job.tail = job.done + job.chunk, tail[: len(_FADE)]
        job.emit(samples, last=not len(tail))

    def close(self, job: Token2WavJob) -> None:
        job.context = None

    def _lacking(self, job: Token2WavJob) -> int:
        """The codes still to come before its next chunk can be made; negative once it has some to spare."""
        return (
            0 if job.frames.ended else (job.done + job.chunk + 1) * self._block_codes - len(job.frames.items)
        )

    def _most_rows(self, chunk: int) -> int:
        return min(self.max_batch, _STEP_BLOCKS // chunk)

    @torch.inference_mode()
    def _run(self, jobs: list[Token2WavJob], chunk: int) -> list[Samples]:
        rows = [self._row(job, chunk + 1) for job in jobs]
        size = self._graph.size_for(len(jobs), _BATCH_SIZES)
        padded = rows + rows[:1] * (size - len(rows))
        noise, codes, voices, spans, keys, mels = map(torch.stack, zip(*padded, strict=True))
        waves, keys, mels = self._graph(noise, codes, voices, spans, keys, mels)
        for row, job in enumerate(jobs):
            job.context = keys[row].clone(), mels[row].clone()
        lengths = (spans[:, 1] * self._bigvgan.samples_per_frame).tolist()
        waves = to_host(waves[: len(jobs)])
        return [wave[:length].numpy().copy() for wave, length in zip(waves, lengths, strict=False)]

    def _row(self, job: Token2WavJob, blocks: int) -> tuple[Tensor, ...]:
        flow, size = self._flow, blocks * self._block_codes
        start = job.done * self._block_codes
        codes = [code for (code,) in job.frames.items[start : start + size]]
        noise = torch.cat([block_noise(job.seed, job.done + n, flow.block, flow.bins) for n in range(blocks)])
        span = torch.tensor([start, len(codes)]) * flow.repeats
        padded = torch.tensor(codes + [0] * (size - len(codes)))
        return noise, padded, job.voice, span, *(job.context or self._empty_context)

    def _decode(
        self, noise: Tensor, codes: Tensor, voices: Tensor, spans: Tensor, keys: Tensor, before: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        block = self._flow.block
        mels = self._flow(noise, codes, voices, spans, keys)
        bounds = torch.stack([(block - spans[:, 0]).clamp(min=0), block + spans[:, 1].clamp(min=1)], 1)
        waves = self._bigvgan(torch.cat([before, mels], 1), bounds)
        return waves[:, self._block_samples :], keys, mels[:, -2 * block : -block]
