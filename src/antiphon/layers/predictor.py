"""One frame of codes from the talker's state: its own first code, then the predictor's, in one graph."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from antiphon.checkpoints.weights import Weights
from antiphon.engine.prompt import Sampling
from antiphon.kernels.decoder_config import DecoderConfig
from antiphon.kernels.graphs import bucket, extended, pad_rows, to_host, upload
from antiphon.kernels.kv_cache import PAGE, Cache, Layout
from antiphon.kernels.linear import Linear
from antiphon.kernels.sampling import Sampler, SamplingGraph, controls, penalise
from antiphon.layers.decoder import Decoder

BATCH_SIZES = (1, 4, 16, 32, 64)
_DRAWN_FRAMES = 64  # at a time, since each draw hands the GIL to another thread

Frame = tuple[int, ...]  # a code from each group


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
        self,
        states: Tensor,
        utterances: Sequence[SamplingState],
        advances: Sequence[Callable[[Tensor], Tensor]] = (),
    ) -> list[list[Frame]]:
        """Each utterance's next frame, and one more for each of `advances`, even beyond its end.

        An advance runs the talker from a frame's codes to the next states. The host waits only at the end.
        """
        count = len(utterances)
        rows = bucket(count, self.batch_sizes) if self._graph.captures else count
        padded = [*utterances, *[self._spare] * (rows - count)]
        seen = upload(torch.from_numpy(np.array([state.seen for state in padded])), states.device)
        frames = [self._draw(states, padded, seen)]
        for advance in advances:
            frames[-1] = frames[-1].clone()  # the graph's result is reused
            seen.scatter_(1, frames[-1][:, :1], True)
            frames.append(self._draw(advance(frames[-1][:count]), padded, seen))
        runs = to_host(torch.stack(frames, 1) if advances else frames[0][:, None])[:count].tolist()
        for state, run in zip(utterances, runs, strict=True):
            for frame in run:
                self._note_seen(state, frame)
        return [list(map(tuple, run)) for run in runs]

    def capture(self) -> None:
        for rows in reversed(self.batch_sizes) if self._graph.captures else ():
            self(self.embeddings[0][:1].repeat(rows, 1), [self._spare] * rows)

    @abstractmethod
    def sampling_state(self, first: Sampling, others: Sampling, fewest_frames: int = 0) -> SamplingState:
        """For one utterance: how a frame's first code is sampled, and how the others are."""

    @abstractmethod
    def never_end(self) -> None:
        """Bar the end code from now on."""

    @abstractmethod
    def _frames(self, sample: Sampler, drawn: Tensor, states: Tensor, seen: Tensor, biases: Tensor) -> Tensor:
        """The work on the device. A row of `biases` is the penalty and the end's bias."""

    def _draw(self, states: Tensor, padded: Sequence[SamplingState], seen: Tensor) -> Tensor:
        biases = torch.from_numpy(np.array([(state.penalty, state.end_bias) for state in padded], np.float32))
        drawn = torch.from_numpy(np.array([state.next_controls() for state in padded]).swapaxes(0, 1).copy())
        return self._graph(drawn, pad_rows(states, len(padded)), seen, biases)

    def _note_seen(self, state: SamplingState, frame: list[int]) -> None:
        state.seen[frame[0]] = True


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
