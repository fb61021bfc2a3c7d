"""At full size on a GPU, against our own float32, which the reference tests hold to the makers' package."""

import asyncio
import json

import pytest
import torch

from antiphon.checkpoints.weights import Weights
from antiphon.engine.prompt import Sampling
from antiphon.kernels import sampling
from antiphon.kernels.placement import Placement
from antiphon.layers import causal
from antiphon.models.qwen3_tts import loading
from tests.qwen3_omni.calling import shortfalls
from tests.qwen3_tts.speaking import clip, say
from tests.support.families import relative_error
from tests.support.tiny_qwen3_tts import FULL_SIZE

REQUESTS = [
    {"text": "Good morning, and how are you today?", "layout": "whole"},
    {"text": "The train leaves at nine from the second platform.", "language": "en"},
    {"text": "This is said in another voice.", "clip": clip(3, "What the clip says.")},
]
SETTINGS = {"max_frames": 30, "sampling": Sampling(temperature=0.0, repetition_penalty=1.0)}


@pytest.fixture
def same_weights(monkeypatch):
    """Random weights that are alike in both precisions, and keep the waveform clear of its clamp."""
    draw = Weights.tensor

    def tensor(weights, name, *shape, fill=None):
        gain = 0.5 if weights.prefix.startswith("decoder.decoder") else 1
        return (
            (draw(weights.float32(), name, *shape, fill=fill) * gain).bfloat16().to(weights.placement.dtype)
        )

    monkeypatch.setattr(Weights, "tensor", tensor)


async def forced(tts, request, codes, monkeypatch):
    """Make the synthesiser give these codes. Returns its logits for each, and its waveform."""
    script, logits = iter(codes.flatten()), []

    def sample(scores, _, candidates):
        logits.append(scores[0, : int(scores.isfinite().sum())].cpu())
        return next(script)[None].to(scores.device)

    predictor = tts.talker.predictor
    monkeypatch.setattr(sampling, "sample", sample)
    monkeypatch.setattr(
        predictor, "_graph", sampling.SamplingGraph(predictor._frames, tts.talker.device, capture=False)
    )
    waveform = (await say(tts, **request, **SETTINGS)).waveform
    return torch.stack(logits), waveform


@pytest.mark.gpu
async def test_qwen3_tts_in_bf16_stays_close_to_float32(load_tts, same_weights, tmp_path, monkeypatch):
    config = json.loads((FULL_SIZE / "config.json").read_text()) | {"tts_model_type": "base"}
    (tmp_path / "config.json").write_text(json.dumps(config))
    monkeypatch.setattr("antiphon.layers.decoder_memory._MOST_TALKER_TOKENS", 0)  # one context is enough
    fast = load_tts(tmp_path, device="cuda", load_format="dummy")
    await fast.warm_up()
    answers = await asyncio.gather(*(say(fast, **request, **SETTINGS) for request in REQUESTS))

    float32 = Placement(torch.device("cuda", 0))
    monkeypatch.setattr(loading, "place", lambda *_: float32)
    monkeypatch.setattr(causal, "run_on", lambda _: False)
    exact = load_tts(tmp_path, float32, load_format="dummy")
    exact._default_voice = fast._default_voice
    await exact.scheduler.run_on(exact.vocoder.lane, exact.vocoder.warm_up)
    gaps, errors, clipped = [], [], []
    for request, ours in zip(REQUESTS, answers, strict=True):
        logits, waveform = await forced(exact, request, ours.codes, monkeypatch)
        gaps.append(shortfalls(logits, ours.codes.flatten()))
        errors.append(relative_error(ours.waveform, waveform))
        clipped.append((abs(waveform) == 1).mean())
    gaps = torch.cat(gaps)
    same = (gaps == 0).float().mean()
    print(f"codes: {same:.1%} of {len(gaps)} are float32's best; mean shortfall {gaps.mean():.4f}")
    print(f"waveform: relative error at most {max(errors):.4f}")
    assert same > 0.85 and gaps.mean() < 0.03  # a choice at random falls short by over 3
    assert max(errors) < 0.05 and max(clipped) < 0.01
