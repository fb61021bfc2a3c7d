"""The networks that turn encoded audio into tokens: an LSTM over the tokens so far, and the joint network."""

from collections.abc import Sequence

import torch
from torch import Tensor

from antiphon.checkpoints.weights import Weights
from antiphon.kernels.graphs import Graphed, to_host
from antiphon.kernels.linear import make_linear
from antiphon.models.parakeet.search import Choices
from antiphon.models.parakeet.shape import Shape

_CANDIDATES = 24  # tokens that the search may choose from
_BATCH_SIZES = (1, 2, 4, 8, 16, 32, 64, 128)  # hypotheses


class Transducer:
    """A hypothesis's state is [rows, width]: the prediction, then each LSTM layer's output and cell."""

    def __init__(self, weights: Weights, shape: Shape) -> None:
        width, decoder = shape.decoder_hidden_size, weights / "decoder"
        self.project = weights.linear("encoder_projector", shape.hidden_size, width, bias=True)
        self._embeddings = decoder.tensor("embedding.weight", shape.vocab_size, width)
        self._layers = []
        for n in range(shape.num_decoder_layers):
            matrices = [decoder.tensor(f"lstm.weight_{part}_l{n}", 4 * width, width) for part in ("ih", "hh")]
            first, second = (decoder.tensor(f"lstm.bias_{part}_l{n}", 4 * width) for part in ("ih", "hh"))
            self._layers.append(make_linear(torch.cat(matrices, 1), first + second, weights.placement))
        self._output = decoder.linear("decoder_projector", width, width, bias=True)
        self._head = weights.linear("joint.head", width, shape.vocab_size + len(shape.durations), bias=True)
        self._tokens, self._durations = shape.vocab_size, shape.durations
        self._predicting = Graphed(self._predict, weights.placement.device)
        self._joining = Graphed(self._join, weights.placement.device)
        empty = self._embeddings.new_zeros(1, 1 + 2 * len(self._layers), width)
        self.start = self.predict(empty, [shape.blank])[0]

    def capture(self) -> None:
        for size in reversed(_BATCH_SIZES):
            states = self.predict(self.start.expand(size, -1, -1), [0] * size)
            self.join(states, states[:, 0], states.new_zeros(size, self._tokens, dtype=torch.float32))

    def predict(self, states: Tensor, tokens: Sequence[int]) -> Tensor:
        """The states after one more token each."""
        return self._predicting.padded(_BATCH_SIZES, states, torch.tensor(tokens))[: len(states)].clone()

    def join(self, states: Tensor, frames: Tensor, masks: Tensor) -> list[Choices]:
        """What may follow each state at its frame, with its mask added to the tokens' log-probabilities."""
        results = self._joining.padded(_BATCH_SIZES, states, frames, masks)
        logprobs, tokens, durations = (to_host(result[: len(states)]).tolist() for result in results)
        return list(map(Choices, tokens, logprobs, (self._durations[index] for index in durations)))

    def _predict(self, states: Tensor, tokens: Tensor) -> Tensor:
        rows, after = self._embeddings[tokens], []
        for n, layer in enumerate(self._layers):
            admit, forget, content, emit = layer(torch.cat([rows, states[:, 1 + 2 * n]], 1)).chunk(4, 1)
            cell = forget.sigmoid() * states[:, 2 + 2 * n] + admit.sigmoid() * content.tanh()
            rows = emit.sigmoid() * cell.tanh()
            after += [rows, cell]
        return torch.stack([self._output(rows), *after], 1)

    def _join(self, states: Tensor, frames: Tensor, masks: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        logits = self._head((states[:, 0] + frames).relu_()).float()
        tokens, durations = logits.tensor_split([self._tokens], 1)
        best = (tokens.log_softmax(1) + masks).topk(min(_CANDIDATES, self._tokens))
        return best.values, best.indices, durations.argmax(1)
