"""The decoder stage that turns text tokens into frames of codec codes."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import accumulate, takewhile
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from antiphon.engine.streams import Stream
from antiphon.engine.tickets import Priority, Ticket
from antiphon.kernels.graphs import bucket
from antiphon.kernels.kv_cache import Grid, Layout, PoolFull
from antiphon.layers.decoder import Decoder
from antiphon.layers.predictor import Frame, FrameModel, FurtherFrames, SamplingState
from antiphon.stages.decoder.batch import Batch, DecoderJob
from antiphon.stages.decoder.block import EmbeddingBlock
from antiphon.stages.decoder.sequence import CachedSequence
from antiphon.stages.decoder.stage import DecoderStage
from antiphon.stages.speech.runaway import most_frames, report_runaway

# A long text is spoken in passages, each from a fresh prompt, so that the context never fills.
PASSAGE_FRAMES = 4096
PROMPT_ROWS = 64  # the fewest that a step has for prompts, beside a row for each job
_CROWD = 16  # jobs. With fewer, the host's work between steps is small beside the device's


class TokenRow(NamedTuple):
    """One input row: the sum of a text token's embedding and those of a frame's leading codes."""

    text: int
    codes: tuple[int, ...] = ()


Segment = TokenRow | EmbeddingBlock | Grid  # a grid adds no row, but places others


@dataclass(frozen=True)
class TextMarkers:
    """The text tokens that a talker reads once it has run out of text, and where text may be split."""

    end: int  # follows the last token
    pad: int  # fills the frames after that
    ends_sentence: Callable[[int], bool]


class TalkerJob(DecoderJob):
    """Prefills `prompt` for a later `SpeechJob` on the same sequence, and makes no sound."""

    def __init__(self, sequence: CachedSequence, ticket: Ticket, prompt: Sequence[Segment] = ()) -> None:
        super().__init__(ticket, sequence)
        self.prompt = prompt
        self.prompt_rows = 0
        self.started = False  # the rows begin with the prompt of the current passage

    @property
    def samples(self) -> bool:
        return False


class SpeechJob(TalkerJob):
    """Speaks `tokens` into `frames`, reading one token for each frame.

    `opening` makes a passage's prompt from its first `lead` tokens, among which the end marker counts.
    The second frame waits for the end of `voiced`, since talker steps beside the vocoder's first chunk
    double that chunk's time. In a crowd the talker steps anyway, so it does not wait.
    """

    def __init__(
        self,
        sequence: CachedSequence,
        ticket: Ticket,
        tokens: Stream[int],
        opening: Callable[[list[int]], Sequence[Segment]],
        sampling: SamplingState,
        frames: Stream[Frame],
        *,
        lead: int = 1,
        max_frames: int | None = None,
        voiced: Stream[None] | None = None,
    ) -> None:
        super().__init__(sequence, ticket)
        self.tokens = tokens
        self.opening = opening
        self.sampling = sampling
        self.frames = frames
        self.lead = lead
        self.max_frames = max_frames
        self.voiced = voiced or Stream[None].of()
        self.inputs, self.outputs = [tokens, voiced] if voiced else [tokens], [self.frames]
        self.tokens_read = 0
        self.first_token = self.first_frame = 0  # of the current passage
        self.passage_read = False  # its end marker has been read

    @property
    def samples(self) -> bool:
        return True

    @property
    def tokens_waiting(self) -> int:
        return len(self.tokens.items) - self.tokens_read


class Talker(DecoderStage[TalkerJob, list[Frame]]):
    """A decoder whose row is a text token with the previous frame, and whose `predictor` makes the next.

    A synthesiser submits its jobs on sequences from `new_sequence`, and must `release` each. Between jobs
    a sequence keeps its prompt, unless the pool fills. `text` holds the embedding of every text token.
    With `forced_frames`, the end code is never sampled and all speech has that length.

    A step makes `crowd_frames` for each job of a large offline batch, with no wait for the host between
    them. It has at least `prompt_rows` for prompts.
    """

    name = "talker"
    frames_per_second = 12.5
    passage_tokens = 512  # a passage ends with the sentence that takes it past this
    max_passage_tokens = 768

    def __init__(
        self,
        decoder: Decoder,
        predictor: FrameModel,
        text: Tensor,
        markers: TextMarkers,
        forced_frames: int | None = None,
        *,
        crowd_frames: int = 1,
        prompt_rows: int = PROMPT_ROWS,
    ) -> None:
        super().__init__(decoder.pool, decoder.placement)
        self.decoder = decoder
        self.predictor = predictor
        self.max_batch = predictor.batch_sizes[-1]
        self._markers = markers
        self._forced_frames = forced_frames
        self._table = torch.cat([text, *predictor.embeddings])
        self._code_offsets = list(accumulate(len(table) for table in (text, *predictor.embeddings)))
        self._device_offsets = torch.tensor(self._code_offsets[:-1], device=self.device)
        self._crowd_frames, self._prompt_rows = crowd_frames, prompt_rows
        self._further_graph = predictor.further_graph(self._advance)
        self._crowded = False  # the latest step was
        self._backlog = False  # the current step has no room for some of its jobs' prompts
        if forced_frames:
            predictor.never_end()

    @property
    def max_passage_frames(self) -> int:
        return PASSAGE_FRAMES

    @torch.inference_mode()
    def warm_up(self) -> None:
        self.decoder.capture()
        blank: list[list[int]] = [[]] * (self._crowd_frames - 1)
        self.predictor.capture(lambda rows: self._further([], blank, rows) if rows >= _CROWD else None)

    def ready(self, job: TalkerJob) -> bool:
        if not isinstance(job, SpeechJob):
            return True
        if job.frames.items and not (job.voiced.ended or self._crowded):
            return False
        if job.passage_read or job.tokens.ended:
            return True
        if job.started:
            return job.tokens_waiting > 0 or job.unread > 0
        return job.tokens_waiting >= min(job.lead, self.max_passage_tokens + 1)

    def prepare(self, job: TalkerJob) -> None:
        if not isinstance(job, SpeechJob):
            if not job.started:
                self._start(job)
        elif job.started:
            if not job.unread:
                job.rows.append(TokenRow(self._next_text(job), job.frames.items[-1]))
        elif job.tokens_waiting:
            job.first_token, job.first_frame = job.tokens_read, len(job.frames.items)
            job.prompt = job.opening(self._opening_text(job))
            self._start(job)

    def budget(self, jobs: list[TalkerJob]) -> int:
        rows = max(self.step_rows, bucket(len(jobs) + self._prompt_rows, self.decoder.step_sizes))
        self._crowded = len(jobs) >= _CROWD
        self._backlog = sum(job.unread for job in jobs) > rows
        return rows

    def forward(self, batch: Batch[TalkerJob]) -> Tensor:
        return batch.run(self.decoder, self._embed(batch.rows)).final

    def sample(self, states: Tensor, jobs: list[TalkerJob]) -> list[list[Frame]]:
        speaking = [job for job in jobs if isinstance(job, SpeechJob)]
        texts = [[self._next_text(job) for job in speaking] for _ in range(self._further_frames(speaking))]
        further = self._further(speaking, texts, self.predictor.rows_for(len(speaking)))
        runs = self.predictor(states, [job.sampling for job in speaking], further)
        for job, run, text in zip(speaking, runs, zip(*texts, strict=True), strict=False):
            rows = list(map(TokenRow, text, run))
            job.rows += rows
            job.sequence.rows += rows
        return runs

    def record(self, job: TalkerJob, frames: list[Frame] | None) -> None:
        if not isinstance(job, SpeechJob):
            if not job.unread:
                job.finish()
        elif frames is None:
            if not job.started and job.tokens.ended and not job.tokens_waiting:
                job.finish()
        else:
            self._publish(job, frames)

    def close(self, job: TalkerJob) -> None:
        if job.rows:
            job.sequence.rewind(job.prompt_rows)
        if job.sequence.rows:
            self.prefix_cache.add(job.sequence)

    def _further_frames(self, jobs: list[SpeechJob]) -> int:
        """How many this step makes after its first. Their pages are taken here."""
        count = self._crowd_frames - 1
        if not count or len(jobs) < _CROWD or self._backlog:
            return 0
        for job in jobs:
            has_text = job.passage_read or job.tokens.ended or job.tokens_waiting >= count
            fits = len(job.rows) + count <= self.pool.context
            if not (has_text and fits and job.ticket.priority is Priority.OFFLINE):
                return 0
        try:
            for job in jobs:
                job.sequence.cache.reserve(count)
        except PoolFull:
            return 0
        return count

    def _further(self, jobs: list[SpeechJob], texts: list[list[int]], rows: int) -> FurtherFrames | None:
        """`texts` has each job's token for each further frame. This grows the caches."""
        if not (count := len(texts)):
            return None
        text = np.zeros((rows, count), np.int64)
        text[: len(jobs)] = np.array(texts).T
        layout = Layout.append(self.pool, [(job.sequence.cache, count) for job in jobs], rows * count)
        return FurtherFrames(self._further_graph, torch.from_numpy(text), layout.index.view(rows, count, -1))

    def _advance(self, text: Tensor, frames: Tensor, index: Tensor) -> Tensor:
        entries = torch.cat([text[:, None], frames + self._device_offsets], 1)
        vectors = functional.embedding_bag(entries, self._table, mode="sum")
        return self.decoder.forward(vectors, index, decoding=True).final

    def _publish(self, job: SpeechJob, frames: list[Frame]) -> None:
        """A step's frames, up to whatever ends the passage."""
        made, end = len(job.frames.items), self.predictor.end_code
        last = min(job.max_frames or math.inf, self._forced_frames or math.inf)
        cut = job.first_frame + self._most_frames(job)
        room = int(min(last, cut)) - made
        kept = list(takewhile(lambda frame: frame[0] != end, frames[:room]))
        if kept:
            job.frames.extend(kept)
        if made + len(kept) == last:
            job.finish()
        elif len(kept) == room:
            report_runaway(job.ticket, cut - job.first_frame, job.tokens_read - job.first_token)
            self._end_passage(job)
        elif len(kept) < len(frames):
            self._end_passage(job)

    def _most_frames(self, job: SpeechJob) -> int:
        """Of the current passage."""
        by_text = most_frames(job.tokens_read - job.first_token, self.frames_per_second)
        return min(self._forced_frames or by_text, self.max_passage_frames)

    def _start(self, job: TalkerJob) -> None:
        self.prefix_cache.discard(job.sequence)  # evicting it in mid-speech would leave a gap
        job.restart(job.prompt)
        job.prompt_rows, job.started = len(job.rows), True

    def _opening_text(self, job: SpeechJob) -> list[int]:
        text: list[int] = []
        while len(text) < job.lead and not job.passage_read:
            text.append(self._next_text(job))
        return text

    def _next_text(self, job: SpeechJob) -> int:
        if job.passage_read:
            return self._markers.pad
        length, tokens = job.tokens_read - job.first_token, job.tokens.items
        long = length >= self.passage_tokens and self._markers.ends_sentence(tokens[job.tokens_read - 1])
        if long or length == self.max_passage_tokens or not job.tokens_waiting:
            job.passage_read = True
            return self._markers.end
        job.tokens_read += 1
        return tokens[job.tokens_read - 1]

    def _end_passage(self, job: SpeechJob) -> None:
        if job.passage_read and (job.tokens_waiting or not job.tokens.ended):
            job.started = job.passage_read = False
            job.sampling.start_over()
        else:
            job.finish()

    def _embed(self, rows: list[TokenRow | int]) -> Tensor:
        """One upload and one lookup for the whole step. A block's rows are left as zeros."""
        entries: list[int] = []
        starts: list[int] = []
        for row in rows:
            starts.append(len(entries))
            if isinstance(row, TokenRow):
                entries += [row.text, *map(int.__add__, row.codes, self._code_offsets)]
        index = self.upload(starts + entries)
        return functional.embedding_bag(index[len(starts) :], self._table, index[: len(starts)], mode="sum")
