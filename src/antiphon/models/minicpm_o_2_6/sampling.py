"""Draws the codes of a frame as ChatTTS does: top-p before top-k, and from three candidates at least.

At the talker's low temperatures the shared sampler's order would often leave only the likeliest code.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from antiphon.engine.prompt import Sampling
from antiphon.kernels.graphs import Graphed, pad_rows, to_host
from antiphon.kernels.sampling import controls, penalise
from antiphon.models.minicpm_o_2_6.config import CODEBOOKS, END_CODE

Frame = tuple[int, ...]

BATCH_SIZES = (1, 4, 16, 64)
TEMPERATURE = 0.3  # the makers', for the finer codes
PENALTY_WINDOW = 16  # frames

_TEMPERATURE_SHARES = (1 / 3, 1, 1 / 3, 1)
_FEWEST_CANDIDATES = 3
_LIKELIEST = 1e-30  # as a draw


@dataclass(frozen=True)
class FrameRequest:
    """How to draw one frame."""

    sampling: Sampling
    draws: Sequence[float]  # uniform in [0, 1), one for each code
    recent: Sequence[Frame]  # at most PENALTY_WINDOW. With none, every code is a candidate
    offers_end: bool  # whether the end code is a candidate
    may_end: bool  # if not, an end code that is drawn gives way to the likeliest other


class FrameSampler:
    def __init__(self, heads: Tensor) -> None:
        """`heads` is [codebooks, codes, width], in float32."""
        self._heads = heads
        self._graph = Graphed(self._draw, heads.device)

    def capture(self, dtype: torch.dtype) -> None:
        for rows in reversed(BATCH_SIZES) if self._graph.captures else ():
            self(self._heads.new_zeros(rows, self._heads.shape[-1], dtype=dtype), [])

    def __call__(self, states: Tensor, requests: Sequence[FrameRequest]) -> list[Frame]:
        size = self._graph.size_for(len(states), BATCH_SIZES)
        settings, recent = torch.ones(size, CODEBOOKS, 7), torch.full((size, PENALTY_WINDOW, CODEBOOKS), -1)
        for request, rows, frames in zip(requests, settings.numpy(), recent.numpy(), strict=False):
            rows[:] = _settings(request)
            if request.recent:
                frames[: len(request.recent)] = request.recent
        codes = to_host(self._graph(settings, recent, pad_rows(states, size)))
        return [tuple(frame) for frame in codes[: len(requests)].tolist()]

    def _draw(self, settings: Tensor, recent: Tensor, states: Tensor) -> Tensor:
        temperature, top_k, top_p, draw, penalty, offers_end, may_end = settings[..., None].unbind(2)
        logits = (self._heads @ states.float().T).permute(2, 0, 1) / temperature
        numbers = torch.arange(logits.shape[-1], device=logits.device)
        repeats = (recent[..., None] == numbers).sum(1)
        logits, codes = penalise(logits, repeats > 0, penalty**repeats).sort(descending=True)
        chances = logits.softmax(-1)
        likely = (chances.cumsum(-1) - chances <= top_p) & (numbers < top_k)
        kept = (likely | (numbers < _FEWEST_CANDIDATES)) & ((codes != END_CODE) | (offers_end > 0))
        reach = logits.masked_fill(~kept, -torch.inf).softmax(-1).cumsum(-1)
        drawn = codes.gather(-1, (reach < draw * reach[..., -1:]).sum(-1, keepdim=True))
        other = codes.gather(-1, (codes[..., :1] == END_CODE).long())
        return torch.where((drawn == END_CODE) & (may_end == 0), other, drawn)[..., 0]


def _settings(request: FrameRequest) -> list[tuple[float, ...]]:
    """A draw is never 0, which could fall on a code that is barred."""
    temperature, top_k, top_p, _ = controls(request.sampling, 0.0)
    draws = [_LIKELIEST if top_k == 1 else 1 - draw for draw in request.draws]
    if not request.recent:
        top_k, top_p = END_CODE + 1, 2.0
    penalty = request.sampling.repetition_penalty or 1.0
    return [
        (temperature * share, top_k, top_p, draw, penalty, request.offers_end, request.may_end)
        for share, draw in zip(_TEMPERATURE_SHARES, draws, strict=True)
    ]
