"""Parakeet on tiny random weights, against transformers."""

import asyncio
import json
import re

import numpy as np
import pytest
import torch

from antiphon.cli import main
from antiphon.engine.prompt import INPUT_RATE, ListenOptions
from antiphon.engine.tickets import Priority, Ticket
from antiphon.errors import RequestError, SetupError
from antiphon.layers.transformer import inference
from antiphon.models.parakeet.attempts import level
from antiphon.models.parakeet.graphed_encoder import GraphedEncoder
from antiphon.stages.recognition.voice_check import VoiceCheck
from tests.support.families import relative_error
from tests.support.speech import silence
from tests.support.tiny_parakeet import CYRILLIC, encode, reference, save_tiny_parakeet, sound
from tests.support.tiny_whisper import finish, recognising, stream, transcribe

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


async def read(recogniser, samples, **options):
    listener = recogniser.listen(ListenOptions(**options))
    passages = await listener.read(samples, Ticket(Priority.OFFLINE), timed=True).collect()
    return [word for passage in passages for word in passage.words]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parakeet")
    return str(folder), save_tiny_parakeet(folder, more_letters=CYRILLIC)


@pytest.fixture
async def tiny(saved):
    async with recognising(asr=saved[0], quantization="none", voice_check=False) as running:
        yield running


@pytest.mark.parametrize("biases", [False, True])
async def test_the_encoder_the_tokens_and_their_times_equal_transformers(tmp_path, biases):
    model = save_tiny_parakeet(tmp_path, biases=biases)
    async with recognising(asr=str(tmp_path), quantization="none", voice_check=False) as (recogniser, _):
        for samples in (sound(1.73), sound(3.2, 1)):
            rows, emitted = reference(model, level(samples))
            assert relative_error(encode(recogniser, level(samples)), rows) < 1e-4
            words = await read(recogniser, samples)
            assert [token for word in words for token in word.tokens] == [token for token, _ in emitted]
            assert len({token for token, _ in emitted}) > 1
            firsts = np.cumsum([0, *(len(word.tokens) for word in words[:-1])])
            assert [word.start for word in words] == pytest.approx([0.08 * emitted[n][1] for n in firsts])


@pytest.mark.parametrize("device", DEVICES)
async def test_eight_bits_and_bfloat16_stay_close(saved, device):
    async with recognising(asr=saved[0], device=device, voice_check=False) as (recogniser, _):
        assert relative_error(encode(recogniser, sound(2)), reference(saved[1], sound(2))[0]) < 0.1
        assert all(await asyncio.gather(*(transcribe(recogniser, sound(s)) for s in (0.7, 2.9, 1.3))))


@pytest.mark.parametrize("device", DEVICES)
async def test_the_graphed_encoder_gives_each_clip_of_a_padded_batch_its_own_rows(saved, device):
    clips = [sound(seconds, seed) for seed, seconds in enumerate((0.33, 2.9, 1.27))]
    async with recognising(asr=saved[0], device=device, quantization="none") as (recogniser, _):
        stage = recogniser.stage
    with inference():
        graphed = GraphedEncoder(stage.encoder, stage.transducer.project, torch.device(device))
        batch = graphed(list(map(torch.from_numpy, clips)))
        graphed([torch.from_numpy(sound(2.9, 5))] * 3)  # which reuses the graph's result
        for samples, ours in zip(clips, batch, strict=True):
            expected = saved[1].encoder_projector(reference(saved[1], samples)[0])
            assert relative_error(ours.float().cpu(), expected) < (0.1 if device == "cuda" else 1e-4)


async def test_a_stage_with_the_graphed_encoder_reads_the_same_words(tiny):
    recogniser, stage = tiny[0], tiny[0].stage
    clips = [sound(seconds, seed) for seed, seconds in enumerate((0.4, 11, 1.2, 11, 2.1))]
    expected = [await transcribe(recogniser, samples) for samples in clips]
    stage.graphed = GraphedEncoder(stage.encoder, stage.transducer.project, torch.device("cpu"))
    batches, step = [], stage.step
    stage.step = lambda jobs: batches.append(len(jobs)) or step(jobs)
    assert await asyncio.gather(*(transcribe(recogniser, samples) for samples in clips)) == expected
    assert batches[0] == 4  # all that fit beside a clip of 11 s


async def test_batched_equals_alone(tiny):
    recogniser, _ = tiny
    turns = [(sound(0.4), {}), (sound(1.2, 1), {"language": "en"}), (sound(2.1, 2), {"vocabulary": ("abc",)})]
    alone = [await read(recogniser, samples, **options) for samples, options in turns]
    batches, step = [], recogniser.stage.step
    recogniser.stage.step = lambda jobs: batches.append(len(jobs)) or step(jobs)
    together = await asyncio.gather(*(read(recogniser, samples, **options) for samples, options in turns))
    assert batches[:4] == [3] * 4  # the encoder's layers, and the decoder
    for ours, theirs in zip(together, alone, strict=True):
        assert [(word.text, word.start) for word in ours] == [(word.text, word.start) for word in theirs]
        assert [word.logprob for word in ours] == pytest.approx([word.logprob for word in theirs], abs=1e-3)


async def test_a_faint_turn_is_read_as_a_loud_one(tiny):
    samples = np.concatenate([silence(0.3), sound(1.5)])
    loud, faint = [await read(tiny[0], gain * samples) for gain in (1, 0.01)]
    assert [word.logprob for word in faint] == pytest.approx([word.logprob for word in loud], abs=1e-3)


async def test_chunked_equals_whole_and_partial_transcripts_grow_rarer(tiny):
    recogniser, scheduler = tiny
    listener = recogniser.listen(ListenOptions())
    await stream(listener, scheduler, sound(7))
    assert len(listener.hypotheses.items) == 4  # at 0.75, 1.5, 3 and 6 s
    assert await finish(listener) == await transcribe(recogniser, sound(7))


async def test_a_long_recording_is_read_in_segments_with_rising_times(tiny):
    starts = [word.start for word in await read(tiny[0], sound(65))]
    assert starts == sorted(starts)
    assert 55 < starts[-1] < 65


@pytest.mark.parametrize("samples", [0, 1, 200, 700])
async def test_a_scrap_of_audio_is_no_error(tiny, samples):
    assert len(await transcribe(tiny[0], sound(1)[:samples])) < 20


async def test_a_language_holds_the_text_to_its_script(tiny):
    recogniser, _ = tiny
    assert not (await transcribe(recogniser, sound(3), language="ru")).isascii()
    assert (await transcribe(recogniser, sound(3), language="en-GB")).isascii()
    with pytest.raises(RequestError, match="no language 'ja'"):
        recogniser.listen(ListenOptions(language="ja"))


async def test_a_doubtful_short_turn_is_read_again_unless_it_is_noise(tiny):
    recogniser, _ = tiny
    lengths, embed = [], recogniser.stage.encoder.embed
    recogniser.stage.encoder.embed = lambda samples: (
        lengths.append(len(samples) / INPUT_RATE) or embed(samples)
    )
    recogniser.stage.voice_check = lambda samples, confidence: True
    assert await read(recogniser, sound(2)) and await read(recogniser, sound(7))
    recogniser.stage.voice_check = VoiceCheck()
    assert await read(recogniser, sound(3)) == []
    assert lengths == [2, 2.64, 7, 3]


def test_the_bench_times_random_weights_in_a_batch(saved, capsys):
    assert main(["bench", "recognition", saved[0], "--load-format", "dummy", "--streams", "3"]) == 0
    assert re.search(r"random weights.*\n.*partial.*\n3 whole at once: .* \d+ ms", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "parakeet_ctc"}, r"a Parakeet model \(parakeet_tdt\)"),
        ({"encoder_config": None}, "needs an encoder_config"),
        ({"encoder_config": {}}, "lacks 'num_mel_bins'"),
        ({"decoder_hidden_size": "32"}, "positive whole decoder_hidden_size"),
        ({"blank_token_id": 0}, "blank as the last"),
    ],
)
async def test_another_architecture_is_refused(saved, tmp_path, change, message):
    (tmp_path / "config.json").write_text(json.dumps(saved[1].config.to_dict() | change))
    with pytest.raises(SetupError, match=message):
        async with recognising(asr=str(tmp_path)):
            pass
