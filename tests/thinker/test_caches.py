"""What stays in the thinker's cache between calls, and who may evict whom."""

import pytest
import torch

from antiphon.agents.placeholders import fill_instructions
from antiphon.checkpoints import tokenizer as tokenizers
from antiphon.engine.prompt import Prompt, ReplyOptions
from antiphon.engine.tickets import Priority, Ticket
from antiphon.errors import RequestError, SetupError
from antiphon.kernels.kv_cache import PAGE, PoolFull
from antiphon.models.llm import loading
from antiphon.realtime.call import Call
from antiphon.realtime.call_info import CallInfo
from antiphon.realtime.service import Service
from antiphon.stages.thinker.jobs import PrefillJob, ReplyJob
from tests.support.calls import loudness_vad
from tests.support.replicas import eventually, replicated
from tests.support.scripted import ScriptedRecipe
from tests.thinker.asking import chat, think

RULES = "Long rules. " * 30


async def call(thinker, prompt):
    dialogue = thinker.open()
    generation = think(dialogue, prompt, max_tokens=4)
    await generation.spoken.collect()
    dialogue.close()
    await thinker.scheduler.settle()
    return generation


def offline(thinker, prompt):
    return thinker.open().think(prompt, ReplyOptions(max_tokens=2), Ticket(Priority.OFFLINE)).spoken


@pytest.fixture
def small_pool(tiny_checkpoint, open_thinker, monkeypatch):
    """Its pool holds one context of 512 tokens."""
    tiny_checkpoint()
    monkeypatch.setattr(loading, "_CPU_CACHE_BYTES", 0)
    return open_thinker(context_tokens=512, load_format="dummy")


async def test_the_next_call_reuses_the_instructions_and_none_of_the_words(tiny_checkpoint, open_thinker):
    _, tokenizer = tiny_checkpoint()
    thinker, prompt = open_thinker(), chat("My secret is long. " * 10, instructions=RULES)
    first = await call(thinker, prompt)
    assert thinker.held() == {"thinker_contexts": 0, "thinker_pages": 0}
    second = await call(thinker, prompt)
    assert second.spoken.items == first.spoken.items
    cached = second.reply.outcome.cached_tokens
    assert cached > len(tokenizer.encode(RULES)) - PAGE
    assert "My" not in tokenizer.decode(second.prefilled.items[0].keys[:cached])


async def test_an_agents_time_and_caller_cost_no_second_reading_of_its_rules(tiny_checkpoint, open_thinker):
    _, tokenizer = tiny_checkpoint()
    thinker, text = open_thinker(), "{{caller}} is calling.\n\n" + RULES
    for caller in ("+15550100", "+4420794600"):
        filled = fill_instructions(text, CallInfo(caller=caller), None)
        outcome = (await call(thinker, chat("Hi", instructions=filled))).reply.outcome
    assert outcome.cached_tokens > len(tokenizer.encode(RULES)) - 2 * PAGE > 0


async def test_instructions_read_ahead_serve_the_first_call(tiny_checkpoint, open_thinker):
    _, tokenizer = tiny_checkpoint()
    thinker = open_thinker()
    await thinker.read_instructions(Prompt(RULES), prefill=True)
    first = await call(thinker, chat("Hi", instructions=RULES))
    assert first.reply.outcome.cached_tokens > len(tokenizer.encode(RULES)) - PAGE


async def test_kept_instructions_are_bounded(tiny_checkpoint, open_thinker):
    tiny_checkpoint()
    thinker = open_thinker(context_tokens=512)
    for number in range(6):
        await call(thinker, chat("Hi", instructions=f"{number} {RULES}"))
    assert 512 < thinker.model.decoder.pool.used_pages * PAGE <= 2 * 512
    assert thinker.held()["thinker_pages"] == 0


async def test_kept_instructions_are_evicted_before_an_idle_call(small_pool):
    idle = small_pool.open()
    await think(idle, chat("a " * 100), max_tokens=2).spoken.collect()
    await call(small_pool, chat("Hi", instructions="b " * 200))
    assert await offline(small_pool, chat("c " * 300)).collect()
    again = think(idle, chat("a " * 100), max_tokens=2)
    await again.spoken.collect()
    assert again.reply.outcome.cached_tokens > 100


async def test_offline_work_is_refused_and_never_evicts_a_call(small_pool):
    idle = small_pool.open()
    await think(idle, chat("a " * 300), max_tokens=2).spoken.collect()
    with pytest.raises(PoolFull):
        await offline(small_pool, chat("c " * 300)).collect()
    again = think(idle, chat("a " * 300), max_tokens=2)
    await again.spoken.collect()
    assert again.reply.outcome.cached_tokens > 300


async def test_a_call_evicts_offline_work_then_an_idle_call_before_one_in_mid_reply(small_pool):
    replying, idle, batch = (small_pool.open() for _ in range(3))
    ticket = Ticket(Priority.LIVE)
    reply = replying.think(chat("a " * 100), ReplyOptions(), ticket)
    reply.spoken.watch(lambda: ticket.set_throttled(True))
    await anext(aiter(reply.spoken))
    await think(idle, chat("b " * 100), max_tokens=2).spoken.collect()
    await batch.think(chat("c " * 100), ReplyOptions(max_tokens=2), Ticket(Priority.OFFLINE)).spoken.collect()
    cached = []
    for words in ("d " * 150, "e " * 100):
        await think(small_pool.open(), chat(words), max_tokens=2).spoken.collect()
        cached.append([bool(one._sequence.rows) for one in (replying, idle, batch)])
    assert cached == [[True, True, False], [True, False, False]]


@pytest.mark.parametrize(("company", "rows"), [(False, {64}), (True, {16, 8})])
async def test_a_long_prompt_takes_short_steps_only_beside_other_calls(
    tiny_checkpoint, open_thinker, company, rows
):
    tiny_checkpoint()
    thinker = open_thinker(context_tokens=2048, load_format="dummy")
    if company:
        await think(thinker.open(), chat("Hi"), max_tokens=1).spoken.collect()
    stage, sizes = thinker._stage, []
    forward = stage.forward
    stage.forward = lambda batch: sizes.append(len(batch.rows)) or forward(batch)
    await think(thinker.open(), chat("a " * 1200), max_tokens=1).spoken.collect()
    assert set(sizes[:-1]) == rows


@pytest.mark.parametrize(
    ("buffered", "words", "shared_steps"), [(0.4, 1, 4), (0.05, 1, 0), (0.4, 200, 1)], ids=str
)
async def test_a_short_prompt_is_read_in_the_steps_of_a_reply_with_audio_to_spare(
    tiny_checkpoint, open_thinker, buffered, words, shared_steps
):
    tiny_checkpoint()
    thinker = open_thinker(context_tokens=2048, load_format="dummy")
    stage, options = thinker._stage, ReplyOptions(max_tokens=12)
    playing, waiting = (
        ReplyJob(Ticket(priority, clock=lambda: 0.0), thinker.open()._sequence, prompt, options, stage.model)
        for priority, prompt in [(Priority.LIVE, chat("Hi")), (Priority.SPECULATIVE, chat("a " * words))]
    )
    playing.ticket.deliver(buffered)

    def step(*candidates):
        batch = stage.gather(list(candidates))
        for job, result in zip(batch, stage.step(batch), strict=True):
            stage.record(job, result)
        return batch

    while not playing.decoding:
        step(playing)
    assert sum(waiting in step(playing, waiting) for _ in range(4)) == shared_steps


@pytest.mark.parametrize(("device", "joined"), [("cpu", False), ("cuda", True)])
async def test_on_a_gpu_preparation_shares_a_replys_prefill(tiny_checkpoint, open_thinker, device, joined):
    tiny_checkpoint()
    thinker = open_thinker(load_format="dummy")
    stage, prompt = thinker._stage, chat("Hi")
    stage.device = torch.device(device)  # choosing a batch touches no tensor
    reply = ReplyJob(Ticket(Priority.LIVE), thinker.open()._sequence, prompt, ReplyOptions(), stage.model)
    others = [
        PrefillJob(Ticket(Priority.PREPARING), thinker.open()._sequence, prompt, None, None)
        for _ in range(20)
    ]
    assert stage.gather([reply, *others]) == [reply, *others * joined]


async def test_instructions_that_can_never_fit_are_refused_across_the_boundary(small_pool):
    engine, long = ScriptedRecipe(), "word " * 600
    engine.read_instructions = small_pool.read_instructions
    async with replicated(engine) as (front, replica):
        with pytest.raises(SetupError, match=r"512 tokens.*--context-tokens"):
            await Service(front, loudness_vad, {"instructions": long}).read_default_instructions()
        service, refused = Service(front, loudness_vad), []
        await service.read_default_instructions()
        caller = Call(service)
        for instructions in ("word " * 300, long):
            event = {"type": "session.update", "session": {"instructions": instructions}}
            await caller.handle(event, refused.append)
        (error,) = (event["error"] for event in refused)
        assert (error["code"], error["param"]) == ("context_length_exceeded", "session.instructions")
        assert "--context-tokens" in error["message"]
        assert caller._session.settings.instructions == "word " * 300
        caller.close()
        await eventually(lambda: not replica.handles)


async def test_refused_texts_do_not_pile_up_in_the_tokenizer(small_pool, monkeypatch):
    monkeypatch.setattr(tokenizers, "_CACHED_BYTES", 50_000)
    for number in range(20):
        with pytest.raises(RequestError, match="--context-tokens"):
            await offline(small_pool, chat(f"{number} " * 2000)).collect()
    texts = [text for text, _ in small_pool.model.tokenizer._encode_cached._entries]
    assert 0 < sum(map(len, texts)) < 50_000
