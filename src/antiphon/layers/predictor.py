"""One frame of codes from the talker's state: its own first code, then the predictor's, in one graph."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from antiphon.checkpoints.weights import Weights
from antiphon.engine.prompt import Sampling
from antiphon.kernels.decoder_config import DecoderConfig
from antiphon.kernels.graphs import extended, pad_rows, to_host
from antiphon.kernels.kv_cache import PAGE, Cache, Layout
from antiphon.kernels.linear import Linear
from antiphon.kernels.sampling import Sampler, SamplingGraph, controls, penalise
from antiphon.layers.decoder import Decoder

BATCH_SIZES = (1, 4, 16, 32, 64)
_DRAWN_FRAMES = 64  # at a time, since each draw hands the GIL to another thread

Frame = tuple[int, ...]  # a code from each group
_Advance = Callable[[Tensor, Tensor, Tensor], Tensor]  # text tokens, frames and `Layout.index`, to states


class SamplingState:
    """One utterance's sampling: `samplings` for each draw of a frame, and the seed and penalty of `main`.

    `seen` is the shape of the mask of penalised codes. The speech cannot end within `fewest_frames`.
    """

    def __init__(
        self, samplings: Sequence[Sampling], main: Sampling, seen: tuple[int, ...], fewest_frames: int
    ) -> None:
        self.penalty = main.repetition_penalty or 1.0
        self.seen = np.zeros(seen, bool)
        self.frames = 0
        self._fewest_frames = fewest_frames
        self._controls = np.empty((_DRAWN_FRAMES, len(samplings), 4), np.float32)
        self._controls[:] = [controls(sampling, 0.0) for sampling in samplings]
        self._random = main.generator()

    @property
    def end_bias(self) -> float:
        return -np.inf if self.frames < self._fewest_frames else 0.0

    def start_over(self) -> None:
        self.seen.fill(False)
        self.frames = 0
        self._random = self._random.spawn(1)[0]  # whatever was drawn for frames beyond the end

    def next_controls(self) -> NDArray[np.float32]:
        """The sampling kernel's controls for one frame, with fresh random numbers. It counts the frame."""
        number = self.frames % _DRAWN_FRAMES
        if not number:
            self._controls[..., -1] = self._random.random(self._controls.shape[:2], np.float32)
        self.frames += 1
        return self._controls[number]


def frame_layouts(decoder: Decoder, counts: Iterable[int], rows: int = BATCH_SIZES[-1]) -> list[Tensor]:
    """`Layout.index` on the device for each pass of a frame, in which every row reads `count` vectors.

    Every frame starts afresh, so each row keeps its pages and the layouts never change.
    """
    pool, device = decoder.pool, decoder.placement.device
    caches = [Cache(pool) for _ in range(rows)]
    return [Layout.append(pool, [(cache, count) for cache in caches]).index.to(device) for count in counts]


class FurtherFrames(NamedTuple):
    """How a talker goes on from a step's first frame. Both tensors are [rows, frames, ...], on the host."""

    graph: SamplingGraph[Tensor]  # from `FrameModel.further_graph`
    text: Tensor
    layout: Tensor  # `Layout.index`


class FrameModel(ABC):
    """Samples a frame for each of a talker's states, in one graph. The talker calls it once a step.

    A frame that begins with `end_code` ends the speech.
    """

    embeddings: list[Tensor]  # of each group's codes
    end_code: int
    batch_sizes: Sequence[int] = BATCH_SIZES  # that are captured

    def __init__(self, decoder: Decoder) -> None:
        self._graph = SamplingGraph(
            self._frames, decoder.placement.device, capture=decoder.backend.capturable
        )
        self._spare = self.sampling_state(Sampling(), Sampling())

    def __call__(
        self, states: Tensor, utterances: Sequence[SamplingState], further: FurtherFrames | None = None
    ) -> list[list[Frame]]:
        """Each utterance's next frame, and any `further` ones, even beyond its end."""
        rows = self.rows_for(len(utterances))
        padded = [*utterances, *[self._spare] * (rows - len(utterances))]
        seen = torch.from_numpy(np.array([state.seen for state in padded]))
        drawn, biases = _next_inputs(padded)
        frames = self._graph(torch.from_numpy(drawn), pad_rows(states, rows), seen, torch.from_numpy(biases))
        if further:
            later = zip(*(_next_inputs(padded) for _ in range(further.text.shape[1])), strict=True)
            all_drawn, all_biases = (torch.from_numpy(np.array(part)) for part in later)
            frames = further.graph(all_drawn, frames, seen, all_biases, further.text, further.layout)
        runs = to_host(frames).numpy().reshape(rows, -1, frames.shape[-1])[: len(utterances)].tolist()
        for state, run in zip(utterances, runs, strict=True):
            for frame in run:
                self._note_seen(state, frame)
        return [list(map(tuple, run)) for run in runs]

    def rows_for(self, utterances: int) -> int:
        return self._graph.size_for(utterances, self.batch_sizes)

    def further_graph(self, advance: _Advance) -> SamplingGraph[Tensor]:
        """For a model that penalises only first codes. `advance` is the talker's work on the device."""
        function = partial(self._further_frames, advance)
        return SamplingGraph(function, self.embeddings[0].device, capture=self._graph.captures)

    def capture(self, further: Callable[[int], FurtherFrames | None] = lambda _: None) -> None:
        """`further` gives blank inputs for so many rows."""
        for rows in reversed(self.batch_sizes) if self._graph.captures else ():
            self(self.embeddings[0][:1].repeat(rows, 1), [self._spare] * rows, further(rows))

    @abstractmethod
    def sampling_state(self, first: Sampling, others: Sampling, fewest_frames: int = 0) -> SamplingState:
        """For one utterance: how a frame's first code is sampled, and how the others are."""

    @abstractmethod
    def never_end(self) -> None:
        """Bar the end code from now on."""

    @abstractmethod
    def _frames(self, sample: Sampler, drawn: Tensor, states: Tensor, seen: Tensor, biases: Tensor) -> Tensor:
        """The work on the device. A row of `biases` is the penalty and the end's bias."""

    def _further_frames(
        self, advance: _Advance, sample: Sampler, drawn: Tensor, first: Tensor, *inputs: Tensor
    ) -> Tensor:
        """[rows, frames, groups], with the `first` frame."""
        (seen, biases, text, index), frames = inputs, [first]
        for number in range(len(drawn)):
            seen = seen.scatter(1, frames[-1][:, :1], True)
            states = advance(text[:, number], frames[-1], index[:, number])
            frames.append(self._frames(sample, drawn[number], states, seen, biases[number]))
        return torch.stack(frames, 1)

    def _note_seen(self, state: SamplingState, frame: list[int]) -> None:
        state.seen[frame[0]] = True


def _next_inputs(utterances: Sequence[SamplingState]) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
    """`drawn` and `biases` for one frame."""
    biases = np.array([(state.penalty, state.end_bias) for state in utterances], np.float32)
    return np.array([state.next_controls() for state in utterances]).swapaxes(0, 1).copy(), biases


class Predictor(FrameModel):
    """Qwen3's code predictor: a small decoder that follows the first code with one from each other group.

    `weights` and `config` are the talker's; `codes` and `width` are the shape of its own embeddings.
    """

    def __init__(
        self,
        weights: Weights,
        config: dict[str, Any],
        codes: int,
        width: int,
        max_batch: int = BATCH_SIZES[-1],
    ) -> None:
        self.batch_sizes = extended(BATCH_SIZES, max_batch)
        shape = DecoderConfig.from_json(config["code_predictor_config"], "qwen3")
        groups = config["num_code_groups"]
        self.end_code = config["codec_eos_token_id"]
        own, others = weights / "code_predictor", range(groups - 1)
        self.embeddings = [
            weights.tensor("model.codec_embedding.weight", codes, width),
            *(own.tensor(f"model.codec_embedding.{n}.weight", shape.vocabulary, width) for n in others),
        ]
        self._narrow: Linear = lambda vectors: vectors
        if shape.width != width:
            self._narrow = own.linear("small_to_mtp_projection", width, shape.width, bias=True)
        self._inputs = [self._narrow(table) for table in self.embeddings[:-1]]
        self._first_head = weights.linear("codec_head", width, codes)
        self._heads = [own.linear(f"lm_head.{n}", shape.width, shape.vocabulary) for n in others]
        device = weights.placement.device
        # Past the codebook lie the control codes of the prompt, of which only the end is ever drawn.
        self._barred = torch.arange(codes, device=device) >= shape.vocabulary
        self._barred[self.end_code] = False
        pool_tokens = self.batch_sizes[-1] * (groups + PAGE)
        self._decoder = Decoder(shape, own / "model", pool_tokens=pool_tokens, context=groups)
        self._layouts = frame_layouts(
            self._decoder, [1 if step else 2 for step in others], self.batch_sizes[-1]
        )
        super().__init__(self._decoder)

    def sampling_state(self, first: Sampling, others: Sampling, fewest_frames: int = 0) -> SamplingState:
        samplings = [first, *[others] * len(self._heads)]
        return SamplingState(samplings, first, (len(self._barred),), fewest_frames)

    def never_end(self) -> None:
        self._barred[self.end_code] = True

    def _frames(self, sample: Sampler, drawn: Tensor, states: Tensor, seen: Tensor, biases: Tensor) -> Tensor:
        rows = len(states)
        logits = penalise(self._first_head(states).float(), seen, biases[:, :1])
        logits[:, self.end_code].add_(biases[:, 1])
        codes = [sample(logits.masked_fill(self._barred, -torch.inf), drawn[0])]
        for step, (head, layout) in enumerate(zip(self._heads, self._layouts, strict=True)):
            vectors = self._inputs[step].index_select(0, codes[-1])
            if step:
                states = self._decoder.forward(vectors, layout[:rows], decoding=True).final
            else:
                pairs = torch.stack([self._narrow(states), vectors], dim=1).flatten(0, 1)
                states = self._decoder.forward(pairs, layout[: 2 * rows]).final[1::2].contiguous()
            codes.append(sample(head(states), drawn[step + 1]))
        return torch.stack(codes, dim=1)
