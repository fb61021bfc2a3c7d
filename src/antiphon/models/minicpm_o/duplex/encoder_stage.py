"""Encodes a call a second at a time. Unlike a turn's, its seconds overlap where they are convolved."""

import numpy as np
import torch
from torch import Tensor

from antiphon.engine.prompt import Samples, VoiceClip
from antiphon.kernels.graphs import Graphed, pad_rows, to_host
from antiphon.layers import mel
from antiphon.models.minicpm_o.encoder import FRAMES, POSITIONS, AudioEncoder
from antiphon.models.minicpm_o.encoder_stage import DELAY, clip_mels, first_buffered, floored
from antiphon.stages.decoder.block import EmbeddingBlock
from antiphon.stages.one_shot import OneShotStage

_CONTEXT = 2  # frames on either side that the convolutions see
_BEFORE = _CONTEXT + 2  # frames that are computed before a second's own: the first two are not whole
_UNREAD = DELAY % mel.HOP  # the latest samples, which wait for the next second


class EncoderState:
    """What the encoder keeps of one call."""

    def __init__(self) -> None:
        self.tail: Samples = np.zeros(DELAY + _BEFORE * mel.HOP, np.float32)
        self.peaks: list[float] = []  # of each second
        self.convolved: list[Tensor] = []  # the seconds that attention sees


class DuplexEncoder(OneShotStage[tuple[EncoderState, Samples], EmbeddingBlock]):
    """Attends over a call's whole window again, since a cache would hold 140 MB for each caller."""

    name = "encoder"
    max_batch = 8  # one after another. Calls that leave together then share the thinker's steps

    def __init__(self, encoder: AudioEncoder) -> None:
        self.lane, self._device = encoder.placement.lane, encoder.placement.device
        self._model = encoder
        self._graph = Graphed(lambda hidden: encoder.attend(hidden.flatten(0, 1), POSITIONS), self._device)

    @torch.inference_mode()
    def capture(self) -> None:
        second = self._convolve(EncoderState(), np.zeros(FRAMES * mel.HOP, np.float32))
        for size in reversed(self._model.window_sizes) if self._graph.captures else ():
            self._graph(pad_rows(second[None], size))

    @torch.inference_mode()
    def encode_clip(self, clip: VoiceClip) -> EmbeddingBlock:
        """A voice clip is convolved whole, and attended to a second at a time."""
        (hidden,) = self._model.convolve(clip_mels(clip, self._model)[None])
        return EmbeddingBlock(to_host(self._model.attend(hidden, POSITIONS)))

    @torch.inference_mode()
    def run(self, argument: tuple[EncoderState, Samples]) -> EmbeddingBlock:
        state, second = argument
        window, sizes = state.convolved, self._model.window_sizes
        if len(window) == sizes[-1]:
            window.clear()
        window.append(self._convolve(state, second))
        size = self._graph.size_for(len(window), sizes)
        seconds = self._graph(pad_rows(torch.stack(window), size)).unflatten(0, (size, -1))
        return EmbeddingBlock(to_host(seconds[len(window) - 1].clone()))

    def _convolve(self, encoder_state: EncoderState, second: Samples) -> Tensor:
        number, samples = len(encoder_state.peaks), np.concatenate([encoder_state.tail, second])
        power = mel.log_power(torch.from_numpy(samples[:-_UNREAD]), self._model.bins)
        peak = max([float(power[:, _BEFORE:].max()), *encoder_state.peaks[first_buffered(number) :]])
        encoder_state.tail = samples[len(second) :]
        encoder_state.peaks.append(float(power[:, _BEFORE : _BEFORE + FRAMES].max()))
        before = _CONTEXT if number else 0
        mels = floored(power[:, _BEFORE - before : _BEFORE + FRAMES + _CONTEXT], peak, number)
        return self._model.convolve(mels[None].to(self._device))[0, before // 2 :][:POSITIONS]
