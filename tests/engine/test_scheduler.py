import asyncio
import math
import threading
from types import SimpleNamespace

import pytest

from antiphon.config.models import RecipeSettings
from antiphon.engine.policy import Pacing
from antiphon.engine.run_queue import Entry, RunQueue
from antiphon.engine.scheduler import Scheduler
from antiphon.engine.stage import Job, Stage
from antiphon.engine.streams import Stream
from antiphon.engine.tickets import Cancelled, Priority, Ticket
from antiphon.models.loading import _gpu_pacing
from tests.support.server import ROOT


class Invert(Job):
    def __init__(self, ticket, source):
        self.source, self.sink = source, Stream()
        super().__init__(ticket, [source], [self.sink])


class Inverter(Stage):
    """Writes 1/x for each x, so that a zero is a failure."""

    name, lane, max_batch = "inverter", "test", 4

    def __init__(self):
        self.batches, self.closed = [], []
        self.stepping, self.may_return = threading.Event(), threading.Event()
        self.may_return.set()

    def ready(self, job):
        return job.source.ended or len(job.source.items) > len(job.sink.items)

    def step(self, jobs):
        self.batches.append(len(jobs))
        self.stepping.set()
        self.may_return.wait()
        pending = [job.source.read(len(job.sink.items))[0][:1] for job in jobs]
        return [ZeroDivisionError() if items == [0] else [1 / x for x in items] for items in pending]

    def record(self, job, result):
        job.sink.extend(result)
        if job.source.ended and len(job.sink.items) == len(job.source.items):
            job.finish()

    def close(self, job):
        self.closed.append(job)


@pytest.fixture
async def scheduler():
    scheduler = Scheduler()
    yield scheduler
    assert scheduler.healthy
    await scheduler.close()


def live(source):
    return Invert(Ticket(Priority.LIVE), source)


async def test_increments_flow_through_stages_before_the_input_ends(scheduler):
    first = scheduler.submit(Inverter(), live(Stream()))
    second = scheduler.submit(Inverter(), Invert(first.ticket, first.sink))
    results = aiter(second.sink)
    for value in (2, 4):
        first.source.append(value)
        assert await anext(results) == value
    first.source.end()
    assert await anext(results, "ended") == "ended"


async def test_callers_share_a_batch_and_fail_alone(scheduler):
    stage = Inverter()
    good, bad = (scheduler.submit(stage, live(Stream.of(*values))) for values in ([2, 4], [1, 0]))
    downstream = scheduler.submit(Inverter(), Invert(bad.ticket, bad.sink))
    assert await good.sink.collect() == [0.5, 0.25]
    with pytest.raises(ZeroDivisionError):
        await downstream.sink.collect()
    await scheduler.settle()
    assert stage.batches == [2, 2]
    assert set(stage.closed) == {good, bad}


async def test_a_cancelled_job_keeps_its_slot_until_its_step_returns(scheduler):
    stage = Inverter()
    stage.may_return.clear()
    job = scheduler.submit(stage, live(Stream.of(2)))
    await asyncio.to_thread(stage.stepping.wait)
    job.ticket.cancel()
    await asyncio.sleep(0.01)
    assert stage.closed == []
    stage.may_return.set()
    await scheduler.settle()
    assert (stage.closed, job.sink.items) == ([job], [])
    assert isinstance(job.sink.error, Cancelled)


async def test_a_resting_speculation_goes_on_when_it_becomes_live(scheduler):
    job = Invert(Ticket(Priority.SPECULATIVE), Stream.of(2))
    job.ticket.deliver(2.0)
    scheduler.submit(Inverter(), job)
    await asyncio.sleep(0.02)
    assert job.sink.items == []
    job.ticket.set_priority(Priority.LIVE)
    assert await job.sink.collect() == [0.5]


def choose(work, now, pacing):
    """The next step, or else the seconds until one is due."""
    queue = RunQueue(pacing, lambda entry: entry.stage.ready(entry.job))
    for entry in work:
        entry.place = entry.alarm = None
        queue.add(entry)
    if chosen := queue.choose(now):
        return SimpleNamespace(stage=chosen[0].stage, jobs=[entry.job for entry in chosen])
    later = now
    while not queue.choose(later) and later < math.inf:
        later = queue.next_alarm + 1e-9
    return later - now


def entries(stage, *work):
    made = []
    for serial, (priority, buffered) in enumerate(work):
        ticket = Ticket(priority, clock=lambda: 0.0)
        if buffered:
            ticket.deliver(buffered)
        made.append(Entry(stage, Invert(ticket, Stream.of(1)), serial, ready_since=0.0))
    return made


def test_the_earliest_deadline_leads_the_batch():
    stage = Inverter()
    stage.max_batch = 8
    offline, comfortable, preparing, speculative, first_chunk, nearly_dry = work = entries(
        stage,
        (Priority.OFFLINE, 0),
        (Priority.LIVE, 2.5),
        (Priority.PREPARING, 0),
        (Priority.SPECULATIVE, 0),
        (Priority.LIVE, 0),
        (Priority.LIVE, 0.05),
    )
    order = [nearly_dry, first_chunk, speculative, preparing, comfortable]
    assert choose(work, 0.0, Pacing()).jobs == [entry.job for entry in order]
    assert choose([offline], 0.0, Pacing()).jobs == [offline.job]


def test_a_reply_rests_while_it_is_far_ahead_of_playback():
    work = entries(Inverter(), (Priority.LIVE, 5.0))
    assert choose(work, 0.5, Pacing(lead=3.0)) == pytest.approx(1.5)
    assert choose(work, 2.1, Pacing(lead=3.0)).jobs == [work[0].job]
    work[0].job.ticket.set_paused(True)
    assert choose(work, 2.1, Pacing(lead=3.0)) == math.inf


@pytest.mark.parametrize(("buffered", "waves"), [(0, False), (2.3, False), (2.3, True)])
def test_the_stage_nearest_to_sound_goes_first_whenever_it_became_ready(buffered, waves):
    ticket = Ticket(Priority.LIVE, clock=lambda: 1000.1)
    if buffered:
        ticket.deliver(buffered)
    for wait in range(1, 40):
        queue = RunQueue(Pacing(waves=waves), lambda entry: entry.stage.ready(entry.job))
        _, middle, downstream = work = [
            Entry(Inverter(), Invert(ticket, Stream.of(1) if n < 2 else Stream()), n) for n in range(3)
        ]
        for entry in work:
            queue.add(entry)
        assert queue.choose(1000.1) == [middle]
        queue.begin_step(middle, [middle])
        downstream.job.source.append(1)
        queue.touch(downstream)
        assert queue.choose(1000.1 + wait / 100) == [downstream]


@pytest.mark.parametrize(("buffered", "head_start", "first"), [(0.8, 0, 0), (0.8, 0.3, 1), (0.5, 0.3, 0)])
def test_a_head_start_puts_speculation_before_a_reply_with_audio_to_spare(buffered, head_start, first):
    work = entries(Inverter(), (Priority.LIVE, buffered), (Priority.SPECULATIVE, 0))
    assert choose(work, 0.0, Pacing(margin=0.4, head_start=head_start)).jobs[0] is work[first].job


def test_on_a_gpu_an_omni_models_speculation_yields_only_to_replies_that_have_nothing_to_play():
    pacing = _gpu_pacing(RecipeSettings(model=str(ROOT / "benchmarks" / "qwen3-omni-30b-a3b")))
    stage = Inverter()
    playing, speculative, waiting, nearly_dry = work = entries(
        stage, (Priority.LIVE, 0.15), (Priority.SPECULATIVE, 0), (Priority.LIVE, 0), (Priority.LIVE, 0.03)
    )
    assert choose(work, 0.0, pacing).jobs == [one.job for one in (nearly_dry, waiting, speculative, playing)]


@pytest.mark.parametrize("upstream_ready", [True, False])
def test_a_stage_waits_for_company_only_while_its_upstream_can_run(upstream_ready):
    upstream, downstream = Inverter(), Inverter()
    downstream.waits_for = lambda job, others: any(not downstream.ready(other) for other in others)
    ticket, later = (Ticket(Priority.LIVE, clock=lambda: 0.0) for _ in range(2))
    work = [
        Entry(
            upstream,
            Invert(ticket, Stream.of(1) if upstream_ready else Stream()),
            0,
            0.0 if upstream_ready else None,
        ),
        Entry(downstream, Invert(ticket, Stream.of(1)), 1, 0.0),
        Entry(downstream, Invert(later, Stream()), 2),
    ]
    assert choose(work, 0.0, Pacing(waves=True)).stage is (upstream if upstream_ready else downstream)
    assert choose(work[:2], 0.0, Pacing(waves=True)).stage is downstream
    assert choose(work, 0.0, Pacing()).stage is downstream


@pytest.mark.parametrize(("waves", "batches"), [(False, [1] * 6), (True, [3, 3])])
async def test_a_queue_for_the_first_sound_shares_its_later_steps_in_a_wave(waves, batches):
    scheduler, alone, together = Scheduler(Pacing(waves=waves)), Inverter(), Inverter()
    alone.max_batch = 1
    for _ in range(3):
        first = scheduler.submit(alone, live(Stream.of(2)))
        second = scheduler.submit(together, Invert(first.ticket, first.sink))
        scheduler.submit(together, Invert(first.ticket, second.sink))
    await scheduler.settle()
    await scheduler.close()
    assert together.batches == batches


async def test_a_latecomer_does_not_hold_up_a_wave():
    scheduler, first, second = Scheduler(Pacing(waves=True)), Inverter(), Inverter()
    first.may_return.clear()
    early = scheduler.submit(first, live(Stream.of(2)))
    scheduler.submit(second, Invert(early.ticket, early.sink))
    await asyncio.to_thread(first.stepping.wait)
    late = scheduler.submit(first, live(Stream.of(2)))
    scheduler.submit(second, Invert(late.ticket, late.sink))
    first.may_return.set()
    await scheduler.settle()
    await scheduler.close()
    assert second.batches == [1, 1]


@pytest.mark.parametrize(
    ("priority", "overdue_at"), [(Priority.LIVE, 0.5), (Priority.SPECULATIVE, 0.5), (Priority.PREPARING, 1.5)]
)
def test_work_that_has_not_started_ages(priority, overdue_at):
    busy, waiting = work = entries(Inverter(), (Priority.LIVE, 0), (priority, 0))
    for now, leader in ((overdue_at - 0.01, busy), (overdue_at + 0.01, waiting)):
        busy.ready_since = now
        assert choose(work, now, Pacing()).jobs[0] is leader.job


async def test_endless_live_work_does_not_starve_the_rest(scheduler):
    endless, other = Inverter(), Inverter()
    endless.ready, endless.record = lambda job: True, lambda job, result: None
    hog = scheduler.submit(endless, live(Stream()))
    job = scheduler.submit(other, Invert(Ticket(Priority.SPECULATIVE), Stream.of(2)))
    assert await asyncio.wait_for(job.sink.collect(), 30) == [0.5]
    assert not hog.finished


async def test_the_most_urgent_job_leads_wherever_its_stage_puts_it(scheduler):
    stage = Inverter()
    stage.gather = lambda jobs: jobs[::-1]
    scheduler.submit(stage, Invert(Ticket(Priority.PREPARING), Stream.of(2)))
    scheduler.submit(stage, live(Stream.of(2)))
    await scheduler.settle()
    assert [(step.batch, step.necessity) for step in scheduler.take_steps()] == [(2, 1.0)]


def fail(*_):
    raise ValueError("broken")


@pytest.mark.parametrize("ending", ["result", "failure", "cancellation"])
async def test_a_watcher_that_raises_stops_neither_its_lane_nor_other_watchers(scheduler, ending, caplog):
    stage, told = Inverter(), []
    job = scheduler.submit(stage, live(Stream.of(0 if ending == "failure" else 2)))
    job.sink.watch(fail)
    job.sink.when_ended(lambda: told.append(type(job.sink.error)))
    if ending == "cancellation":
        job.ticket.watch(fail)
        job.ticket.cancel()
    await scheduler.settle()
    assert told == [{"result": ValueError, "failure": ZeroDivisionError, "cancellation": Cancelled}[ending]]
    assert await scheduler.submit(stage, live(Stream.of(4))).sink.collect() == [0.25]
    assert "broken" in caplog.text


@pytest.mark.parametrize("method", ["ready", "gather"])
async def test_a_stage_that_cannot_schedule_a_job_fails_only_that_job(scheduler, method):
    broken = Inverter()
    setattr(broken, method, fail)
    bad, good = (scheduler.submit(stage, live(Stream.of(2))) for stage in (broken, Inverter()))
    await scheduler.settle()
    assert (str(bad.sink.error), broken.closed, good.sink.items) == ("broken", [bad], [0.5])
