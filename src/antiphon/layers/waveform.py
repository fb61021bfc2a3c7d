"""The vocoder's layers: a transformer over a sliding window of frames, then convolutions up to samples."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from antiphon.checkpoints.weights import Weights
from antiphon.kernels.linear import Linear, make_linear
from antiphon.kernels.norm import Norm
from antiphon.layers.backends.plain import Backend
from antiphon.layers.causal import (
    ConvNeXt,
    Convolution,
    Layer,
    LeftContext,
    Rows,
    Snake,
    Upsampling,
    fuses,
    run_layers,
)

_Attention = Callable[[Tensor, LeftContext], Tensor]  # from the projections of each frame of each row


class _PlainAttention:
    """For all the layers of one chunk. `heads` counts those of the queries and of the keys."""

    def __init__(
        self, rows: Rows, starts: Tensor, chunk: Tensor, window: int, rates: Tensor, heads: list[int]
    ) -> None:
        known = starts[:, None] + torch.arange(1 - window, chunk.shape[1], device=starts.device)
        positions = known[:, window - 1 :, None]
        ages = positions - known[:, None]
        self._visible = ((ages >= 0) & (ages < window) & (known[:, None] >= positions.clamp_max(0)))[:, None]
        angles = positions[..., None] * rates
        self._rotary = angles.cos().to(chunk.dtype), angles.sin().to(chunk.dtype)
        self._rows, self._heads, self._head_size = rows, heads, len(rates)

    def __call__(self, qkv: Tensor, context: LeftContext) -> Tensor:
        heads = qkv.view(len(self._visible), self._visible.shape[2], -1, self._head_size)
        rotated = heads[:, :, : sum(self._heads)]
        cosines, signed_sines = self._rotary
        torch.addcmul(rotated * cosines, rotated.roll(self._head_size // 2, -1), signed_sines, out=rotated)
        queries, new = heads.tensor_split(self._heads[:1], dim=2)
        known = context.before(new.flatten(2), self._rows).unflatten(2, (-1, self._head_size))
        keys, values = known.transpose(1, 2).chunk(2, dim=1)
        grouped = self._heads[0] != self._heads[1]
        mixed = functional.scaled_dot_product_attention(
            queries.transpose(1, 2), keys, values, self._visible, enable_gqa=grouped
        )
        return mixed.transpose(1, 2).reshape(len(qkv), -1)


def _fused_attention(rows: Rows, starts: Tensor, rates: Tensor, qkv: Tensor, context: LeftContext) -> Tensor:
    from antiphon.kernels.triton.window_attention import attend_in_window

    return attend_in_window(qkv, context.steps, rows.slots, starts, rates)


class _TransformerLayer:
    def __init__(
        self, weights: Weights, config: dict[str, Any], head_size: int, qwen2: bool, backend: Backend
    ) -> None:
        width, inner = config["hidden_size"], config["intermediate_size"]
        queries, keys = (config[name] * head_size for name in ("num_attention_heads", "num_key_value_heads"))
        self._context = LeftContext(config["sliding_window"] - 1, 2 * keys, weights.placement)
        attention, bias = weights / "self_attn", config.get("attention_bias", False)

        def norm(name: str) -> Norm:
            return Norm(weights.tensor(f"{name}.weight", width, fill=1), config["rms_norm_eps"])

        def scaled(name: str, inputs: int, gains: str, bias: bool = False) -> Linear:
            """The gains that follow it are part of its weights."""
            if qwen2:
                return weights.linear(name, inputs, width, bias=bias)
            gain = weights.tensor(f"{gains}.scale", width)
            matrix = weights.tensor(f"{name}.weight", width, inputs) * gain[:, None]
            offset = weights.tensor(f"{name}.bias", width) * gain if bias else None
            return make_linear(matrix, offset, weights.placement)

        qkv = attention.fused_linear(
            {"q_proj": queries, "k_proj": keys, "v_proj": keys}, width, bias=bias or qwen2
        )
        self._qkv = backend.after_norm(qkv, norm("input_layernorm"))
        self._output = backend.with_residual(
            scaled("self_attn.o_proj", queries, "self_attn_layer_scale", bias)
        )
        gate_and_up = (weights / "mlp").fused_linear({"gate_proj": inner, "up_proj": inner}, width)
        self._gated = backend.gated(gate_and_up, norm("post_attention_layernorm"))
        self._down = backend.with_residual(scaled("mlp.down_proj", inner, "mlp_layer_scale"))

    def __call__(self, state: Tensor, attend: _Attention) -> Tensor:
        state = self._output(attend(self._qkv(state), self._context), state)
        return self._down(self._gated(state), state)


class WindowedTransformer:
    def __init__(self, weights: Weights, config: dict[str, Any], *, qwen2: bool = False) -> None:
        """The layers of `qwen2` have no gains, and a bias on queries, keys and values alone."""
        self._heads = [config["num_attention_heads"], config["num_key_value_heads"]]
        head_size = config.get("head_dim") or config["hidden_size"] // self._heads[0]
        self._window = config["sliding_window"]
        self._backend = Backend()
        if fuses(weights.placement) and not qwen2 and self._heads[0] == self._heads[1]:
            from antiphon.kernels.triton.window_attention import fits
            from antiphon.layers.backends.triton import TritonBackend

            self._backend = TritonBackend() if fits(head_size, self._window) else self._backend
        self._layers = [
            _TransformerLayer(weights / "layers" / index, config, head_size, qwen2, self._backend)
            for index in range(config["num_hidden_layers"])
        ]
        self._norm = Norm(
            weights.tensor("norm.weight", config["hidden_size"], fill=1), config["rms_norm_eps"]
        )
        base = (config.get("rope_parameters") or config)["rope_theta"]
        rates = base ** -(torch.arange(0, head_size, 2, device=weights.placement.device) / head_size)
        self._rates = torch.cat([-rates, rates])  # the sign belongs to the sines of the first half

    def __call__(self, chunk: Tensor, rows: Rows, starts: Tensor) -> Tensor:
        """`starts` counts the frames before the chunk in each row.

        For `qwen2` they may be negative, and a frame before 0 sees only itself.
        """
        attend: _Attention
        if self._backend.capturable:
            attend = partial(_fused_attention, rows, starts, self._rates)
        else:
            attend = _PlainAttention(rows, starts, chunk, self._window, self._rates, self._heads)
        state = chunk.flatten(0, 1).contiguous()
        with torch.cuda.device_of(state):
            for layer in self._layers:
                state = layer(state, attend)
            return self._backend.normalise(state, self._norm).view(chunk.shape)


class _Block:
    """An upsampling and three residual units. Each convolution applies the snake that follows it."""

    def __init__(self, weights: Weights, inputs: int, rate: int, lead_in: int) -> None:
        channels = inputs // 2
        self.first_snake = Snake(weights / 0, inputs)
        self._upsample = Upsampling(weights / 1, inputs, channels, rate, taps=2).convolution
        self._snakes: list[Snake] = []  # that open the units
        self._units: list[tuple[Convolution, Snake, Convolution]] = []
        for index, dilation in enumerate((1, 3, 9), start=2):
            unit = weights / index
            self._snakes.append(Snake(unit / "act1", channels))
            dilated = Convolution.load(
                unit / "conv1", channels, channels, 7, dilation=dilation, lead_in=lead_in
            )
            between = Snake(unit / "act2", channels)
            self._units.append((dilated, between, Convolution.load(unit / "conv2", channels, channels, 1)))

    def __call__(self, activated: Tensor, rows: Rows, last_snake: Snake) -> Tensor:
        """From the result of `first_snake` to that of `last_snake`, which is the next layer's."""
        signal, activated = self._upsample.branched(activated, rows, self._snakes[0])
        for (dilated, between, plain), after in zip(
            self._units, [*self._snakes[1:], last_snake], strict=True
        ):
            signal, activated = plain.branched(
                dilated.activated(activated, rows, between), rows, after, signal
            )
        return activated


class Upsampler:
    """Frames of `width` channels to samples. A signal's first `lead_in` samples are to be dropped."""

    def __init__(self, weights: Weights, config: dict[str, Any], width: int, *, trims_start: bool) -> None:
        self.samples_per_frame = math.prod([*config["upsampling_ratios"], *config["upsample_rates"]])
        self.lead_in = 0
        self._layers: list[Layer] = []
        for index, ratio in enumerate(config["upsampling_ratios"]):
            block = weights / "upsample" / index
            self._layers += [Upsampling(block / 0, width, width, ratio, taps=1), ConvNeXt(block / 1, width)]

        decoder, channels, rates = weights / "decoder", config["decoder_dim"], config["upsample_rates"]
        self._first = Convolution.load(decoder / 0, width, channels, 7)
        self._blocks: list[_Block] = []
        for index, rate in enumerate(rates, start=1):
            # Such a model discards what its first step makes here. Keeping that as a lead-in of silence
            # gives a first chunk the shape of any other, so that they can share a batch.
            self.lead_in = (self.lead_in + trims_start) * rate
            self._blocks.append(_Block(decoder / index / "block", channels, rate, self.lead_in))
            channels //= 2
        last_snake = Snake(decoder / (len(rates) + 1), channels)
        self._snakes = [*(block.first_snake for block in self._blocks), last_snake]
        self._last = Convolution.load(decoder / (len(rates) + 2), channels, 1, 7, lead_in=self.lead_in)

    def __call__(self, chunk: Tensor, rows: Rows) -> Tensor:
        activated = self._first.activated(run_layers(self._layers, chunk, rows), rows, self._snakes[0])
        for block, snake in zip(self._blocks, self._snakes[1:], strict=True):
            activated = block(activated, rows, snake)
        return self._last(activated, rows)[..., 0].float().clamp(-1, 1)
