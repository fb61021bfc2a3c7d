"""Whisper as a GPU runs it, against its plain twin."""

import asyncio
from dataclasses import replace

import pytest
import torch

from antiphon.layers.transformer import inference
from tests.support.tiny_whisper import recognising, save_tiny_whisper, transcribe
from tests.whisper.test_whisper_reference import count_steps, sound


@pytest.fixture(
    params=[pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda", marks=pytest.mark.gpu)]
)
def device(request, monkeypatch):
    """On a CPU the kernels run in Triton's interpreter."""
    pytest.importorskip("triton")
    if request.param == "cpu":
        from tests.decoder.test_kernels import interpret

        interpret(monkeypatch)
    return request.param


async def test_fused_attention_equals_plain_for_sequences_of_any_window_and_length(tmp_path, device):
    save_tiny_whisper(tmp_path)
    async with recognising(asr=str(tmp_path), quantization="none", device=device) as (recogniser, _):
        model = recogniser.stage.model

    @inference()
    def decode(fused):
        model.decoder.fused, states = fused, []
        windows = (32, 160, 200)  # the last has no padding
        caches = [model.decoder.open(model.encoder.whole(torch.from_numpy(sound(n / 50)))) for n in windows]
        for tokens in ([[5, 6, 7], [8], [9, 10]], [[11], [12, 13], [14]]):
            states += [rows.float().clone() for rows in model.decoder(tokens, caches)]
        rewound = replace(caches[0], length=2)
        return torch.cat([*states, model.decoder([[15]], [rewound])[0].float()])

    fused, plain = decode(True), decode(False)
    assert ((fused - plain).norm(dim=1) / plain.norm(dim=1)).max() < (0.05 if device == "cuda" else 1e-5)


@pytest.mark.gpu
async def test_the_captured_encoder_equals_its_parts(tmp_path):
    save_tiny_whisper(tmp_path)
    async with recognising(asr=str(tmp_path), device="cuda") as (recogniser, _):
        await recogniser.warm_up()
        encoder = recogniser.stage.model.encoder
    for seed, window in enumerate((32, 200, 32)):
        samples = torch.from_numpy(sound(window / 50, seed))
        with inference():
            whole, parts = encoder.whole(samples).float(), encoder._encode(samples).float()
        assert (whole - parts).norm() / parts.norm() < 0.02


async def test_whole_passes_write_the_same_words_in_fewer_steps(tmp_path, monkeypatch):
    save_tiny_whisper(tmp_path)
    clips = [sound(seconds, seed) for seed, seconds in enumerate([0.4, 1.2, 3.5, 1.3])]
    async with recognising(asr=str(tmp_path), quantization="none") as (recogniser, _):
        stage, steps = recogniser.stage, count_steps(recogniser.stage)
        expected = await asyncio.gather(*(transcribe(recogniser, clip) for clip in clips))
        usual, make = len(steps), stage._pass
        steps.clear()
        monkeypatch.setattr(stage, "_pass", lambda *arguments: replace(make(*arguments), graphed=True))
        assert await asyncio.gather(*(transcribe(recogniser, clip) for clip in clips)) == expected
        assert len(steps) < usual / 4
