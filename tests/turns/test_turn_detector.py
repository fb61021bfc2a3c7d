"""The logic of turns, with tones for speech."""

import subprocess
import sys

import numpy as np
import pytest

from antiphon.codecs.resample import Resampler
from antiphon.engine.prompt import ListenOptions
from antiphon.engine.tickets import Priority
from antiphon.errors import RequestError
from antiphon.realtime.batching import run_alone
from antiphon.realtime.input import turn_detector
from antiphon.realtime.input.signals import Ended, Paused, Started
from antiphon.realtime.protocol.turn_settings import TurnSettings
from tests.support.speech import silence
from tests.support.turns import RATE, DetectorHarness, noise, tone


def test_a_turn_is_taken_at_the_pause_and_promoted_at_its_end():
    line = DetectorHarness()
    assert line.send(silence(1), tone(1), silence(0.1)) == ["Started", "Paused"]
    [listener] = line.listeners
    [(speech, ticket)] = listener.taken
    assert line.detector.listener is listener and line.detector.in_turn
    assert ticket.priority is Priority.SPECULATIVE

    assert line.send(silence(1)) == ["Ended"]
    assert line.signals(Paused)[0].speech is line.signals(Ended)[0].speech is speech
    assert ticket.priority is Priority.LIVE and not ticket.cancelled
    assert listener.closed and line.detector.listener is None and not line.detector.in_turn
    assert line.signals(Started)[0].audio_start_ms == pytest.approx(700, abs=32)
    assert line.signals(Ended)[0].audio_end_ms == 2500


@pytest.mark.parametrize("setting", [100, 200, 500, 1300])
@pytest.mark.parametrize("length", [0.5, 0.511, 0.523])
def test_the_timer_runs_from_the_last_sample_of_speech(setting, length):
    line = DetectorHarness(silence_duration_ms=setting)
    resampler, sent_ms = Resampler(24_000, RATE), 0
    audio = np.concatenate([0.2 * np.cos(np.arange(round(length * 24_000)) / 8), silence(1.5, 24_000)])
    while not line.signals(Ended):
        line.note(run_alone(line.detector.feed(resampler.process(audio[24 * sent_ms :][:24]))))
        sent_ms += 1
    assert 0 <= sent_ms - round(length * 1000) - setting <= 1


def test_a_sentence_with_a_pause_in_it_is_one_turn_with_all_its_audio():
    line = DetectorHarness()
    audio = np.concatenate([tone(0.5), silence(0.4), tone(0.5, 700), silence(1)])
    assert line.send(audio) == ["Started", "Paused", "Resumed", "Paused", "Ended"]
    (_, void), (speech, _) = line.listeners[0].taken
    assert void.cancelled and line.signals(Ended)[0].speech is speech
    assert len(speech.samples) > 1.4 * RATE
    np.testing.assert_array_equal(speech.samples, audio[: len(speech.samples)])


@pytest.mark.parametrize("chunk", [7, 512, 1600, 10 * RATE])
def test_turns_do_not_depend_on_how_the_audio_is_cut_up(chunk):
    line = DetectorHarness()
    line.send(silence(1), tone(0.5), silence(1), tone(0.5), silence(1), chunk=chunk)
    assert [signal.audio_start_ms for signal in line.signals(Started)] == [692, 2196]
    assert [signal.audio_end_ms for signal in line.signals(Ended)] == pytest.approx([2012, 3512], abs=16)


def test_a_word_that_begins_as_a_turn_without_words_ends_is_whole():
    line, soft_start = DetectorHarness(words=""), tone(0.2, level=0.01)
    assert line.send(tone(0.5), silence(0.4), soft_start) == ["Started", "Paused", "Ended"]
    line.words = "Seven."
    line.send(tone(0.5), silence(1))
    assert soft_start.tobytes() in line.signals(Ended)[1].speech.samples.tobytes()


def test_a_commit_without_words_empties_the_buffer():
    line = DetectorHarness(words="")
    line.send(tone(0.5), silence(0.3))
    assert line.note(line.detector.commit()) == ["Ended"]
    assert line.detector.buffered_ms == 0


def test_a_click_is_no_turn():
    assert DetectorHarness().send(silence(0.1), tone(0.01), silence(1)) == []


def test_an_endless_turn_is_ended_and_endless_silence_is_forgotten(monkeypatch):
    monkeypatch.setattr(turn_detector, "MAX_TURN_SECONDS", 2)
    line = DetectorHarness()
    assert line.send(tone(3), silence(1)) == ["Started", "Ended", "Started", "Paused", "Ended"]
    line.send(silence(40), chunk=RATE)
    assert line.detector.buffered_ms <= 30_032


def test_clear_forgets_a_turn():
    line = DetectorHarness()
    line.send(tone(0.5), silence(0.2))
    assert line.note(line.detector.clear()) == ["Resumed"]
    assert line.listeners[0].closed and line.listeners[0].taken[0][1].cancelled
    assert line.send(silence(1)) == []


def test_close_cancels_the_work_on_every_turn():
    line = DetectorHarness(words=None)
    line.send(tone(0.5), silence(1), tone(0.5), silence(0.2))
    line.detector.close()
    assert [(listener.closed, listener.taken[0][1].cancelled) for listener in line.listeners] == [
        (True, True)
    ] * 2


def test_a_commit_ends_a_detected_turn_early():
    line = DetectorHarness()
    line.send(tone(0.5))
    assert line.note(line.detector.commit()) == ["Ended"]
    assert line.detector.commit() == []
    assert line.send(silence(1)) == []


def test_a_manual_turn_waits_for_its_commit_and_uses_the_pause_before_it():
    line = DetectorHarness(mode="manual")
    assert line.send(silence(10), tone(0.5), silence(5)) == ["Paused"]
    assert line.note(line.detector.commit()) == ["Ended"]
    [(speech, ticket)] = line.listeners[0].taken
    assert line.signals(Ended) == [Ended(speech, 15_500)] and ticket.priority is Priority.LIVE
    assert len(speech.samples) < 2 * RATE


@pytest.mark.parametrize("layout", ["faint", "faint loud", "loud faint"])
def test_a_commit_keeps_sounds_that_the_detector_missed(layout):
    sounds = {"faint": tone(0.3, level=0.01), "loud": tone(0.3)}
    audio = np.concatenate([part for name in layout.split() for part in (sounds[name], silence(2))])
    line = DetectorHarness(mode="manual")
    line.send(audio)
    line.note(line.detector.commit())
    assert np.count_nonzero(line.signals(Ended)[0].speech.samples) == np.count_nonzero(audio)


def test_a_full_buffer_refuses_more_and_keeps_what_it_has(monkeypatch):
    monkeypatch.setattr(turn_detector, "MAX_BUFFER_SECONDS", 1)
    line = DetectorHarness(mode="manual")
    line.send(tone(1))
    with pytest.raises(RequestError, match="at most 1 s"):
        line.send(tone(0.1))
    assert len(line.detector.commit()[-1].speech.samples) == RATE
    line.send(tone(1))


def test_settings_change_in_the_middle_of_a_turn():
    line = DetectorHarness()
    assert line.send(tone(0.5), silence(0.3)) == ["Started", "Paused"]
    assert line.configure(mode="manual") + line.send(silence(1)) == []
    assert line.configure(silence_duration_ms=200) == ["Ended"]


def test_the_voice_detector_gets_whole_frames_however_often_the_buffer_is_cleared():
    frames, audio = [], noise(12, 0.01)
    line = DetectorHarness(vad=lambda: lambda frame: frames.append(frame.copy()) or 1.0)
    for piece in audio.reshape(-1, 300):
        line.send(piece)
        line.detector.clear()
    np.testing.assert_array_equal(np.concatenate(frames), audio)


def test_detection_picks_up_a_manual_turn():
    line = DetectorHarness(mode="manual")
    line.send(tone(0.5))
    assert line.configure() + line.send(silence(1)) == ["Started", "Paused", "Ended"]


def test_refused_options_change_nothing():
    def refuse(options):
        raise RequestError("no such language")

    line = DetectorHarness(listen=refuse)
    with pytest.raises(RequestError):
        line.detector.configure(TurnSettings(), ListenOptions(language="xx"))
    assert line.detector.configure(TurnSettings(), ListenOptions()) == []


@pytest.mark.parametrize("seed", range(20))
def test_signals_keep_their_order_and_nothing_leaks_whatever_happens(seed):
    random = np.random.default_rng(seed)
    line = DetectorHarness()

    def recognise():
        for listener in line.listeners[-2:]:
            for speech, _ in listener.taken:
                speech.transcript.end()
        line.note(line.detector.poll())

    actions = [
        *[lambda: line.send(tone(random.uniform(0.01, 0.6)))] * 3,
        *[lambda: line.send(noise(random.uniform(0.01, 0.7), 1e-4))] * 3,
        lambda: line.configure(mode=random.choice(["manual", "server_vad", "semantic_vad"])),
        lambda: line.note(line.detector.commit()),
        lambda: line.note(line.detector.clear()),
        lambda: line.detector.set_replying(random.random() < 0.7),
        lambda: setattr(line, "words", random.choice([None, "", "Mm-hmm.", "Stop."])),
        lambda: setattr(line, "now", line.now + 0.6),
        recognise,
    ]
    for index in random.integers(len(actions), size=120):
        actions[index]()
    line.note(line.detector.clear())

    held, paused = False, None
    for _, signal in line.log:
        match type(signal).__name__:
            case "Heard":
                assert not held
                held = True
            case "Dismissed":
                assert held
                held = False
            case "Started":
                held = False
            case "Paused":
                assert paused is None and not held
                paused = signal.speech
            case "Resumed":
                assert paused is not None
                paused = None
            case "Ended":
                assert paused in (None, signal.speech) and not held
                paused = None
    assert not held and paused is None
    ended = {signal.speech for signal in line.signals(Ended)}
    assert all(listener.closed for listener in line.listeners)
    assert all(
        ticket.cancelled != (speech in ended)
        for listener in line.listeners
        for speech, ticket in listener.taken
    )


def test_turn_taking_does_not_import_torch():
    code = "import sys, antiphon.realtime.session; from antiphon.realtime.input.vad import load_vad"
    subprocess.run(
        [sys.executable, "-c", f"{code}; load_vad(); sys.exit('torch' in sys.modules)"], check=True
    )
