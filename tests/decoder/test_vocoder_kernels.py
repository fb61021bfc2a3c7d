"""The causal vocoders' kernels against their plain twins in float32, over chunks of streams in slots."""

from dataclasses import replace

import pytest
import torch

from antiphon.kernels.placement import CPU
from antiphon.layers import causal, waveform
from antiphon.layers.causal import Convolution, Rows, Snake
from antiphon.models.minicpm_o.token2wav import flow
from antiphon.models.minicpm_o.token2wav.flow_cache import CacheAccess, CacheMap, Slots, lay_out
from tests.decoder.test_kernels import NamedNoise, assert_close, moved, noise, place  # noqa: F401

from antiphon.kernels.triton import convolution  # isort: skip

# Each chunk's slots, and how much their streams have had. Slot 2 is taken over by a new stream.
CHUNKS = [([2, 0], [0, 0]), ([1, 2], [0, 1]), ([0, 2, 1], [1, 0, 1]), ([2], [1])]


@pytest.fixture
def both(place, monkeypatch):  # noqa: F811
    """Builds a layer with its kernels, and its twin."""

    def build(make):
        for where, fused in ((place, True), (CPU, False)):
            for module in (causal, waveform):
                monkeypatch.setattr(module, "fuses", lambda _, fused=fused: fused)
            yield make(NamedNoise(replace(where, slots=3), torch.Generator())), where

    return lambda make: list(build(make))


def stream_through(layers, steps, channels):
    """Each of `layers` is a function of a chunk, its rows and its starts, with its placement."""
    for seed, (slots, chunks) in enumerate(CHUNKS):
        results = []
        for layer, where in layers:
            starts = torch.tensor(chunks, device=where.device) * steps
            rows = Rows.of(torch.tensor(slots, device=where.device), starts)
            results.append(layer(moved(noise(len(slots), steps, channels, seed=seed), where), rows, starts))
        assert_close(*(result.flatten(1) for result in results))


@pytest.mark.parametrize("tile", convolution._TILES)
@pytest.mark.parametrize(("steps", "dilation", "lead_in"), [(5, 3, 2), (70, 1, 9)])
def test_convolutions_with_their_snakes_and_residual(both, monkeypatch, tile, steps, dilation, lead_in):
    monkeypatch.setattr(convolution, "_tile_for", lambda *_: tile)

    def make(weights):
        dilated = Convolution.load(weights / 0, 48, 16, 3, dilation=dilation, lead_in=lead_in)
        plain = Convolution.load(weights / 1, 16, 48, 1)
        snakes = Snake(weights / 2, 16), Snake(weights / 3, 48)
        return lambda chunk, rows, _: torch.cat(
            plain.branched(dilated.activated(chunk, rows, snakes[0]), rows, snakes[1], chunk), 1
        )

    stream_through(both(make), steps, 48)


def test_an_upsampling_repeats_its_snake_for_each_new_step(both):
    def make(weights):
        upsample, snake = causal.Upsampling(weights, 32, 16, 3, taps=2).convolution, Snake(weights, 16)
        last = Convolution.load(weights / "last", 16, 1, 7)
        return lambda chunk, rows, _: last(upsample.branched(chunk, rows, snake)[1], rows)

    stream_through(both(make), 8, 32)


@pytest.mark.parametrize(("frames", "window"), [(1, 6), (4, 6), (8, 72), (20, 6), (40, 72)])
def test_attention_in_a_window(both, monkeypatch, frames, window):
    config = {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 16, "sliding_window": window}
    config |= {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
    config |= {"rms_norm_eps": 1e-5, "rope_theta": 100}
    draw = NamedNoise.tensor
    monkeypatch.setattr(  # small gains would hide the attention
        NamedNoise, "tensor", lambda *given, **options: draw(*given, **options) + ("scale" in given[1])
    )
    stream_through(both(lambda weights: waveform.WindowedTransformer(weights, config)), frames, 32)


def test_a_flow_decoders_block(place):  # noqa: F811
    """Chunks of unequal lengths are padded, and the last follows more keys than the kernel reads at once."""
    config = {"hidden_size": 32, "num_heads": 2, "head_dim": 16, "mlp_ratio": 1.0}
    blocks, maps = [], [CacheMap(0)] * 2
    for where in (place, CPU):
        weights, slots = NamedNoise(where, torch.Generator()), Slots(3, where)
        blocks.append(flow._Block(weights, config, moved(noise(10, 32), where), slots))
        slots.clear(0), slots.clear(2)
    for seed, counts in enumerate([(18, 1), (17, 18), (2, 3)]):
        frames, slots = 2 * max(counts), torch.tensor([2, 0])
        cells, hidden = lay_out(maps, counts, max(counts), fixed=False)[2], noise(2, frames, 2, 32, seed=seed)
        maps = [one.after(count) for one, count in zip(maps, counts, strict=True)]
        access = CacheAccess.of(slots, cells, frames)
        expected = blocks[1](hidden, 3, access, access.padding(torch.float32)) - hidden
        state = hidden.to(place.device, copy=True)
        access = CacheAccess(*(one.to(place.device) for one in access))
        assert_close(
            (state.addcmul(*blocks[0].fused(state, None, 3, access)).cpu() - hidden)
            .to(place.dtype)
            .flatten(1),
            expected.flatten(1),
        )
