"""Where the caller's voice starts and stops, more exactly than a detector's frames say."""

from collections import deque

import numpy as np

from antiphon.engine.prompt import Samples
from antiphon.realtime.batching import Steps
from antiphon.realtime.input.levels import LevelGate
from antiphon.realtime.input.vad import FRAME, detect_all
from antiphon.realtime.service import Detector

_BLOCK = 64  # 4 ms
_HYSTERESIS = 0.7  # speech goes on down to this share of the threshold
_LONGEST_LAG = 3 * FRAME  # how long a detector may go on reporting speech that has stopped
_INAUDIBLE = 10 ** (-85 / 10)
_SKIP_AFTER_FRAMES = 16  # after so many of silence or of one steady noise, more tell a detector nothing
_MEAN = np.full(FRAME, 1 / FRAME, np.float32)  # a product with this takes half as long as a sum
_STEADY = 10 ** (2.5 / 10)  # the loudest of them, to the faintest
_FLOOR_FRAMES = 128  # 4 s: long enough to hold a gap in any speech
_ABOVE_FLOOR = 10 ** (10 / 10)
_BELOW_PEAK = (10 ** (-32 / 10), 10 ** (-10 / 10))  # in a silent room, and in the noisiest
_PEAK_DECAY = 10 ** (-0.1 / 10)  # a frame of speech


def powers(samples: Samples, length: int) -> Samples:
    """The variance of each whole block, which leaves out a microphone's constant offset."""
    blocks = samples[: len(samples) // length * length].reshape(-1, length)
    centred = blocks - blocks.sum(axis=1, keepdims=True) / length  # `var` takes twice as long
    return np.vecdot(centred, centred) / length


def _power(frame: Samples) -> float:
    centred = frame - frame.dot(_MEAN)
    return float(centred.dot(centred)) / FRAME


def _sound_length(frame: Samples, quiet: float) -> int:
    """Up to the last loud sample of the last loud block: one too many can cost a chunk of delay."""
    (blocks,) = np.nonzero(powers(frame, _BLOCK) > quiet)
    if not len(blocks):
        return 0
    start = int(blocks[-1]) * _BLOCK
    median = np.partition(frame, FRAME // 2)[FRAME // 2]
    loud = (frame[start : start + _BLOCK] - median) ** 2 > quiet
    return start + _BLOCK - int(loud[::-1].argmax())


class SpeechTracker:
    """Smooths a detector's output, and finds the sample at which speech ends. Give it every frame."""

    def __init__(self, detector: Detector) -> None:
        self.run = 0  # frames for which the voice has been going on; 0 in a silence
        self.gate = LevelGate()
        self._end = 0
        # Frames of speech, with `quiet` and the position after each. Only the last few can hold the end.
        self._unsearched: deque[tuple[Samples, float, int]] = deque(maxlen=_LONGEST_LAG // FRAME)
        self._detector = detector
        self._position = 0
        self._recent: deque[float] = deque([0.0], maxlen=_FLOOR_FRAMES)
        self._floor = self._peak = 0.0  # the floor is the least of `_recent`
        self._levels: deque[float] = deque([0.0], maxlen=_SKIP_AFTER_FRAMES)  # of audible frames
        self._frames_since_speech = 0  # frames since any speech

    @property
    def end(self) -> int:
        """Of the latest speech."""
        while self._unsearched:
            frame, quiet, position = self._unsearched.popleft()
            length = _sound_length(frame, quiet)
            self._end = position - FRAME + length if length else max(self._end, position - _LONGEST_LAG)
        return self._end

    @property
    def quiet(self) -> float:
        """The power below which a sound is no part of this caller's speech."""
        least, most = _BELOW_PEAK
        return min(max(self._floor * _ABOVE_FLOOR, self._peak * least), self._peak * most)

    def hear(self, frame: Samples, threshold: float, muted: Samples | None) -> Steps[None]:
        """If the echo gate made the frame silent, which is no measure of the room, `muted` is what it hid."""
        self._position += FRAME
        power = _power(frame)
        if muted is None:
            floor_leaves = self._recent[0] == self._floor < power
            self._recent.append(power)
            self._floor = min(self._recent) if floor_leaves else min(self._floor, power)
        probability = 0.0 if self._can_skip(power) else (yield detect_all, (self._detector, frame))
        is_speech = probability > (threshold * _HYSTERESIS if self.run else threshold)
        if is_speech:
            self._frames_since_speech = 0
            self._levels.append(0.0)  # speech is never the steady noise
        if muted is None:
            self.gate.hear(power, probability, is_speech)
        else:
            self.gate.hear_muted(_power(muted))
        if not self.gate.admits(power, probability, is_speech, bool(self.run)):
            self.run = 0
            return
        self.run += 1
        self._peak = max(self._peak * _PEAK_DECAY, power)
        self._unsearched.append((frame.copy(), self.quiet, self._position))

    def _can_skip(self, power: float) -> bool:
        """Whether the detector, which is most of a frame's cost, can be spared this one."""
        if power >= _INAUDIBLE:  # the echo gate's silence says nothing of the line's noise
            self._levels.append(power)
        self._frames_since_speech += 1
        if self._frames_since_speech <= _SKIP_AFTER_FRAMES:
            return False
        return power < _INAUDIBLE or max(self._levels) < _STEADY * min(self._levels)
