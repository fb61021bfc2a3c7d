"""Parakeet as a stage. A step is the encoder (on a CPU, a layer) or a few tokens, for several callers."""

from collections.abc import Sequence

import torch
from torch.nn.utils.rnn import pad_sequence

from antiphon.checkpoints.weights import Weights
from antiphon.engine.prompt import ListenOptions
from antiphon.engine.transcript import Passage
from antiphon.layers.transformer import inference
from antiphon.models.parakeet.attempts import Attempts, Task
from antiphon.models.parakeet.boosting import Boosting
from antiphon.models.parakeet.encoder import MOST_FRAMES, SAMPLES_PER_FRAME, Encoder
from antiphon.models.parakeet.graphed_encoder import GraphedEncoder, most_clips
from antiphon.models.parakeet.search import Search
from antiphon.models.parakeet.shape import Shape
from antiphon.models.parakeet.spelling import spell_out
from antiphon.models.parakeet.transducer import Transducer
from antiphon.models.parakeet.vocabulary import Vocabulary
from antiphon.stages.recognition.context import call_language, terms
from antiphon.stages.recognition.stage import RecognitionStage
from antiphon.stages.recognition.transcription import Segment, Transcription
from antiphon.stages.recognition.voice_check import VoiceCheck
from antiphon.text.language import likely_language

_CPU_BATCH_FRAMES = 128  # with their padding. Past this, a larger batch is only a longer step
_JOINS_PER_STEP = 8
_BOOSTING_WIDTH = 4


class Recognition(RecognitionStage[Task, Attempts]):
    """Reads segments with Parakeet: encodes each, searches its tokens, and reads a doubtful one again."""

    max_batch = 32
    longest = MOST_FRAMES * SAMPLES_PER_FRAME

    def __init__(
        self, weights: Weights, shape: Shape, vocabulary: Vocabulary, voice_check: VoiceCheck | None
    ) -> None:
        super().__init__(weights.placement.lane)
        self.encoder = Encoder(weights / "encoder", shape)
        self.transducer = Transducer(weights, shape)
        self.vocabulary = vocabulary
        self.voice_check = voice_check
        self._shape, placement = shape, weights.placement
        self.graphed = (
            GraphedEncoder(self.encoder, self.transducer.project, placement.device)
            if placement.cuda
            else None
        )

    def task(self, options: ListenOptions) -> Task:
        language = self.vocabulary.language(options.language) if options.language else None
        likely = None if language else self._known(call_language(options))
        return Task(language, likely, Boosting(terms(options)))

    def begin(self, task: Task, segment: Segment) -> Attempts:
        return Attempts(task, segment)

    @inference()
    def compile_kernels(self) -> None:
        if self.graphed:
            self.graphed.capture()
            self.transducer.capture()

    def gather(self, jobs: list[Transcription]) -> list[Transcription]:
        leader, batch, longest = self.jobs[jobs[0]].current, [jobs[0]], 0
        for job in jobs[1:]:
            work = self.jobs[job].current
            padded = max(longest, len(leader.samples), len(work.samples))
            if work.depth == leader.depth and (self._encoded(leader) or self._fits(len(batch) + 1, padded)):
                batch.append(job)
                longest = padded
        return batch[: self.max_batch]

    def step(self, jobs: list[Transcription]) -> Sequence[None]:
        passes = [self.jobs[job].current for job in jobs]
        with inference():
            if self._encoded(passes[0]):
                for _ in range(_JOINS_PER_STEP):
                    self._decode([work for work in passes if not work.done])
            elif self.graphed:
                clips = self.graphed([torch.from_numpy(work.samples) for work in passes])
                for work, rows in zip(passes, clips, strict=True):
                    work.depth, work.rows = len(self.encoder.layers), rows
            else:
                self._encode_layer(passes)
        return [None] * len(jobs)

    def record(self, job: Transcription, result: None) -> None:
        work = self.jobs[job].current
        if not work.done:
            return
        seconds = work.segment.seconds
        words = self.vocabulary.words(work.best.emissions if work.best else (), seconds)
        words = spell_out(words, work.segment.samples)
        text = "".join(word.text for word in words)
        start, end = (words[0].start, words[-1].end) if words else (0, seconds)
        language = work.task.language or (self._known(likely_language(text)) if job.timed else None)
        job.record(Passage(text, start, end, language, tuple(words)))
        self.advance(job, work.task)

    def _known(self, language: str | None) -> str | None:
        return language if language in self.vocabulary.languages else None

    def _encoded(self, work: Attempts) -> bool:
        return work.depth == len(self.encoder.layers)

    def _fits(self, count: int, samples: int) -> bool:
        if self.graphed:
            return count <= most_clips(samples)
        return count * samples <= _CPU_BATCH_FRAMES * SAMPLES_PER_FRAME

    def _encode_layer(self, passes: list[Attempts]) -> None:
        depth = passes[0].depth
        clips = [
            self.encoder.embed(torch.from_numpy(work.samples)) if work.rows is None else work.rows
            for work in passes
        ]
        rows, lengths = pad_sequence(clips, batch_first=True), [len(clip) for clip in clips]
        padding = None
        if min(lengths) < max(lengths):
            padding = torch.arange(max(lengths)) >= torch.tensor(lengths)[:, None]
        rows = self.encoder.layers[depth](rows, padding)
        if depth + 1 == len(self.encoder.layers):
            rows = self.transducer.project(rows)
        for work, own, length in zip(passes, rows, lengths, strict=True):
            work.depth, work.rows = depth + 1, own[:length]

    def _decode(self, passes: list[Attempts]) -> None:
        """Run the joint network once for each hypothesis that is due."""
        due, frames, masks, searches = [], [], [], []
        for work in filter(self._encoded, passes):
            assert work.rows is not None
            work.search = work.search or self._search(work.task.boosting, len(work.rows))
            due += (own := work.search.due)
            frames += [work.rows[one.frame] for one in own]
            masks += [self.vocabulary.mask(work.language)] * len(own)
            searches.append((work, work.search, len(own)))
        if not due:
            return
        if stale := [one for one in due if one.stale]:
            tokens = [one.emissions[-1].token for one in stale]
            states = self.transducer.predict(torch.stack([one.state for one in stale]), tokens)
            for one, state in zip(stale, states, strict=True):
                one.state, one.stale = state, False
        choices = iter(self.transducer.join(*map(torch.stack, ([one.state for one in due], frames, masks))))
        for work, search, count in searches:
            search.absorb([next(choices) for _ in range(count)])
            if not search.due:
                work.conclude(self.vocabulary, self.voice_check)

    def _search(self, boosting: Boosting, frames: int) -> Search:
        width = _BOOSTING_WIDTH if boosting else 1  # without terms, a beam finds no more words
        return Search(self._shape, self.vocabulary.pieces, boosting, width, self.transducer.start, frames)
