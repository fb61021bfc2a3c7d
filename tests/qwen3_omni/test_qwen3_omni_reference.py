"""Qwen3-Omni against transformers, on a tiny random checkpoint, through the real scheduler."""

import asyncio
import json
import shutil
from contextlib import closing

import numpy as np
import pytest
import torch

from antiphon.engine.prompt import ListenOptions, Message, Prompt, Sampling, Voicing
from antiphon.engine.streams import Stream
from antiphon.kernels.placement import CPU, Placement
from antiphon.models.qwen3_omni.encoder import GraphedEncoderStage
from tests.qwen3_omni.calling import (
    FRAMES,
    IN_ANOTHER_VOICE,
    TOKENS,
    answer,
    answer_afresh,
    assert_same,
    hear,
    prompt_of,
    shortfalls,
    spoken,
    unpaced,
)
from tests.support.tiny_omni import babble

pytestmark = pytest.mark.filterwarnings("ignore:Passing `repetition_penalty`")

AWKWARD_LENGTHS = (
    480,
    5_281,
    15_999,
    16_000,
    16_170,
    64_159,
    64_160,
    127_999,
    128_000,
    128_030,
    128_161,
    400_007,
)
CONVERSATIONS = [
    [("user", ["What is an antiphon?"])],
    [("system", ["Be brief."]), ("user", [babble(2.37)])],
    [("user", [babble(0.43, 1), "Translate that."])],
    [("user", [babble(8.5, 2)])],
    [
        ("system", ["Be kind."]),
        ("user", [babble(1.2, 3)]),
        ("assistant", ["Hello."]),
        ("user", ["And in writing?"]),
        ("assistant", ["Hello again."]),
        ("user", [babble(3.0, 4)]),
    ],
]


@pytest.fixture(scope="module")
def expected(reference):
    return [reference.answer(turns, tokens=TOKENS, frames=FRAMES) for turns in CONVERSATIONS]


async def test_qwen3_omni_matches_reference_alone(omni, expected):
    for turns, theirs in zip(CONVERSATIONS, expected, strict=True):
        assert_same(await answer_afresh(omni, turns), theirs)
    # Some replies end by themselves and some are cut off, so both endings have been compared.
    assert {len(theirs.codes) == FRAMES for theirs in expected} == {True, False}
    assert {len(theirs.tokens) == TOKENS for theirs in expected} == {True, False}


async def test_qwen3_omni_matches_reference_in_a_batch(omni, expected):
    answers = await asyncio.gather(*(answer_afresh(omni, turns) for turns in CONVERSATIONS))
    for ours, theirs in zip(answers, expected, strict=True):
        assert_same(ours, theirs)
    assert all(max(omni.scheduler.steps(stage)) > 1 for stage in ("thinker", "talker", "vocoder"))


async def test_qwen3_omni_matches_reference_after_rewinds(omni, expected):
    with closing(omni.open()) as dialogue:
        for turns, theirs in zip(CONVERSATIONS, expected, strict=True):
            prompt, ticket = prompt_of(omni, turns), unpaced()
            interrupted = dialogue.reply(prompt, IN_ANOTHER_VOICE, ticket)
            await anext(aiter(interrupted.audio))
            ticket.cancel()
            assert_same(await answer(omni, dialogue, prompt), theirs)


async def test_qwen3_omni_matches_reference_turn_by_turn(omni, reference):
    turns = CONVERSATIONS[-1]
    messages = prompt_of(omni, turns).messages
    with closing(omni.open()) as dialogue:
        for end in (2, 4, 6):
            ours = await answer(omni, dialogue, Prompt(messages=messages[:end]), voice="chelsie")
            assert_same(ours, reference.answer(turns[:end], tokens=TOKENS, frames=FRAMES, voice="chelsie"))
        # Without its first turn, the later ones mean something else to the thinker and so to the talker.
        ours = await answer(omni, dialogue, Prompt(messages=messages[3:]))
        assert_same(ours, reference.answer(turns[3:], tokens=TOKENS, frames=FRAMES))


@pytest.mark.parametrize("last_loudness", [0.05, 0.9])
async def test_qwen3_omni_matches_reference_when_encoded_during_speech(omni, reference, last_loudness):
    """A loud ending raises the floor of the mels in a block that has already been prefilled."""
    samples = np.concatenate([babble(9.0, 5), babble(0.6, 5, last_loudness)])
    with closing(omni.open()) as dialogue, closing(omni.listen(ListenOptions())) as listener:
        dialogue.prepare(Prompt(), listener)
        for piece in np.array_split(samples[:144_000], 40):
            listener.append(piece)
        await omni.scheduler.rest()
        (early,) = listener.encoded.items[-1]
        assert omni.held()["talker_pages"] > len(early.rows) // 16

        discarded = unpaced()
        await listener.take(discarded).blocks.collect()
        discarded.cancel()
        listener.append(samples[144_000:])
        speech = listener.take(unpaced())
        ours = await answer(omni, dialogue, Prompt(messages=(Message("user", (speech,)),)))
    assert_same(ours, reference.answer([("user", [samples])], tokens=TOKENS, frames=FRAMES))
    assert (speech.blocks.items[0] is early) == (last_loudness < 0.1)


@pytest.mark.parametrize("graphed", [False, True])
async def test_qwen3_omni_encoder_matches_reference_at_awkward_lengths(omni, reference, graphed):
    if graphed:
        omni.recogniser._stage = GraphedEncoderStage(omni.recogniser._stage._encoder, CPU, 8)
    for length in AWKWARD_LENGTHS:
        samples = babble(length / 16_000, length)
        blocks = await hear(omni, samples).blocks.collect()
        ours = torch.cat([block.rows for block in blocks])
        torch.testing.assert_close(ours, reference.encode(samples), atol=1e-4, rtol=0)


@pytest.mark.gpu
async def test_qwen3_omni_encoder_in_graphs_stays_close_to_reference(reference, load_omni, short_passages):
    omni = await load_omni(reference.folder, Placement(torch.device("cuda:0"), torch.bfloat16))
    for length in AWKWARD_LENGTHS:
        samples = babble(length / 16_000, length)
        ours = torch.cat([block.rows for block in await hear(omni, samples).blocks.collect()])
        theirs = reference.encode(samples)
        assert (ours - theirs).norm() / theirs.norm() < 0.05


async def test_qwen3_omni_reads_text_aloud_as_the_reference_would(omni, reference):
    text, ticket = Stream(), unpaced()
    audio = omni.speak(text, Voicing(sampling=Sampling(temperature=0.0, repetition_penalty=1.0)), ticket)
    for piece in ("A us", "er sp", "eaks", "."):
        text.append(piece)
        await omni.scheduler.rest()
    text.end()
    ours = await spoken(omni, ticket, audio)
    assert ours.tokens == reference.tokenizer.encode("A user speaks.")
    _, logits, waveform = reference.forced([("user", ["Read this aloud."])], ours.tokens, ours.codes)
    assert logits.argmax(-1).tolist() == ours.codes.tolist()
    np.testing.assert_allclose(ours.waveform, waveform, atol=1e-4 * waveform.std())


async def test_qwen3_omni_matches_reference_with_the_published_spelling_of_its_config(
    reference, expected, load_omni, short_passages, tmp_path
):
    def respell(part):
        if "rope_parameters" in part:
            rope = part.pop("rope_parameters")
            part["rope_theta"] = rope.pop("rope_theta")
            part["rope_scaling"] = rope | {"type": "default"} if "mrope_section" in rope else None
        if "num_local_experts" in part:
            part["num_experts"] = part.pop("num_local_experts")
        return part

    config = shutil.copytree(reference.folder, tmp_path / "old") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text(), object_hook=respell)))
    assert_same(await answer_afresh(await load_omni(config.parent), CONVERSATIONS[1]), expected[1])


@pytest.mark.parametrize("device", [pytest.param("cuda:0", marks=pytest.mark.gpu)])
async def test_qwen3_omni_in_bf16_stays_close_to_reference(reference, load_omni, short_passages, device):
    """The float32 reference is forced along our tokens and codes, and scores each of them."""
    omni = await load_omni(reference.folder, Placement(torch.device(device), torch.bfloat16))
    plain = Sampling(temperature=0.0, repetition_penalty=1.0)
    answers = await asyncio.gather(*(answer_afresh(omni, turns, sampling=plain) for turns in CONVERSATIONS))
    tokens, first_codes, other_codes, errors = [], [], [], []
    for turns, ours in zip(CONVERSATIONS, answers, strict=True):
        text, codes, waveform = reference.forced(turns, ours.tokens, ours.codes)
        tokens.append(shortfalls(text, torch.tensor(ours.tokens)))
        first_codes.append(shortfalls(codes[:, 0], ours.codes[:, 0]))
        other_codes.append(shortfalls(codes[:, 1:], ours.codes[:, 1:]))
        errors.append(np.linalg.norm(ours.waveform - waveform) / np.linalg.norm(waveform))
    print(f"waveform: relative error at most {max(errors):.4f}")
    for name, gaps in {"tokens": tokens, "first codes": first_codes, "other codes": other_codes}.items():
        gaps = torch.cat(gaps)
        same = (gaps == 0).float().mean()
        print(f"{name}: {same:.1%} of {len(gaps)} are the reference's best; mean shortfall {gaps.mean():.4f}")
        assert same > 0.85 and gaps.mean() < 0.03  # a choice at random falls short by over 2
    assert max(errors) < 0.05
