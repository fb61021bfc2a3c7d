"""A plug-in with models that follow a script, so that a load shows the cost of the server itself.

`scripted` takes no time. `scripted-slow` sleeps for 10 ms in each step, which serves one caller. Every caller
then costs the same, and replicas need no cores of their own.
Given tools, they call the first in answer to speech.
"""

import re
import time
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np

from antiphon import plugin
from antiphon.engine.reply import CallArguments, CallEnd, CallStart
from antiphon.engine.tickets import Priority
from antiphon.plugin import AudioChunk, Stream, Ticket

_WORD = re.compile(r"\s*\S+")
_WORD_SAMPLES = plugin.OUTPUT_RATE // 5
_TONE = (0.3 * np.sin(2 * np.pi * 440 * np.arange(_WORD_SAMPLES) / plugin.OUTPUT_RATE)).astype(np.float32)


class _CopyJob(plugin.Job):
    """Copies `source` to `output`, an item a step, once the streams that it comes `after` have ended."""

    def __init__(self, ticket: Ticket, source: Stream[Any], after: Sequence[Stream[Any]] = ()) -> None:
        self.source, self.after, self.output = source, after, Stream[Any]()
        super().__init__(ticket, [source, *after], [self.output])


class _CopyStage(plugin.Stage[_CopyJob, None]):
    name, lane = "scripted", "cpu"

    def __init__(self, step_seconds: float) -> None:
        self._step_seconds, self.max_batch = step_seconds, 1 if step_seconds else 256

    def ready(self, job: _CopyJob) -> bool:
        has_input = job.source.ended or len(job.source.items) > len(job.output.items)
        return has_input and all(stream.ended for stream in job.after)

    def step(self, jobs: list[_CopyJob]) -> list[None]:
        time.sleep(self._step_seconds)
        return [None] * len(jobs)

    def record(self, job: _CopyJob, result: None) -> None:
        if (copied := len(job.output.items)) < len(job.source.items):
            job.output.append(job.source.items[copied])
        else:
            job.finish()


class _Models(plugin.Recogniser, plugin.Thinker, plugin.Synthesiser):
    """Hears "hello there" in any sound, always gives the same reply, and speaks a word as 0.2 s of tone."""

    voices = ("tone",)

    def __init__(self, scheduler: plugin.Scheduler, reply: str, step_seconds: float) -> None:
        self.words = _WORD.findall(reply)
        self._scheduler, self._stage = scheduler, _CopyStage(step_seconds)

    def copy(self, ticket: Ticket, source: Stream[Any], after: Sequence[Stream[Any]] = ()) -> Stream[Any]:
        return self._scheduler.submit(self._stage, _CopyJob(ticket, source, after)).output

    def listen(self, options: plugin.ListenOptions) -> plugin.Listener:
        return _Listener(self)

    def open(self) -> plugin.Dialogue:
        return _Dialogue(self)

    def speak(self, text: Stream[str], voicing: plugin.Voicing, ticket: Ticket) -> Stream[AudioChunk]:
        spoken = 0  # characters

        def tones(pieces: list[str], _: bool) -> Iterator[AudioChunk]:
            nonlocal spoken
            for word in _WORD.findall("".join(pieces)):
                spoken += len(word)
                yield AudioChunk(_TONE, marks=((len(_TONE), spoken),))

        return self.copy(ticket, text.transform(tones))

    def held(self) -> dict[str, int]:
        return {"jobs": self._scheduler.jobs}


class _Listener(plugin.Listener):
    def __init__(self, models: _Models) -> None:
        self.hypotheses = Stream.of("hello there")
        self._models, self._pieces = models, [np.zeros(0, np.float32)]

    def append(self, samples: Any) -> None:
        self._pieces.append(samples)

    def take(self, ticket: Ticket) -> plugin.Speech:
        transcript = self._models.copy(ticket, Stream.of("hello", " there"))
        return plugin.Speech(np.concatenate(self._pieces), transcript)

    def close(self) -> None:
        self._pieces.clear()


class _Dialogue(plugin.Dialogue):
    def __init__(self, models: _Models) -> None:
        self._models = models

    def prepare(self, prompt: plugin.Prompt, listener: plugin.Listener | None = None) -> None:
        """There is no cache to fill."""

    def reply(self, prompt: plugin.Prompt, options: plugin.ReplyOptions, ticket: Ticket) -> plugin.Reply:
        parts = prompt.messages[-1].parts if prompt.messages else ()
        transcripts = [part.transcript for part in parts if isinstance(part, plugin.Speech)]
        words: Stream[Any] = Stream.of(*self._models.words[: options.max_tokens])
        if prompt.tools and transcripts:
            words = Stream.of(CallStart(prompt.tools[0].name), CallArguments("{}"), CallEnd())
        return plugin.Reply(self._models.copy(ticket, words, after=transcripts))

    def close(self) -> None:
        """The cascade cancels the reply."""


async def _load(reply: str, step_seconds: float, given: plugin.Scheduler) -> plugin.Recipe:
    await given.close()  # it is paced for real models, and differently on each device
    scheduler = plugin.Scheduler()
    models = _Models(scheduler, reply, step_seconds)
    if step_seconds:  # a turn's worth, as real models warm up
        await models.copy(Ticket(Priority.OFFLINE), Stream.of(*models.words, *models.words)).collect()
    return plugin.Cascade("scripted", scheduler, models, models, models)


plugin.register("scripted", partial(_load, "Hello, how can I help you?", 0.0))
plugin.register("scripted-thinker", lambda scheduler: _Models(scheduler, "Hello.", 0.0))
plugin.register("scripted-voice", lambda scheduler: _Models(scheduler, "Hello.", 0.0))
plugin.register("scripted-slow", partial(_load, "word " * 30, 0.01))
