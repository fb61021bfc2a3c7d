"""Finds a crowd: several voices at once, which a voice detector takes for one endless speech."""

from collections import deque
from statistics import median

_FRAMES = 48  # 1.5 s, in which one speaker stops for a consonant or a breath
_GAP = 10 ** (13 / 10)  # the loudest sounds of one voice, to such a stop
_STEADY = 10 ** (3 / 10)  # voices vary by more, and a held note does not
_VOICELESS = 0.1  # the detector's probability
_NOISE_FRAMES, _LEAST_NOISE_FRAMES = 192, 24  # of the last 6 s, so many without a voice show the noise
_OVER_NOISE = 10 ** (6 / 10)


class CrowdDetector:
    """One speaker leaves gaps, in which the level falls far, or to the noise. In a crowd, others fill them.

    Give `hear` each frame. A crowd is forgotten at the first gap, so a long drawl costs a caller little.
    """

    def __init__(self) -> None:
        self.power = 0.0  # the crowd's median, or 0 if there is none
        self._powers: deque[float] = deque(maxlen=_FRAMES)
        self._noise: deque[float | None] = deque(maxlen=_NOISE_FRAMES)

    def hear(self, power: float, probability: float) -> None:
        voiced = probability >= _VOICELESS
        self._powers.append(power)
        self._noise.append(None if voiced else power)
        if self.power and (power * _GAP < self.power or self._is_noise(power)):
            self.power = 0.0
        elif voiced and len(self._powers) == _FRAMES:
            least = min(self._powers)
            if _STEADY * least < max(self._powers) < _GAP * least and not self._is_noise(least):
                self.power = median(self._powers)

    def _is_noise(self, power: float) -> bool:
        noise = [one for one in self._noise if one is not None]
        return len(noise) >= _LEAST_NOISE_FRAMES and power < _OVER_NOISE * median(noise)
