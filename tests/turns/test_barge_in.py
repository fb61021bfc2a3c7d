"""Voices over a reply, with tones for speech and scripted words."""

import pytest

from antiphon.realtime.input.signals import Ended, Started
from tests.support.speech import silence
from tests.support.turns import RATE, DetectorHarness, tone


def replying(words):
    line = DetectorHarness(words=words)
    line.detector.set_replying(True)
    return line


@pytest.mark.parametrize(
    "words",
    [
        *("Mm-hmm.", "M.M. Ham.", "Uh-huh", "Oh, okay.", "Yeah, I see.", "All right.", "[coughs]", ""),
        *("I hope.", "Oh ho.", "A heart?"),  # what Whisper makes of "uh-huh"
        *("Sí, claro.", "D'accord.", "Ja, genau.", "嗯嗯，对。", "はい、はい。"),
    ],
)
@pytest.mark.parametrize("seconds", [0.2, 0.7])
def test_a_backchannel_is_dismissed(words, seconds):
    line = replying(words)
    assert line.send(tone(seconds), silence(0.1)) == ["Heard", "Dismissed"]
    assert line.send(silence(1)) == []
    assert line.listeners[0].closed


@pytest.mark.parametrize(
    "words",
    [
        "Stop.",
        "No.",
        "Yes.",
        "Hi!",
        "Mm, hold on.",
        "Seven",
        "Halt!",
        "停",
        "Uh, hello?",
        "Sí, pero no.",
        "不对",
    ],
)
def test_a_word_interrupts_at_its_pause_and_is_recognised_once(words):
    line = replying(words)
    assert line.send(tone(0.3), silence(0.1)) == ["Heard", "Started", "Paused"]
    assert line.send(silence(0.5)) == ["Ended"]
    assert len(line.listeners[0].taken) == 1


@pytest.mark.parametrize(("words", "by_ms"), [("Wait", 420), ("Actually", 420), ("Hello", 920), (None, 920)])
def test_a_sentence_interrupts_while_it_is_spoken_and_loses_nothing(words, by_ms):
    line = replying(words)
    assert line.send(tone(2), silence(1)) == ["Heard", "Started", "Paused", "Ended"]
    assert line.times(Started)[0] <= by_ms
    assert len(line.signals(Ended)[0].speech.samples) >= 2 * RATE


def test_a_long_sound_interrupts_only_once_it_has_words():
    line = replying("")
    assert line.send(tone(3)) == ["Heard"]
    line.words = "Wait"
    assert line.send(tone(0.45)) == ["Started"]


def test_a_long_sound_interrupts_if_the_recogniser_stops_answering():
    line = replying("")
    assert line.send(tone(1)) == ["Heard"]
    line.words = None
    assert line.send(tone(1)) == ["Started"]


@pytest.mark.parametrize("half", ["Oh, hello.", "Bye-bye."])
def test_a_misheard_half_of_a_backchannel_does_not_interrupt(half):
    line = replying(half)
    assert line.send(tone(0.6)) == ["Heard"]
    line.words = "Uh-huh."
    assert line.send(silence(0.1)) == ["Dismissed"]


def test_a_backchannel_that_goes_on_is_one_turn_from_its_start():
    line = replying("Yeah.")
    assert line.send(silence(1), tone(0.3), silence(0.3)) == ["Heard", "Dismissed"]
    line.words = "Yeah, but why?"
    assert line.send(tone(0.3), silence(1)) == ["Heard", "Started", "Paused", "Ended"]
    assert line.signals(Started)[0].audio_start_ms < 1000


@pytest.mark.parametrize(("words", "expected"), [("Okay.", ["Started", "Paused", "Ended"]), ("", [])])
def test_assent_as_the_reply_ends_is_an_answer_but_a_cough_is_not(words, expected):
    line = replying(words)
    line.send(tone(0.3), silence(0.2))
    line.detector.set_replying(False)
    assert line.send(silence(1)) == expected


def test_words_that_arrive_after_the_audio_wake_the_session():
    line = replying(None)
    assert line.send(tone(0.3), silence(3)) == ["Heard"]
    transcript = line.listeners[0].taken[0][0].transcript
    transcript.append("Stop.")
    transcript.end()
    assert line.wakes
    assert line.note(line.detector.poll()) == ["Started", "Paused", "Ended"]


@pytest.mark.parametrize("fails", [False, True])
def test_without_words_in_time_the_caller_is_let_in(fails):
    line = replying(None)
    line.send(tone(0.3), silence(0.1))
    if fails:
        line.listeners[0].taken[0][0].transcript.end(RuntimeError("broken"))
    line.now += 1
    assert line.send(silence(0.02)) == ["Started", "Paused"]
