"""HiFT: a spectrogram's pitch drives a source of harmonics, which convolutions shape into speech."""

import math
from functools import partial

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from antiphon.checkpoints.weights import Weights
from antiphon.engine.reply import OUTPUT_RATE
from antiphon.layers.convolution import (
    Activation,
    NormedWeights,
    ResidualBlock,
    convolution,
    snake,
    upsampling,
)

FRAME = 480  # samples
MOST_FRAMES = 64

# No file of the checkpoint records these.
_LEVELS = ((8, 16, 7), (5, 11, 7), (3, 7, 11))  # upsampling, its kernel, and the kernel for the source
_KERNELS, _DILATIONS = (3, 7, 11), (1, 3, 5)
_WINDOW, _HOP = 16, 4
_BINS = _WINDOW // 2 + 1
_HARMONICS = 9
_LOWEST_PITCH = 10  # in hertz; below it a frame is unvoiced
_AMPLITUDE, _VOICED_NOISE = 0.1, 0.003


def fixed_noise(rows: int, columns: int, device: torch.device) -> Tensor:
    """The same on every machine, so that the same codes always sound the same."""
    return torch.from_numpy(np.random.RandomState(0).standard_normal((rows, columns))).float().to(device)


def _within(lengths: Tensor, width: int) -> Tensor:
    """[rows, 1, width]: true of each row's first steps. A convolution must see silence after them."""
    return torch.arange(width, device=lengths.device) < lengths[:, None, None]


def _residual(weights: Weights, width: int, kernel: int) -> ResidualBlock:
    def activation(unit: int, half: int) -> Activation:
        activate = snake(weights.tensor(f"activations{half + 1}.{unit}.alpha", width, fill=1.0)[:, None])
        return lambda signal, within: activate(signal).mul_(within)

    return ResidualBlock(weights, width, kernel, _DILATIONS, activation)


class _Level:
    def __init__(self, weights: Weights, number: int, width: int) -> None:
        normed, down = NormedWeights(**vars(weights)), weights / "source_downs" / number
        rate, kernel, source_kernel = _LEVELS[number]
        self._up = upsampling(normed / "ups" / number, 2 * width, width, kernel, rate)
        stride = math.prod(level[0] for level in _LEVELS[number + 1 :])
        self._last, self._rate = stride == 1, FRAME // _HOP // stride  # steps in a frame
        self._down = partial(
            functional.conv1d,
            weight=down.tensor("weight", width, 2 * _BINS, 1 if self._last else 2 * stride),
            bias=down.tensor("bias", width),
            stride=stride,
            padding=stride // 2,
        )
        self._source = _residual(normed / "source_resblocks" / number, width, source_kernel)
        numbered = enumerate(_KERNELS, number * len(_KERNELS))
        self._blocks = [_residual(normed / "resblocks" / n, width, size) for n, size in numbered]

    def __call__(self, hidden: Tensor, source: Tensor, frames: Tensor) -> Tensor:
        hidden = self._up(functional.leaky_relu(hidden, 0.1))
        if self._last:
            hidden = functional.pad(hidden, (1, 0), "reflect")
        within = _within(frames * self._rate + self._last, hidden.shape[-1])
        hidden = hidden + self._source(self._down(source), within)
        return torch.stack([block(hidden, within) for block in self._blocks]).mean(0).mul_(within)


class HiFT:
    def __init__(self, weights: Weights, bins: int, width: int) -> None:
        device, normed = weights.placement.device, NormedWeights(**vars(weights))
        self._pitch_layers = [
            convolution(normed / f"f0_predictor.condnet.{2 * n}", width if n else bins, width, 3)
            for n in range(5)
        ]
        self._pitch = weights.linear("f0_predictor.classifier", width, 1, bias=True)
        self._mix = weights.linear("m_source.l_linear", _HARMONICS, 1, bias=True)
        self._noise = fixed_noise(MOST_FRAMES * FRAME, _HARMONICS, device).T
        self._input = convolution(normed / "conv_pre", bins, width, 7)
        self._levels = [_Level(weights, n, width >> (n + 1)) for n in range(len(_LEVELS))]
        self._output = convolution(normed / "conv_post", width >> len(_LEVELS), 2 * _BINS, 7)

        # The transforms are convolutions, because torch.istft cannot be captured in a graph.
        window = torch.hann_window(_WINDOW)
        angles = torch.outer(torch.arange(_BINS), torch.arange(_WINDOW)) * math.tau / _WINDOW
        analysis = (torch.cat([angles.cos(), -angles.sin()]) * window)[:, None]
        mirrored = torch.tensor([1, *[2] * (_BINS - 2), 1] * 2)[:, None, None]
        self._analysis, self._synthesis = analysis.to(device), (analysis * mirrored / _WINDOW).to(device)
        self._overlap = window.square()[None, None].to(device)

    def __call__(self, mels: Tensor, frames: Tensor, lead: Tensor, led: Tensor) -> tuple[Tensor, Tensor]:
        """[rows, frames, bins] to samples, and their source. Each row is as if it ended after its `frames`.

        The mels are padded with zeros. Where `led` is true, the source has to begin with that row of `lead`.
        """
        within = _within(frames, mels.shape[1])
        source = self._source(mels.mT, within)
        opening = source[:, : lead.shape[1]]
        opening.copy_(torch.where(led[:, None], lead, opening))
        # Mirrored at its start, and at each row's own end.
        last = frames[:, None] * FRAME - 1
        places = torch.arange(-_WINDOW // 2, source.shape[1] + _WINDOW // 2, device=mels.device).abs()
        padded = source.gather(1, (last - (last - places).abs()).clamp_min(0))
        spectrum = functional.conv1d(padded[:, None], self._analysis, stride=_HOP)
        windows = _within(frames * (FRAME // _HOP) + 1, spectrum.shape[-1])
        hidden, spectrum = self._input(mels.mT) * within, spectrum * windows
        for level in self._levels:
            hidden = level(hidden, spectrum, frames)
        levels, turns = self._output(functional.leaky_relu(hidden)).chunk(2, 1)
        magnitude, phase = levels.exp().clamp_max(100) * windows, turns.sin()
        spectrum = torch.cat([magnitude * phase.cos(), magnitude * phase.sin()], 1)
        add_up = partial(functional.conv_transpose1d, stride=_HOP, padding=_WINDOW // 2)
        samples = add_up(spectrum, self._synthesis) / add_up(windows.float(), self._overlap).clamp_min(1e-11)
        return samples[:, 0].clamp(-0.99, 0.99), source

    def _source(self, hidden: Tensor, within: Tensor) -> Tensor:
        for layer in self._pitch_layers:
            hidden = functional.elu(layer(hidden)) * within
        pitch = self._pitch(hidden.mT).abs().mT * within
        harmonics = torch.arange(1, _HARMONICS + 1, device=pitch.device)[:, None]
        phase = (pitch * harmonics / OUTPUT_RATE % 1).cumsum(-1) * math.tau * FRAME
        tones = functional.interpolate(phase, scale_factor=FRAME, mode="linear").sin() * _AMPLITUDE
        voiced = (pitch > _LOWEST_PITCH)[..., None].expand(-1, -1, -1, FRAME).flatten(2)
        noise = self._noise[:, : tones.shape[-1]]
        waves = torch.where(voiced, tones + noise * _VOICED_NOISE, noise * _AMPLITUDE / 3)
        return self._mix(waves.mT).tanh()[..., 0]
