"""Tells the caller's voice from other people's, and from the room, by its level."""

from collections import deque
from statistics import median

from antiphon.realtime.input.crowd import CrowdDetector
from antiphon.realtime.protocol.turn_settings import MicrophoneField

_VOICE_FRAMES, _LEAST_VOICE_FRAMES = 128, 12  # 4 s of the caller's speech, and a word's worth
_ROOM_FRAMES = 64
_DIP_FRAMES = 24  # the faintest of these stands in for a room that has not been heard without speech
_CERTAIN = 0.9  # a detector gets this sure of a few voices, and not of a murmur
_ABOVE_ROOM = 10 ** (15 / 10)  # short of that: a voice's loudest frames, to the room's median
_ABOVE_CROWD = 10 ** (10 / 10)  # the same, to a crowd's median, however sure. Its own seldom reach that
_BELOW_CALLER = 10 ** (-8 / 10)  # the same, to the upper quartile of the caller's speech so far
_TO_GO_ON = 10 ** (-4 / 10)  # a voice that has begun may be this much fainter
_LOUD_WITHIN = 10  # frames: speech has a vowel at least this often
_WAITED_FRAMES = 64  # of waiting for the caller, after which they may have moved from the microphone
_FADE = 10 ** (-0.05 / 10)  # each frame from then on: 1.5 dB a second


class LevelGate:
    """Rejects speech that hardly stands out from the room, or is far fainter than the caller has been.

    Give every frame to `hear`, or to `hear_muted` if the detector was not shown it, and then to `admits`.
    With `field` None it only learns, and with "far_field" any distance will do.
    """

    def __init__(self) -> None:
        self.field: MicrophoneField | None = None
        self.replying = False
        self._voice: deque[float] = deque(maxlen=_VOICE_FRAMES)
        self._room: deque[float] = deque([0.0], maxlen=_ROOM_FRAMES)
        self._powers: deque[float] = deque(maxlen=_LOUD_WITHIN)
        self._probabilities: deque[float] = deque(maxlen=_LOUD_WITHIN)
        self._over_room = self._near_caller = 0.0  # the powers that the present speech must reach
        self._waited = 0
        self._latest: deque[float] = deque([0.0], maxlen=_DIP_FRAMES)
        self._crowd = CrowdDetector()

    def hear(self, power: float, probability: float, is_speech: bool) -> None:
        self._latest.append(power)
        self._crowd.hear(power, probability)
        if not is_speech:
            self._room.append(power)

    def hear_muted(self, power: float) -> None:
        self._latest.append(power)

    def admits(self, power: float, probability: float, is_speech: bool, going_on: bool) -> bool:
        """Whether a frame is the caller's. `going_on` says that the one before was."""
        self._powers.append(power)
        self._probabilities.append(probability)
        self._waited += not self.replying
        if not is_speech:
            return False
        if not going_on:
            self._over_room, self._near_caller = median(self._room) * _ABOVE_ROOM, self._caller_threshold()
        loudest = max(self._powers) / (_TO_GO_ON if going_on else 1)
        if self.field and not (self._stands_out(loudest) and loudest >= self._near_caller):
            return False
        self._voice.append(power)
        self._waited = 0
        return True

    def _stands_out(self, loudest: float) -> bool:
        if self._crowd.power:
            return loudest >= self._crowd.power * _ABOVE_CROWD
        if max(self._probabilities) >= _CERTAIN:
            return True
        return loudest >= max(self._over_room, min(self._latest) * _ABOVE_ROOM)

    def _caller_threshold(self) -> float:
        if self.field == "far_field" or len(self._voice) < _LEAST_VOICE_FRAMES:
            return 0.0
        usual = sorted(self._voice)[3 * len(self._voice) // 4]
        return usual * _BELOW_CALLER * _FADE ** max(0, self._waited - _WAITED_FRAMES)
