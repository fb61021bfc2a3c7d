"""Sampling on the device. Randomness comes from the host, so a seed gives the same tokens in any batch."""

from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

import torch
from torch import Tensor

from antiphon.engine.prompt import Sampling
from antiphon.kernels.graphs import Graphed, bucket
from antiphon.kernels.triton import run_on

R = TypeVar("R")
Sampler = Callable[[Tensor, Tensor], Tensor]  # as `sample`

CANDIDATES = 64  # the top_k of a sampling that has none, and the most that the Triton kernel takes

_ALL = 1 << 24
_WIDTHS = (CANDIDATES, 256, 4096, _ALL)  # few, since each needs graphs of its own


def controls(sampling: Sampling, draw: float) -> tuple[float, float, float, float]:
    """One row for `sample`, with `draw` uniform in [0, 1)."""
    temperature = 1.0 if sampling.temperature is None else sampling.temperature
    top_k = CANDIDATES if sampling.top_k is None else sampling.top_k if 0 < sampling.top_k < _ALL else _ALL
    if temperature < 1e-4:
        temperature, top_k = 1.0, 1
    return temperature, top_k, 1.0 if sampling.top_p is None else max(sampling.top_p, 1e-6), draw


def penalise(logits: Tensor, seen: Tensor, penalty: Tensor) -> Tensor:
    """Make the tokens that the boolean mask `seen` marks less likely, by `penalty` [rows, 1]."""
    return torch.where(seen, torch.where(logits < 0, logits * penalty, logits / penalty), logits)


def candidates_for(rows: Tensor) -> int:
    """Enough for every top_k among these `controls`, which are on the host."""
    return bucket(int(rows.numpy()[..., 1].max()), _WIDTHS)


class SamplingGraph(Generic[R]):
    """`Graphed`, for a function whose first argument is a `Sampler`.

    A call begins with its `controls`. A top_k above CANDIDATES has graphs of its own, captured at first use.
    """

    def __init__(self, function: Callable[..., R], device: torch.device, *, capture: bool = True) -> None:
        self._graphs = {
            width: Graphed(partial(function, partial(sample, candidates=width)), device, capture=capture)
            for width in _WIDTHS
        }
        self.captures, self.size_for = self._graphs[CANDIDATES].captures, self._graphs[CANDIDATES].size_for

    def __call__(self, rows: Tensor, *inputs: Tensor) -> R:
        return self._graphs[candidates_for(rows)](rows, *inputs)


def sample(logits: Tensor, rows: Tensor, candidates: int = CANDIDATES) -> Tensor:
    """A token for each row of logits, given float32 [rows, 4] of `controls`. It can be captured.

    Only the likeliest `candidates` can be drawn: see `candidates_for`.
    """
    if candidates == CANDIDATES and run_on(logits.device):
        from antiphon.kernels.triton import sampling

        with torch.cuda.device_of(logits):
            return sampling.sample(logits, rows, CANDIDATES)
    temperature, top_k, top_p, draw = rows.unsqueeze(-1).unbind(1)
    best, tokens = logits.float().topk(min(candidates, logits.shape[-1]))
    ranks = torch.arange(best.shape[-1], device=logits.device)
    chances = (best / temperature).masked_fill(ranks >= top_k, -torch.inf).softmax(-1)
    reach = chances.masked_fill(chances.cumsum(-1) - chances >= top_p, 0.0).cumsum(-1)
    rank = (reach < draw * reach[:, -1:]).sum(-1, keepdim=True)
    return tokens.gather(-1, rank).squeeze(-1)
