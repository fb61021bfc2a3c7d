"""The talker, which speaks a segment of text in the voice of one of the thinker's states.

Its text comes before its speech, but is revealed while it speaks: text attends only to text, and a frame to
the frames before it and the text revealed so far. So a job reads its text into one cache, and copies each
new part into a second, among the frames. Keys carry their rotary position, so their order is of no account.
"""

import random
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from antiphon.checkpoints.tokenizer import Tokenizer
from antiphon.checkpoints.weights import Weights
from antiphon.engine.prompt import Sampling
from antiphon.engine.reply import OUTPUT_RATE
from antiphon.engine.streams import Stream
from antiphon.engine.tickets import Ticket
from antiphon.kernels.graphs import Graphed, pad_rows
from antiphon.kernels.kv_cache import PAGE, Cache, Layout
from antiphon.layers.convolution import normed_weight
from antiphon.layers.decoder import STEP_SIZES, Decoder
from antiphon.layers.transformer import feed_forward
from antiphon.models.minicpm_o_2_6.config import (
    CODEBOOKS,
    END_CODE,
    FRAME_SAMPLES,
    FRAME_STEP,
    TEXT_ROOM,
    TEXT_STEP,
)
from antiphon.models.minicpm_o_2_6.sampling import (
    BATCH_SIZES,
    PENALTY_WINDOW,
    Frame,
    FrameRequest,
    FrameSampler,
)
from antiphon.models.minicpm_o_2_6.text import CONTROLS
from antiphon.stages.decoder.batch import Batch, DecoderJob
from antiphon.stages.decoder.sequence import Row
from antiphon.stages.decoder.stage import DecoderStage
from antiphon.stages.speech.runaway import most_frames, report_runaway

FRAMES_PER_SECOND = OUTPUT_RATE / FRAME_SAMPLES
CHUNK = 25  # frames that the makers generate and vocode at a time

_OPENING_ROWS = 2
_SPEECH_POSITION = _OPENING_ROWS + TEXT_ROOM
_MOST_FRAMES = 2048  # of a segment
_FIRST_ENDING = 10  # in each chunk, the makers bar the end code before this frame

CONTEXT = _SPEECH_POSITION + _MOST_FRAMES + TEXT_ROOM  # it holds both of a job's caches


class TalkerJob(DecoderJob):
    """Speaks the segments of `talker_tokens` one after another. `speaker` is a state of the thinker.

    Its `sequence` is `text` or `speech`, whichever the next step continues.
    """

    def __init__(
        self,
        tokens: Stream[int],
        speaker: Stream[Tensor],
        talker: "Talker",
        sampling: Sampling,
        max_frames: int | None,
        ticket: Ticket,
    ) -> None:
        self.frames: Stream[Frame] = Stream()
        self.text, self.speech = talker.new_sequence(), talker.new_sequence()
        super().__init__(ticket, self.text, [tokens, speaker], [self.frames])
        self.tokens, self.speaker, self.sampling, self.max_frames = tokens, speaker, sampling, max_frames
        self.random = random.Random(sampling.seed)
        self.first_token = self.first_frame = 0  # of the segment
        self.revealed = 0  # how many rows of `text` are in `speech` too

    @property
    def samples(self) -> bool:
        return self.sequence is self.speech

    @property
    def spoken(self) -> int:
        """The segment's frames so far."""
        return len(self.frames.items) - self.first_frame

    @property
    def exhausted(self) -> bool:
        return self.tokens.ended and self.first_token == len(self.tokens.items)


class Talker(DecoderStage[TalkerJob, Frame]):
    """A row is a text token or a frame. With `forced_frames`, a segment has that many and no end code."""

    name = "talker"
    max_batch = BATCH_SIZES[-1]

    def __init__(
        self,
        decoder: Decoder,
        weights: Weights,
        config: dict[str, Any],
        tokenizer: Tokenizer,
        forced_frames: int | None = None,
    ) -> None:
        super().__init__(decoder.pool, decoder.placement)
        self._forced_frames = forced_frames
        self._text_start, self._speaker, self._text_end, self._speech_start = (
            tokenizer.controls[name] for name in CONTROLS
        )
        width, codes, books = decoder.config.width, END_CODE + 1, range(CODEBOOKS)
        # One table: the codebooks, a row of zeros, and the text. A row's embedding is the sum of four.
        tables = [weights.tensor(f"emb_code.{book}.weight", codes, width) for book in books]
        text = weights.tensor("emb_text.weight", config["num_text_tokens"], width)
        self._embeddings = torch.cat([*tables, text.new_zeros(1, width), text])
        outputs = {"linear1": width, "linear2": width}
        self._project = feed_forward(weights / "projector", config["llm_dim"], outputs, torch.relu)
        heads = [normed_weight(weights.float32() / "head_code" / book, codes, width) for book in books]
        self._sampler = FrameSampler(torch.stack(heads))
        self._decoder = Graphed(decoder.forward, self.device, capture=decoder.backend.capturable)

    @torch.inference_mode()
    def warm_up(self) -> None:
        for rows in reversed(STEP_SIZES) if self._decoder.captures else ():
            self._decoder(pad_rows(self._embeddings[:0], rows), Layout.append(self.pool, (), rows).index)
        self._sampler.capture(self._embeddings.dtype)

    def ready(self, job: TalkerJob) -> bool:
        return job.exhausted or bool(job.speaker.items and self._visible(job))

    def prepare(self, job: TalkerJob) -> None:
        if job.exhausted:
            return
        text = [self._text_start, self._speaker, *self._visible(job)]
        if len(job.text.rows) < len(text):
            job.sequence, job.rows = job.text, text
            return
        if job.revealed < len(text):
            self._reveal(job)
        latest = job.frames.items[-1] if job.spoken else self._speech_start
        job.sequence, job.rows = job.speech, [*job.speech.rows, latest]

    def rank(self, job: TalkerJob) -> int:
        return not job.samples

    def forward(self, batch: Batch[TalkerJob]) -> Tensor:
        count = len(batch.rows)
        size = self._decoder.size_for(count, STEP_SIZES)
        entries = self.upload([entry for row in batch.rows for entry in _entries(row)])
        vectors = self._embeddings[entries].unflatten(0, (count, CODEBOOKS)).sum(1)
        layout = Layout.append(self.pool, batch.spans, size)
        for job, rows in batch.slices.items():
            if job.samples:
                self._place_speech(job, layout, rows.start)
            elif self._speaker in batch.rows[rows]:
                state = job.speaker.items[0].to(self.device, vectors.dtype)[None]
                row = batch.rows.index(self._speaker, rows.start)
                vectors[row] = functional.normalize(self._project(state))[0]
        return self._decoder(pad_rows(vectors, size), layout.index).final[:count]

    def sample(self, states: Tensor, jobs: list[TalkerJob]) -> list[Frame]:
        return self._sampler(states, [self._request(job) for job in jobs])

    def record(self, job: TalkerJob, frame: Frame | None) -> None:
        if frame and END_CODE in frame:
            self._end_segment(job)
        elif frame:
            if not job.spoken:
                job.speech.rewind(job.revealed)  # nothing attends to the row that starts the speech
            job.frames.append(frame)
            tokens = job.revealed - _OPENING_ROWS
            most = self._forced_frames or min(most_frames(tokens, FRAMES_PER_SECOND), _MOST_FRAMES)
            if job.spoken >= most and self._has_seen_all(job):
                if not self._forced_frames:
                    report_runaway(job.ticket, job.spoken, tokens)
                self._end_segment(job)
        if job.exhausted or len(job.frames.items) == job.max_frames:
            job.finish()

    def close(self, job: TalkerJob) -> None:
        self.release(job.text)
        self.release(job.speech)

    def _visible(self, job: TalkerJob) -> list[int]:
        """The tokens that the next frame sees, or none until they have all come."""
        count = -(-(_OPENING_ROWS + job.spoken) // FRAME_STEP) * TEXT_STEP
        tokens = job.tokens.items[job.first_token : job.first_token + count]
        if self._text_end in tokens:
            return tokens[: tokens.index(self._text_end) + 1]
        return tokens if len(tokens) == count else []

    def _reveal(self, job: TalkerJob) -> None:
        rows, cache = job.text.rows[job.revealed :], job.speech.cache
        cache.reserve(len(rows))
        targets = _slots(cache, cache.length, len(rows))
        sources = _slots(job.text.cache, job.revealed, len(rows))
        self.pool.memory[:, :, self.upload(targets)] = self.pool.memory[:, :, self.upload(sources)]
        cache.length += len(rows)
        job.speech.rows += rows
        job.revealed += len(rows)

    def _place_speech(self, job: TalkerJob, layout: Layout, row: int) -> None:
        layout.rotary_rows[row] = _SPEECH_POSITION + job.spoken
        if not job.spoken:
            # The makers' mask hides this row even from itself. Attention takes rows with adjacent slots
            # for one sequence, so its slot must not adjoin a real one, nor that of the padding rows.
            layout.positions[row] -= 1
            layout.slots[row] = self.pool.scratch_page * PAGE + 1

    def _request(self, job: TalkerJob) -> FrameRequest:
        """A segment cannot end before all its text is visible, or the rest would go unsaid."""
        may_end = self._has_seen_all(job) and not self._forced_frames
        draws = [job.random.random() for _ in range(CODEBOOKS)]
        recent = job.frames.items[max(job.first_frame, len(job.frames.items) - PENALTY_WINDOW) :]
        return FrameRequest(job.sampling, draws, recent, job.spoken % CHUNK >= _FIRST_ENDING, may_end)

    def _has_seen_all(self, job: TalkerJob) -> bool:
        return bool(job.text.rows[-1] == self._text_end)

    def _end_segment(self, job: TalkerJob) -> None:
        job.first_token += job.revealed - _OPENING_ROWS
        job.first_frame, job.revealed, job.rows = len(job.frames.items), 0, []
        self.close(job)


def _entries(row: Row) -> list[int]:
    """The rows of the embedding table whose sum stands for a token or a frame."""
    codes = END_CODE + 1
    if isinstance(row, tuple):
        return [book * codes + code for book, code in enumerate(row)]
    zeros = CODEBOOKS * codes
    return [zeros + 1 + row, *[zeros] * (CODEBOOKS - 1)]


def _slots(cache: Cache, start: int, count: int) -> list[int]:
    return [cache.pages[place // PAGE] * PAGE + place % PAGE for place in range(start, start + count)]
