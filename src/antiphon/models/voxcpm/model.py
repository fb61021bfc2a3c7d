"""A step of VoxCPM as two graphs: its language models read rows, and its flow draws the next patches."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from antiphon.checkpoints.weights import Weights
from antiphon.kernels.graphs import Graphed, pad_rows
from antiphon.kernels.kv_cache import Layout, Span
from antiphon.layers.decoder import STEP_SIZES, Decoder
from antiphon.layers.local_transformer import LocalTransformer, PatchEncoder
from antiphon.models.voxcpm.config import CONTEXT, Shapes
from antiphon.models.voxcpm.flow import FlowDecoder
from antiphon.stages.speech.patch_talker import BATCH_SIZES, Drawn, Patch, draw_patches

Row = int | Patch  # an int is a token


class Model:
    """Use it under torch.inference_mode."""

    def __init__(self, weights: Weights, shapes: Shapes, pool_tokens: int) -> None:
        self.placement = weights.placement
        self.shapes = shapes
        width, narrow = shapes.base.width, shapes.quantiser_width
        self._table = weights.tensor("base_lm.embed_tokens.weight", shapes.base.vocabulary, width)
        self._base, self._residual = (
            Decoder(shape, weights / name, pool_tokens=pool_tokens, context=CONTEXT)
            for name, shape in (("base_lm", shapes.base), ("residual_lm", shapes.residual))
        )
        self.pool = self._base.pool  # both read the same rows, so its pages are the other pool's too
        self._levels = shapes.quantiser_levels
        self._narrow = weights.linear("fsq_layer.in_proj", width, narrow, bias=True)
        self._widen = weights.linear("fsq_layer.out_proj", narrow, width, bias=True)
        self._fuse = weights.linear("fusion_concat_proj", 2 * width, width, bias=True) if shapes.v2 else None
        self._stop_inner = weights.linear("stop_proj", width, width, bias=True)
        self._stop_head = weights.linear("stop_head", width, 2)
        self._flow = FlowDecoder(weights, shapes)
        self._encoder = _patch_encoder(weights, shapes)
        device, capture = self.placement.device, self._base.backend.capturable
        self._silence = torch.zeros(shapes.patch, device=device)
        self._reading = Graphed(self._read, device, capture=capture)
        self._drawing = Graphed(self._draw, device, capture=capture)

    def read(self, rows: Sequence[Row], spans: Sequence[Span]) -> Tensor:
        """[rows, 2, width]: the states of both language models, which last until the next call."""
        size = self._reading.size_for(len(rows), STEP_SIZES)
        vectors = torch.stack([row.vector if isinstance(row, Patch) else self._table[row] for row in rows])
        heard = torch.tensor([[isinstance(row, Patch)] for row in rows])
        index = Layout.append(self.pool, spans, size).index
        return self._reading(pad_rows(vectors, size), pad_rows(heard, size), index)[: len(rows)]

    def draw(self, states: Tensor, after: Sequence[Row], noise: NDArray[np.float32]) -> list[Drawn]:
        """The patch that follows each of the rows, given the states that `read` made of them."""
        previous = torch.stack([row.latent if isinstance(row, Patch) else self._silence for row in after])
        return draw_patches(self._drawing, states, previous, torch.from_numpy(noise))

    def patches(self, latents: Tensor) -> tuple[Patch, ...]:
        """Of a recording's [patches, steps, numbers]."""
        return tuple(map(Patch, latents, self._encoder(latents)))

    @torch.inference_mode()
    def capture(self) -> None:
        for size in reversed(STEP_SIZES) if self._reading.captures else ():
            states = self.read([0] * size, ())
            if size in BATCH_SIZES:
                self.draw(states, [0] * size, np.zeros((size, *self.shapes.patch), np.float32))

    def _read(self, vectors: Tensor, heard: Tensor, index: Tensor) -> Tensor:
        base = self._base.forward(vectors, index).final
        quantised = self._widen((self._narrow(base).tanh() * self._levels).round() / self._levels)
        base = torch.where(heard, quantised, base)
        sounds = vectors * heard
        fused = base + sounds if self._fuse is None else self._fuse(torch.cat([base, sounds], -1))
        residual = self._residual.forward(fused, index).final
        return torch.stack([base, residual], 1)

    def _draw(self, states: Tensor, previous: Tensor, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        base, residual = states.unbind(1)
        latents = self._flow(base, residual, previous, noise)
        going_on, stopping = self._stop_head(functional.silu(self._stop_inner(base))).unbind(1)
        return latents, self._encoder(latents), stopping > going_on


def _patch_encoder(weights: Weights, shapes: Shapes) -> PatchEncoder:
    own, width, (steps, numbers) = weights / "feat_encoder", shapes.encoder.width, shapes.patch
    return PatchEncoder(
        own.tensor("special_token", 1, 1, 1, width)[0],
        own.linear("in_proj", numbers, width, bias=True),
        LocalTransformer(shapes.encoder, own / "encoder", steps + 1),
        weights.linear("enc_to_lm_proj", width, shapes.base.width, bias=True),
    )
