"""Many voices at once, which the detector takes for speech."""

import numpy as np
import pytest

from antiphon.realtime.input.signals import Ended, Started
from antiphon.realtime.input.vad import load_vad
from tests.support.speech import crowd, say, silence
from tests.support.turns import RATE, DetectorHarness, after, mix, noise, tone

CALLER = "Wait, I would like to book an appointment for next week."


def detector_of(probability):
    return lambda: lambda frame: probability * (frame.std() > 0.0005)


def in_a_known_crowd(vad, **settings):
    line = DetectorHarness(vad, mode="semantic_vad", **settings)
    assert line.send(crowd(4, 0.02))[-1] == "Ended"
    line.log.clear()
    return line


def test_a_crowd_ends_its_turn_and_then_stops_no_reply():
    line = in_a_known_crowd(detector_of(1))
    line.detector.set_replying(True)
    assert not line.send(crowd(10, 0.02))


def test_a_caller_in_a_crowd_has_a_turn_that_ends():
    line, caller = in_a_known_crowd(detector_of(1)), say(CALLER)
    line.detector.set_replying(True)
    line.send(mix(crowd(8, 0.02), after(1, caller * 0.08 / caller.std())))
    [started], [ended] = line.signals(Started), line.signals(Ended)
    assert 4500 < started.audio_start_ms <= 5050
    assert len(caller) - RATE / 4 < len(ended.speech.samples) < len(caller) + RATE


def test_a_soft_caller_is_heard_as_soon_as_the_crowd_has_gone():
    line, caller = in_a_known_crowd(detector_of(1), noise_reduction="far_field"), say("Hello?")
    assert "Started" in line.send(silence(0.1), caller * 0.01 / caller.std())


def test_a_murmur_is_not_taken_for_a_caller_when_the_echo_gate_opens():
    line, murmur = DetectorHarness(detector_of(0.7), words=""), crowd(6, 0.004)
    line.agent_says(np.tile(say(CALLER), 3) * 2)
    line.send(silence(0.3), murmur[:RATE])
    assert not line.send(murmur[RATE:])


@pytest.mark.parametrize("level", [0.0, 0.5])
def test_one_long_speech_is_no_crowd_even_in_a_loud_hiss(level):
    words = say(CALLER)
    (loud,) = np.nonzero(abs(words) > 0.02)
    speech = np.tile(words[loud[0] : loud[-1]], 2)
    line = DetectorHarness(load_vad(), mode="semantic_vad")
    line.send(mix(noise(12, level * speech.std()), after(2, speech)))
    [ended] = line.signals(Ended)
    assert len(ended.speech.samples) > len(speech)


def test_a_held_note_is_no_crowd():
    assert DetectorHarness(mode="semantic_vad").send(tone(4)) == ["Started"]
