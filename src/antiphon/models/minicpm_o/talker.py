"""MiniCPM-o's talker, which turns the thinker's tokens and states into codes, a group at a time."""

import random
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from antiphon.checkpoints.weights import Weights
from antiphon.engine.prompt import Sampling
from antiphon.engine.streams import Stream
from antiphon.engine.tickets import Ticket
from antiphon.errors import SetupError
from antiphon.kernels.graphs import pad_rows, to_host
from antiphon.kernels.sampling import Sampler, SamplingGraph, controls, penalise
from antiphon.layers.convolution import normed_weight
from antiphon.layers.decoder import Decoder
from antiphon.layers.transformer import feed_forward
from antiphon.stages.decoder.batch import Batch, DecoderJob
from antiphon.stages.decoder.block import EmbeddingBlock
from antiphon.stages.decoder.sequence import CachedSequence
from antiphon.stages.decoder.stage import DecoderStage
from antiphon.stages.speech.runaway import most_frames, report_runaway
from antiphon.stages.thinker.jobs import Generation

GROUP = 10  # tokens
MOST_GROUP_CODES = 500
LONGEST_GROUP = GROUP + 2 + MOST_GROUP_CODES  # rows

_CODES_PER_SECOND = 25
_PENALTY_WINDOW = 16  # codes
_BATCH_SIZES = (1, 4, 16, 64)


@dataclass(frozen=True)
class Group:
    """Text tokens with the thinker's state for each, and limits on the codes that speak them."""

    tokens: list[int]
    states: list[Tensor]
    last: bool
    ends_text: bool = False  # whether the talker is told so
    most_codes: int | None = None
    may_stop: bool = True  # short of the most
    seamless: bool = False  # it follows all that went before, even a code that reached the limit


class GroupedSpeechJob(DecoderJob, ABC):
    """Speaks one group of text after another into `codes`. A subclass says where the groups come from."""

    def __init__(
        self,
        inputs: Sequence[Stream[Any]],
        sequence: CachedSequence,
        sampling: Sampling,
        most_codes: int | None,
        ticket: Ticket,
    ) -> None:
        self.codes: Stream[int] = Stream()
        self.breaks: Stream[int] = Stream()  # how many codes there were at the end of each group
        super().__init__(ticket, sequence, inputs, [self.codes, self.breaks])
        self.sampling, self.most_codes = sampling, most_codes
        self.random = random.Random(sampling.seed)
        self.group = Group([], [], False)  # the latest
        self.group_text: EmbeddingBlock | None = None  # its rows
        self.group_codes = range(0)  # from its first code to the most that it may have
        self.tokens_read = 0
        self.speaking = False  # whether the group goes on

    @property
    @abstractmethod
    def has_group(self) -> bool: ...

    @abstractmethod
    def next_group(self) -> Group: ...

    @property
    def penalised(self) -> list[int]:
        """The codes to whose last few the repetition penalty applies."""
        return self.codes.items


class TalkerJob(GroupedSpeechJob):
    """Reads a reply ten tokens at a time."""

    def __init__(
        self,
        generation: Generation,
        sequence: CachedSequence,
        sampling: Sampling,
        most_codes: int | None,
        ticket: Ticket,
    ) -> None:
        super().__init__([generation.spoken, generation.states], sequence, sampling, most_codes, ticket)
        self.generation = generation
        self._read = 0  # tokens

    @property
    def has_group(self) -> bool:
        """A group needs a token after it too, since the last one is marked."""
        tokens, states, end = self.generation.spoken, self.generation.states, self._read + GROUP
        return states.ended or (len(states.items) >= end and len(tokens.items) > end)

    def next_group(self) -> Group:
        states, ended = self.generation.states.read(self._read)
        last, states = ended and len(states) <= GROUP, states[:GROUP]
        tokens = self.generation.spoken.items[self._read : self._read + len(states)]
        self._read += len(states)
        return Group(tokens, states, last, ends_text=last)


class Talker(DecoderStage[GroupedSpeechJob, int]):
    """A decoder whose rows alternate between a group of text and the codes that speak it.

    With `codes_per_token`, the end code is never sampled and a group gets that many codes for each token.
    """

    name = "talker"
    max_batch = _BATCH_SIZES[-1]

    def __init__(
        self, decoder: Decoder, weights: Weights, config: dict[str, Any], codes_per_token: int | None = None
    ) -> None:
        super().__init__(decoder.pool, decoder.placement)
        self.decoder, self._codes_per_token = decoder, codes_per_token
        attention = config.get("attention_type", "sliding_recompute")
        if attention not in ("full_attention", "sliding_recompute"):
            raise SetupError(f"the talker's attention_type {attention} is not supported")
        self._slides = attention == "sliding_recompute"  # a group attends only to the one before it
        width, codes = decoder.config.width, config["num_audio_tokens"]
        self._text = weights.tensor("emb_text.weight", config["num_text_tokens"], width)
        markers = config["text_eos_token_id"], config["audio_bos_token_id"]
        # The ids wrap round in a vocabulary that is smaller than the published one.
        self._markers = self._text[[token % len(self._text) for token in markers]]
        outputs = {"linear1": width, "linear2": width}
        self._project = feed_forward(weights / "projector_semantic", config["llm_dim"], outputs, torch.relu)
        self._normalises = config.get("normalize_projected_hidden", False)
        self._codes = weights.tensor("emb_code.0.weight", codes, width)
        self._end = codes - 1
        head = normed_weight(weights / "head_code.0", codes, width)
        self._head = head[: self._end] if codes_per_token else head
        self._sample = SamplingGraph(self._draw, self.device)

    @torch.inference_mode()
    def warm_up(self) -> None:
        self.decoder.capture()
        for rows in reversed(_BATCH_SIZES) if self._sample.captures else ():
            self._sample(*_blank(rows), self._codes.new_zeros(rows, self._codes.shape[1]))

    def ready(self, job: GroupedSpeechJob) -> bool:
        return job.speaking or job.has_group

    def prepare(self, job: GroupedSpeechJob) -> None:
        if not job.speaking:
            self._open_group(job)
        elif not job.unread:
            job.rows.append(job.codes.items[-1])

    def forward(self, batch: Batch[GroupedSpeechJob]) -> Tensor:
        return batch.run(self.decoder, self._codes[self.upload([max(row, 0) for row in batch.rows])]).final

    def sample(self, states: Tensor, jobs: list[GroupedSpeechJob]) -> list[int]:
        size = self._sample.size_for(len(jobs), _BATCH_SIZES)
        settings, recent = _blank(size)
        for job, setting, row in zip(jobs, settings.numpy(), recent.numpy(), strict=False):
            # The reference implementation draws the first code without top-k or top-p.
            sampling = job.sampling if job.codes.items else replace(job.sampling, top_k=None, top_p=None)
            penalty, penalised = sampling.repetition_penalty or 1.0, job.penalised[-_PENALTY_WINDOW:]
            setting[:] = *controls(sampling, job.random.random()), penalty, job.group.may_stop
            row[: len(penalised)] = penalised
        return to_host(self._sample(settings, recent, pad_rows(states, size))).tolist()[: len(jobs)]

    def record(self, job: GroupedSpeechJob, code: int | None) -> None:
        if code is not None and code != self._end:
            job.codes.append(code)
        if code == self._end or len(job.codes.items) not in job.group_codes:
            if job.group_codes and code != self._end and not (job.group.most_codes or self._codes_per_token):
                report_runaway(job.ticket, len(job.codes.items), job.tokens_read)
            job.speaking = False
            job.breaks.append(len(job.codes.items))
        if (job.group.last and not job.speaking) or len(job.codes.items) == job.most_codes:
            job.finish()

    def _open_group(self, job: GroupedSpeechJob) -> None:
        group = job.group = job.next_group()
        previous, codes = job.group_text, job.codes.items
        if previous is None and not group.states:
            return
        job.group_text = text = self._embed_text(group)
        slides = self._slides and not group.seamless
        if previous is not None and (slides or len(job.rows) + LONGEST_GROUP > self.pool.context):
            job.restart([previous, *codes[job.group_codes.start :], text])
        elif group.seamless and codes and len(codes) == job.group_codes.stop:
            job.extend([codes[-1], text])
        else:
            job.extend([text])
        per_token = self._codes_per_token
        job.tokens_read += len(group.tokens)
        # Speech lags its text, so a group may also use what those before it left.
        left = max(most_frames(job.tokens_read, _CODES_PER_SECOND) - len(codes), _CODES_PER_SECOND)
        most = per_token * max(len(group.states), 1) if per_token else min(left, MOST_GROUP_CODES)
        job.group_codes = range(len(codes), len(codes) + (group.most_codes or most))
        job.speaking = True

    def _embed_text(self, group: Group) -> EmbeddingBlock:
        rows = [self._markers[0 if group.ends_text else 1 :]]
        if group.states:
            projected = self._project(torch.stack(group.states).to(self.device, self._text.dtype))
            projected = functional.normalize(projected) if self._normalises else projected
            rows.insert(0, self._text[self.upload(group.tokens)] + projected)
        return EmbeddingBlock(torch.cat(rows))

    def _draw(self, sample: Sampler, settings: Tensor, recent: Tensor, states: Tensor) -> Tensor:
        """The penalty is applied once for each time that a code is among the recent ones."""
        logits = functional.linear(states, self._head).float()
        codes = torch.arange(logits.shape[1], device=logits.device)
        repeats = (recent[..., None] == codes).sum(1)
        logits = penalise(logits, repeats > 0, settings[:, 4:5] ** repeats)
        logits.masked_fill_((codes == self._end) & (settings[:, 5:] == 0), -torch.inf)
        return sample(logits, settings[:, :4])


def _blank(rows: int) -> tuple[Tensor, Tensor]:
    """Each row's sampling controls, its penalty and whether it may stop; and its recent codes."""
    return torch.ones(rows, 6), torch.full((rows, _PENALTY_WINDOW), -1)
