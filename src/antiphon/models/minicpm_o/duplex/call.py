"""A full-duplex call: each second of audio goes through the encoder, the thinker and maybe the talker."""

import asyncio
import logging
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from antiphon.engine.duplex import Duplex
from antiphon.engine.prompt import INPUT_RATE, Prompt, ReplyOptions, Samples, Sampling, Voicing
from antiphon.engine.reply import Reply
from antiphon.engine.scheduler import Scheduler
from antiphon.engine.tickets import Cancelled, Ticket
from antiphon.errors import RequestError
from antiphon.models.minicpm_o.duplex.encoder_stage import DuplexEncoder, EncoderState
from antiphon.models.minicpm_o.duplex.history import History
from antiphon.models.minicpm_o.duplex.sampler import SamplerState
from antiphon.models.minicpm_o.duplex.synthesiser import Turn, speak_turn
from antiphon.models.minicpm_o.duplex.thinker import UnitJob, UnitThinker
from antiphon.models.minicpm_o.duplex.units import DuplexVocabulary, Unit
from antiphon.models.minicpm_o.synthesiser import MiniCPMSynthesiser
from antiphon.stages.decoder.block import EmbeddingBlock

log = logging.getLogger(__name__)

_OPENING_SECONDS = 3  # in which the model only listens, as in the reference implementation
_FASTEST = 2  # times real time: enough to catch up, while a flood costs no more than that many callers


@dataclass(frozen=True)
class DuplexModel:
    """The stages and defaults that all duplex calls share."""

    encoder: DuplexEncoder
    thinker: UnitThinker
    synthesiser: MiniCPMSynthesiser  # with this mode's voice encoders and sampling
    vocabulary: DuplexVocabulary
    sampling: Sampling
    scheduler: Scheduler

    async def warm_up(self) -> None:
        await self.scheduler.run_on(self.encoder.lane, self.encoder.capture)
        await self.scheduler.run_on(self.thinker.lane, self.thinker.capture)


class DuplexCall(Duplex):
    """MiniCPM-o's `Duplex`. Its task makes a `Unit` of each second, and a `Turn` of units with words."""

    def __init__(self, model: DuplexModel, ticket: Ticket) -> None:
        super().__init__()
        self._model, self._ticket = model, ticket
        self._prompt, self._options = Prompt(), ReplyOptions()
        self._encoder_state, self._sampler_state = EncoderState(), SamplerState(model.sampling)
        self._history = History(model.vocabulary.tokenizer, model.thinker.pool.context)
        self._sequence = model.thinker.new_sequence()
        self._voice: tuple[bytes, EmbeddingBlock] | None = None
        self._seconds: deque[Samples] = deque()
        self._remainder: Samples = np.zeros(0, np.float32)  # short of a second
        self._arrived = asyncio.Event()
        self._units = 0
        self._in_turn = False  # as the thinker has it
        self._must_listen = False
        self._turn: Turn | None = None  # the latest
        self._reply: Reply | None = None  # that turn's, once it is taken
        self._taken = asyncio.Event()
        self._task = asyncio.create_task(self._run())

    @property
    def backlog(self) -> float:
        return len(self._seconds) + len(self._remainder) / INPUT_RATE

    @property
    def has_begun(self) -> bool:
        return self._turn is not None and self._turn.ticket is None

    def configure(self, prompt: Prompt, options: ReplyOptions) -> None:
        self._prompt, self._options = prompt, options
        sampling = options.sampling.over(self._model.sampling)
        if sampling.seed != self._sampler_state.sampling.seed:
            self._sampler_state.random.seed(sampling.seed)
        self._sampler_state.sampling = sampling

    def append(self, samples: Samples) -> None:
        samples = np.concatenate([self._remainder, samples], dtype=np.float32)
        whole = len(samples) - len(samples) % INPUT_RATE
        self._seconds.extend(samples[:whole].reshape(-1, INPUT_RATE))
        self._remainder = samples[whole:]
        if whole:
            self._arrived.set()

    def clear(self) -> None:
        self._seconds.clear()
        self._remainder = self._remainder[:0]

    def reply(self, ticket: Ticket) -> Reply:
        turn, voicing = self._turn, self._options.voicing
        assert turn and not turn.ticket
        turn.ticket = ticket
        ticket.watch(lambda: self._abort_turn(turn, Cancelled()) if ticket.cancelled else None)
        audio = speak_turn(self._model.synthesiser, turn, voicing, ticket) if voicing else None
        self._reply = replace(turn.reply, audio=audio)
        self._taken.set()
        return self._reply

    def close(self) -> None:
        self._task.cancel()
        self._ticket.cancel()
        if self._turn and self._turn.ticket:
            self._turn.ticket.cancel()
        thinker = self._model.thinker
        self._model.scheduler.between_steps(thinker.lane, lambda: thinker.release(self._sequence))

    async def _run(self) -> None:
        while True:
            await self._drain_ended_turn()
            if not self._seconds:
                self._arrived.clear()
                await self._arrived.wait()
                continue
            # Beforehand, so that speech in progress is due first, and waiting calls come to share steps.
            self._ticket.deliver(1 / _FASTEST)
            try:
                await self._advance(self._seconds.popleft())
            except Cancelled:
                return
            except Exception as error:
                if not isinstance(error, RequestError) and not self.error:
                    log.exception("a duplex call lost a second")
                self.error = error.with_traceback(None)
                if self._turn:
                    self._abort_turn(self._turn, self.error)
            else:
                self.error = None
            self._notify()

    async def _drain_ended_turn(self) -> None:
        """A call holds one of the vocoder's slots at most, however fast its audio comes."""
        if self._turn and self._turn.groups.ended:
            await self._taken.wait()
            if self._reply and self._reply.audio:
                with suppress(Exception):  # whoever took the reply is told
                    await self._reply.audio.collect()
            self._turn = self._reply = None

    async def _advance(self, samples: Samples) -> None:
        model, history, submit = self._model, self._history, self._model.scheduler.submit
        clip = await self._encode_voice(self._options.voicing or Voicing())
        history.open(self._prompt.instructions, clip)
        heard = model.encoder.submit(model.scheduler, (self._encoder_state, samples), self._ticket)
        (block,) = await heard.collect()
        unit = Unit(model.vocabulary, block, self._in_turn)
        history.make_room(unit, self._prompt.truncation)
        if forced := self._must_listen or self._units < _OPENING_SECONDS:
            unit.listen()
        job = UnitJob(
            self._units, unit, history.render(unit), self._sequence, self._sampler_state, self._ticket
        )
        states = await submit(model.thinker, job).states.collect()
        history.units.append(unit)
        self._units, self._in_turn = self._units + 1, unit.in_turn
        if forced or self._must_listen:  # or its turn was aborted while this unit was sampled
            self._must_listen = unit.in_turn
            return
        if not self._turn and model.vocabulary.text(unit.words).strip():
            self._turn = self._begin_turn(job)
        if turn := self._turn:
            most = self._options.max_tokens
            if not unit.ends_turn and most and turn.reply.outcome.output_tokens + len(unit.words) >= most:
                turn.reply.outcome.reason, self._must_listen = "length", True
            turn.say(unit.words, states, last=unit.ends_turn or self._must_listen)

    async def _encode_voice(self, voicing: Voicing) -> EmbeddingBlock:
        voices = self._model.synthesiser.voice_encoders
        clip = voices.clip_of(voicing)
        if not self._voice or self._voice[0] != clip.digest:
            # Started here, so that the first reply need not wait for it.
            voices.for_vocoder(clip, self._ticket)
            (block,) = await voices.for_thinker(clip, self._ticket).blocks.collect()
            self._voice = clip.digest, block
        return self._voice[1]

    def _begin_turn(self, job: UnitJob) -> Turn:
        turn = Turn(self._model.vocabulary)
        outcome = turn.reply.outcome
        outcome.cached_tokens = job.unit_start
        outcome.input_tokens = job.unit_start + 1 + len(job.unit.audio.rows)
        outcome.input_audio_tokens = sum(len(block.rows) for block in job.blocks.values())
        self._taken.clear()
        return turn

    def _abort_turn(self, turn: Turn, error: Exception) -> None:
        if not turn.groups.ended:
            self._must_listen = True
            turn.end(error)
