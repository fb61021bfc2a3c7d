"""The FastConformer encoder, over a padded batch. A row of its output stands for 80 ms.

Convolutions are written as sums of shifted rows, since convolution libraries stall on each new length.
"""

import math
from collections.abc import Sequence
from itertools import product

import torch
from torch import Tensor
from torch.nn import functional

from antiphon.checkpoints.weights import Weights
from antiphon.engine.prompt import INPUT_RATE
from antiphon.kernels.linear import Linear, make_linear
from antiphon.layers import mel
from antiphon.layers.transformer import LayerNorm
from antiphon.models.parakeet.shape import Shape

SUBSAMPLING = 8
SAMPLES_PER_FRAME = SUBSAMPLING * mel.HOP
MOST_FRAMES = 375  # 30 s

_FFT = 512
_PREEMPHASIS = 0.97


def features(samples: Tensor, bins: int) -> Tensor:
    """Log-mel features as [frames, bins]. Each bin has mean 0 and variance 1 over the clip."""
    samples = functional.pad(samples, (0, max(0, 2 * mel.HOP - len(samples))))  # a variance needs two frames
    samples = torch.cat([samples[:1], samples[1:] - _PREEMPHASIS * samples[:-1]])
    window = torch.hann_window(mel.WINDOW, periodic=False)
    spectrum = torch.stft(
        samples, _FFT, mel.HOP, mel.WINDOW, window, pad_mode="constant", return_complex=True
    )
    power = (spectrum.real.square() + spectrum.imag.square())[:, : len(samples) // mel.HOP]
    logs = (mel.filters(bins, INPUT_RATE, _FFT, samples.device) @ power + 2**-24).log().T
    spread, mean = torch.std_mean(logs, 0)
    return (logs - mean) / (spread + 1e-5)


def _linear(weights: Weights, names: Sequence[str], *shape: int, bias: bool) -> Linear:
    """Layers of this shape that share an input, as one. A pointwise convolution has a third dimension."""
    matrix = torch.cat([weights.tensor(f"{name}.weight", *shape).flatten(1) for name in names])
    biases = torch.cat([weights.tensor(f"{name}.bias", shape[0]) for name in names]) if bias else None
    return make_linear(matrix, biases, weights.placement)


def _shifts(image: Tensor) -> list[Tensor]:
    """What each of the nine taps of a convolution with stride 2 sees of [batch, time, bins, channels]."""
    padded = functional.pad(image, (0, 0, 1, 1, 1, 1))
    _, rows, columns, _ = image.shape
    return [padded[:, y : y + rows : 2, x : x + columns : 2] for y, x in product(range(3), repeat=2)]


class _Subsampling:
    def __init__(self, weights: Weights, shape: Shape) -> None:
        channels, layers = shape.subsampling_conv_channels, weights / "layers"

        def taps(index: int) -> tuple[Tensor, Tensor]:
            weight = layers.tensor(f"{index}.weight", channels, 1, 3, 3).flatten(1).T.contiguous()
            return weight, layers.tensor(f"{index}.bias", channels)

        self._first = taps(0)
        self._separable = [
            (*taps(index), _linear(layers, [str(index + 1)], channels, channels, 1, 1, bias=True))
            for index in (2, 5)
        ]
        inputs = channels * (shape.num_mel_bins // SUBSAMPLING)
        self._output = weights.linear("linear", inputs, shape.hidden_size, bias=True)
        self._scale = math.sqrt(shape.hidden_size) if shape.scale_input else 1.0

    def __call__(self, frames: Tensor, counts: Tensor | None = None) -> Tensor:
        """From [batch, frames, bins]. If clips are padded with zeros, `counts` has each one's frames."""
        weight, bias = self._first
        image = functional.linear(torch.cat(_shifts(frames.to(weight)[..., None]), 3), weight.T, bias).relu_()
        for weight, bias, pointwise in self._separable:
            if counts is not None:
                counts = (counts + 1) // 2
                beyond = torch.arange(image.shape[1], device=image.device) >= counts[:, None]
                image.masked_fill_(beyond[..., None, None], 0)
            shifts = _shifts(image)
            image = bias.expand_as(shifts[0]).contiguous()
            for shift, tap in zip(shifts, weight, strict=True):
                image.addcmul_(shift, tap)
            image = pointwise(image).relu_()
        return self._output(image.transpose(2, 3).flatten(2)).mul_(self._scale)


class _FeedForward:
    def __init__(self, weights: Weights, shape: Shape) -> None:
        width, inner, bias = shape.hidden_size, shape.intermediate_size, shape.attention_bias
        self._widen = _linear(weights, ["linear1"], inner, width, bias=bias)
        self._narrow = _linear(weights, ["linear2"], width, inner, bias=bias)

    def __call__(self, rows: Tensor) -> Tensor:
        return self._narrow(functional.silu(self._widen(rows), inplace=True))


class _Attention:
    """With Transformer-XL's relative positions, whose keys are worked out once for every distance."""

    def __init__(self, weights: Weights, shape: Shape, distances: Tensor) -> None:
        width, bias = shape.hidden_size, shape.attention_bias
        self._heads = heads = shape.num_attention_heads
        self._qkv = _linear(weights, ["q_proj", "k_proj", "v_proj"], width, width, bias=bias)
        self._output = _linear(weights, ["o_proj"], width, width, bias=bias)
        self._content_bias = weights.tensor("bias_u", heads, width // heads)[:, None]
        self._distance_bias = weights.tensor("bias_v", heads, width // heads)[:, None]
        keys = weights.tensor("relative_k_proj.weight", width, width) @ distances.T
        self._distance_keys = keys.view(heads, width // heads, -1) / math.sqrt(width // heads)

    def __call__(self, rows: Tensor, padding: Tensor | None) -> Tensor:
        batch, length, _ = rows.shape
        queries, keys, values = self._qkv(rows).view(batch, length, 3, self._heads, -1).permute(2, 0, 3, 1, 4)
        distance_keys = self._distance_keys[..., MOST_FRAMES - length : MOST_FRAMES + length - 1]
        scores = ((queries + self._distance_bias) @ distance_keys).contiguous()
        # Each query's row starts one distance further to the left. The copy is aligned, as CUDA requires.
        strides = (*scores.stride()[:2], 2 * length - 2, 1)
        bias = scores.as_strided((batch, self._heads, length, length), strides, length - 1).contiguous()
        if padding is not None:
            bias.masked_fill_(padding[:, None, None], -math.inf)
        attended = functional.scaled_dot_product_attention(queries + self._content_bias, keys, values, bias)
        return self._output(attended.transpose(1, 2).flatten(2))


class _Convolution:
    def __init__(self, weights: Weights, shape: Shape) -> None:
        width, bias, exact = shape.hidden_size, shape.convolution_bias, weights.float32()
        self._widen = _linear(weights, ["pointwise_conv1"], 2 * width, width, 1, bias=bias)
        self._output = _linear(weights, ["pointwise_conv2"], width, width, 1, bias=bias)
        # The batch norm is folded into the taps.
        variance = exact.tensor("norm.running_var", width, fill=1)
        gain = exact.tensor("norm.weight", width, fill=1) * (variance + 1e-5).rsqrt()
        taps = exact.tensor("depthwise_conv.weight", width, 1, shape.conv_kernel_size)[:, 0].T * gain
        offset = exact.tensor("depthwise_conv.bias", width) if bias else 0
        shift = exact.tensor("norm.bias", width) + (offset - exact.tensor("norm.running_mean", width)) * gain
        self._taps, self._shift = (t.to(weights.placement.dtype).contiguous() for t in (taps, shift))

    def __call__(self, rows: Tensor, padding: Tensor | None) -> Tensor:
        gated = functional.glu(self._widen(rows))
        if padding is not None:
            gated.masked_fill_(padding[..., None], 0)
        reach = len(self._taps) // 2
        shifts = functional.pad(gated, (0, 0, reach, reach)).unfold(1, rows.shape[1], 1).transpose(2, 3)
        return self._output(functional.silu((shifts * self._taps[:, None]).sum(1).add_(self._shift)))


class _Layer:
    def __init__(self, weights: Weights, shape: Shape, distances: Tensor) -> None:
        self._first = _FeedForward(weights / "feed_forward1", shape)
        self._attention = _Attention(weights / "self_attn", shape, distances)
        self._convolution = _Convolution(weights / "conv", shape)
        self._second = _FeedForward(weights / "feed_forward2", shape)
        names = "feed_forward1", "self_att", "conv", "feed_forward2", "out"
        self._norms = [LayerNorm(weights / f"norm_{name}", shape.hidden_size) for name in names]

    def __call__(self, rows: Tensor, padding: Tensor | None) -> Tensor:
        """`rows` is [batch, frames, width], and `padding` is true of the frames past each clip's end."""
        first, attention, convolution, second, last = self._norms
        rows = rows.add(self._first(first(rows)), alpha=0.5)
        rows += self._attention(attention(rows), padding)
        rows += self._convolution(convolution(rows), padding)
        return last(rows.add_(self._second(second(rows)), alpha=0.5))


class Encoder:
    """In parts, so that a step can be short: `embed` for each clip, and then each of `layers`."""

    def __init__(self, weights: Weights, shape: Shape) -> None:
        width, placement = shape.hidden_size, weights.placement
        self.bins = shape.num_mel_bins
        self.subsample = _Subsampling(weights / "subsampling", shape)
        rates = 10_000 ** -(torch.arange(0, width, 2) / width)
        angles = torch.arange(MOST_FRAMES - 1, -MOST_FRAMES, -1)[:, None] * rates
        distances = (
            torch.stack([angles.sin(), angles.cos()], 2).flatten(1).to(placement.device, placement.dtype)
        )
        self.layers = [
            _Layer(weights / "layers" / n, shape, distances) for n in range(shape.num_hidden_layers)
        ]

    def embed(self, samples: Tensor) -> Tensor:
        """One clip's rows, from its samples on the CPU."""
        return self.subsample(features(samples, self.bins)[None])[0]
