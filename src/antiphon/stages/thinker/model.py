"""A loaded language model: embeddings, decoder, head, and how its prompts are generated."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from antiphon.checkpoints.tokenizer import CheckpointTokenizer
from antiphon.engine.prompt import Sampling
from antiphon.kernels.graphs import pad_rows, to_host
from antiphon.kernels.linear import Linear
from antiphon.kernels.sampling import SamplingGraph, candidates_for, controls, penalise, sample
from antiphon.layers.decoder import STEP_SIZES, Decoder, States
from antiphon.stages.decoder.batch import Batch
from antiphon.stages.thinker.grammar import Grammars
from antiphon.stages.thinker.rendering import Renderer

MAX_BATCH = 64


@dataclass(frozen=True)
class SamplingRequest:
    """How to sample one reply's next token."""

    sampling: Sampling
    draw: float  # uniform in [0, 1)
    generated: list[int]  # what the repetition penalty applies to
    allowed: Tensor | None  # a mask of the vocabulary
    spoken: bool = False  # whether the reply has a voice


class LanguageModel:
    """A decoder with its embeddings, head and prompt format. A loader builds it; `LanguageStage` runs it.

    With `forced_tokens`, stop tokens are ignored and every reply has that length. `image_levels` is how
    many of the first layers an image adds to. `keeps_states` is for a talker that takes the final state
    of each position.
    """

    def __init__(
        self,
        decoder: Decoder,
        embeddings: Tensor,
        head: Linear,
        renderer: Renderer,
        *,
        stops: Collection[int],
        sampling: Sampling,
        forced_tokens: int | None = None,
        image_levels: int = 0,
        keeps_states: bool = False,
    ) -> None:
        self.decoder = decoder
        self.embeddings = embeddings
        self.head = head
        self.renderer = renderer
        self.tokenizer = tokenizer = renderer.tokenizer
        self.vocabulary = len(embeddings)
        self.stops = stops
        self.sampling = sampling
        self.forced_tokens = forced_tokens
        self.keeps_states = keeps_states
        self._image_levels = image_levels
        self.grammars: Grammars | None = None
        if isinstance(tokenizer, CheckpointTokenizer):
            self.grammars = Grammars(tokenizer, self.vocabulary, stops, renderer.calls)
        self._sample = SamplingGraph(
            lambda draw, rows, states: draw(head(states), rows), decoder.placement.device
        )

    def embed(self, tokens: Sequence[int]) -> Tensor:
        ids = torch.tensor(tokens).to(self.embeddings.device, non_blocking=True)
        placement = self.decoder.placement  # the embeddings may be in host memory
        return self.embeddings[ids].to(placement.device, placement.dtype, non_blocking=True)

    def run(self, batch: Batch[Any]) -> States:
        return batch.run(self.decoder, self.embed([max(row, 0) for row in batch.rows]))

    def next_tokens(self, states: Tensor, requests: Sequence[SamplingRequest]) -> list[int]:
        rows = torch.tensor([controls(request.sampling, request.draw) for request in requests])
        if any(
            request.allowed is not None or request.sampling.repetition_penalty not in (None, 1)
            for request in requests
        ):
            logits = [
                _adjust(row, request)
                for row, request in zip(self.head(states).float(), requests, strict=True)
            ]
            return sample(torch.stack(logits), rows.to(states.device), candidates_for(rows)).tolist()
        size = self._sample.size_for(len(requests), STEP_SIZES)
        spare = rows[:1].expand(size - len(requests), -1)
        tokens = self._sample(torch.cat([rows, spare]), pad_rows(states, size))
        return to_host(tokens[: len(requests)]).tolist()

    @torch.inference_mode()
    def capture(self) -> None:
        self.decoder.capture(self._image_levels)
        for size in (size for size in STEP_SIZES if self._sample.captures and size <= MAX_BATCH):
            self.next_tokens(self.embed([0] * size), [SamplingRequest(Sampling(), 0.0, [], None)] * size)


def _adjust(logits: Tensor, request: SamplingRequest) -> Tensor:
    if request.allowed is not None:  # no penalty here: JSON has to repeat itself
        return logits.masked_fill(~request.allowed.to(logits.device), -torch.inf)
    seen = torch.zeros_like(logits, dtype=torch.bool)
    seen[request.generated] = True
    return penalise(logits, seen, logits.new_tensor(request.sampling.repetition_penalty or 1.0))
