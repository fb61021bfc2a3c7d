"""Runs the steps of every caller's jobs, one at a time on each lane."""

import asyncio
import itertools
import logging
import math
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, NamedTuple, Protocol, TypeVar

from antiphon.engine.callers import OnBehalfOf
from antiphon.engine.policy import Pacing, necessity
from antiphon.engine.run_queue import Entry, RunQueue
from antiphon.engine.stage import J, Job, Stage
from antiphon.engine.streams import Watchable
from antiphon.engine.tickets import Cancelled
from antiphon.errors import RequestError

T = TypeVar("T")

log = logging.getLogger(__name__)

_SHORTEST_REST = 0.005
_ALWAYS_POLLED = 64  # jobs without input. More are polled at intervals, which bound the cost
_POLL_SECONDS = 100e-6  # of that interval, for each job. Asking one takes about a fiftieth of it
STEPS_KEPT = 4096
STUCK_SECONDS = 120.0  # in one step
BROKEN_STEPS = 8  # failures in a row, as after a CUDA error, which every later kernel repeats
STOPPED = "The engine has stopped. The server must be restarted."


class Step(NamedTuple):
    """The record of one step, for metrics, admission and traces."""

    lane: str
    stage: str
    started: float  # by time.monotonic
    seconds: float
    batch: int
    necessity: float  # from 0 to 1
    failed: bool


class Dependency(Protocol):
    """Something outside this process that steps cannot run without, such as a thinker's other ranks."""

    @property
    def healthy(self) -> bool: ...

    def close(self) -> None: ...


class Scheduler:
    """Runs the jobs of all callers, a step at a time, with the most urgent first and a fair share for each.

    A recipe `submit`s each job with its stage, on the event loop. Each stage names a lane: one thread, for
    one device, which is started on first use. Whoever made the scheduler must `close` it.
    """

    def __init__(self, pacing: Pacing | None = None, batch_limits: Mapping[str, int] | None = None) -> None:
        """`batch_limits` holds the most jobs in a step, by the name of its stage."""
        self.placed: dict[str, str] = {}  # the lane of each stage that has had a job
        self.dependencies: list[Dependency] = []  # a loader adds them. They are closed after the lanes
        self._pacing, self._batch_limits = pacing or Pacing(), batch_limits or {}
        self._steps: deque[Step] = deque(maxlen=STEPS_KEPT)
        self._lanes: dict[str, _Lane] = {}
        self._serials = itertools.count()

    def submit(self, stage: Stage[J, Any], job: J) -> J:
        """Run the job until it finishes, one of its inputs fails or its ticket is cancelled."""
        self.placed[stage.name] = stage.lane
        self._lane(stage.lane).add(Entry(stage, job, next(self._serials)))
        return job

    def between_steps(self, lane: str, action: Callable[[], None]) -> None:
        """Run a quick action on the event loop while the lane is still, such as freeing a cache."""
        self._lane(lane).defer(action)

    async def run_on(self, lane: str, function: Callable[[], T]) -> T:
        """Run a function on the lane's thread before there are jobs: loading, warm-up, graph capture."""
        return await asyncio.get_running_loop().run_in_executor(self._lane(lane).thread, function)

    @property
    def jobs(self) -> int:
        return sum(len(lane.queue.entries) for lane in self._lanes.values())

    @property
    def healthy(self) -> bool:
        parts: list[_Lane | Dependency] = [*self._lanes.values(), *self.dependencies]
        return all(part.healthy for part in parts)

    def take_steps(self) -> list[Step]:
        """The steps that have run since the last call."""
        steps = list(self._steps)
        self._steps.clear()
        return steps

    async def settle(self) -> None:
        """Wait until every job is closed and every deferred action has run."""
        while self.healthy and any(lane.queue.entries or lane.deferred for lane in self._lanes.values()):
            await asyncio.sleep(_SHORTEST_REST)

    async def close(self) -> None:
        """Cancel what is left and stop the lanes' threads."""
        while self._lanes:
            name = next(iter(self._lanes))
            await self._lanes[name].close()
            del self._lanes[name]
        while self.dependencies:
            await asyncio.to_thread(self.dependencies.pop().close)

    def _lane(self, name: str) -> "_Lane":
        if name not in self._lanes:
            self._lanes[name] = _Lane(name, self._pacing, self._batch_limits, self._steps.append)
        return self._lanes[name]


class _Lane:
    """The loop of one device: close the jobs that are over, choose a step, run it, record its results."""

    def __init__(
        self, name: str, pacing: Pacing, batch_limits: Mapping[str, int], note: Callable[[Step], None]
    ) -> None:
        self.queue = RunQueue(pacing, self._is_ready)
        self.deferred: list[Callable[[], None]] = []
        self.thread = ThreadPoolExecutor(1, thread_name_prefix=f"antiphon-{name}")
        self._name, self._batch_limits, self._note = name, batch_limits, note
        self._watchers: dict[Entry, tuple[Callable[[], None], list[Watchable]]] = {}
        self._over: dict[Entry, None] = {}  # to be closed
        self._polled_at = -math.inf
        self._stepping_since: float | None = None
        self._failures = 0
        self._changed = asyncio.Event()
        self._closing = False
        self.task = asyncio.create_task(self._run(), name=f"lane {name}")

    @property
    def healthy(self) -> bool:
        stuck = self._stepping_since is not None and time.monotonic() - self._stepping_since > STUCK_SECONDS
        return not (self.task.done() or stuck or self._failures >= BROKEN_STEPS)

    def add(self, entry: Entry) -> None:
        if self.task.done():
            entry.job.finish(_stopped())
            return
        job, watcher = entry.job, partial(self._touch, entry)
        sources = [job.ticket, job.ticket.progress, *job.inputs, *job.outputs]
        for source in sources:
            source.watch(watcher)
        self._watchers[entry] = watcher, sources
        self.queue.add(entry)
        self._changed.set()

    def defer(self, action: Callable[[], None]) -> None:
        self.deferred.append(action)
        self._changed.set()

    async def close(self) -> None:
        self._closing = True
        self.queue.touched.update(self.queue.entries)
        self._changed.set()
        await asyncio.wait([self.task])
        self.thread.shutdown()

    def _touch(self, entry: Entry) -> None:
        if entry not in self.queue.touched and entry in self._watchers:
            self.queue.touched[entry] = None
            self._changed.set()

    async def _run(self) -> None:
        try:
            with OnBehalfOf(None):  # the task has copied the context of whoever used the lane first
                while not (self._closing and not self.queue.entries and not self.deferred):
                    await self._advance()
        except Exception:
            log.exception("%s stopped", self.task.get_name())
            while self.queue.entries:  # nobody may be left waiting
                self.queue.entries.popitem()[0].job.finish(_stopped())

    async def _advance(self) -> None:
        self._changed.clear()
        if self._tidy():
            return  # closing a job can end others, or start new ones
        next_poll = self._poll(now := time.monotonic())
        if candidates := self.queue.choose(now):
            await self._step(candidates)
        elif (wake_at := min(next_poll, self.queue.next_alarm)) == math.inf:
            await self._changed.wait()
        else:
            rest = max(wake_at - now, _SHORTEST_REST)
            alarm = asyncio.get_running_loop().call_later(rest, self._changed.set)
            await self._changed.wait()
            alarm.cancel()

    def _poll(self, now: float) -> float:
        """Look for jobs that are ready though none of their inputs has changed. Returns when to try again."""
        blocked = self.queue.blocked
        if len(blocked) > _ALWAYS_POLLED and now < (due := self._polled_at + len(blocked) * _POLL_SECONDS):
            return due
        self._polled_at = now
        for entry in filter(self._is_ready, blocked):
            self.queue.touch(entry)
        return math.inf

    def _is_ready(self, entry: Entry) -> bool:
        if self._is_over(entry.job):
            self._over[entry] = None
            self._changed.set()
            return False
        try:
            return entry.stage.ready(entry.job)
        except Exception as error:
            self._fail(entry.stage, [(entry.job, error)])
            return self._is_ready(entry)

    def _tidy(self) -> bool:
        """Close the jobs that are over and run deferred actions. Returns whether there were any."""
        over, self._over = self._over, {}
        over.update((entry, None) for entry in tuple(self.queue.touched) if self._is_over(entry.job))
        for entry in over:
            watcher, sources = self._watchers.pop(entry)
            for source in sources:
                source.unwatch(watcher)
            self.queue.remove(entry)
            entry.stage.close(entry.job)
        actions, self.deferred = self.deferred, []
        for action in actions:
            action()
        return bool(over or actions)

    def _is_over(self, job: Job) -> bool:
        if job.finished:
            return True
        if job.ticket.cancelled or self._closing:
            job.finish(Cancelled())
            return True
        for stream in job.inputs:  # a plain loop, since it is asked often
            if stream.error:
                job.finish(stream.error)
                return True
        return False

    async def _compute(self, leader: Entry, jobs: list[Job]) -> Sequence[Any]:
        stage = leader.stage
        self._stepping_since = started = time.monotonic()
        most = min(stage.max_batch, self._batch_limits.get(stage.name, stage.max_batch))
        needed, failed = necessity(leader.job.ticket, started, len(jobs) / most), False
        try:
            results = await asyncio.get_running_loop().run_in_executor(self.thread, stage.step, jobs)
            self._failures = 0
        except Exception as error:
            results, failed = [error] * len(jobs), True
            self._failures += not (isinstance(error, RequestError) or _is_out_of_memory(error))
        self._stepping_since, seconds = None, time.monotonic() - started
        self._note(Step(self._name, stage.name, started, seconds, len(jobs), needed, failed))
        self.queue.charge(leader, seconds)
        return results

    async def _step(self, candidates: list[Entry]) -> None:
        # The leader is the most urgent job, wherever its stage puts it in the batch.
        leader, stage = candidates[0], candidates[0].stage
        offered = {id(entry.job): entry for entry in candidates[: self._batch_limits.get(stage.name)]}
        try:
            jobs = stage.gather([entry.job for entry in offered.values()])
            batch = [offered[id(job)] for job in jobs]
        except Exception as error:
            self._fail(stage, [(leader.job, error)])
            return
        self.queue.begin_step(leader, batch)
        results = await self._compute(leader, jobs)
        failures = []
        for job, result in zip(jobs, results, strict=True):
            if self._is_over(job):
                continue  # the one place where late results are dropped
            try:
                if isinstance(result, Exception):
                    raise result
                with OnBehalfOf(job.ticket.caller):
                    stage.record(job, result)
            except Exception as error:
                failures.append((job, error))
        self._fail(stage, failures)
        await asyncio.sleep(0)  # what was just made leaves before the next step competes for the cores

    def _fail(self, stage: Stage[Any, Any], failures: list[tuple[Job, Exception]]) -> None:
        """End these jobs alone, and log each unexpected error once."""
        for error in {id(error): error for _, error in failures}.values():
            if not isinstance(error, RequestError):
                log.error("a %s step failed", stage.name, exc_info=error)
        for job, error in failures:
            # The traceback would keep the step's tensors alive for as long as the stream.
            job.finish(error.with_traceback(None))
            self._changed.set()


def _is_out_of_memory(error: Exception) -> bool:
    """It passes when callers leave. The second kind is PyTorch's."""
    return isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"


def _stopped() -> RequestError:
    return RequestError(STOPPED, "server_error")
