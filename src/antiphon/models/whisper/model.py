"""Whisper's network. The rows of several callers lie end to end, and only attention tells them apart.

Whisper was trained on audio padded to 30 s. Given a shorter window alone, it repeats itself and drops
punctuation. But the padding looks much the same whatever was said. So it is encoded once, at start, and
every attention over a short window also sees a sample of the padding's keys and values.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from antiphon.checkpoints.weights import Weights
from antiphon.kernels.graphs import Graphed, bucket
from antiphon.kernels.linear import make_linear
from antiphon.kernels.triton import run_on
from antiphon.layers import mel
from antiphon.layers.transformer import LayerNorm, WhisperLayer, attend, split_heads
from antiphon.models.whisper.attention import (
    PADDING_STRIDE,
    Attention,
    Cache,
    FusedAttention,
    PlainAttention,
    join,
    padding_mask,
)

STEP_SIZES = (4, 16, 64, 256)  # tokens in a captured step of the decoder

_PADDING_LEVEL = -0.7  # the features of digital silence beside speech of ordinary loudness


@dataclass(frozen=True)
class Shape:
    """Named as in config.json. The defaults are whisper-base's."""

    d_model: int = 512
    num_mel_bins: int = 80
    encoder_layers: int = 6
    encoder_attention_heads: int = 8
    encoder_ffn_dim: int = 2048
    decoder_layers: int = 6
    decoder_attention_heads: int = 8
    decoder_ffn_dim: int = 2048
    max_source_positions: int = 1500
    max_target_positions: int = 448
    vocab_size: int = 51865


def _sample_padding(keys_and_values: Tensor) -> Tensor:
    return keys_and_values[:, :, :, PADDING_STRIDE - 1 :: PADDING_STRIDE].contiguous()


def _pad(keys_and_values: Tensor, padding: Tensor) -> Tensor:
    return torch.cat([keys_and_values, padding[:, :, :, keys_and_values.shape[3] // PADDING_STRIDE :]], 3)


class _Convolution:
    """Three frames wide, as a linear layer: convolution libraries stall on each new length."""

    def __init__(self, weights: Weights, inputs: int, outputs: int, stride: int) -> None:
        weight = weights.tensor("weight", outputs, inputs, 3).transpose(1, 2).flatten(1)
        self._linear = make_linear(weight, weights.tensor("bias", outputs), weights.placement)
        self._stride = stride

    def __call__(self, frames: Tensor) -> Tensor:
        windows = functional.pad(frames, (0, 0, 1, 1)).unfold(0, 3, self._stride)
        return functional.gelu(self._linear(windows.transpose(1, 2).flatten(1)))


class _EncoderLayer(WhisperLayer):
    def __init__(self, weights: Weights, shape: Shape, silence: Tensor) -> None:
        super().__init__(
            weights, shape.d_model, shape.encoder_attention_heads, shape.encoder_ffn_dim, coarse=True
        )
        self._padding = _sample_padding(self.project(silence)[1:])

    def __call__(self, rows: Tensor, lengths: list[int]) -> Tensor:
        attended = []
        for qkv, window in zip(self.project(rows).split_with_sizes(lengths, 3), lengths, strict=True):
            padded = _pad(qkv[1:], self._padding)
            attended.append(attend(qkv[0], padded[0], padded[1], padding_mask(window, padded)))
        return self.add_mlp(self.add_attended(rows, join(attended)))


class _DecoderLayer(WhisperLayer):
    def __init__(self, weights: Weights, shape: Shape, index: int, silence: Tensor) -> None:
        width, audio = shape.d_model, weights / "encoder_attn"
        super().__init__(weights, width, shape.decoder_attention_heads, shape.decoder_ffn_dim, coarse=False)
        self._index = index
        self._audio_norm = LayerNorm(weights / "encoder_attn_layer_norm", width)
        self._audio_query = self._linear(audio, ["q_proj"], width, width, coarse=False)
        self._audio_kv = self._linear(audio, ["k_proj", "v_proj"], width, width, coarse=True)
        self._audio_out = self._linear(audio, ["out_proj"], width, width, coarse=False)
        self._padding = _sample_padding(split_heads(self._audio_kv(silence), 2, self._heads))

    def remember(self, encoded: Tensor) -> Tensor:
        return _pad(split_heads(self._audio_kv(encoded), 2, self._heads), self._padding).contiguous()

    def __call__(self, rows: Tensor, attention: Attention) -> Tensor:
        rows = self.add_attended(rows, attention.to_text(self._index, self._qkv(self._attention_norm(rows))))
        attended = attention.to_audio(self._index, self._audio_query(self._audio_norm(rows)))
        return self.add_mlp(self._audio_out(attended).add_(rows))


class Encoder:
    """In parts, so that a step can be short: `embed`, then each of `layers`, then `norm`.

    On a GPU, launching those parts takes longer than running them, so `whole` is one graph for each window.
    """

    def __init__(self, weights: Weights, shape: Shape) -> None:
        width, self._bins = shape.d_model, shape.num_mel_bins
        self._first = _Convolution(weights / "conv1", shape.num_mel_bins, width, stride=1)
        self._second = _Convolution(weights / "conv2", width, width, stride=2)
        self._positions = weights.tensor("embed_positions.weight", shape.max_source_positions, width)
        self.norm = LayerNorm(weights / "layer_norm", width)
        self.layers: list[_EncoderLayer] = []
        silence = self.embed(torch.full((shape.num_mel_bins, 2 * shape.max_source_positions), _PADDING_LEVEL))
        for index in range(shape.encoder_layers):
            self.layers.append(_EncoderLayer(weights / "layers" / index, shape, silence))
            silence = self.layers[-1](silence, [len(silence)])
        self.silence = self.norm(silence)
        self.whole = Graphed(self._encode, weights.placement.device)

    def embed(self, features: Tensor) -> Tensor:
        """A row for every two frames of [bins, frames]."""
        rows = self._second(self._first(features.T.to(self._positions)))
        return rows.add_(self._positions[: len(rows)])

    def _encode(self, samples: Tensor) -> Tensor:
        rows = self.embed(mel.log_mel(samples, self._bins))
        for layer in self.layers:
            rows = layer(rows, [len(rows)])
        return self.norm(rows)


class Decoder:
    def __init__(self, weights: Weights, shape: Shape, head: Tensor | None, silence: Tensor) -> None:
        """Without a `head`, the embeddings serve as one."""
        width, positions = shape.d_model, shape.max_target_positions
        embeddings = weights.tensor("embed_tokens.weight", shape.vocab_size, width)
        self.head = make_linear(embeddings if head is None else head, None, weights.placement)
        self._embeddings = embeddings.half() if weights.placement.int8 else embeddings
        self._positions = weights.tensor("embed_positions.weight", positions, width)
        self._causal = self._positions.new_full((positions, positions), -torch.inf).triu(1)
        self._layers = [
            _DecoderLayer(weights / "layers" / index, shape, index, silence)
            for index in range(shape.decoder_layers)
        ]
        self._norm = LayerNorm(weights / "layer_norm", width)
        self._heads, device = shape.decoder_attention_heads, weights.placement.device
        self.fused = run_on(device) and (width // self._heads).bit_count() == 1
        self._step = Graphed(self._fused_step, device)
        blank = silence.new_zeros(len(self._layers), 2, 1, self._heads, 1, width // self._heads)
        self._scratch = Cache([*blank.clone()], 1, blank)  # for the spare rows of a captured step

    def open(self, encoded: Tensor) -> Cache:
        """An empty cache for text about the encoded audio."""
        audio = [layer.remember(encoded) for layer in self._layers]
        _, _, heads, _, size = audio[0].shape
        text = encoded.new_empty(len(audio), 2, 1, heads, len(self._positions), size)
        return Cache(audio, len(encoded), text)

    def __call__(self, tokens: Sequence[Sequence[int]], caches: Sequence[Cache]) -> Sequence[Tensor]:
        """Append tokens to each cache. Returns each sequence's new rows, ready for `head`."""
        lengths = [len(sequence) for sequence in tokens]
        count = sum(lengths)
        if self.fused and count <= STEP_SIZES[-1] and all(cache.queries is None for cache in caches):
            spare = FusedAttention.index([[0]], [self._scratch]).expand(-1, bucket(count, STEP_SIZES) - count)
            rows = self._step(torch.cat([FusedAttention.index(tokens, caches), spare], 1))[:count].clone()
        else:
            rows = self._plain_step(tokens, lengths, caches)
        for cache, length in zip(caches, lengths, strict=True):
            cache.length += length
        return rows.split_with_sizes(lengths)

    def _plain_step(
        self, tokens: Sequence[Sequence[int]], lengths: list[int], caches: Sequence[Cache]
    ) -> Tensor:
        ids = torch.tensor([token for sequence in tokens for token in sequence], device=self._causal.device)
        spans = zip(caches, lengths, strict=True)
        positions = join([self._positions[cache.length : cache.length + count] for cache, count in spans])
        attention = PlainAttention(self._heads, lengths, caches, self._causal)
        return self._run(self._embeddings[ids] + positions, attention)

    def _fused_step(self, index: Tensor) -> Tensor:
        attention = FusedAttention(self._heads, index)
        return self._run(self._embeddings[attention.tokens] + self._positions[attention.positions], attention)

    def _run(self, rows: Tensor, attention: Attention) -> Tensor:
        for layer in self._layers:
            rows = layer(rows, attention)
        return self._norm(rows)


class Whisper:
    def __init__(self, weights: Weights, shape: Shape) -> None:
        self.shape = shape
        self.placement = weights.placement
        self.encoder = Encoder(weights / "model" / "encoder", shape)
        untied = weights.has("proj_out.weight")
        head = weights.tensor("proj_out.weight", shape.vocab_size, shape.d_model) if untied else None
        self.decoder = Decoder(weights / "model" / "decoder", shape, head, self.encoder.silence)
