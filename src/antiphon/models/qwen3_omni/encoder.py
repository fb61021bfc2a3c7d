"""Qwen3-Omni's audio encoder: mels to vectors for the thinker, one block of attention at a time."""

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import conv2d, gelu

from antiphon.checkpoints.weights import Weights
from antiphon.engine.prompt import Samples
from antiphon.kernels.graphs import Graphed, bucket, to_host
from antiphon.kernels.placement import Placement
from antiphon.layers import mel
from antiphon.layers.transformer import (
    EncoderLayers,
    LayerNorm,
    feed_forward,
    padding_bias,
    sinusoids,
)
from antiphon.stages.decoder.block import EmbeddingBlock
from antiphon.stages.encoder import BlockEncoder, EncoderJob, EncoderStage

_HALVINGS = 3  # of both time and frequency, by the convolutions


Count = TypeVar("Count", int, Tensor)


def _halved(length: Count) -> Count:
    return -(-length // (1 << _HALVINGS))


class AudioEncoder(BlockEncoder):
    """Convolutions see separate pieces of a second; attention spans a block of pieces."""

    def __init__(self, weights: Weights, config: dict[str, Any]) -> None:
        width, channels = config["d_model"], config["downsample_hidden_size"]
        self.bins = config["num_mel_bins"]
        self.piece_frames = 2 * config["n_window"]
        self.block_pieces = config["n_window_infer"] // self.piece_frames
        self._convolutions = [
            (
                weights.tensor(f"conv2d{number}.weight", channels, inputs, 3, 3),
                weights.tensor(f"conv2d{number}.bias", channels),
            )
            for number, inputs in enumerate((1, channels, channels), start=1)
        ]
        self._flatten = weights.linear("conv_out", channels * _halved(self.bins), width)
        self._positions = sinusoids(_halved(self.piece_frames), width, weights.placement)
        self._layers = EncoderLayers(weights, config, key_bias=True)
        self._norm = LayerNorm(weights / "ln_post", width)
        self._output = feed_forward(weights, width, {"proj1": width, "proj2": config["output_dim"]}, gelu)

    def vectors(self, frames: Count) -> Count:
        return frames // self.piece_frames * _halved(self.piece_frames) + _halved(frames % self.piece_frames)

    def __call__(self, mels: Tensor, frames: Tensor, clip_frames: Tensor) -> Tensor:
        hidden = mels.to(self._positions.dtype).unflatten(1, (-1, 1, self.piece_frames)).permute(1, 2, 0, 3)
        for halvings, (kernel, bias) in enumerate(self._convolutions, start=1):
            hidden = gelu(conv2d(hidden, kernel, bias, stride=2, padding=1))
            # The model pads a last piece to full length, unless it is the clip's only one.
            hidden *= torch.arange(hidden.shape[-1], device=mels.device) * 2**halvings < clip_frames
        columns = hidden.permute(0, 3, 1, 2).flatten(2).contiguous()  # or the product takes 40 times as long
        hidden = (self._flatten(columns) + self._positions).flatten(0, 1)
        return self._output(self._norm(self._layers(hidden, padding_bias(hidden, self.vectors(frames)))))


class GraphedEncoderStage(EncoderStage):
    """For a GPU. Most turns have one block, and go from samples to vectors in one graph.

    The host would take nearly as long over their mels as the device does over the encoder.
    """

    def __init__(self, encoder: AudioEncoder, placement: Placement, block_pieces: int) -> None:
        """Call it on the lane's thread."""
        super().__init__(encoder, placement, block_pieces)
        self._graph = Graphed(self._run, placement.device)
        self._sizes = [pieces * encoder.piece_frames for pieces in (-(-block_pieces // 2), block_pieces)]
        self._encode(torch.zeros(encoder.bins, self._block_frames), self._block_frames)
        for frames in reversed(self._sizes):
            self._encode_clip(np.zeros(frames * mel.HOP, np.float32))

    @torch.inference_mode()
    def step(self, jobs: list[EncoderJob]) -> Sequence[None]:
        (job,) = jobs
        if not job.count == self.count(len(job.samples)) == 1:
            return super().step(jobs)
        job.made.append(self._encode_clip(job.samples))
        return [None]

    def _encode_clip(self, samples: Samples) -> EmbeddingBlock:
        frames, end, reach = (
            self._encoder.frames(len(samples)),
            max(len(samples), mel.WINDOW),
            mel.WINDOW // 2,
        )
        padded = np.zeros(bucket(frames, self._sizes) * mel.HOP + mel.WINDOW, np.float32)
        padded[: len(samples)] = samples
        padded[end : end + reach] = padded[end - 2 : end - 2 - reach : -1]  # as `log_power` mirrors its end
        rows = self._graph(torch.from_numpy(padded), *torch.tensor([frames, frames]))
        return EmbeddingBlock(to_host(rows[: self._encoder.vectors(frames)]))

    def _run(self, signal: Tensor, frames: Tensor, clip_frames: Tensor) -> Tensor:
        """`signal` is a block's mels, or the padded samples of a whole clip."""
        if signal.ndim == 1:
            power = self._encoder.log_power(signal)[:, : (len(signal) - mel.WINDOW) // mel.HOP]
            padding = torch.arange(power.shape[1], device=power.device) >= frames
            signal = mel.normalise(power, power.masked_fill(padding, -torch.inf).max()).masked_fill_(
                padding, 0
            )
        return self._encoder(signal, frames, clip_frames)
