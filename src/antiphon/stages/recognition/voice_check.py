"""A second opinion on whether there is speech, for models that write words for any sound."""

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from antiphon.checkpoints.packaged import silero_model, small_session
from antiphon.engine.prompt import INPUT_RATE, Samples
from antiphon.stages.recognition.coverage import stands_out

_FRAME, _CONTEXT, _HIDDEN = 512, 64, 128
_BLOCK = 32  # frames in one run. Speech usually shows in the first
_LEAST_PEAK = 0.3  # quieter audio is amplified to this

_SURE, _UNSURE = 0.9, 0.55  # the recogniser's confidence
_SOME_VOICE, _CLEAR_VOICE = 0.5, 0.95  # Silero's highest probability
_SHORT = 2 * INPUT_RATE  # a word or two that do not rise above a room's noise are someone else's


class VoiceCheck:
    """Call it with a segment that was read as words. It runs Silero over those that the model doubts."""

    def __init__(self) -> None:
        self._session = small_session(silero_model())

    def __call__(self, samples: Samples, confidence: float) -> bool:
        """Whether to believe a reading. The less `confidence` it has, the clearer the voice must be."""
        if confidence >= _SURE:
            return True
        if len(samples) < _SHORT and not stands_out(samples):
            return False
        needed = _CLEAR_VOICE if confidence < _UNSURE else _SOME_VOICE
        gain = max(1.0, _LEAST_PEAK / float(np.abs(samples).max()))
        padded = np.pad(samples * gain, (_CONTEXT, -len(samples) % _FRAME))
        frames = sliding_window_view(padded, _CONTEXT + _FRAME)[::_FRAME]
        hidden = cell = np.zeros((1, 1, _HIDDEN), np.float32)
        for start in range(0, len(frames), _BLOCK):
            block = frames[start : start + _BLOCK].copy()
            chances, hidden, cell = self._session.run(None, {"input": block, "h": hidden, "c": cell})
            if chances.max() >= needed:
                return True
        return False
