"""MiniCPM-o 2.6 against its makers' outputs on a tiny random checkpoint, through the real scheduler."""

import asyncio
import hashlib
import json
import math
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from antiphon.checkpoints.checkpoint import Checkpoint
from antiphon.checkpoints.weights import Weights
from antiphon.config.models import RecipeSettings
from antiphon.engine.prompt import ListenOptions, Message, Sampling
from antiphon.engine.streams import Stream
from antiphon.kernels.placement import Placement
from antiphon.models.minicpm_o_2_6 import random_weights
from tests.minicpm_o_2_6 import tiny
from tests.minicpm_o_2_6.asking import (
    ERROR,
    STRIDE,
    check_answer,
    check_answer_afresh,
    check_reading,
    question,
    read,
)
from tests.qwen3_omni.calling import hear, unpaced, watched
from tests.support.families import relative_error

# Of the published checkpoint's sorted lines of NAME:SHAPE. recorded/README.md says where it is from.
PUBLISHED_LAYOUT = "60355c01aa88a731f6b98d7e0bab19299771581aa3037d023de76d9cf6d4e8e1"


async def check_all_at_once(recipe):
    answers = (check_answer_afresh(recipe, case) for case in tiny.CASES)
    await asyncio.gather(*answers, *(check_reading(recipe, case) for case in tiny.READINGS))


async def test_minicpm_o_2_6_matches_reference_in_a_batch(minicpm):
    await check_all_at_once(minicpm)
    assert all(max(minicpm.scheduler.steps(stage)) > 1 for stage in ("thinker", "talker", "vocoder"))


async def test_minicpm_o_2_6_matches_reference_alone_after_an_interruption_in_another_voice(minicpm):
    with closing(minicpm.open()) as dialogue:
        interrupted = dialogue.reply(*question(minicpm, "typed"), ticket := unpaced())
        await anext(aiter(interrupted.audio))
        ticket.cancel()
        await check_answer(minicpm, dialogue, "cloned", *question(minicpm, "cloned"))


@pytest.mark.slow
async def test_minicpm_o_2_6_matches_reference_and_speaks_while_text_trickles_in(minicpm):
    checking = asyncio.create_task(check_reading(minicpm, "english", text := Stream()))
    for letter in tiny.READINGS["english"][0]:
        text.append(letter)
        await minicpm.scheduler.rest()
    assert len(minicpm.scheduler.submitted[-1].audio.items) > 1
    text.end()
    await checking


async def test_minicpm_o_2_6_decodes_a_whole_utterance_as_the_reference_does(minicpm):
    codes = torch.tensor(tiny.recorded()["english.codes"]).long()
    with torch.inference_mode():
        (waveform,) = minicpm.synthesiser.vocoder._graph(codes[None], torch.tensor([len(codes)]))
    assert relative_error(waveform.numpy()[::STRIDE], tiny.recorded()["english.whole"]) < ERROR


@pytest.mark.slow
async def test_minicpm_o_2_6_matches_reference_when_prefilled_during_speech(minicpm):
    prompt, options = question(minicpm, "spoken")
    ((_, samples),) = tiny.CASES["spoken"][1]
    with (
        closing(minicpm.open()) as dialogue,
        closing(minicpm.listen(ListenOptions(transcript=False))) as listener,
    ):
        first = dialogue.reply(*question(minicpm, "spoken"), ticket := unpaced())  # it sets the voice
        ticket.cancel()
        dialogue.prepare(replace(prompt, messages=()), listener)
        for piece in np.array_split(samples, 9):
            listener.append(piece)
            await minicpm.scheduler.rest()
        prompt = replace(prompt, messages=(Message("user", (listener.take(unpaced()),)),))
        outcome = (await check_answer(minicpm, dialogue, "spoken", prompt, options)).outcome
    assert not first.parts.items
    assert outcome.input_tokens - outcome.cached_tokens == 27 + 17  # the last second, and the reply's opening


@pytest.mark.slow
async def test_minicpm_o_2_6_matches_reference_with_an_image_and_a_video(minicpm, tmp_path):
    async def check(case):
        prompt = await watched(minicpm, [(role, [part]) for role, part in tiny.SIGHTS[case][1]], tmp_path)
        with closing(minicpm.open()) as dialogue:
            await check_answer(minicpm, dialogue, case, *question(minicpm, case, prompt))

    await asyncio.gather(*map(check, tiny.SIGHTS))


@pytest.mark.slow
async def test_minicpm_o_2_6_hears_a_long_turn_as_the_reference_does(minicpm):
    blocks = await hear(minicpm, tiny.CASES["later"][1][-1][1]).blocks.collect()
    for block, theirs in zip(blocks, tiny.recorded()["later.heard"], strict=True):
        assert relative_error(block.rows[1:-1:24].numpy(), theirs) < ERROR


@pytest.mark.slow
async def test_minicpm_o_2_6_matches_reference_with_the_gpus_attention_and_padding(minicpm, monkeypatch):
    """Triton's interpreter runs the kernel, and steps are padded as they are for graphs."""
    from antiphon.layers.backends.triton import TritonBackend
    from tests.decoder.test_kernels import interpret

    interpret(monkeypatch)
    talker, vocoder = minicpm.synthesiser.talker, minicpm.synthesiser.vocoder
    monkeypatch.setattr(talker._decoder._function.__self__.backend, "attention", TritonBackend().attention)
    monkeypatch.setattr(type(vocoder._graph), "__call__", lambda graph, *inputs: graph._function(*inputs))
    for graph in (talker._decoder, talker._sampler._graph, vocoder._graph):
        monkeypatch.setattr(graph, "captures", True)
    monkeypatch.setattr("antiphon.models.minicpm_o_2_6.talker.STEP_SIZES", (4, 25))
    monkeypatch.setattr("antiphon.kernels.triton.attention._MOST_PARTS", 1)  # the interpreter is slow
    await minicpm.scheduler.run_on(vocoder.lane, vocoder.warm_up)

    async def check_opening(case, text):
        _, seed, penalty = tiny.READINGS[case]
        sampling = Sampling(seed=seed, repetition_penalty=penalty)
        codes, _ = await read(minicpm, text, sampling=sampling, max_frames=2)
        assert codes == tiny.recorded()[f"{case}.codes"][:2].tolist()

    texts = {"english": Stream(), "chinese": Stream()}
    checking = asyncio.gather(*map(check_opening, texts, texts.values()))
    await minicpm.scheduler.rest()  # both have their speaker, and so will start in one step
    for case, text in texts.items():
        text.append(tiny.READINGS[case][0])
        text.end()
    await checking
    assert minicpm.scheduler.steps("talker") == [2, 2, 2]


@pytest.mark.gpu
async def test_minicpm_o_2_6_matches_reference_in_graphs(load_minicpm, checkpoint, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    await check_all_at_once(await load_minicpm(checkpoint, Placement(torch.device("cuda", 0))))


@pytest.mark.parametrize(
    "device", [pytest.param("cpu", marks=pytest.mark.slow), pytest.param("cuda:0", marks=pytest.mark.gpu)]
)
async def test_minicpm_o_2_6_begins_as_the_reference_does_in_bf16(load_minicpm, checkpoint, device):
    """In bf16 a draw now and then falls on the next code, and all that follows it differs."""
    minicpm = await load_minicpm(checkpoint, Placement(torch.device(device), torch.bfloat16))
    assert minicpm.synthesiser.talker._decoder.captures == (device != "cpu")
    texts = [Stream.of(text) for text, *_ in tiny.READINGS.values()]
    greedy = Sampling(temperature=0.0)
    ours = await asyncio.gather(*(read(minicpm, text, sampling=greedy, max_frames=1) for text in texts))
    theirs = [tiny.recorded()[f"{case}.likeliest"] for case in tiny.READINGS]
    assert (np.array([codes[0] for codes, _ in ours]) == theirs).mean() > 0.7


@pytest.mark.slow
def test_the_full_size_configuration_asks_for_the_published_tensors(monkeypatch):
    asked = {}

    class HostGenerator(torch.Generator):
        def __new__(cls, device):  # the meta device has none
            return super().__new__(cls)

    def note(weights, name, *shape, fill=None):
        asked[weights.prefix + name] = list(shape)
        return torch.empty(shape, device="meta")

    monkeypatch.setattr(Weights, "tensor", note)
    monkeypatch.setattr(Weights, "has", lambda _, name: name.startswith("parametrizations"))
    monkeypatch.setattr(Weights, "on", lambda weights, placement: replace(weights, placement=placement))
    monkeypatch.setattr(torch, "Generator", HostGenerator)
    monkeypatch.setattr(Placement, "total_memory", lambda _: 1 << 40)
    monkeypatch.setattr(torch.Tensor, "cpu", lambda tensor: tensor)
    monkeypatch.setattr("antiphon.models.omni_loader.load_recogniser", lambda *_: None)
    settings = RecipeSettings(str(tiny.FULL_SIZE), load_format="dummy")
    checkpoint = Checkpoint.find(settings.model, dummy=True)
    random_weights.Loader(settings, checkpoint, Placement(torch.device("meta")), None).assemble()

    vocos = [asked.pop(name) for name in list(asked) if name.startswith(("backbone.", "head."))]
    assert (len(vocos), sum(map(math.prod, vocos))) == (80, 13_531_650)  # of the makers' modules
    unread = {
        name.replace("*", str(number)): shape
        for name, (count, shape) in json.loads((tiny.RECORDED / "unread.json").read_text()).items()
        for number in range(count)
    }
    assert all(any(part in name for part in random_weights.Loader.unused) for name in unread)
    lines = (f"{name}:{','.join(map(str, shape))}" for name, shape in sorted((asked | unread).items()))
    assert hashlib.sha256("\n".join(lines).encode()).hexdigest() == PUBLISHED_LAYOUT
