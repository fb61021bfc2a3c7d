"""The bidirectional Qwen3 that guesses every masked code of several phrases in one pass."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from antiphon.checkpoints.weights import Weights
from antiphon.kernels.decoder_config import DecoderConfig
from antiphon.kernels.graphs import Graphed, bucket, pad_rows, to_host
from antiphon.kernels.norm import Norm
from antiphon.kernels.packed_attention import PackedAttention, packed_index
from antiphon.layers.decoder import Decoder
from antiphon.models.omnivoice.unmasking import Codes, Unmasking
from antiphon.stages.speech.phrase_voice import Steps

Guesses = tuple[Codes, NDArray[np.float32]]  # the likeliest code for each place, and its log-probability

MOST_ROWS = 4096  # of one phrase
_STEP_ROWS = 2048
_CAPTURED_ROWS = (128, 192, *range(256, _STEP_ROWS + 1, 128), 3072, MOST_ROWS)
_CPU_STEP_PRODUCTS = 4_000_000_000  # about one layer for a short phrase, at full size
_GUIDANCE = 2.0


class Model(Decoder):
    """The shared decoder's layers, with no cache. Phrases lie end to end, so none is padded to another.

    A step should hold at most `step_rows`.
    """

    def __init__(self, weights: Weights, config: dict[str, Any]) -> None:
        shape = DecoderConfig.from_json(config["llm_config"])
        super().__init__(shape, weights / "llm", pool_tokens=0, context=MOST_ROWS)
        self.codebooks: int = config["num_audio_codebook"]
        self.mask: int = config["audio_mask_id"]  # the last of a codebook's entries
        entries = self.codebooks * (self.mask + 1)
        audio = weights.tensor("audio_embeddings.weight", entries, shape.width)
        text = weights.tensor("llm.embed_tokens.weight", shape.vocabulary, shape.width)
        # A row is the sum of an entry for each codebook. A token's row has its own entry, and zeros.
        self._table = torch.cat([audio.new_zeros(1, shape.width), audio, text])
        self._code_offsets, self._token_offset = 1 + np.arange(0, entries, self.mask + 1), 1 + entries
        self._heads = weights.linear("audio_heads", shape.width, entries)
        self._graph = Graphed(self._whole_pass, self.placement.device, capture=self.backend.capturable)
        attention = 2 * (shape.heads + shape.kv_heads) * shape.head_size
        products = shape.layers * shape.width * (attention + 3 * shape.mlp_width)  # for a row
        self.step_rows = (
            _STEP_ROWS if self.placement.cuda else min(_STEP_ROWS, _CPU_STEP_PRODUCTS // products)
        )

    def capture(self, levels: int = 0) -> None:
        for rows in reversed(_CAPTURED_ROWS) if self._graph.captures else ():
            self._graph(*self._pack([], rows))

    def guess(self, phrases: Sequence[Unmasking]) -> Steps[list[Guesses]]:
        """One guided pass. Beyond `step_rows` it yields between layers, unless it is a CUDA graph."""
        rows = sum(sum(phrase.lengths) for phrase in phrases)
        if self._graph.captures:
            results = self._graph(*self._pack(phrases, bucket(rows, _CAPTURED_ROWS)))
        else:
            results = yield from self._pass(
                *(one.to(self.placement.device) for one in self._pack(phrases, rows))
            )
        ends = np.cumsum([len(phrase.codes) for phrase in phrases])
        codes, confidence = (np.split(to_host(result).numpy(), ends)[:-1] for result in results)
        return list(zip(codes, confidence, strict=True))

    def _pack(self, phrases: Sequence[Unmasking], rows: int) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's entries, the attention's index, and each frame's row with and without the prompt."""
        entries, pairs = np.zeros((rows, self.codebooks), np.int64), [np.zeros((0, 2), np.int64)]
        lengths: list[int] = []
        for phrase in phrases:
            first, frames = sum(lengths), len(phrase.codes)
            lengths += phrase.lengths
            speech, end = first + len(phrase.tokens), sum(lengths)
            entries[first:speech, 0] = np.add(phrase.tokens, self._token_offset)
            entries[speech:end] = (
                np.vstack([phrase.reference, phrase.codes, phrase.codes]) + self._code_offsets
            )
            pairs.append(np.arange(end - 2 * frames, end).reshape(2, frames).T)
        index = packed_index(lengths + [1] * (rows - sum(lengths)))
        paired = torch.from_numpy(np.vstack(pairs))
        return (
            torch.from_numpy(entries),
            index,
            pad_rows(paired, rows // 2) if self._graph.captures else paired,
        )

    def _pass(self, entries: Tensor, index: Tensor, pairs: Tensor) -> Steps[tuple[Tensor, Tensor]]:
        state, attend = self._table[entries].sum(1), self._attention(index)
        layers_in_step = max(1, len(self._layers) * self.step_rows // len(state))
        for number, layer in enumerate(self._layers):
            if number and not number % layers_in_step:
                yield
            state = layer.mlp(layer.output(attend(layer.qkv(state), layer.head_norm), state))
        prompted, alone = self._normalise(state)[pairs].float().unbind(1)
        # The heads are linear, so guiding the states equals guiding the log-probabilities, at half the work.
        guided = (prompted + _GUIDANCE * (prompted - alone)).to(self.placement.dtype)
        logits = self._heads(guided).unflatten(1, (self.codebooks, -1))
        confidence, codes = functional.log_softmax(logits, -1, dtype=torch.float32)[..., : self.mask].max(-1)
        return codes, confidence

    def _whole_pass(self, *inputs: Tensor) -> tuple[Tensor, Tensor]:
        steps = self._pass(*inputs)
        try:
            with torch.cuda.device_of(inputs[0]):  # Triton launches on the current GPU
                while True:
                    next(steps)
        except StopIteration as done:
            return done.value

    def _attention(self, index: Tensor) -> Callable[[Tensor, Norm | None], Tensor]:
        if not self.backend.capturable:
            return PackedAttention(self.config, index, self._rotary)
        from antiphon.kernels.triton.packed_attention import FusedPackedAttention

        return FusedPackedAttention(self.config, index, self._rotary)
