"""Streaming layers: they take a signal in chunks of [rows, time, channels], and keep its state in a slot."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import gelu

from antiphon.checkpoints.weights import Weights
from antiphon.kernels.linear import make_linear
from antiphon.kernels.placement import Placement
from antiphon.kernels.triton import run_on
from antiphon.layers.transformer import LayerNorm, feed_forward


@dataclass(frozen=True)
class Rows:
    """Which stream each row of a batch continues."""

    slots: Tensor
    fresh: Tensor  # [rows, 1, 1]: the chunk is the signal's first, so its slot holds another's state

    @classmethod
    def of(cls, slots: Tensor, starts: Tensor) -> "Rows":
        """`starts` counts the frames that each stream has had before this chunk."""
        return cls(slots, (starts == 0)[:, None, None])


Layer = Callable[[Tensor, Rows], Tensor]


def fuses(placement: Placement) -> bool:
    """Whether these layers use their Triton kernels."""
    return run_on(placement.device) and placement.dtype.itemsize == 2


class LeftContext:
    """The last `length` steps of every signal. A first chunk's leading `lead_in` steps count as silence."""

    def __init__(self, length: int, channels: int, placement: Placement, lead_in: int = 0) -> None:
        self.steps = torch.zeros(
            placement.slots + 1, length, channels, device=placement.device, dtype=placement.dtype
        )
        self._length = length
        self._silent = length + lead_in

    def before(self, chunk: Tensor, rows: Rows) -> Tensor:
        """The chunk with its left context in front. Its end becomes the next context."""
        if not self._length:
            return chunk
        joined = torch.cat([self.steps[rows.slots], chunk], dim=1)
        joined[:, : self._silent].masked_fill_(rows.fresh, 0)
        self.steps[rows.slots] = joined[:, -self._length :]
        return joined


class Snake:
    def __init__(self, weights: Weights, channels: int) -> None:
        self.frequency = weights.tensor("alpha", channels).exp()
        self.gain = 1 / (weights.tensor("beta", channels).exp() + 1e-9)

    def __call__(self, chunk: Tensor, rows: Rows) -> Tensor:
        if run_on(chunk.device):
            from antiphon.kernels.triton.snake import snake

            with torch.cuda.device_of(chunk):
                return snake(chunk, self.frequency, self.gain)
        return torch.addcmul(chunk, self.gain, (chunk * self.frequency).sin_().square_())


class Convolution:
    """A matrix product over sliding windows, which needs no tuning for each new shape."""

    def __init__(
        self, kernel: Tensor, bias: Tensor, placement: Placement, dilation: int = 1, lead_in: int = 0
    ) -> None:
        _, taps, inputs = kernel.shape  # [outputs, taps from oldest to newest, inputs]
        matrix = kernel.flatten(1).contiguous()
        self._linear = make_linear(matrix, bias, placement)
        self._fused = (matrix, bias) if fuses(placement) else None
        self._dilation, self._lead_in = dilation, lead_in
        self._span = (taps - 1) * dilation + 1
        self._context = LeftContext(self._span - 1, inputs, placement, lead_in)

    @classmethod
    def load(
        cls, weights: Weights, inputs: int, outputs: int, taps: int, *, dilation: int = 1, lead_in: int = 0
    ) -> "Convolution":
        kernel = weights.tensor("conv.weight", outputs, inputs, taps).transpose(1, 2)
        return cls(kernel, weights.tensor("conv.bias", outputs), weights.placement, dilation, lead_in)

    def __call__(self, chunk: Tensor, rows: Rows) -> Tensor:
        if self._span == 1:
            return self._linear(chunk)
        if self._fused:
            return self._run_fused(chunk, rows)[0]
        signal = _in_wide_words(self._context.before(chunk, rows))
        windows = signal.unfold(1, self._span, 1)[..., :: self._dilation]
        return self._linear(windows.transpose(2, 3).contiguous().flatten(2).view(chunk.dtype))

    def activated(self, chunk: Tensor, rows: Rows, snake: Snake) -> Tensor:
        """The snake of its result."""
        if self._fused:
            return self._run_fused(chunk, rows, snake=(snake.frequency, snake.gain), keep_sums=False)[1]
        return snake(self(chunk, rows), rows)

    def branched(
        self, chunk: Tensor, rows: Rows, snake: Snake, residual: Tensor | None = None
    ) -> tuple[Tensor, Tensor]:
        """Its result with any `residual`, and the snake of that. Both are in steps as wide as the snake."""
        shape = len(chunk), -1, len(snake.gain)
        if self._fused:
            sums, activated = self._run_fused(
                chunk, rows, snake=(snake.frequency, snake.gain), residual=residual
            )
            return sums.view(shape), activated.view(shape)
        sums = self(chunk, rows).view(shape)
        sums = sums if residual is None else sums.add_(residual)
        return sums, snake(sums, rows)

    def _run_fused(self, chunk: Tensor, rows: Rows, **options: Any) -> tuple[Tensor, Tensor]:
        from antiphon.kernels.triton.convolution import convolve

        assert self._fused
        state = self._context.steps, rows.slots, rows.fresh
        with torch.cuda.device_of(chunk):
            return convolve(
                chunk, *self._fused, *state, dilation=self._dilation, lead_in=self._lead_in, **options
            )


def _in_wide_words(signal: Tensor) -> Tensor:
    """The same bytes in fewer elements, since a GPU pays for a strided copy by the element."""
    fits = signal.shape[-1] * signal.itemsize % torch.complex128.itemsize == 0
    return signal.contiguous().view(torch.complex128) if fits else signal


class Upsampling:
    """A transposed convolution: each step and the `taps - 1` before it make `stride` steps."""

    def __init__(self, weights: Weights, inputs: int, outputs: int, stride: int, taps: int) -> None:
        kernel = weights.tensor("conv.weight", inputs, outputs, taps * stride)
        kernel = kernel.unflatten(2, (taps, stride)).flip(2).permute(3, 1, 2, 0).flatten(0, 1)
        bias = weights.tensor("conv.bias", outputs).repeat(stride)
        self.convolution = Convolution(kernel, bias, weights.placement)
        self._outputs = outputs

    def __call__(self, chunk: Tensor, rows: Rows) -> Tensor:
        return self.convolution(chunk, rows).view(len(chunk), -1, self._outputs)


class ConvNeXt:
    _TAPS = 7

    def __init__(self, weights: Weights, channels: int) -> None:
        self._context = LeftContext(self._TAPS - 1, channels, weights.placement)
        self._kernel = weights.tensor("dwconv.conv.weight", channels, 1, self._TAPS)[:, 0]
        self._bias = weights.tensor("dwconv.conv.bias", channels)
        self._norm = LayerNorm(weights / "norm", channels, 1e-6)
        self._mlp = feed_forward(weights, channels, {"pwconv1": 4 * channels, "pwconv2": channels}, gelu)
        self._gain = weights.tensor("gamma", channels)

    def __call__(self, chunk: Tensor, rows: Rows) -> Tensor:
        windows = self._context.before(chunk, rows).unfold(1, self._TAPS, 1)
        mixed = self._norm((windows * self._kernel).sum(-1) + self._bias)
        return torch.addcmul(chunk, self._gain, self._mlp(mixed))


def run_layers(layers: list[Layer], chunk: Tensor, rows: Rows) -> Tensor:
    for layer in layers:
        chunk = layer(chunk, rows)
    return chunk
