"""The decoder stages of a language model."""

from itertools import islice

from torch import Tensor

from antiphon.errors import RequestError
from antiphon.layers.decoder import States
from antiphon.stages.decoder.batch import Batch, J
from antiphon.stages.decoder.sequence import PrefixCache, common_length
from antiphon.stages.decoder.stage import DecoderStage, R
from antiphon.stages.thinker.completeness import completeness
from antiphon.stages.thinker.context import DialogueSequence
from antiphon.stages.thinker.jobs import ReplyJob, ThinkerJob
from antiphon.stages.thinker.model import MAX_BATCH, LanguageModel
from antiphon.stages.thinker.output import ReplyDelta
from antiphon.stages.thinker.rendering import Rendered

_SHORT_STEP_ROWS = 16
_SPARE_SECONDS = 0.3  # of audio, which outlast a full step of prefill and the next phrase's synthesis
_DEEP_ROWS = 512  # of context, past which attention makes each row markedly slower on a CPU


class LanguageStage(DecoderStage[J, R]):
    """A decoder stage whose rows are a `LanguageModel`'s tokens, for turns and for duplex calls.

    A sequence belongs to its conversation, and may be evicted whenever it is outside the current batch.
    """

    name = "thinker"
    max_batch = MAX_BATCH

    def __init__(self, model: LanguageModel, prefix_cache: PrefixCache | None = None) -> None:
        super().__init__(model.decoder.pool, model.decoder.placement, prefix_cache)
        self.model = model

    def prepare(self, job: J) -> None:
        self.prefix_cache.add(job.sequence)

    def forward(self, batch: Batch[J]) -> Tensor:
        states = self.model.run(batch)
        self._keep_states(batch, states)
        return states.final

    def close(self, job: J) -> None:
        """The conversation keeps the sequence."""

    def _start(self, job: J, prompt: Rendered, reusable: int) -> None:
        """Give the job a prompt. Up to `reusable` rows come from its own cache or another's."""
        job.rows, job.blocks = list(prompt.keys), prompt.blocks
        job.reuse_prefix(reusable)
        self.prefix_cache.borrow(job.sequence, prompt.keys[:reusable])

    def _keep_states(self, batch: Batch[J], states: States) -> None:
        """Copy what must outlast the step, since the decoder reuses its outputs."""
        for job, rows in batch.slices.items() if self.model.keeps_states else ():
            job.sequence.states += states.final[rows].clone().unbind()


class ThinkerStage(LanguageStage[ThinkerJob, ReplyDelta]):
    """Prefills and answers the prompts of turn-based conversations. `LocalDialogue` submits its jobs."""

    def __init__(self, model: LanguageModel) -> None:
        super().__init__(model)
        self.step_rows = 128 if model.decoder.placement.cuda else 64

    def ready(self, job: ThinkerJob) -> bool:
        return job.unblocked and (job.stale or job.unread > 0)

    def gather(self, jobs: list[ThinkerJob]) -> list[ThinkerJob]:
        """Decode rows join any step, at almost no cost. On a GPU so do prefills, if one leads it.

        On a CPU each row has a cost, and they join only a prefill of their own priority.
        But a reply's short prefill also joins a decoding reply that has audio to spare. Or it would
        wait for that reply's whole phrase, and the two would share none of their tokens' steps.
        """
        leader, *others = jobs
        batch = [leader, *(job for job in others if job.decoding)]
        on_cpu, priority = self.device.type == "cpu", leader.ticket.priority
        if not leader.decoding:
            prefills = (job for job in others if not job.decoding)
            batch += (job for job in prefills if not on_cpu or job.ticket.priority is priority)
        elif on_cpu and leader.ticket.slack() > _SPARE_SECONDS:
            waiting = (job for job in others if isinstance(job, ReplyJob) and not job.decoding)
            batch += islice((job for job in waiting if not self._is_slow(job)), 1)
        return batch[: self.max_batch]

    def rank(self, job: ThinkerJob) -> int:
        return 2 if self._is_slow(job) else not job.decoding

    def budget(self, jobs: list[ThinkerJob]) -> int:
        """A step cannot be interrupted, and on a CPU a full one of a long prompt holds other calls up."""
        slow = [job.sequence for job in jobs if self._is_slow(job)]
        if not (slow and self.prefix_cache.has_other_callers(slow[0])):
            return self.step_rows
        rows = _SHORT_STEP_ROWS // 2 if len(slow[0].rows) > 2 * _DEEP_ROWS else _SHORT_STEP_ROWS
        return min(rows + sum(job.unread for job in jobs if not self._is_slow(job)), self.step_rows)

    def close(self, job: ThinkerJob) -> None:
        if isinstance(job, ReplyJob):
            job.sequence.replying = False

    def prepare(self, job: ThinkerJob) -> None:
        super().prepare(job)
        job.sequence.replying = isinstance(job, ReplyJob)
        if not job.stale:
            return
        job.rendered = job.render()
        self._start(job, job.rendered, job.reusable_rows())
        if isinstance(job, ReplyJob):
            job.start_output()

    def sample(self, states: Tensor, jobs: list[ThinkerJob]) -> list[ReplyDelta | Exception]:
        outputs = [job.output for job in jobs if job.output]
        tokens = self.model.next_tokens(states, [output.sampling_request() for output in outputs])
        deltas: list[ReplyDelta | Exception] = []
        for output, token in zip(outputs, tokens, strict=True):
            try:
                deltas.append(output.accept(token))
            except RequestError as error:  # one caller's tools must not fail the others' replies
                deltas.append(error)
        return deltas

    def record(self, job: ThinkerJob, delta: ReplyDelta | None) -> None:
        job.record(delta)

    def release_dialogue(self, sequence: DialogueSequence) -> None:
        """Its instructions and tools stay cached for the next call. Nothing that a caller said does."""
        self.prefix_cache.keep(sequence, common_length(sequence.rows, sequence.window.preamble))
        self.release(sequence)

    def held(self) -> dict[str, int]:
        return {"thinker_contexts": len(self.prefix_cache), **super().held()}

    def _is_slow(self, job: ThinkerJob) -> bool:
        usual = self.step_rows // 2 if len(job.sequence.rows) > _DEEP_ROWS else self.step_rows
        return self.device.type == "cpu" and job.unread > usual

    def _keep_states(self, batch: Batch[ThinkerJob], states: States) -> None:
        super()._keep_states(batch, states)
        for job, block, source, target in batch.block_parts():
            job.sequence.keep_tapped(block, source.start, states.tapped[target])
        for job, rows in batch.slices.items():
            if isinstance(job, ReplyJob) and job.last_word:
                row = rows.start + job.last_word - len(job.sequence.rows)
                if rows.start <= row < rows.stop:
                    job.estimate = completeness(self.model, states.final[row])
