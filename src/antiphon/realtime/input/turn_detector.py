"""Finds one caller's turns in their audio."""

import time
from collections.abc import Callable
from dataclasses import replace
from weakref import WeakSet

import numpy as np

from antiphon.engine.prompt import INPUT_RATE, ListenOptions, Samples
from antiphon.engine.recipe import Listener
from antiphon.engine.tickets import Priority, Ticket
from antiphon.errors import RequestError
from antiphon.realtime.batching import Steps
from antiphon.realtime.conversation.items import is_wordless
from antiphon.realtime.conversation.recent import Recent
from antiphon.realtime.input.barge_in import BargeInClassifier, Decision
from antiphon.realtime.input.buffer import InputAudioBuffer
from antiphon.realtime.input.echo import EchoGate
from antiphon.realtime.input.endpointing.endpointer import Endpointer
from antiphon.realtime.input.endpointing.waits import Ending, wait_ms
from antiphon.realtime.input.signals import Dismissed, Ended, Heard, Paused, Resumed, Signal, Started
from antiphon.realtime.input.speech_tracker import SpeechTracker, powers
from antiphon.realtime.input.utterance import Utterance
from antiphon.realtime.input.vad import FRAME
from antiphon.realtime.input.words import BACKCHANNEL_TERMS
from antiphon.realtime.protocol.turn_settings import TurnSettings
from antiphon.realtime.service import Vad
from antiphon.realtime.turn_state import (
    IN_PAUSE,
    OVERLAPPING,
    STARTED,
    State,
    Trigger,
    Turn,
)

MAX_BUFFER_SECONDS = 300  # of a manual turn: more is refused
MAX_TURN_SECONDS = 120  # a detected turn is ended here

_MS = INPUT_RATE // 1000
_ONSET_FRAMES = 2  # one alone is a click
_ONSET_LAG = 64 * _MS  # the least padding: a detector misses a word's first sound
_PAUSE = 64 * _MS
_IN_RESAMPLER = 36  # samples that the caller has sent but the filter still holds or smears
_IDLE_KEPT = 30 * INPUT_RATE  # between detected turns, for padding or a commit
_MANUAL_PADDING = INPUT_RATE


class TurnDetector:
    """Runs voice detection, endpointing and barge-in detection, and moves `turn` from IDLE to ENDED.

    `AudioReceiver` feeds it, and must pass every signal that it returns to `TurnHandler`, in order.
    It does no I/O, and counts time in samples fed. Only the wait for a late recogniser uses `clock`.
    `wake` is called from within the engine's streams when a result arrives: call `poll` soon after it.
    """

    def __init__(
        self,
        listen: Callable[[ListenOptions], Listener],
        vad: Vad,
        wake: Callable[[], None],
        clock: Callable[[], float] = time.monotonic,
        recent: Callable[[], Recent] = Recent,
    ) -> None:
        self._listen, self._wake, self._clock, self._recent = listen, wake, clock, recent
        self._settings, self._options = TurnSettings(), ListenOptions()
        self._tracker, self._echo, self._buffer = SpeechTracker(vad()), EchoGate(), InputAudioBuffer()
        self.manual = False  # whether only a commit ends a turn
        self._replying = False
        self.turn = Turn()  # the one being spoken, or else the next
        self._utterance: Utterance | None = None  # its audio, unless it is IDLE
        self._endpointer = Endpointer(recent)
        self._classifier: BargeInClassifier | None = None  # of its latest overlap with a reply
        self._tickets: WeakSet[Ticket] = WeakSet()  # of ended turns, while work holds them
        self._signals: list[Signal] = []

    @property
    def listener(self) -> Listener | None:
        return self._utterance.listener if self._utterance and self.turn.state not in OVERLAPPING else None

    @property
    def in_turn(self) -> bool:
        """Between Started and Ended."""
        return self.turn.state in STARTED

    @property
    def position_ms(self) -> int:
        return self._buffer.end // _MS

    @property
    def buffered_ms(self) -> int:
        return len(self._buffer) // _MS

    @property
    def samples_wanted(self) -> int:
        """Fewer can decide nothing: a pause is timed to the sample, but all else waits for a frame."""
        return 1 if self._utterance and not self._tracker.run else FRAME - self._buffer.end % FRAME

    def configure(self, settings: TurnSettings, options: ListenOptions) -> list[Signal]:
        """Settings apply at once and options from the next utterance. Raises RequestError for bad options."""
        if options != self._options:
            self._listen(options).close()
        self._settings, self._options, self.manual = settings, options, settings.mode == "manual"
        self._set_level_gate()
        if self.manual:
            self._bypass_barge_in()
        return self.poll()

    def set_replying(self, replying: bool) -> None:
        """Whether a reply is being made or played. A voice then has to show that it means to interrupt."""
        if self._replying and not replying:
            self._echo.stop()
        if replying != self._replying:
            self._replying = replying
            self._set_level_gate()

    def agent_audio(self, samples: Samples) -> None:
        """The reply's audio at OUTPUT_RATE, as it is sent."""
        self._echo.play(samples)

    def feed(self, samples: Samples) -> Steps[list[Signal]]:
        """More audio, at INPUT_RATE. Raises RequestError, and keeps none of it, if it does not fit."""
        if self.manual and len(self._buffer) + len(samples) > MAX_BUFFER_SECONDS * INPUT_RATE:
            message = f"The input audio buffer holds at most {MAX_BUFFER_SECONDS} s. Commit or clear it."
            raise RequestError(message, "input_audio_buffer_full", "audio")
        buffer, start = self._buffer, 0
        while start < len(samples):
            stop = start + FRAME - buffer.end % FRAME
            buffer.append(samples[start:stop])
            start, filled = stop, buffer.end % FRAME
            buffer.unfiltered = filled if filled and self._echo.active and not self.manual else 0
            if not filled:
                yield from self._hear_frame()
                self._decide()
        if self._utterance:
            self._utterance.catch_up()
        return self.poll()

    def poll(self) -> list[Signal]:
        self._decide()
        signals, self._signals = self._signals, []
        return signals

    def commit(self) -> list[Signal]:
        """End the turn here. The last signal is Ended, unless there is no audio."""
        if len(self._buffer):
            self._buffer.unfiltered = 0
            self._bypass_barge_in()
            utterance = self._utterance or self._open(self._buffer.start)
            if utterance.speech and self._first_sound(utterance.fed) < self._buffer.end:
                self._resume(utterance)  # the detector may have missed a word
            self._end(utterance, committed=True)
        return self.poll()

    def clear(self) -> list[Signal]:
        """Forget the audio, and any turn in it."""
        self._discard()
        self._empty_buffer()
        return self.poll()

    def close(self) -> None:
        """Stop all work, also on turns that have ended."""
        self._discard()
        for ticket in tuple(self._tickets):
            ticket.cancel()

    @property
    def _silence(self) -> int:
        return 0 if self._tracker.run else self._buffer.end + _IN_RESAMPLER - self._tracker.end

    def _set_level_gate(self) -> None:
        """Without `noise_reduction`, `server_vad` takes any voice for a turn while the agent is silent."""
        settings, gate = self._settings, self._tracker.gate
        by_default = self._replying or settings.mode == "semantic_vad"
        gate.replying = self._replying
        gate.field = (
            None if self.manual else settings.noise_reduction or ("near_field" if by_default else None)
        )

    def _hear_frame(self) -> Steps[None]:
        frame, muted = self._buffer.last_frame(), None
        if self._echo.active:
            delay, in_word = self._echo.delay, self._tracker.run >= _ONSET_FRAMES
            words, voice = yield from self._echo.filter(frame.copy(), in_word, self.in_turn)
            if self._echo.delay != delay and self.turn.state in OVERLAPPING:
                self._discard()
                self._empty_buffer()
            if not self.manual:
                kept = self._buffer.since(self._buffer.end - FRAME)
                kept[:], frame = words[FRAME - len(kept) :], voice
                muted = words if self._echo.muted else None
        silence = self._silence if self._utterance else 0
        yield from self._tracker.hear(frame, self._settings.threshold, muted)
        if self._utterance:
            if self._tracker.run == 1:
                self._endpointer.note_pause(self._settings, silence // _MS)
                self._resume(self._utterance)
        elif self._tracker.run >= _ONSET_FRAMES:
            self._open(self._padded(self._buffer.end - self._tracker.run * FRAME))
        elif not self.manual:
            self._buffer.forget(self._buffer.end - _IDLE_KEPT)

    def _padded(self, onset: int) -> int:
        if self.manual:
            return min(onset, self._first_sound(self._buffer.start)) - _MANUAL_PADDING
        return onset - max(self._settings.prefix_padding_ms * _MS, _ONSET_LAG)

    def _first_sound(self, start: int) -> int:
        (loud,) = np.nonzero(powers(self._buffer.since(start), FRAME) > self._tracker.quiet)
        return start + int(loud[0]) * FRAME if len(loud) else self._buffer.end

    def _open(self, start: int) -> Utterance:
        needs_words = self._settings.mode == "semantic_vad" or (self._replying and not self.manual)
        options = self._recent().inform(self._options)
        if self._replying and not self.manual:
            options = replace(options, vocabulary=(*options.vocabulary, *BACKCHANNEL_TERMS))
        listener = self._listen(replace(options, transcript=True) if needs_words else options)
        self._utterance = Utterance(listener, self._buffer, max(start, self._buffer.start), self._wake)
        self.turn.fire(Trigger.OPEN)
        return self._utterance

    def _decide(self) -> None:
        utterance, turn = self._utterance, self.turn
        if utterance is None:
            return
        if not self.manual and turn.state not in STARTED:
            self._try_start(utterance)
        if turn.state in (State.BUFFERING, State.SPEAKING) and self._silence >= _PAUSE:
            turn.speech = utterance.take(Priority.SPECULATIVE)
            turn.speech.wants_completeness = self._settings.mode == "semantic_vad"
            self._fire(Trigger.PAUSE, Paused(turn.speech))
        if turn.state in STARTED and not self.manual:
            too_long = self._buffer.end - utterance.start >= MAX_TURN_SECONDS * INPUT_RATE
            if too_long or self._has_ended(utterance):
                self._end(utterance)

    def _has_ended(self, utterance: Utterance) -> bool:
        if self._tracker.run:
            return False
        return self._endpointer.has_ended(
            utterance, self._settings, self._options.language, self._silence // _MS
        )

    def _try_start(self, utterance: Utterance) -> None:
        """Start the turn, unless it is over a reply and may not be meant as one."""
        if self.turn.state in OVERLAPPING or self._replying:
            decision, state = self._classify(utterance), self.turn.state
            if decision is Decision.UNDECIDED:
                if state is not State.BARGE_IN:
                    self._fire(Trigger.OVERLAP, Heard())
                return
            if decision is Decision.BACKCHANNEL:
                if state is not State.BACKCHANNEL:
                    self._leave(Trigger.DISMISS)
                if self._silence >= wait_ms(self._settings, Ending.UNKNOWN) * _MS:
                    self._discard()
                return
        self._fire(Trigger.START, Started(utterance.start // _MS, self.turn))

    def _classify(self, utterance: Utterance) -> Decision:
        if self._classifier is None or self.turn.state not in OVERLAPPING:
            self._resume(utterance)  # a manual turn may have paused before detection was switched on
            self._classifier = BargeInClassifier(utterance, self._clock)
        return self._classifier.classify(self._tracker.run, self._silence >= _PAUSE, self._replying)

    def _resume(self, utterance: Utterance) -> None:
        if self.turn.state in IN_PAUSE:
            self._leave(Trigger.RESUME)
        utterance.resume()

    def _bypass_barge_in(self) -> None:
        if self._utterance and self.turn.state in OVERLAPPING:
            self._leave(Trigger.BYPASS)
            self._utterance.resume()

    def _end(self, utterance: Utterance, *, committed: bool = False) -> None:
        self.turn.speech = utterance.finish()
        self._fire(Trigger.END, Ended(self.turn.speech, self.position_ms, self.turn))
        self._tickets.add(utterance.ticket)
        # Nothing is committed of a turn without words, and the caller may have begun in its last silence.
        wordless = not committed and is_wordless(self.turn.speech)
        self._next_turn()
        if wordless:
            self._buffer.forget(utterance.fed)
        else:
            self._empty_buffer()

    def _discard(self) -> None:
        if self._utterance:
            self._leave(Trigger.DISCARD)
            self._utterance.abandon()
            self._next_turn()

    def _next_turn(self) -> None:
        self.turn, self._utterance, self._classifier = Turn(), None, None
        self._endpointer = Endpointer(self._recent)

    def _empty_buffer(self) -> None:
        self._buffer.forget(self._buffer.end)
        self._tracker.run = 0

    def _fire(self, trigger: Trigger, signal: Signal) -> None:
        self.turn.fire(trigger)
        self._signals.append(signal)

    def _leave(self, trigger: Trigger) -> None:
        """Make a transition that takes back the Heard or Paused of the state that it leaves."""
        self.turn.fire(trigger)
        if self.turn.previous_state is State.BARGE_IN:
            self._signals.append(Dismissed())
        elif self.turn.previous_state in IN_PAUSE:
            self._signals.append(Resumed())
