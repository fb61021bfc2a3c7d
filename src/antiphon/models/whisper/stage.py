"""Recognition as a stage: short steps through the encoder and the decoder, batched across callers."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn import functional

from antiphon.engine.prompt import ListenOptions
from antiphon.engine.transcript import Passage
from antiphon.layers import mel
from antiphon.layers.transformer import inference
from antiphon.models.whisper.attention import Cache
from antiphon.models.whisper.model import STEP_SIZES, Whisper
from antiphon.models.whisper.search import Search, Task
from antiphon.models.whisper.spelling import spell_out
from antiphon.models.whisper.timing import Heads, time_words
from antiphon.models.whisper.vocabulary import Vocabulary
from antiphon.stages.recognition.context import call_language, prompt_text
from antiphon.stages.recognition.coverage import sound_seconds
from antiphon.stages.recognition.stage import RecognitionStage
from antiphon.stages.recognition.transcription import Reading, Segment, Transcription
from antiphon.stages.recognition.voice_check import VoiceCheck

SAMPLES_PER_POSITION = 2 * mel.HOP
WINDOW_STEP = 32  # windows come in few sizes, since each size has its own kernels

_MARGIN = 50  # positions of real padding after the audio
_CPU_BATCH_ROWS = 512  # past this, a larger batch is only a longer step
_CPU_BATCH_TOKENS = 64
_GPU_LAYERS_PER_STEP = 3
_GPU_BATCH = 16
_GRAPHED_LAYERS_PER_STEP = 32  # of the encoder, and as many of the decoder: a few milliseconds of each
_LETTERS_PER_TOKEN = 5  # at most, in a prompt of names
_ANSWER_SECONDS = 0.7  # of sound. Longer speech is its own context, and the question only misleads
_WARM_POSITIONS = 512  # about 10 s. On a GPU, windows up to here are captured

# Repeated tokens that count as a loop. People repeat themselves too, so the full window gets more rope.
_SHORT_WINDOW_REPEATS = 8
_FULL_WINDOW_REPEATS = 48


@dataclass
class _Pass:
    """One try at a segment. It has `rows` while in the encoder, and a `cache` after."""

    segment: Segment
    window: int
    search: Search
    graphed: bool  # one step then encodes it whole, and decodes it beside any other such pass
    depth: int = 0  # encoder layers done
    rows: Tensor | None = None
    cache: Cache | None = None
    timed: Passage | None = None
    noise: bool = False  # by the voice check

    @property
    def phase(self) -> tuple[bool, int, bool, bool]:
        return self.graphed, self.depth, self.graphed or self.cache is None, self.search.done

    @property
    def samples(self) -> Tensor:
        """Padded to the window."""
        samples = torch.from_numpy(self.segment.samples)
        return functional.pad(samples, (0, self.window * SAMPLES_PER_POSITION - len(samples)))


class Recognition(RecognitionStage[Task, _Pass]):
    """Reads segments with Whisper: encodes each, searches its tokens, and times its words if asked."""

    max_batch = 8

    def __init__(
        self,
        model: Whisper,
        vocabulary: Vocabulary,
        heads: Heads,
        search: type[Search] = Search,
        voice_check: VoiceCheck | None = None,
    ) -> None:
        """`heads` are those whose attention follows the words."""
        super().__init__(model.placement.lane)
        self.longest = model.shape.max_source_positions * SAMPLES_PER_POSITION
        self.model = model
        self.vocabulary = vocabulary
        self._heads = heads
        self._search = search
        self.voice_check = voice_check
        if model.placement.cuda:
            self.max_batch = _GPU_BATCH

    def task(self, options: ListenOptions) -> Task:
        language = self.vocabulary.language(options.language) if options.language else None
        likely = None if language else call_language(options)
        room = self.model.shape.max_target_positions // 2 - 1
        plain, asked = (
            tuple(self.vocabulary.context(prompt_text(one, _LETTERS_PER_TOKEN * room), room))
            for one in (replace(options, question=""), options)
        )
        return Task(language, likely if likely in self.vocabulary.languages else None, plain, asked)

    def begin(self, task: Task, segment: Segment) -> _Pass:
        steps = -(-(len(segment.samples) // SAMPLES_PER_POSITION + _MARGIN) // WINDOW_STEP)
        window = min(steps * WINDOW_STEP, self.model.shape.max_source_positions)
        return self._pass(task, segment, segment.reading, window)

    def gather(self, jobs: list[Transcription]) -> list[Transcription]:
        leader, batch, load = self.jobs[jobs[0]].current, [], 0.0
        for job in jobs:
            work = self.jobs[job].current
            if work.phase != leader.phase:
                continue
            load += (share := self._load(work))
            if work is leader or load <= 1 or (self.model.placement.cuda and not share):
                batch.append(job)
        return batch[: 1 if leader.search.done else self.max_batch]

    def step(self, jobs: list[Transcription]) -> Sequence[None]:
        passes = [self.jobs[job].current for job in jobs]
        with inference():
            if passes[0].search.done:
                self._time(passes[0])
            elif passes[0].graphed:
                self._replay(passes)
            elif passes[0].cache:
                self._decode(passes)
            else:
                self._encode(passes)
        return [None] * len(jobs)

    def record(self, job: Transcription, result: None) -> None:
        progress, full = self.jobs[job], self.model.shape.max_source_positions
        work, reading = progress.current, progress.current.search.reading
        if work.noise:
            job.record(Passage("", 0, 0))
            self.advance(job, progress.task)
        elif work.search.derailed and work.window < full:
            progress.current = self._pass(progress.task, work.segment, reading, full)
        elif work.search.done and not (job.timed and reading.tokens and not work.timed):
            text = self.vocabulary.text(reading.tokens).rstrip()
            work.segment.reading = reading
            passage = work.timed or Passage(text, 0, work.segment.seconds, reading.language)
            job.record(spell_out(passage, work.segment.samples))
            self.advance(job, progress.task)

    def compile_kernels(self) -> None:
        """Show one layer of each kind the usual sizes of window, or capture the graphs."""
        model, shape = self.model, self.model.shape
        encoder, decoder = model.encoder, model.decoder
        windows = range(WINDOW_STEP, _WARM_POSITIONS + 1, WINDOW_STEP)
        with inference():
            for window in sorted({min(size, shape.max_source_positions) for size in windows}, reverse=True):
                if encoder.whole.captures:
                    rows = encoder.whole(torch.zeros(window * SAMPLES_PER_POSITION))
                else:
                    rows = encoder.layers[0](
                        encoder.embed(torch.zeros(shape.num_mel_bins, 2 * window)), [window]
                    )
                cache = decoder.open(rows)
            for count in reversed(STEP_SIZES) if decoder.fused else ():
                decoder([[0]] * count, [replace(cache) for _ in range(count)])
            for count in (4, 1, 8):
                decoder.head(decoder([[0] * count], [cache])[0])

    def _load(self, work: _Pass) -> float:
        """The share of a step that it takes."""
        if self.model.placement.cuda:
            encodes = work.graphed and not work.cache
            return encodes * self.model.shape.encoder_layers / _GRAPHED_LAYERS_PER_STEP
        return len(work.search.pending) / _CPU_BATCH_TOKENS if work.cache else work.window / _CPU_BATCH_ROWS

    def _pass(self, task: Task, segment: Segment, draft: Reading, window: int) -> _Pass:
        asked = task.answer_context != task.context and not segment.partial
        if asked and sound_seconds(segment.samples) < _ANSWER_SECONDS:
            task = replace(task, context=task.answer_context)
        shape = self.model.shape
        repeats = _FULL_WINDOW_REPEATS if window == shape.max_source_positions else _SHORT_WINDOW_REPEATS
        search = self._search(self.vocabulary, task, draft, segment, shape.max_target_positions, repeats)
        return _Pass(segment, window, search, self.model.encoder.whole.captures and window <= _WARM_POSITIONS)

    def _replay(self, passes: list[_Pass]) -> None:
        model = self.model
        for work in passes:
            work.cache = work.cache or model.decoder.open(model.encoder.whole(work.samples))
        for _ in range(max(_GRAPHED_LAYERS_PER_STEP // model.shape.decoder_layers, 1)):
            if passes := [work for work in passes if not work.search.done]:
                self._decode(passes)

    def _encode(self, passes: list[_Pass]) -> None:
        encoder, depth = self.model.encoder, passes[0].depth
        layers = encoder.layers[depth : depth + (_GPU_LAYERS_PER_STEP if self.model.placement.cuda else 1)]
        windows = [work.window for work in passes]
        rows = torch.cat([self._embed(work) if work.rows is None else work.rows for work in passes])
        for layer in layers:
            rows = layer(rows, windows)
        for work, part in zip(passes, rows.split_with_sizes(windows), strict=True):
            work.depth += len(layers)
            work.rows = part if layers else None
            if not layers:
                work.cache = self.model.decoder.open(encoder.norm(part))

    def _embed(self, work: _Pass) -> Tensor:
        return self.model.encoder.embed(mel.log_mel(work.samples, self.model.shape.num_mel_bins))

    def _decode(self, passes: list[_Pass]) -> None:
        decoder, searches = self.model.decoder, [work.search for work in passes]
        caches = [work.cache for work in passes if work.cache]
        for cache, search in zip(caches, searches, strict=True):
            cache.length = search.cached
        rows = decoder([search.pending for search in searches], caches)
        wanted = [search.wanted for search in searches]
        logits = decoder.head(torch.cat([part[-count:] for part, count in zip(rows, wanted, strict=True)]))
        for work, part in zip(passes, logits.float().split_with_sizes(wanted), strict=True):
            work.search.absorb(part)
            if self.voice_check and work.search.done:
                work.noise = not self.voice_check(work.segment.samples, work.search.confidence)

    def _time(self, work: _Pass) -> None:
        assert work.cache
        work.timed = time_words(
            self.model.decoder,
            self._heads,
            self.vocabulary,
            work.cache,
            work.search.reading,
            work.segment.samples,
        )
