"""The parts of transformers that read a whole sequence, and the layers of Whisper and its descendants."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

from antiphon.checkpoints.weights import Weights
from antiphon.kernels.linear import Linear, make_linear
from antiphon.kernels.placement import Placement
from antiphon.layers.backends.plain import Block

# For `sdpa_kernel`, since cuDNN's attention stalls on each new length.
WITHOUT_CUDNN = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

gelu_tanh = partial(functional.gelu, approximate="tanh")


@contextmanager
def inference() -> Iterator[None]:
    """For a step whose sequences may have any length."""
    with torch.inference_mode(), sdpa_kernel(WITHOUT_CUDNN):
        yield


def sinusoids(length: int, width: int, placement: Placement) -> Tensor:
    rates = 10_000 ** -torch.linspace(0, 1, width // 2, device=placement.device)
    angles = torch.arange(length, device=rates.device)[:, None] * rates
    return torch.cat([angles.sin(), angles.cos()], dim=1).to(placement.dtype)


def padding_bias(hidden: Tensor, rows: Tensor) -> Tensor:
    """Keeps attention to the first `rows` of `hidden`."""
    padding = torch.arange(len(hidden), device=hidden.device) >= rows
    return hidden.new_zeros(1, 1, 1, len(hidden)).masked_fill_(padding, -math.inf)


class LayerNorm:
    def __init__(self, weights: Weights, width: int, epsilon: float = 1e-5) -> None:
        self.epsilon = epsilon
        self.weight, self.bias = weights.tensor("weight", width, fill=1), weights.tensor("bias", width)

    def __call__(self, hidden: Tensor) -> Tensor:
        return functional.layer_norm(hidden, hidden.shape[-1:], self.weight, self.bias, self.epsilon)


def feed_forward(
    weights: Weights, inputs: int, outputs: Mapping[str, int], activation: Block, *, bias: bool = True
) -> Block:
    """Two linear layers, given by name with their `outputs`, and an activation between them."""
    (first, inner), (second, width) = outputs.items()
    widen = weights.linear(first, inputs, inner, bias=bias)
    narrow = weights.linear(second, inner, width, bias=bias)
    return lambda hidden: narrow(activation(widen(hidden)))


def split_heads(rows: Tensor, parts: int, heads: int) -> Tensor:
    """One sequence's projections, as [parts, 1, heads, rows, head size]."""
    return rows.view(1, len(rows), parts, heads, -1).permute(2, 0, 3, 1, 4)


def attend(queries: Tensor, keys: Tensor, values: Tensor, bias: Tensor | None = None) -> Tensor:
    """From the parts that `split_heads` makes back to rows."""
    return functional.scaled_dot_product_attention(queries, keys, values, bias)[0].transpose(0, 1).flatten(1)


class WhisperLayer:
    """A layer without its attention, which the caller does between `project` and `add_attended`."""

    def __init__(
        self, weights: Weights, width: int, heads: int, inner: int, *, coarse: bool, key_bias: bool = False
    ) -> None:
        attention, self._key_bias = weights / "self_attn", key_bias
        self._heads = heads
        self._attention_norm = LayerNorm(weights / "self_attn_layer_norm", width)
        self._qkv = self._linear(attention, ["q_proj", "k_proj", "v_proj"], width, width, coarse=coarse)
        self._output = self._linear(attention, ["out_proj"], width, width, coarse=coarse)
        self._mlp_norm = LayerNorm(weights / "final_layer_norm", width)
        self._widen = self._linear(weights, ["fc1"], width, inner, coarse=coarse)
        self._narrow = self._linear(weights, ["fc2"], inner, width, coarse=coarse)

    def project(self, rows: Tensor) -> Tensor:
        """Queries, keys and values."""
        return split_heads(self._qkv(self._attention_norm(rows)), 3, self._heads)

    def add_attended(self, rows: Tensor, attended: Tensor) -> Tensor:
        return self._output(attended).add_(rows)

    def add_mlp(self, rows: Tensor) -> Tensor:
        return self._narrow(functional.gelu(self._widen(self._mlp_norm(rows)))).add_(rows)

    def _linear(
        self, weights: Weights, names: Sequence[str], inputs: int, outputs: int, *, coarse: bool
    ) -> Linear:
        """Layers that share an input, as one."""
        matrices = [weights.tensor(f"{name}.weight", outputs, inputs) for name in names]
        zeros = {} if self._key_bias else {"k_proj": matrices[0].new_zeros(outputs)}
        biases = [zeros[name] if name in zeros else weights.tensor(f"{name}.bias", outputs) for name in names]
        return make_linear(torch.cat(matrices), torch.cat(biases), weights.placement, coarse=coarse)


class EncoderLayers:
    """All the layers of an audio encoder whose config has Whisper's keys."""

    def __init__(self, weights: Weights, config: dict[str, Any], *, key_bias: bool = False) -> None:
        shape = config["d_model"], config["encoder_attention_heads"], config["encoder_ffn_dim"]
        self._layers = [
            WhisperLayer(weights / "layers" / n, *shape, coarse=False, key_bias=key_bias)
            for n in range(config["encoder_layers"])
        ]

    def __call__(self, rows: Tensor, bias: Tensor) -> Tensor:
        for layer in self._layers:
            queries, keys, values = layer.project(rows)
            rows = layer.add_mlp(layer.add_attended(rows, attend(queries, keys, values, bias)))
        return rows
