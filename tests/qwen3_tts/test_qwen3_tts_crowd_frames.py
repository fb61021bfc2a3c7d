"""A talker that makes several frames a step for a crowd says what it says a frame at a time."""

import asyncio

import pytest
import torch

from antiphon.engine.prompt import Sampling, Voicing
from antiphon.engine.streams import Stream
from antiphon.engine.tickets import Priority, Ticket
from tests.qwen3_tts.speaking import say
from tests.support.tiny_qwen3_tts import write_settings

CROWD = 20


@pytest.fixture
def tts(load_tts, tmp_path):
    return load_tts(write_settings(tmp_path / "tts"), load_format="dummy")


async def crowd(tts, frames_a_step, **options):
    tts.talker._crowd_frames = frames_a_step
    tts.scheduler.forget()
    answers = await asyncio.gather(
        *(
            say(
                tts,
                f"Number {n}. It is the next.",
                sampling=Sampling(seed=n, repetition_penalty=2.0),
                max_frames=14 + n % 5,
                **options,
            )
            for n in range(CROWD)
        )
    )
    return [answer.codes.tolist() for answer in answers], len(tts.scheduler.steps("talker"))


@pytest.mark.parametrize("layout", ["whole", "streaming"])
async def test_a_crowd_gets_the_same_codes_in_fewer_steps(tts, layout):
    usual, many = await crowd(tts, 1, layout=layout)
    codes, few = await crowd(tts, 4, layout=layout)
    assert codes == usual
    assert few <= many - 6


async def test_frames_beyond_the_end_of_a_passage_leave_no_trace(tts):
    """Each passage ends by its code after a few frames, at any place within a step."""
    predictor = tts.talker.predictor
    tts.talker.max_passage_tokens = 3
    predictor._barred = predictor._barred.index_fill(0, torch.tensor(predictor.end_code), False)
    tts.talker._forced_frames = None
    head = predictor._first_head
    predictor._first_head = lambda states: head(states).index_fill(1, torch.tensor(predictor.end_code), 3.5)
    usual, many = await crowd(tts, 1)
    codes, few = await crowd(tts, 4)
    assert codes == usual
    assert few < many
    assert sum(getattr(job, "first_frame", 0) > 0 for job in tts.scheduler.submitted) > CROWD // 2


async def test_callers_get_a_frame_a_step(tts):
    tts.talker._crowd_frames = 4
    tickets = [Ticket(Priority.LIVE) for _ in range(CROWD)]
    for ticket in tickets:
        ticket.set_paused(True)
    voicing = Voicing(max_frames=8)
    await asyncio.gather(*(tts.speak(Stream.of("Hello."), voicing, ticket).collect() for ticket in tickets))
    assert sum(tts.scheduler.steps("talker")) >= 8 * CROWD and max(tts.scheduler.steps("talker")) == CROWD


@pytest.mark.gpu
async def test_a_crowd_on_a_gpu_mostly_gets_the_same_codes(load_tts, tmp_path):
    """Other tiles round bf16 another way, which changes some draws and all that follow them."""
    tts = load_tts(write_settings(tmp_path / "tts"), load_format="dummy", device="cuda")
    await tts.warm_up()
    codes, few = await crowd(tts, 4)
    usual, many = await crowd(tts, 1)
    assert few <= many - 6
    assert sum(one[:6] == other[:6] for one, other in zip(codes, usual, strict=True)) > CROWD // 2
