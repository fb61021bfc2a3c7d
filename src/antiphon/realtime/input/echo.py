"""Tells the agent's own voice, coming back through the caller's microphone, from the caller's."""

from collections import deque

import numpy as np

from antiphon.engine.prompt import INPUT_RATE, Samples
from antiphon.engine.reply import OUTPUT_RATE
from antiphon.realtime.batching import Steps
from antiphon.realtime.input.echo_canceller import LONGEST_DELAY, EchoCanceller
from antiphon.realtime.input.echo_detector import EchoDetector, spectral_changes
from antiphon.realtime.input.vad import FRAME

_PLAYED_FRAME = FRAME * OUTPUT_RATE // INPUT_RATE  # equally long, so that the spectra share their bins
_BINS = slice(4, 240)  # 125 to 7,500 Hz
_STILL_PLAYING = 8 * _PLAYED_FRAME  # what a client may play before it learns of an interruption
_MAX_QUEUED = 60 * OUTPUT_RATE  # more builds up only when the caller sends no audio
_REVERB_DECAY = 0.7  # of a sound's power is left in the room half a frame later
_LOUDEST = 10 ** (-12 / 10)  # echo, as a share of the power played
_NEGLIGIBLE = 10 ** (-30 / 10)  # a fainter one costs the recogniser less than gating would
_LOUDEST_UNCANCELLED = 10 ** (3 / 10)  # the loudest, while the canceller converges
_FADE = 0.85  # of the loudest echo so far, each frame while it does
_SEARCHES = 12  # frames of each new sound that are searched for the agent's voice
_MARGIN = 10 ** (6 / 10)
_OVER_ECHO = 10 ** (12 / 10)  # a loudspeaker's limiter makes an echo's peaks understate its other sounds
_UNEXPLAINED = 0.25  # a frame is the caller's when this share of its power cannot be echo
_DETECTION_FRAMES = 24  # that the detector may need, once an echo has had time to show
_FAINT_FRAMES = 3  # pass after the loud part of a word, or the recogniser would miss its consonants


def _window(length: int) -> Samples:
    window = np.hanning(length).astype(np.float32)
    return window / window.mean()


_HEARD_WINDOW, _PLAYED_WINDOW = _window(FRAME), _window(_PLAYED_FRAME)


def _spectrum(windowed: Samples) -> Samples:
    return np.abs(np.fft.rfft(windowed, norm="forward")[..., _BINS]) ** 2  # unscaled, NumPy uses float64


def _analyse(frames: list[tuple[Samples, Samples, Samples]]) -> list[tuple[Samples, list[float], Samples]]:
    """Takes each call's heard frame, two played ones, and the spectra that it was given last time.

    Gives three spectra, their powers and their changes: the heard one, then the played ones, newest first.
    """
    heard, played, previous = (np.array(column) for column in zip(*frames, strict=True))
    earlier, later = _spectrum(played * _PLAYED_WINDOW).swapaxes(0, 1)
    earlier = np.maximum(earlier, _REVERB_DECAY * previous[:, 1])
    later = np.maximum(later, _REVERB_DECAY * earlier)
    spectra = np.stack([_spectrum(heard * _HEARD_WINDOW), later, earlier], axis=1)
    return list(zip(spectra, spectra.sum(axis=2).tolist(), spectral_changes(previous, spectra), strict=True))


class EchoGate:
    """A frame is echo if its spectrum fits under that of something played a moment ago, turned down.

    Comparing powers at every delay needs no training time, and survives codecs, jitter and clock drift.
    A louder sound that proves to be the agent's voice starts the `EchoCanceller`, and the gate then hears
    what that leaves. A crowd or a soft voice fits as well as an echo does, so after a reply's first moments
    the gate mutes nothing unless the `EchoDetector` has found one.
    """

    def __init__(self) -> None:
        self.muted = False  # the latest frame, for voice detection
        self._queue: deque[Samples] = deque()
        self._queued = 0
        self._previous = np.zeros(_PLAYED_FRAME, np.float32)
        self._played = np.zeros((2 * LONGEST_DELAY, _BINS.stop - _BINS.start), np.float32)  # newest first
        self._spectra = np.zeros_like(self._played[:3])  # the latest from `_analyse`
        self._powers = deque([0.0] * len(self._played), maxlen=len(self._played))  # of those rows
        self._frames_left = 0  # until nothing played can come back
        self._recent: deque[float] = deque(maxlen=LONGEST_DELAY)  # their least is the room's noise
        self._played_peak = self._echo_peak = 0.0
        self._passing = 0
        self._canceller = EchoCanceller()
        self._searches = _SEARCHES
        self._detector = EchoDetector()
        self._detecting = _DETECTION_FRAMES  # frames left

    def play(self, samples: Samples) -> None:
        """Audio at OUTPUT_RATE, to be played after what is queued or else now."""
        if self._queued < _MAX_QUEUED:
            self._queue.append(samples)
            self._queued += len(samples)

    def stop(self) -> None:
        if self._queue:
            self._queue = deque([self._pop(_STILL_PLAYING)])
            self._queued = _STILL_PLAYING

    @property
    def active(self) -> bool:
        """Whether anything that was played can still come back."""
        return bool(self._queue or self._frames_left)

    @property
    def delay(self) -> int | None:
        """Of a loud echo, in samples. When it changes, what has just been let through was that echo."""
        return self._canceller.delay

    def filter(self, frame: Samples, in_word: bool, in_turn: bool) -> Steps[tuple[Samples, Samples]]:
        """The frame without echo: for the recogniser, and for voice detection.

        Takes every frame while it is `active`, and whether the caller was speaking just before it.
        In a turn, a mere suspicion of echo mutes nothing: the reply has been stopped, and words would be cut.
        """
        if self._queue:
            if not self._frames_left:
                self._forget_level()  # the caller may have changed to a loudspeaker
                self._canceller.begin()
            self._frames_left = LONGEST_DELAY + 1
        self._frames_left -= 1
        overlapping = self._next_played()
        subtracted, frame = self._canceller.process(frame, self._previous)
        self._spectra, powers, changes = yield _analyse, (frame, overlapping, self._spectra)
        self._remember(self._spectra[1:], powers[1:])
        self._detector.hear(changes[0], changes[1:])
        if self._explains(self._spectra[0], powers[0]):
            self._passing -= 1
        else:
            self._passing = _FAINT_FRAMES if in_word else 0
        self._detecting -= self._measured
        suspected = (self._detecting > 0 and not in_turn) or self._detector.found or self.delay is not None
        self.muted = suspected and self._passing < 0
        gated = np.zeros_like(frame) if self.muted else frame
        return gated if self._harms_recognition else subtracted, gated

    @property
    def _harms_recognition(self) -> bool:
        if self.delay is not None:
            return self._canceller.converging
        audible = _MARGIN * self._echo_peak >= _NEGLIGIBLE * self._played_peak
        return audible and self._measured and self._detector.found

    def _explains(self, heard: Samples, power: float) -> bool:
        self._recent.append(power)
        allowed = _UNEXPLAINED * power + _MARGIN * min(self._recent)

        def fits(gain: float, played: Samples) -> bool:
            return bool(power - np.minimum(gain * played, heard).sum(axis=1).max() <= allowed)

        if power <= allowed or fits(self._gain(), self._played):  # the first is only the room's noise
            self._echo_peak = max(self._echo_peak * (_FADE if self._canceller.converging else 1), power)
            self._searches = _SEARCHES
            return True
        canceller = self._canceller
        if power >= _NEGLIGIBLE * max(self._powers):  # searches are costly, and a fainter echo needs none
            self._searches -= 1
            if self._searches >= 0 and not canceller.converging and fits(_LOUDEST_UNCANCELLED, self._played):
                canceller.search()
        return canceller.converging and fits(_LOUDEST_UNCANCELLED, self._at_known_delay())

    def _at_known_delay(self) -> Samples:
        row = 2 * (self._canceller.delay or 0) // FRAME
        return self._played[max(0, row - 2) : row + 4]

    @property
    def _measured(self) -> bool:
        """Whether an echo has had time to show."""
        return _MARGIN * self._played_peak > max(self._powers)

    def _gain(self) -> float:
        """The worst is assumed until it is measured, so that a headset then loses nothing."""
        if not self._measured:
            return _LOUDEST
        return min(_LOUDEST, _OVER_ECHO * self._echo_peak / self._played_peak)

    def _next_played(self) -> Samples:
        """Two frames, half a frame apart."""
        current = self._pop(_PLAYED_FRAME)
        half = _PLAYED_FRAME // 2
        overlapping = np.concatenate([self._previous[half:], current[:half], current]).reshape(2, -1)
        self._previous = current
        return overlapping

    def _remember(self, played: Samples, powers: list[float]) -> None:
        self._played_peak = max(self._played_peak, self._powers[-1], self._powers[-2])
        self._played[2:] = self._played[:-2]
        self._played[:2] = played
        self._powers.extendleft(reversed(powers))

    def _pop(self, count: int) -> Samples:
        samples, filled = np.zeros(count, np.float32), 0
        while self._queue and filled < count:
            chunk = self._queue.popleft()
            used = min(len(chunk), count - filled)
            samples[filled : filled + used] = chunk[:used]
            filled += used
            if used < len(chunk):
                self._queue.appendleft(chunk[used:])
        self._queued -= filled
        return samples

    def _forget_level(self) -> None:
        self._played[:] = self._spectra[:] = 0
        self._powers.extend([0.0] * len(self._played))
        self._recent.append(0.0)
        self._played_peak = self._echo_peak = 0.0
        self._detector, self._detecting = EchoDetector(), _DETECTION_FRAMES
