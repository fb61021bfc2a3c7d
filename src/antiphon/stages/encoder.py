"""Encodes an utterance in blocks while it is spoken, so that only the open block is left at its end."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from antiphon.engine.prompt import INPUT_RATE, ListenOptions, Samples, join_finite
from antiphon.engine.recipe import Listener
from antiphon.engine.scheduler import Scheduler
from antiphon.engine.stage import Job, Stage
from antiphon.engine.streams import Stream
from antiphon.engine.tickets import Cancelled, Priority, Ticket
from antiphon.engine.transcript import Passage
from antiphon.kernels.graphs import Graphed, to_host
from antiphon.kernels.placement import Placement
from antiphon.layers import mel
from antiphon.stages.decoder.block import EmbeddingBlock
from antiphon.stages.roles import Recogniser
from antiphon.stages.thinker.multimodal import EncodedSpeech, EncodingListener

_MARGIN = 2 * mel.HOP  # samples on either side of a block that its mels depend on
_MELS_PER_STEP = 2  # blocks


class BlockEncoder(ABC):
    """An audio encoder whose blocks, each a number of pieces, do not see one another."""

    bins: int
    piece_frames: int

    def frames(self, samples: int) -> int:
        """How many mel frames a clip of that length has."""
        return samples // mel.HOP

    def log_power(self, samples: Tensor) -> Tensor:
        return mel.log_power(samples, self.bins)

    @abstractmethod
    def vectors(self, frames: int) -> int:
        """How many vectors so many mel frames make."""

    @abstractmethod
    def __call__(self, mels: Tensor, frames: Tensor, clip_frames: Tensor) -> Tensor:
        """`mels` is [bins, `frames`], padded with zeros to a whole block. The result is padded likewise."""


@dataclass
class Block:
    """One block of an utterance, as last computed. It is redone if the utterance has grown into it."""

    reach: int  # how far the clip went, within the block's margin, when `power` was computed
    power: Tensor
    peak: float
    mels: Tensor | None = None  # what `vectors` were made from
    vectors: EmbeddingBlock | None = None


class EncoderJob(Job):
    """Brings `known` up to date with the samples, and writes their first `count` blocks of vectors."""

    def __init__(self, ticket: Ticket, samples: Samples, known: dict[int, Block], count: int) -> None:
        self.blocks: Stream[EmbeddingBlock] = Stream()
        super().__init__(ticket, outputs=[self.blocks])
        self.samples = samples
        self.known = known
        self.count = count
        self.made: list[EmbeddingBlock] = []


class IncrementalEncoder(Stage[EncoderJob, None]):
    """The stage behind an `EncodingRecogniser`. Each `step` must add some blocks' vectors to `job.made`."""

    name = "encoder"
    block_samples: int

    @abstractmethod
    def count(self, samples: int) -> int:
        """The blocks in a clip of that length."""

    def ready(self, job: EncoderJob) -> bool:
        return True

    def record(self, job: EncoderJob, result: None) -> None:
        if len(job.made) == job.count:
            job.blocks.extend(job.made)
            job.finish()


class EncoderStage(IncrementalEncoder):
    """Runs a `BlockEncoder`, one block in a step."""

    def __init__(self, encoder: BlockEncoder, placement: Placement, block_pieces: int) -> None:
        self.lane = placement.lane
        self._encoder = encoder
        self._block_frames = block_pieces * encoder.piece_frames
        self.block_samples = self._block_frames * mel.HOP
        # A block is small, so one graph for a full one serves every length.
        self._graph = Graphed(encoder, placement.device)

    def count(self, samples: int) -> int:
        return -(-self._encoder.frames(samples) // self._block_frames)

    @torch.inference_mode()
    def step(self, jobs: list[EncoderJob]) -> Sequence[None]:
        (job,) = jobs
        if job.count and self._measure(job):
            self._encode_next(job)
        return [None]

    def _measure(self, job: EncoderJob) -> bool:
        """Compute the power of some blocks that have grown. Returns whether all are up to date."""
        length, size = len(job.samples), self.block_samples
        reaches = [min(length, (number + 1) * size + _MARGIN) for number in range(self.count(length))]
        stale = [n for n, reach in enumerate(reaches) if n not in job.known or job.known[n].reach != reach]
        for number in stale[:_MELS_PER_STEP]:
            before = _MARGIN if number else 0
            samples = torch.from_numpy(job.samples[number * size - before : reaches[number]])
            power = self._encoder.log_power(samples)[:, before // mel.HOP :][:, : self._block_frames]
            job.known[number] = Block(reaches[number], power, float(power.max()))
        return len(stale) <= _MELS_PER_STEP

    def _encode_next(self, job: EncoderJob) -> None:
        """Mels are floored by the whole clip's peak, so a louder sound can outdate an earlier block."""
        blocks = [job.known[number] for number in range(self.count(len(job.samples)))]
        peak = torch.tensor(max(block.peak for block in blocks))
        for block in blocks[len(job.made) : job.count]:
            mels = mel.normalise(block.power, peak)
            if block.vectors and block.mels is not None and torch.equal(mels, block.mels):
                job.made.append(block.vectors)
                continue
            block.mels, block.vectors = mels, self._encode(mels, self._encoder.frames(len(job.samples)))
            job.made.append(block.vectors)
            return

    def _encode(self, mels: Tensor, clip_frames: int) -> EmbeddingBlock:
        count = self._encoder.vectors(mels.shape[1])
        padded = functional.pad(mels, (0, self._block_frames - mels.shape[1]))
        rows = self._graph(padded, torch.tensor(mels.shape[1]), torch.tensor(clip_frames))[:count]
        return EmbeddingBlock(to_host(rows))  # a conversation keeps them for as long as it lasts


class _Listener(EncodingListener):
    def __init__(self, stage: IncrementalEncoder, scheduler: Scheduler, asr: Listener | None) -> None:
        self.hypotheses = asr.hypotheses if asr else Stream()
        self.encoded = Stream()
        self._stage, self._scheduler, self._asr = stage, scheduler, asr
        self._samples: Samples = np.zeros(0, np.float32)
        self._arrived: list[Samples] = []
        self._length = 0
        self._known: dict[int, Block] = {}
        self._due = stage.block_samples + _MARGIN  # the length at which to look at the clip again
        self._ahead: EncoderJob | None = None

    def append(self, samples: Samples) -> None:
        if self._asr:
            self._asr.append(samples)
        self._arrived.append(samples.copy())
        self._length += len(samples)
        if self._length >= self._due and not self.encoded.ended and (not self._ahead or self._ahead.finished):
            closed = (self._length - _MARGIN) // self._stage.block_samples
            # Between blocks too, so that a new peak is dealt with before the utterance ends.
            self._due = min(self._length + INPUT_RATE, (closed + 1) * self._stage.block_samples + _MARGIN)
            self._ahead = job = self._encode(Ticket(Priority.PREPARING), closed)
            job.blocks.when_ended(lambda: self._publish(tuple(job.blocks.items)))

    def take(self, ticket: Ticket) -> EncodedSpeech:
        self._stop_working_ahead()
        job = self._encode(ticket, self._stage.count(self._length))
        return EncodedSpeech(job.samples, self._transcribe(ticket), job.blocks)

    def read(self, samples: Samples, ticket: Ticket, *, timed: bool) -> Stream[Passage]:
        assert self._asr, "a recording is read for its transcript"
        return self._asr.read(samples, ticket, timed=timed)

    def close(self) -> None:
        self._stop_working_ahead()
        if self._asr:
            self._asr.close()
        self.hypotheses.end()
        self.encoded.end()

    def _encode(self, ticket: Ticket, count: int) -> EncoderJob:
        self._samples = join_finite(self._samples, self._arrived)
        self._arrived.clear()
        return self._scheduler.submit(self._stage, EncoderJob(ticket, self._samples, self._known, count))

    def _transcribe(self, ticket: Ticket) -> Stream[str]:
        if self._asr is None:
            return Stream.failed(Cancelled())  # a plain end would mean that nothing was said
        later = Ticket(Priority.SPECULATIVE)  # the reply does not need the words, so it goes first
        ticket.watch(lambda: later.cancel() if ticket.cancelled else None)
        return self._asr.take(later).transcript

    def _publish(self, blocks: tuple[EmbeddingBlock, ...]) -> None:
        if blocks and [blocks] != self.encoded.items[-1:] and not self.encoded.ended:
            self.encoded.append(blocks)

    def _stop_working_ahead(self) -> None:
        if self._ahead:
            self._ahead.ticket.cancel()


class EncodingRecogniser(Recogniser):
    """An omni model's input: its audio encoder, with `asr` beside it for callers who want a transcript."""

    def __init__(self, stage: IncrementalEncoder, asr: Recogniser, scheduler: Scheduler) -> None:
        self._stage, self._asr, self._scheduler = stage, asr, scheduler

    def listen(self, options: ListenOptions) -> Listener:
        asr = self._asr.listen(options) if options.transcript else None
        return _Listener(self._stage, self._scheduler, asr)

    def held(self) -> dict[str, int]:
        return self._asr.held()

    async def close(self) -> None:
        await self._asr.close()

    async def warm_up(self) -> None:
        await self._asr.warm_up()
        listener = _Listener(self._stage, self._scheduler, None)
        listener.append(np.zeros(INPUT_RATE, np.float32))
        await listener.take(Ticket(Priority.LIVE)).blocks.collect()
        listener.close()
