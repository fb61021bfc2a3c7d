"""Flow matching: noise becomes a spectrogram in ten guided steps, a chunk at a time."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from antiphon.checkpoints.weights import Weights
from antiphon.kernels.placement import Placement
from antiphon.layers.causal import fuses
from antiphon.layers.transformer import LayerNorm, feed_forward, gelu_tanh
from antiphon.models.minicpm_o.token2wav.flow_cache import (
    CELLS,
    FRAMES_PER_CODE,
    LONGEST_CHUNK,
    LOOK_AHEAD,
    CacheAccess,
    Convolution,
    Slots,
)
from antiphon.models.minicpm_o.token2wav.flow_encoder import FlowEncoder
from antiphon.models.minicpm_o.token2wav.hift import fixed_noise

_STEPS = 10
_PASSES = 2  # with the conditions, and without
_TIME_FEATURES = 256

_Change = tuple[Tensor, Tensor]  # an update to the state, and its gate


def slot_bytes(flow: dict[str, Any], placement: Placement) -> int:
    """The estimator's keys and values, which are nearly all of a slot."""
    config = flow["decoder"]["estimator"]
    cell = _STEPS * config["depth"] * _PASSES * 2 * config["num_heads"] * config["head_dim"]
    return CELLS * cell * placement.dtype.itemsize


class _TimedNorm:
    """The steps' times are fixed, so what they do to a norm is worked out once."""

    def __init__(self, shifts: Tensor, scales: Tensor) -> None:
        self._shifts, self._gains = shifts.contiguous(), 1 + scales

    def __call__(self, hidden: Tensor, step: int) -> Tensor:
        return functional.layer_norm(hidden, hidden.shape[-1:], *self.at(step))

    def at(self, step: int) -> tuple[Tensor, Tensor, float]:
        """Its scale, shift and epsilon."""
        return self._gains[step], self._shifts[step], 1e-6


class _Block:
    """Its states are [rows, frames, passes, width]."""

    def __init__(self, weights: Weights, config: dict[str, Any], times: Tensor, slots: Slots) -> None:
        width, heads, size = config["hidden_size"], config["num_heads"], config["head_dim"]
        inner, attention = int(width * config["mlp_ratio"]), weights / "attn"
        timed = weights.linear("adaLN_modulation.1", width, 9 * width, bias=True)(times).chunk(9, -1)
        self._attention_norm, self._mlp_norm, self._conv_norm = (
            _TimedNorm(*timed[n : n + 2]) for n in (0, 3, 6)
        )
        self._attention_gates, self._mlp_gates, self._conv_gates = timed[2::3]
        self._shape = 3, heads, size
        self._qkv = attention.fused_linear({f"to_{name}": heads * size for name in "qkv"}, width, bias=True)
        self._query_norm, self._key_norm = (LayerNorm(attention / f"{name}_norm", size) for name in "qk")
        self._output = attention.linear("proj", heads * size, width, bias=True)
        self._convolutions = [Convolution(weights / "conv.block" / number, width, 3) for number in (1, 6)]
        self._between = LayerNorm(weights / "conv.block.3", width)
        self._mlp = feed_forward(weights, width, {"mlp.fc1": inner, "mlp.fc2": width}, gelu_tanh)
        self._kv = slots.allocate(_STEPS, CELLS, 2, _PASSES * heads, size)
        self._tails = slots.allocate(_STEPS, len(self._convolutions), 2, _PASSES, width)

    def __call__(self, hidden: Tensor, step: int, access: CacheAccess, padding: Tensor) -> Tensor:
        queries, keys, values = (
            self._qkv(self._attention_norm(hidden, step)).unflatten(-1, self._shape).unbind(3)
        )
        # To attention, the second pass is only more heads.
        new = torch.stack([self._key_norm(keys), values], 2).flatten(3, 4)
        keys, values = access.append(self._kv[:, step], new).permute(2, 0, 3, 1, 4)
        queries = self._query_norm(queries).flatten(2, 3).transpose(1, 2)
        mixed = functional.scaled_dot_product_attention(queries, keys, values, padding)
        mixed = self._output(mixed.transpose(1, 2).reshape(*hidden.shape[:3], -1))
        hidden = torch.addcmul(hidden, mixed, self._attention_gates[step])

        (first, second), tails = self._convolutions, self._tails[:, step]
        local = first.causal(tails[:, 0], self._conv_norm(hidden, step), access)
        local = second.causal(tails[:, 1], functional.mish(self._between(local)), access)
        hidden = torch.addcmul(hidden, local, self._conv_gates[step])

        return torch.addcmul(hidden, self._mlp(self._mlp_norm(hidden, step)), self._mlp_gates[step])

    def fused(self, hidden: Tensor, change: _Change | None, step: int, access: CacheAccess) -> _Change:
        """The same in a third of the kernels. `hidden` is in float32, and is updated in place.

        An update waits for the next norm, so the block takes that of the one before, and returns its last.
        """
        from antiphon.kernels.triton.streaming_flow import attend_to_cells, norm_to_windows

        queries, keys, between = self._query_norm, self._key_norm, self._between
        qkv = self._qkv(_add_and_norm(hidden, change, self._attention_norm, step))
        norms = queries.weight, queries.bias, keys.weight, keys.bias
        mixed = attend_to_cells(qkv, norms, keys.epsilon, self._kv[:, step], access.slots, access.cells)
        change = self._output(mixed), self._attention_gates[step]

        (first, second), tails = self._convolutions, self._tails[:, step]
        rows, norm = (access.slots, access.ends[:, 0]), (between.weight, between.bias, between.epsilon)
        local = first.of_windows(
            norm_to_windows(hidden, change, self._conv_norm.at(step), tails[:, 0], *rows)
        )
        local = second.of_windows(norm_to_windows(local, None, norm, tails[:, 1], *rows, mish=True))

        normed = _add_and_norm(hidden, (local, self._conv_gates[step]), self._mlp_norm, step)
        return self._mlp(normed), self._mlp_gates[step]


def _add_and_norm(hidden: Tensor, change: _Change | None, norm: _TimedNorm, step: int) -> Tensor:
    from antiphon.kernels.triton.diffusion import add_and_norm

    (update, gate), (scale, shift, epsilon) = change or (None, None), norm.at(step)
    return add_and_norm(hidden, update, gate, scale, shift, epsilon, scale.dtype)


class FlowDecoder:
    """Codes to mels. `Token2Wav` calls it for each chunk, and it updates each row's cache slot in place."""

    def __init__(self, weights: Weights, flow: dict[str, Any], slot_count: int) -> None:
        self.placement = placement = weights.placement
        self.slots = Slots(slot_count, placement)
        self.bins, self.speaker_size = flow["output_size"], flow["spk_embed_dim"]
        self.vocabulary: int = flow["vocab_size"]
        self._encoder = FlowEncoder(weights, flow, self.slots)
        self._speaker = weights.linear("spk_embed_affine_layer", self.speaker_size, self.bins, bias=True)
        self._guidance = flow["decoder"]["inference_cfg_rate"]
        self._noise = fixed_noise(CELLS, self.bins, placement.device)

        config, estimator = flow["decoder"]["estimator"], weights / "decoder.estimator"
        width = config["hidden_size"]
        self._fused = fuses(placement) and config["head_dim"] in (16, 32, 64) and width.bit_count() == 1
        moments = 1 - torch.cos(torch.linspace(0, 1, _STEPS + 1) * torch.pi / 2)
        self._strides = moments.diff().tolist()
        times = _embed_times(estimator / "t_embedder.mlp", moments[:-1], width)
        self._input = estimator.linear("in_proj", 4 * self.bins, width, bias=True)
        self._blocks = [
            _Block(estimator / "blocks" / n, config, times, self.slots) for n in range(config["depth"])
        ]
        timed = estimator.linear("final_layer.adaLN_modulation.1", width, 2 * width, bias=True)(times)
        self._norm = _TimedNorm(*timed.chunk(2, -1))
        self._output = estimator.linear("final_layer.linear", width, self.bins, bias=True)

    def __call__(
        self,
        codes: Tensor,
        speakers: Tensor,
        slots: Tensor,
        code_cells: Tensor,
        frame_cells: Tensor,
        estimate_cells: Tensor,
        voice: Tensor | None = None,
    ) -> Tensor:
        """[rows, frames, bins] for a chunk of codes. To prime a slot, `voice` is their true spectrogram."""
        dtype = self.placement.dtype
        frames = (codes.shape[1] - LOOK_AHEAD) * FRAMES_PER_CODE
        by_code = CacheAccess.of(slots, code_cells, frames // FRAMES_PER_CODE)
        rough = self._encoder(codes, by_code, CacheAccess.of(slots, frame_cells, frames))
        speakers = self._speaker(functional.normalize(speakers).to(dtype))[:, None].expand_as(rough)
        prompt = torch.zeros_like(rough) if voice is None else voice.to(dtype)
        given = torch.cat([rough, speakers, prompt], -1)
        conditions = torch.stack([given, torch.zeros_like(given)], 2)
        return self._refine(conditions, CacheAccess.of(slots, estimate_cells, frames))

    def _refine(self, conditions: Tensor, access: CacheAccess) -> Tensor:
        frames, padding = conditions.shape[1], access.padding(conditions.dtype)
        cached = (access.cells[:, :-frames] >= 0).sum(1, keepdim=True)
        mels = self._noise[cached + torch.arange(frames, device=conditions.device)]
        for step, stride in enumerate(self._strides):
            both = mels.to(conditions.dtype)[:, :, None].expand(-1, -1, _PASSES, -1)
            hidden = self._input(torch.cat([both, conditions], -1))
            guided, free = self._output(self._estimate(hidden, step, access, padding)).float().unbind(2)
            mels = mels + stride * (guided + self._guidance * (guided - free))
        return mels

    def _estimate(self, hidden: Tensor, step: int, access: CacheAccess, padding: Tensor) -> Tensor:
        """The blocks and the last norm. A voice's clip is too long for the kernels."""
        if self._fused and hidden.shape[1] <= LONGEST_CHUNK * FRAMES_PER_CODE:
            hidden, change = hidden.float(), None
            with torch.cuda.device_of(hidden):
                for block in self._blocks:
                    change = block.fused(hidden, change, step, access)
                return _add_and_norm(hidden, change, self._norm, step)
        for block in self._blocks:
            hidden = block(hidden, step, access, padding)
        return self._norm(hidden, step)


def _embed_times(weights: Weights, moments: Tensor, width: int) -> Tensor:
    half = _TIME_FEATURES // 2
    angles = 1000 * moments[:, None] * 10_000 ** -(torch.arange(half) / half)
    features = torch.cat([angles.cos(), angles.sin()], 1)
    embed = feed_forward(weights, _TIME_FEATURES, {"0": width, "2": width}, functional.silu)
    return functional.silu(embed(features.to(weights.placement.device, weights.placement.dtype)))
