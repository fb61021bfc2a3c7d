"""The echo gate acts only on a call that has an echo."""

import numpy as np
import pytest

from antiphon.realtime.input.signals import Ended, Started
from antiphon.realtime.input.vad import load_vad
from tests.support.speech import another_voice, crowd, say
from tests.support.turns import RATE, DetectorHarness, after, by_phone, echo, mix, noise, tone

REPLY = "The weather today is mostly sunny, with a light breeze from the west, and so is tomorrow."


def test_a_soft_caller_in_a_crowd_is_recognised_whole():
    caller = another_voice("Wait, what about the south of Spain?", 0.8) * 0.4
    microphone, line = mix(crowd(9, caller.std() / 4), after(4.5, caller)), DetectorHarness(load_vad())
    line.send(microphone[: 2 * RATE])
    line.agent_says(say(REPLY) * 2)
    line.send(microphone[2 * RATE :])
    start, heard = line.signals(Started)[-1].audio_start_ms, line.signals(Ended)[-1].speech.samples
    assert 3700 < start < 4500 and len(heard) > 0.9 * len(caller)
    assert np.array_equal(heard, microphone[start * RATE // 1000 :][: len(heard)])


def test_a_turn_that_stops_a_reply_at_its_start_keeps_its_soft_end():
    line, reply = (
        DetectorHarness(lambda: lambda frame: float(frame.std() > 0.002), words="Wait"),
        say(REPLY) * 2,
    )
    line.agent_says(reply)
    assert "Started" in line.send(tone(0.5, 300))
    line.detector.set_replying(False)
    line.send(tone(0.5, 300, level=0.005), noise(1, 0.0001))
    assert len(line.signals(Ended)[0].speech.samples) > RATE


def test_the_gates_silence_is_not_taken_for_a_quiet_room():
    """Doubtful speech must stand out from the room, also straight after a reply whose echo was muted."""
    line = DetectorHarness(lambda: lambda frame: 0.7 * (frame.std() > 0.017), noise_reduction="far_field")
    reply, room = say(REPLY) * 2, noise(3, 0.01)
    line.send(room)
    line.agent_says(reply)
    line.send(mix(echo(reply, 0.2), np.resize(room, len(reply))))
    line.detector.set_replying(False)
    line.send(room[:RATE])
    assert not line.send(tone(0.5, level=0.03), room)
    assert "Started" in line.send(tone(0.5, level=0.3))


@pytest.mark.parametrize("decibels", [-15, -20, -28])
def test_an_echo_through_a_limiter_is_gated(decibels):
    reply, line = (
        say("Sure. Could you tell me your date of birth, please? She says so.") * 2,
        DetectorHarness(load_vad()),
    )
    line.agent_says(reply)
    sound = echo(reply, 0.3, 0.3, decibels)
    limited = np.tanh(sound / sound.std()) * sound.std()
    assert not line.send(mix(limited, noise(5, 0.0001))[: len(reply)])


@pytest.mark.parametrize("delay", [0.05, 0.7])
def test_an_echo_that_is_hardly_louder_than_a_crowd_is_gated(delay):
    reply, line = say(REPLY) * 2, DetectorHarness(load_vad())
    sound = echo(reply, delay, 0.3)
    microphone = by_phone(mix(after(2, sound), crowd(8, sound.std() / 3)))
    line.send(microphone[: 2 * RATE])
    line.log.clear()
    line.agent_says(reply)
    assert not line.send(microphone[2 * RATE :][: len(reply)])
