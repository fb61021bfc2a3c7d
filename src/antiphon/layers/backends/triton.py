"""The back end whose whole step can be one CUDA graph."""

from collections.abc import Sequence

from torch import Tensor

from antiphon.checkpoints.weights import Weights
from antiphon.kernels.decoder_config import DecoderConfig, ExpertsConfig
from antiphon.kernels.int4 import Int4Matrix
from antiphon.kernels.kv_cache import Layout
from antiphon.kernels.linear import Linear, PlainLinear
from antiphon.kernels.norm import Norm
from antiphon.kernels.triton import attention
from antiphon.kernels.triton.experts import FusedExperts
from antiphon.kernels.triton.linear import FusedLinear, normalise
from antiphon.layers.backends.plain import Attention, Backend, Block, Update, int4_expert, read_router


def _tensors(linear: Linear) -> tuple[Tensor, Tensor | None]:
    assert isinstance(linear, PlainLinear)  # other kinds are for the CPU
    return linear.weight, linear.bias


def _interleave(halves: Tensor) -> Tensor:
    return halves.unflatten(0, (2, -1)).transpose(0, 1).flatten(0, 1)


class TritonBackend(Backend):
    capturable = True

    @staticmethod
    def fits(config: DecoderConfig) -> bool:
        widths = (config.width, config.mlp_width, config.experts.width if config.experts else 0)
        return attention.fits(config) and all(width % 16 == 0 for width in widths)

    def normalise(self, state: Tensor, norm: Norm) -> Tensor:
        return normalise(state, norm)

    def after_norm(self, linear: Linear, norm: Norm) -> Block:
        return FusedLinear(*_tensors(linear), norm).folding_gains()

    def with_residual(self, linear: Linear) -> Update:
        return FusedLinear(*_tensors(linear))

    def gated(self, gate_and_up: Linear, norm: Norm) -> Block:
        weight, bias = _tensors(gate_and_up)
        bias = None if bias is None else _interleave(bias)
        return FusedLinear(_interleave(weight), bias, norm, gated=True).folding_gains()

    def attention(self, config: DecoderConfig, layout: Layout, rotary: Tensor) -> Attention:
        return attention.FusedAttention(config, layout, rotary)

    def experts(
        self, weights: Weights, norm: Norm, width: int, config: ExpertsConfig, router: Block | None = None
    ) -> Block:
        route = router or read_router(weights, width, config)
        experts = FusedExperts(route, norm, config, fp8=weights.placement.fp8, int4_group=weights.int4_group)
        for number in range(config.count):
            experts.put(number, *_expert(weights / "experts" / number, width, config.width))
        if config.shared_width:
            experts.put(None, *_expert(weights / config.shared_name, width, config.shared_width))
        return experts


def _expert(weights: Weights, width: int, inner: int) -> Sequence[Tensor | Int4Matrix]:
    if group := weights.int4_group:
        return int4_expert(weights, width, inner, group)
    gate, up = (weights.tensor(f"{name}_proj.weight", inner, width) for name in ("gate", "up"))
    return gate, up, weights.tensor("down_proj.weight", width, inner)
