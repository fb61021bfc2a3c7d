"""The causal VAE: latents to samples a chunk at a time, and a whole clip to latents."""

import math
from bisect import bisect_left

import torch
from torch import Tensor
from torch.nn import functional

from antiphon.checkpoints.weights import Weights
from antiphon.layers.causal import Convolution, Layer, LeftContext, Rows, Snake, Upsampling, run_layers
from antiphon.layers.convolution import NormedWeights
from antiphon.models.voxcpm.config import Shapes

_TAPS = 7
_DILATIONS = (1, 3, 9)


class _Snake(Snake):
    def __init__(self, weights: Weights, channels: int) -> None:
        self.frequency = weights.tensor("alpha", 1, channels, 1, fill=1).flatten()
        self.gain = 1 / (self.frequency + 1e-9)


class _Filter:
    """A convolution of whole windows alone, so its caller supplies `reach` steps of left context."""

    def __init__(
        self,
        weights: Weights,
        shape: tuple[int, int, int],
        *,
        dilation: int = 1,
        stride: int = 1,
        delay: int = 0,
    ) -> None:
        outputs, _, taps = shape  # between them, the inputs that each output reads
        self._kernel, self._bias = weights.tensor("conv.weight", *shape), weights.tensor("conv.bias", outputs)
        self._dilation, self._stride = dilation, stride
        self.reach = (taps - 1) * dilation + 1 - stride + delay

    def __call__(self, signal: Tensor) -> Tensor:
        groups = signal.shape[-1] // self._kernel.shape[1]
        return functional.conv1d(
            signal.mT, self._kernel, self._bias, self._stride, 0, self._dilation, groups
        ).mT

    def from_silence(self, signal: Tensor, rows: Rows) -> Tensor:
        return self(functional.pad(signal, (0, 0, self.reach, 0)))


def _depthwise(weights: Weights, channels: int, dilation: int, *, streaming: bool) -> Layer:
    convolve = _Filter(weights, (channels, 1, _TAPS), dilation=dilation)
    if not streaming:
        return convolve.from_silence
    context = LeftContext(convolve.reach, channels, weights.placement)
    return lambda chunk, rows: convolve(context.before(chunk, rows))


def _residual(weights: Weights, channels: int, dilation: int, *, streaming: bool) -> Layer:
    layers: list[Layer] = [
        _Snake(weights / "block.0", channels),
        _depthwise(weights / "block.1", channels, dilation, streaming=streaming),
        _Snake(weights / "block.2", channels),
        Convolution.load(weights / "block.3", channels, channels, 1),
    ]
    return lambda chunk, rows: chunk + run_layers(layers, chunk, rows)


def _bandwidth(weights: Weights, channels: int, shapes: Shapes) -> Layer:
    """Tells the decoder to fill the band up to its own rate."""
    boundaries = shapes.vae["sr_bin_boundaries"]
    kinds, kind = len(boundaries) + 1, bisect_left(boundaries, shapes.output_rate)
    scale = weights.tensor("scale_embed.weight", kinds, channels, fill=1)[kind]
    shift = weights.tensor("bias_embed.weight", kinds, channels)[kind]
    return lambda chunk, rows: torch.addcmul(shift, chunk, scale)


class VaeDecoder:
    """A `Codec` whose frame is a patch, flattened."""

    lead_in = 0

    def __init__(self, weights: Weights, shapes: Shapes) -> None:
        config, steps = shapes.vae, shapes.patch[0]
        self._numbers, channels, rates = config["latent_dim"], config["decoder_dim"], config["decoder_rates"]
        self.groups: int = steps * self._numbers
        self.samples_per_frame: int = steps * math.prod(rates)
        own = NormedWeights(**vars(weights / "model"))
        self._layers: list[Layer] = [
            _depthwise(own / 0, self._numbers, 1, streaming=True),
            Convolution.load(own / 1, self._numbers, channels, 1),
        ]
        for index, rate in enumerate(rates, start=2):
            block = own / index / "block"
            if shapes.v2:
                self._layers.append(_bandwidth(weights / "sr_cond_model" / index, channels, shapes))
            self._layers += [
                _Snake(block / 0, channels),
                Upsampling(block / 1, channels, channels // 2, rate, taps=2),
            ]
            channels //= 2
            for number, dilation in enumerate(_DILATIONS, start=2):
                self._layers.append(_residual(block / number, channels, dilation, streaming=True))
        self._layers += [
            _Snake(own / (len(rates) + 2), channels),
            Convolution.load(own / (len(rates) + 3), channels, 1, _TAPS),
        ]

    def __call__(self, codes: Tensor, slots: Tensor, starts: Tensor) -> Tensor:
        rows = Rows.of(slots, starts)
        return run_layers(self._layers, codes.view(len(codes), -1, self._numbers), rows)[..., 0].tanh()


class VaeEncoder:
    def __init__(self, weights: Weights, shapes: Shapes) -> None:
        config, steps = shapes.vae, shapes.patch[0]
        self.rate: int = config["sample_rate"]
        self._steps, self._samples_per_patch = steps, steps * math.prod(config["encoder_rates"])
        own, channels = NormedWeights(**vars(weights)), config["encoder_dim"]
        self._layers: list[Layer] = [_Filter(own / "block.0", (channels, 1, _TAPS)).from_silence]
        for index, rate in enumerate(config["encoder_rates"], start=1):
            block = own / "block" / index / "block"
            for number, dilation in enumerate(_DILATIONS):
                self._layers.append(_residual(block / number, channels, dilation, streaming=False))
            delay = 0 if shapes.v2 else rate % 2  # the earlier VAEs round their padding up to an even length
            shorten = _Filter(block / 4, (2 * channels, channels, 2 * rate), stride=rate, delay=delay)
            self._layers += [_Snake(block / 3, channels), shorten.from_silence]
            channels *= 2
        self._layers.append(_Filter(own / "fc_mu", (config["latent_dim"], channels, 3)).from_silence)

    def __call__(self, samples: Tensor, *, pad_start: bool) -> Tensor:
        """[patches, steps, numbers]. Silence at one end fills up the patches."""
        missing = -len(samples) % self._samples_per_patch
        signal = functional.pad(samples, (missing, 0) if pad_start else (0, missing))[None, :, None]
        no_context = Rows(torch.empty(0), torch.empty(0))
        return run_layers(self._layers, signal, no_context)[0].unflatten(0, (-1, self._steps))
