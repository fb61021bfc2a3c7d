"""A recipe whose models follow a script, on the real scheduler.

    recipe = ScriptedRecipe(transcripts=["what time is it"], replies=["It is noon.", Call("now", "{}")])

Each reply word is spoken as a tone of `word_seconds`. When a script runs out, its last entry repeats.
"""

import asyncio
import re
import time
from collections import deque
from dataclasses import dataclass
from weakref import WeakSet

import numpy as np

from antiphon.engine.policy import Pacing, surplus
from antiphon.engine.prompt import Prompt, ReplyOptions, Speech
from antiphon.engine.recipe import Dialogue, Listener, Recipe
from antiphon.engine.reply import (
    OUTPUT_RATE,
    AudioChunk,
    CallArguments,
    CallEnd,
    CallStart,
    Reply,
    pace_by_audio,
    pace_by_text,
)
from antiphon.engine.scheduler import Scheduler
from antiphon.engine.stage import Job, Stage
from antiphon.engine.streams import Stream
from antiphon.engine.tickets import Ticket
from antiphon.errors import RequestError

LANGUAGES = ("en", "de", "es", "fr", "zh")


@dataclass(frozen=True)
class Call:
    """A tool call in a script. One that is not `whole` breaks off after its arguments."""

    name: str
    arguments: str = "{}"
    whole: bool = True


class Gate:
    """In a script, holds back what follows until `open` is called."""

    def __init__(self):
        self.stream = Stream()

    def open(self):
        self.stream.end()


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    options: ReplyOptions
    ticket: Ticket


def _steps(script):
    """A script is text, a Call, a Gate, an exception, or a list of those."""
    for entry in script if isinstance(script, list | tuple) else [script]:
        if isinstance(entry, str):
            yield from re.findall(r"\s*\S+", entry)
        elif isinstance(entry, Call):
            half = len(entry.arguments) // 2
            yield CallStart(entry.name)
            yield from map(CallArguments, (entry.arguments[:half], entry.arguments[half:]))
            if entry.whole:
                yield CallEnd()
        else:
            yield entry


def _entry(script, index):
    return script[min(index, len(script) - 1)]


class _Recital(Job):
    """Writes a script to a stream, a word a step, once the streams it comes `after` have ended."""

    def __init__(self, ticket, script, output, after=(), outcome=None, limit=None):
        self.steps = deque(_steps(script))
        gates = [step.stream for step in self.steps if isinstance(step, Gate)]
        super().__init__(ticket, [*after, *gates], [output])
        self.after, self.outcome, self.limit = after, outcome, limit

    def ready(self):
        gated = self.steps and isinstance(self.steps[0], Gate) and not self.steps[0].stream.ended
        return not gated and all(stream.ended for stream in self.after)

    def advance(self):
        if not self.steps:
            self.finish()
        elif self.outcome and self.outcome.output_tokens == self.limit:
            self.outcome.reason = "length"
            self.finish()
        elif isinstance(step := self.steps.popleft(), Exception):
            self.finish(step)
        elif not isinstance(step, Gate):
            if self.outcome:
                self.outcome.output_tokens += 1
            self.outputs[0].append(step)


class _Reading(Job):
    """Turns each word of a text into a tone."""

    def __init__(self, ticket, text, audio, word_seconds):
        super().__init__(ticket, [text], [audio])
        self.text, self.spoken = text, 0
        phase = np.arange(round(word_seconds * OUTPUT_RATE)) * (2 * np.pi * 440 / OUTPUT_RATE)
        self.tone = (0.3 * np.sin(phase)).astype(np.float32)

    def _word(self):
        return re.match(r"\s*\S+", "".join(self.text.items)[self.spoken :])

    def ready(self):
        return self.text.ended or self._word() is not None

    def advance(self):
        if word := self._word():
            self.spoken += word.end()
            self.outputs[0].append(AudioChunk(self.tone, ((len(self.tone), self.spoken),)))
        else:
            self.finish()


class _Stage(Stage):
    name = lane = "scripted"
    max_batch = 256

    def __init__(self, step_seconds):
        self.step_seconds = step_seconds

    def ready(self, job):
        return job.ready()

    def step(self, jobs):
        if self.step_seconds:
            time.sleep(self.step_seconds)
        return [None] * len(jobs)

    def record(self, job, result):
        job.advance()


class _Listener(Listener):
    def __init__(self, recipe):
        self.recipe = recipe
        self.hypotheses = Stream()
        self.pieces = [np.zeros(0, np.float32)]
        self.script = None

    def _words(self):
        """An utterance claims its script when it first holds sound, so silence has no words."""
        if self.script is None and any(np.abs(piece).max(initial=0) > 1e-3 for piece in self.pieces):
            self.script = _entry(self.recipe.transcripts, self.recipe.utterances)
            self.recipe.utterances += 1
        return self.script or ""

    def append(self, samples):
        assert self in self.recipe.listeners, "the listener is closed"
        self.pieces.append(samples)
        if not self.hypotheses.items and (words := self._words()) and isinstance(words, str):
            self.hypotheses.append(words)

    def take(self, ticket):
        speech = Speech(np.concatenate(self.pieces), Stream())
        self.recipe.submit(_Recital(ticket, self._words(), speech.transcript))
        return speech

    def close(self):
        self.recipe.listeners.discard(self)
        self.hypotheses.end()


class _Dialogue(Dialogue):
    def __init__(self, recipe):
        self.recipe = recipe
        self.job = None

    def _check_idle(self):
        assert self in self.recipe.dialogues, "the dialogue is closed"
        assert not self.job or self.job.finished or self.job.ticket.cancelled, "a reply is unfinished"

    def prepare(self, prompt, listener=None):
        self._check_idle()
        self.recipe.prepared.append((prompt, listener))

    def reply(self, prompt, options, ticket):
        self._check_idle()
        recipe = self.recipe
        script = recipe.script_for(prompt)
        recipe.requests.append(Request(prompt, options, ticket))
        reply = Reply()
        reply.outcome.input_tokens = sum(len(message.text.split()) for message in prompt.messages)
        latest = prompt.messages[-1].parts if prompt.messages and not recipe.hears_audio else ()
        after = [part.transcript for part in latest if isinstance(part, Speech)]
        self.job = _Recital(ticket, script, reply.parts, after, reply.outcome, options.max_tokens)
        recipe.submit(self.job)
        if options.voicing is None:
            pace_by_text(ticket, reply.parts)
            return reply
        return Reply(reply.parts, recipe.speak(reply.text(), options.voicing, ticket), reply.outcome)

    def close(self):
        self.recipe.dialogues.discard(self)
        if self.job:
            self.job.ticket.cancel()


class ScriptedRecipe(Recipe):
    """`replies` is a list of scripts, or a function from a Prompt to a script.

    A discarded speculation uses up no script. With `hears_audio`, a reply does not wait for the transcript.
    """

    name = "scripted"
    voices = ("first", "second")

    def __init__(
        self,
        transcripts=("hello there",),
        replies=("Hello, how can I help you?",),
        *,
        word_seconds=0.2,
        step_seconds=0.0,
        hears_audio=False,
    ):
        self.scheduler = Scheduler()
        self.transcripts, self.replies = transcripts, replies
        self.word_seconds, self.hears_audio = word_seconds, hears_audio
        self.utterances = 0
        self.requests = []  # every reply asked for, speculative ones too
        self.prepared = []  # (prompt, listener)
        self.listen_options = []
        self.listeners, self.dialogues = set(), set()
        self._stage = _Stage(step_seconds)
        self._jobs = WeakSet()

    @property
    def answered(self):
        """The requests that were not left as speculation."""
        return [request for request in self.requests if request.ticket.priority.name != "SPECULATIVE"]

    def script_for(self, prompt):
        return self.replies(prompt) if callable(self.replies) else _entry(self.replies, len(self.answered))

    def submit(self, job):
        self._jobs.add(self.scheduler.submit(self._stage, job))

    async def quiet(self):
        """Wait until all work is over, gated or resting, and what follows from it has happened."""

        def busy(job):
            due = job.ready() and surplus(job.ticket, job.ticket.slack(), Pacing()) < 0
            return not job.finished and (due or job.ticket.cancelled)

        calm = 0
        while calm < 8:
            calm = 0 if any(map(busy, tuple(self._jobs))) else calm + 1
            await asyncio.sleep(0 if calm else 0.001)

    def listen(self, options):
        if options.language not in (None, *LANGUAGES):
            raise RequestError(f"The recogniser does not know the language '{options.language}'.")
        self.listen_options.append(options)
        listener = _Listener(self)
        self.listeners.add(listener)
        return listener

    def open(self):
        dialogue = _Dialogue(self)
        self.dialogues.add(dialogue)
        return dialogue

    def speak(self, text, voicing, ticket):
        audio = Stream()
        pace_by_audio(ticket, audio)
        self.submit(_Reading(ticket, text, audio, self.word_seconds / voicing.speed))
        return audio

    def held(self):
        return {
            "listeners": len(self.listeners),
            "dialogues": len(self.dialogues),
            "jobs": self.scheduler.jobs,
        }
