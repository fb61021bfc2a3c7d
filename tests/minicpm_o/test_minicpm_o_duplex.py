"""The duplex mode beyond its reference: serving, long calls, sampling and failures."""

import asyncio
import json
from collections import Counter
from contextlib import closing

import numpy as np
import pytest
import torch

from antiphon.codecs import pcm
from antiphon.engine.prompt import Prompt, Sampling, Truncation
from antiphon.errors import RequestError, SetupError
from antiphon.models.minicpm_o import random_weights
from antiphon.models.minicpm_o.duplex.sampler import DuplexSampler, SamplerState
from antiphon.models.minicpm_o.duplex.units import ControlTokens
from tests.minicpm_o import tiny
from tests.minicpm_o.calling import Caller, until
from tests.minicpm_o.tiny_duplex import CALLS
from tests.qwen3_omni.calling import unpaced
from tests.support.calls import message, quiet, voice
from tests.support.server import serving
from tests.support.turns import loudness_vad
from tests.support.wire import dial

USUAL = CALLS["usual"]  # the model speaks in its fifth second, and from its eighth to its twelfth


@pytest.fixture
async def server(load_minicpm, tmp_path, monkeypatch):
    """Its model listens for three seconds and speaks for two. On the way out, all must be free."""
    monkeypatch.setattr("antiphon.checkpoints.checkpoint.RANDOM_REPLY_TOKENS", 3)
    for name, value in {"VOICE_SECONDS": 1, "SPEAKING_SECONDS": 2}.items():
        monkeypatch.setattr(random_weights, name, value)
    # Only the test's audio moves the model on.
    monkeypatch.setattr("antiphon.realtime.input.duplex._AUDIO_TIMEOUT", 1000.0)
    monkeypatch.setattr("antiphon.models.minicpm_o.duplex.call._FASTEST", 1000)
    (tmp_path / "config.json").write_text(json.dumps(tiny.config()))
    recipe = await load_minicpm(tmp_path, load_format="dummy", session_mode="duplex")
    async with serving(recipe, vad=loudness_vad) as running:
        yield running


async def wait(line, seconds):
    await line.append(pcm.encode(quiet(seconds + 0.005)))  # the resampler holds a little back


def units(server):
    """What the model chose in each second, in words."""
    spelling = {token: name for name, token in server.recipe.duplex.vocabulary.controls._asdict().items()}
    chosen = (job.unit.keys[11:-1] for job in server.recipe.scheduler.submitted if hasattr(job, "unit"))
    return [" ".join(spelling[key] for key in keys if key in spelling) for keys in chosen]


async def test_the_official_client_gets_ordinary_responses_and_the_http_routes_still_work(server):
    async with dial(server) as line, server.client() as client:
        await wait(line, 4)
        await line.until("response.output_audio.delta")
        speech = await client.audio.speech.create(model="tts-1", voice="alloy", input="Hi")
        chat = await client.chat.completions.create(model="any", messages=[{"role": "user", "content": "Hi"}])
        assert len(speech.content) > 1000 and len(chat.choices[0].message.content.split()) == 3

        for kind, fields in {
            "response.create": {},
            "input_audio_buffer.commit": {},
            "conversation.item.create": {"item": message("Hello")},
            "conversation.item.delete": {"item_id": "any"},
        }.items():
            await line.send(kind, event_id=kind, **fields)
            error = (await line.until("error")).error
            assert (error.code, error.event_id) == ("unsupported_event", kind) and "duplex" in error.message

        await wait(line, 1)
        words = await line.answer()
        response = line.events[-1].response
    assert len(words.split()) == 2 * random_weights.UNIT_TOKENS
    assert response.usage.input_token_details.audio_tokens == 10 + 4 * 10  # the voice's clip, and the call
    assert len(pcm.decode(line.audio())) == 28_800 + (25 + 4 + 3) * 960  # with the codes held back before
    assert [event.type for event in line.events].count("response.created") == 1


async def test_a_cancel_and_a_barge_in_send_the_model_back_to_listening_and_a_hang_up_frees_it(server):
    async with dial(server) as line:
        await wait(line, 4)
        await line.until("response.output_audio.delta")
        await line.send("response.cancel")
        assert (await line.until("response.done")).response.status_details.reason == "client_cancelled"
        await wait(line, 5)
        await line.until("response.created")
        assert units(server)[3:6] == ["speak chunk_end", "turn_end listen", "listen"]

        await line.until("response.output_audio.delta")
        await line.append(pcm.encode(voice(0.96)))  # short of the model's next second
        await line.until("input_audio_buffer.speech_started")
        assert (await line.until("response.done")).response.status_details.reason == "turn_detected"
        await wait(line, 4.1)
        await line.until("response.output_audio.delta")
        assert units(server)[8:11] == ["speak chunk_end", "turn_end listen", "listen"]
        held = (await server.health())["held"]
        assert all(held[name] for name in ("thinker_pages", "talker_pages", "vocoder_slots"))
    await server.idle()


async def test_a_long_call_forgets_its_oldest_seconds_as_if_it_had_been_read_afresh(
    load_minicpm, duplex_checkpoint
):
    recipe = await load_minicpm(duplex_checkpoint, session_mode="duplex", context_tokens=256)
    with closing(Caller(recipe, voicing=None)) as cached, closing(Caller(recipe, voicing=None)) as fresh:
        for second in np.split(CALLS["long"].samples[: 18 * tiny.RATE], 18):
            fresh.model._sequence.rewind(0)
            await asyncio.gather(cached.say(second), fresh.say(second))
            assert not cached.model.error
        assert cached.tokens == fresh.tokens and len(cached.replies) > 1
        states = (torch.stack(caller.model._sequence.states) for caller in (cached, fresh))
        torch.testing.assert_close(*states, atol=1e-4, rtol=0)
    first, *_, last = cached.jobs
    assert last.rows[: first.unit_start] == first.rows[: first.unit_start]  # the instructions and the voice
    blocks = last.blocks.values()
    assert first.unit.audio not in blocks and cached.jobs[-2].unit.audio in blocks


async def test_a_call_that_does_not_fit_fails_until_its_settings_change(load_minicpm, duplex_checkpoint):
    recipe = await load_minicpm(duplex_checkpoint, session_mode="duplex", context_tokens=256)
    with closing(Caller(recipe, voicing=None)) as caller:
        for prompt, seconds, complaint in (
            (Prompt("word " * 50), 1, "The instructions cannot fit"),
            (Prompt("word " * 30, truncation=Truncation(enabled=False)), 5, "The call cannot fit"),
        ):
            caller.model.configure(prompt, caller.options)
            await caller.say(USUAL.samples[: seconds * tiny.RATE])
            assert complaint in str(caller.model.error)
        caller.model.configure(Prompt("word " * 30), caller.options)
        await caller.say(USUAL.samples[: tiny.RATE])
        assert caller.model.error is None


async def test_a_token_limit_or_a_failed_step_ends_the_turn_and_the_call_goes_on(duplex, monkeypatch):
    marks = duplex.duplex.vocabulary.controls
    stopped = [marks.turn_end, marks.listen, marks.unit_end]
    with closing(Caller(duplex, USUAL.instructions, voicing=None, max_tokens=10)) as caller:
        await caller.say(USUAL.samples[: 10 * tiny.RATE])
        assert [reply.outcome.reason for _, reply in caller.replies] == ["stop", "length"]
        assert caller.tokens[-1] == stopped

    with closing(Caller(duplex, USUAL.instructions)) as caller:
        await caller.say(USUAL.samples[: 8 * tiny.RATE])
        with monkeypatch.context() as broken:
            broken.setattr(duplex.duplex.thinker.model, "decoder", None)
            await caller.say(USUAL.samples[: tiny.RATE])
        _, reply = caller.replies[-1]
        await until(lambda: reply.audio.ended)
        assert reply.audio.error is caller.model.error is not None
        await caller.say(USUAL.samples[: tiny.RATE])
        assert caller.tokens[-1] == stopped and caller.model.error is None


def test_a_units_end_is_drawn_at_the_models_own_odds_and_its_words_at_the_callers():
    marks, word, rival, banned = ControlTokens(*range(9)), 9, 10, 11
    odds = torch.full((12,), 1e-9)
    odds[[marks.chunk_end, marks.padding, banned, word, rival]] = torch.tensor([0.2, 0.3, 0.3, 0.12, 0.08])
    choose = DuplexSampler(lambda states: states, len(odds), marks, [banned], torch.device("cpu"))
    callers = [SamplerState(Sampling(temperature=0.5, seed=seed)) for seed in range(4000)]
    counts = Counter(choose(odds.log().expand(len(callers), -1), callers))
    expected = {marks.chunk_end: 0.2, word: 0.8 * 9 / 13, rival: 0.8 * 4 / 13}
    assert {token: count / len(callers) for token, count in counts.items()} == pytest.approx(
        expected, abs=0.025
    )


async def test_the_mode_needs_its_setting_and_its_tokens(minicpm, load_minicpm, checkpoint):
    with pytest.raises(RequestError, match="not served in duplex mode"):
        minicpm.open_duplex(unpaced())
    with pytest.raises(SetupError, match="lacks <unit>"):
        await load_minicpm(checkpoint, session_mode="duplex")


async def test_a_new_second_is_due_after_speech_in_progress(duplex, monkeypatch):
    """Its ticket has time in hand while it is read, or many calls would starve the talker."""
    events = []
    with closing(Caller(duplex, voicing=None)) as caller:
        ticket, submit = caller.model._ticket, duplex.scheduler.submit
        monkeypatch.setattr(ticket, "deliver", lambda _: events.append("time"))
        monkeypatch.setattr(
            duplex.scheduler, "submit", lambda stage, job: events.append(stage.name) or submit(stage, job)
        )
        await caller.say(np.zeros(tiny.RATE, np.float32))
    assert events[0] == "time" and events[-1] == "thinker"
