"""Follows one utterance, and reads it again as it grows, for partial transcripts."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from antiphon.engine.pauses import find_cut
from antiphon.engine.prompt import INPUT_RATE, Samples, Speech, join_finite
from antiphon.engine.recipe import Listener
from antiphon.engine.streams import Stream
from antiphon.engine.tickets import Priority, Ticket
from antiphon.engine.transcript import Passage
from antiphon.stages.recognition.transcription import Segment, Transcription

_REST_AFTER_TAKE = INPUT_RATE  # what follows a take is mostly silence, while the reply needs the lane
_CUT_INTERVAL = INPUT_RATE  # between looks for a segment that has ended


@dataclass(frozen=True)
class Partials:
    """How much new audio a partial transcript waits for."""

    interval: float  # in samples
    growth: float = 0.0  # and at least this share of what the one before had to read


NO_PARTIALS = Partials(math.inf)


class SegmentListener(Listener):
    """Cuts an utterance into segments, and has any recogniser read them, so that `take` has little left."""

    def __init__(self, start: Callable[[Transcription], None], longest: int, partials: Partials) -> None:
        """`start` has a recogniser do a job. No segment has more than `longest` samples."""
        self.hypotheses: Stream[str] = Stream()
        self._start, self._longest, self._partials = start, longest, partials
        self._segments = [Segment(np.zeros(0, np.float32))]  # only the last one can grow
        self._arrived: list[Samples] = []
        self._until_guess = partials.interval
        self._until_cut = _CUT_INTERVAL
        self._guess: Transcription | None = None  # or other work ahead of a `take`

    def append(self, samples: Samples) -> None:
        if not len(samples):
            return
        self._arrived.append(samples.copy())
        self._until_guess -= len(samples)
        self._until_cut -= len(samples)
        if self.hypotheses.ended or (self._guess and not self._guess.finished):
            return
        if self._until_guess <= 0:
            self._guess = guess = self._transcribe(Ticket(Priority.PREPARING), self._gather(partial=True))
            read = len(self._segments[-1].samples)
            self._until_guess = max(self._partials.interval, int(self._partials.growth * read))
            guess.text.when_ended(lambda: self._publish(guess.text))
        elif self._until_cut <= 0 and len(self._segments) < len(self._gather()):
            self._guess = self._transcribe(Ticket(Priority.PREPARING), self._segments[:-1])

    def take(self, ticket: Ticket) -> Speech:
        self._drop_guess()
        self._until_guess = max(self._partials.interval, _REST_AFTER_TAKE)
        job = self._transcribe(ticket, self._gather())
        return Speech(np.concatenate([segment.samples for segment in self._segments]), job.text)

    def read(self, samples: Samples, ticket: Ticket, *, timed: bool) -> Stream[Passage]:
        self._arrived.append(samples)
        return self._transcribe(ticket, self._gather(), timed=timed).passages

    def close(self) -> None:
        self._drop_guess()
        self.hypotheses.end()

    def _gather(self, *, partial: bool = False) -> list[Segment]:
        """Bring the segments up to date with the audio that has arrived."""
        self._until_cut = _CUT_INTERVAL
        if self._arrived or self._segments[-1].partial:
            last = self._segments.pop()
            samples = join_finite(last.samples, self._arrived)
            self._arrived.clear()
            while cut := find_cut(samples, self._longest):  # which keeps the last reading short
                self._segments.append(Segment(samples[:cut], last.reading))
                samples = samples[cut:]
            self._segments.append(Segment(samples, last.reading, partial))
        return self._segments

    def _transcribe(self, ticket: Ticket, segments: list[Segment], *, timed: bool = False) -> Transcription:
        job = Transcription(ticket, segments, timed)
        self._start(job)
        return job

    def _drop_guess(self) -> None:
        if self._guess:
            self._guess.ticket.cancel()

    def _publish(self, text: Stream[str]) -> None:
        if not text.error and not self.hypotheses.ended:
            words = "".join(text.items)
            if words != (self.hypotheses.items or [""])[-1]:
                self.hypotheses.append(words)
