"""Whether a voice over the agent's reply means to interrupt it."""

from collections.abc import Callable
from enum import Enum, auto

from antiphon.engine.prompt import Speech
from antiphon.engine.tickets import Priority
from antiphon.realtime.input.utterance import Utterance
from antiphon.realtime.input.words import content_words, plainly_interrupts, spoken_words

_FIRST_WORD_FRAMES = 12  # 0.4 s hold a first word
_SUSTAINED_FRAMES = 28  # 0.9 s without a break are neither a backchannel nor a cough
_RECOGNITION_TIMEOUT = 1.0  # seconds. It is better to stop for nothing than to talk over "stop"


class Decision(Enum):
    UNDECIDED = auto()
    BARGE_IN = auto()
    BACKCHANNEL = auto()  # so far: the caller may yet go on


class BargeInClassifier:
    """Tells an interruption from a backchannel or a cough, by one utterance's length and words.

    It has the utterance recognised once that can hold a word, and again at each pause.
    """

    def __init__(self, utterance: Utterance, clock: Callable[[], float]) -> None:
        self._utterance = utterance
        self._clock = clock
        self._partial: Speech | None = None
        self._partial_frames = 0
        self._asked_at: float | None = None
        self._wordless_frames = 0  # at the start of the present voice, in which the recogniser found nothing

    def classify(self, voiced_frames: int, paused: bool, replying: bool) -> Decision:
        """After BARGE_IN, any speech that the utterance still has taken is that of its latest pause."""
        self._wordless_frames = min(self._wordless_frames, voiced_frames)
        late = self._asked_at is not None and self._clock() - self._asked_at >= _RECOGNITION_TIMEOUT
        if paused:
            self._drop_partial()
            return self._classify_whole(replying, late)
        self._read_partial(voiced_frames)
        sustained = voiced_frames >= (self._wordless_frames + _SUSTAINED_FRAMES if replying else 1)
        if sustained or plainly_interrupts(self._utterance.words or ""):
            self._drop_partial()
            return Decision.BARGE_IN
        return Decision.UNDECIDED

    def _classify_whole(self, replying: bool, late: bool) -> Decision:
        if self._utterance.speech is None:
            self._utterance.take(Priority.LIVE)
        words = self._utterance.words
        if words is None:
            if self._asked_at is None:
                self._asked_at = self._clock()
            return Decision.BARGE_IN if late else Decision.UNDECIDED
        self._asked_at = None
        # "Okay" as the reply ends is an answer to it.
        return (
            Decision.BARGE_IN
            if (content_words if replying else spoken_words)(words)
            else Decision.BACKCHANNEL
        )

    def _read_partial(self, voiced_frames: int) -> None:
        """Voice without words, such as a crowd's or laughter, does not count. What follows is read afresh."""
        words = self._utterance.words
        if words is not None and self._utterance.speech is self._partial and not spoken_words(words):
            self._drop_partial()
            self._partial, self._wordless_frames = None, self._partial_frames
        if voiced_frames >= self._wordless_frames + _FIRST_WORD_FRAMES and self._partial is None:
            self._partial, self._partial_frames = self._utterance.take(Priority.LIVE), voiced_frames

    def _drop_partial(self) -> None:
        if self._utterance.speech is self._partial:
            self._utterance.resume()
