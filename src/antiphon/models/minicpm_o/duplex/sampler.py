"""Sampling in duplex mode: first whether the unit ends, and only then a token."""

import random
from collections import deque
from collections.abc import Sequence

import torch
from torch import Tensor

from antiphon.engine.prompt import Sampling
from antiphon.kernels.graphs import pad_rows, to_host
from antiphon.kernels.linear import Linear
from antiphon.kernels.sampling import Sampler, SamplingGraph, controls, penalise
from antiphon.models.minicpm_o.duplex.units import ControlTokens

BATCH_SIZES = (1, 4, 16, 64)

_PENALTY_WINDOW = 512  # tokens
_TURN_END_PENALTY = 1.1


class SamplerState:
    """One call's sampling settings, random numbers and recent tokens."""

    def __init__(self, sampling: Sampling) -> None:
        self.sampling = sampling
        self.random = random.Random(sampling.seed)
        self.recent: deque[int] = deque(maxlen=_PENALTY_WINDOW)


class DuplexSampler:
    """Samples each call's next token in one graph. A unit's end is drawn at the model's own odds."""

    def __init__(
        self, head: Linear, vocabulary: int, ids: ControlTokens, banned: list[int], device: torch.device
    ) -> None:
        self._head, self._vocabulary, self._ids = head, vocabulary, ids
        tokens = torch.arange(vocabulary)
        self._banned = torch.isin(tokens, torch.tensor([*banned, ids.padding, ids.chunk_end])).to(device)
        self._is_turn_end = (tokens == ids.turn_end).to(device)
        self._turn_end_penalty = torch.tensor(_TURN_END_PENALTY, device=device)
        self._graph = SamplingGraph(self._draw, device)

    def capture(self, state: Tensor) -> None:
        for rows in reversed(BATCH_SIZES) if self._graph.captures else ():
            self._graph(*self._blank(rows), pad_rows(state, rows))

    def __call__(self, states: Tensor, calls: Sequence[SamplerState]) -> list[int]:
        size = self._graph.size_for(len(calls), BATCH_SIZES)
        settings, recent = self._blank(size)
        for state, setting, row in zip(calls, settings.numpy(), recent.numpy(), strict=False):
            sampling, draw = state.sampling, state.random.random
            setting[:] = *controls(sampling, draw()), sampling.repetition_penalty or 1.0, draw()
            row[: len(state.recent)] = state.recent
        return to_host(self._graph(settings, recent, pad_rows(states, size))).tolist()[: len(calls)]

    def _draw(self, sample: Sampler, settings: Tensor, recent: Tensor, states: Tensor) -> Tensor:
        logits, end = self._head(states).float(), self._ids.chunk_end
        greedy, penalty, chance = settings[:, 1] == 1, settings[:, 4:5], settings[:, 5]
        ends = torch.where(greedy, logits.argmax(-1) == end, chance < logits.softmax(-1)[:, end])
        # Negative logits are divided too, as in the reference implementation.
        divisors = logits.new_ones(len(logits), self._vocabulary + 1)
        logits = logits / divisors.scatter_(1, recent, penalty.expand_as(recent))[:, :-1]
        logits = penalise(logits, self._is_turn_end, self._turn_end_penalty)
        return sample(logits.masked_fill_(self._banned, -torch.inf), settings[:, :4]).masked_fill_(ends, end)

    def _blank(self, rows: int) -> tuple[Tensor, Tensor]:
        """Each row's sampling controls, penalty and draw for the unit's end; and its recent tokens."""
        return torch.ones(rows, 6), torch.full((rows, _PENALTY_WINDOW), self._vocabulary)
