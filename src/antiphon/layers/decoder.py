"""The decoder's layers: vectors in, normalised states out. Embeddings and heads belong to its users."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from antiphon.checkpoints.weights import Weights
from antiphon.errors import SetupError
from antiphon.kernels.decoder_config import DecoderConfig
from antiphon.kernels.graphs import Graphed, extended, pad_rows
from antiphon.kernels.kv_cache import Layout, Pool, Span
from antiphon.kernels.native.library import kernels
from antiphon.kernels.norm import Norm
from antiphon.kernels.placement import Placement
from antiphon.kernels.rotary import rotary_axes, rotary_table
from antiphon.kernels.triton import run_on
from antiphon.layers.backends.native import NativeBackend
from antiphon.layers.backends.plain import Backend, Block, Update
from antiphon.layers.decoder_memory import within_share

STEP_SIZES = (1, 2, 4, 8, 16, 32, 64, 96, 128)  # tokens in a captured step


class States(NamedTuple):
    final: Tensor
    tapped: Tensor  # what the first `tap` layers make


class Layer:
    qkv: Block
    head_norm: Norm | None = None
    output: Update
    mlp: Block


class _Layer(Layer):
    def __init__(self, config: DecoderConfig, weights: Weights, number: int, backend: Backend) -> None:
        attention, width, size = weights / "self_attn", config.width, config.head_size
        queries, keys = config.heads * size, config.kv_heads * size
        qkv = attention.fused_linear(
            {"q_proj": queries, "k_proj": keys, "v_proj": keys}, width, bias=config.qkv_bias
        )
        self.qkv = backend.after_norm(qkv, read_norm(config, weights / "input_layernorm"))
        if config.qk_norm:
            rows = {"q_norm.weight": config.heads, "k_norm.weight": config.kv_heads}
            norms = [attention.tensor(name, size, fill=1.0).expand(count, -1) for name, count in rows.items()]
            self.head_norm = Norm(torch.cat(norms), config.epsilon)
        self.output = backend.with_residual(
            attention.linear("o_proj", queries, width, bias=config.output_bias)
        )
        mlp, norm = weights / "mlp", read_norm(config, weights / "post_attention_layernorm")
        if config.experts and number in config.experts.layers:
            self.mlp = backend.experts(mlp, norm, width, config.experts)
        else:
            self.mlp = backend.mlp(mlp, norm, width, config.mlp_width, bias=config.mlp_bias)


def read_norm(config: DecoderConfig, weights: Weights) -> Norm:
    return Norm(weights.tensor("weight", config.width, fill=1.0), config.epsilon)


def backend_for(config: DecoderConfig, placement: Placement) -> Backend:
    if run_on(placement.device) and placement.dtype.itemsize == 2:
        from antiphon.layers.backends.triton import TritonBackend

        if TritonBackend.fits(config):
            return TritonBackend()
    if placement.cuda and (placement.fp8 or placement.int4_group) and config.experts:
        raise SetupError(
            "fp8 and int4 experts need Triton, and shapes that its kernels take: use --quantization none"
        )
    if placement.int8 and (native := kernels()):
        return NativeBackend(native)
    return Backend()


class Decoder:
    """A transformer decoder with its pool of KV pages, called by a decoder stage once a step.

    `weights` is the prefix that holds `layers` and `norm`. Use it under torch.inference_mode.
    `step_rows` adds captured steps beyond STEP_SIZES.
    """

    def __init__(
        self,
        config: DecoderConfig,
        weights: Weights,
        *,
        pool_tokens: int,
        context: int,
        tap: int = 0,
        step_rows: int = 0,
    ) -> None:
        self.config = config
        self.step_sizes = extended(STEP_SIZES, step_rows)
        self.placement = placement = weights.placement
        pool_tokens = within_share(pool_tokens, context, config, placement)
        self.backend = backend_for(config, placement)
        self._layers, self._normalise = self._load_layers(weights)
        # The rows past the context are rewritten for each step that reads from a grid.
        rotary = rotary_table(config.rope, config.head_size, context + self.step_sizes[-1])
        self._rotary = rotary.to(placement.device)
        self._axes = rotary_axes(config.rope, config.head_size).to(placement.device)
        self._tap = tap
        self.pool = Pool(config, placement, pool_tokens, context)
        self._memories = self.pool.memory.unbind()
        self._step = Graphed(self.forward, placement.device, capture=self.backend.capturable)

    def __call__(self, vectors: Tensor, spans: Sequence[Span], additions: Tensor | None = None) -> States:
        """Continue each span's cache with its rows of `vectors`. The result lasts until the next call.

        `additions` is [tokens, levels, width]: a level is added after each of the first layers.
        """
        count = len(vectors)
        sizes = self.step_sizes if additions is None else STEP_SIZES[-1:]  # such steps are mostly full
        rows = self._step.size_for(count, sizes)
        layout = Layout.append(self.pool, spans, rows)
        optional = () if additions is None else (pad_rows(additions, rows),)
        final, tapped = self._run(layout, pad_rows(vectors, rows), *optional)
        return States(final[:count], tapped[:count])

    def capture(self, levels: int = 0) -> None:
        """Capture every step size now, and a step with `levels` of additions, so that no caller waits."""
        if not self._step.captures:
            return
        zeros, width = self.pool.memory.new_zeros, self.config.width
        if levels:
            self(zeros(1, width), (), zeros(1, levels, width))
        for rows in reversed(self.step_sizes):
            self(zeros(rows, width), ())

    def forward(
        self, vectors: Tensor, index: Tensor, additions: Tensor | None = None, *, decoding: bool = False
    ) -> States:
        """The work on the device alone, given `Layout.index` there: for use inside a larger graph."""
        attend = self.backend.attention(self.config, Layout(index, decoding=decoding), self._rotary)
        state = tapped = vectors.contiguous()
        with torch.cuda.device_of(state):  # Triton launches on the current GPU
            for number, (layer, memory) in enumerate(zip(self._layers, self._memories, strict=True)):
                state = layer.mlp(layer.output(attend(layer.qkv(state), layer.head_norm, memory), state))
                if number + 1 == self._tap:
                    tapped = state
                if additions is not None and number < additions.shape[1]:
                    state = state + additions[:, number]
            return States(self._normalise(state), tapped)

    def _run(self, layout: Layout, *inputs: Tensor) -> States:
        """The vectors and any additions, padded to the layout's rows. Every rank of a decoder runs this."""
        if layout.places is not None:
            self._write_rotary_rows(layout.places)
        return self._step(inputs[0], layout.index, *inputs[1:])

    def _load_layers(self, weights: Weights) -> tuple[Sequence[Layer], Block]:
        """With the norm that follows them. Another architecture overrides it."""
        config, backend = self.config, self.backend
        layers = [_Layer(config, weights / "layers" / n, n, backend) for n in range(config.layers)]
        norm = read_norm(config, weights / "norm")
        return layers, lambda state: backend.normalise(state, norm)

    def _write_rotary_rows(self, places: Tensor) -> None:
        by_column = places.to(self._axes.device)[:, None, self._axes].expand(-1, 2, -1)
        self._rotary[self.pool.context :][: len(places)] = self._rotary.gather(0, by_column)
