"""The clock for other implementations of the speech families: one request at a time, with no socket.

Scripts that name the same file in REFERENCE_LOCK build their models side by side, then are timed in turn.
"""

import fcntl
import os
import tempfile
import time
from collections.abc import Callable, Iterable
from statistics import median

import torch

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TEXT = "How long does it take to cook rice? That was question 1."  # of speech_requests.py's mean length
TEXT_TOKENS = 14
SECONDS = 4

# A request yields the seconds of audio in each of its chunks, once that has reached the host.
Request = Callable[[], Iterable[float]]


def report(title: str, build: Callable[[], dict[str, Request]], repeats: int = 3) -> None:
    path = os.environ.get("REFERENCE_LOCK")
    with open(path, "a") if path else tempfile.TemporaryFile() as lock:
        fcntl.flock(lock, fcntl.LOCK_SH)
        started = time.perf_counter()
        requests = build()
        for request in requests.values():
            list(request())
        print(f"{title}: built and warm after {time.perf_counter() - started:.0f} s", flush=True)
        fcntl.flock(lock, fcntl.LOCK_EX)
        for name, request in requests.items():
            print(f"{title}, {name}: {describe([arrivals(request) for _ in range(repeats)])}", flush=True)


def arrivals(request: Request) -> list[tuple[float, float]]:
    asked = time.perf_counter()
    return [(time.perf_counter() - asked, seconds) for seconds in request()]


def underruns(reply: list[tuple[float, float]]) -> int:
    """Of a player that starts with the first chunk."""
    count, dry_at = 0, reply[0][0]
    for arrived, seconds in reply:
        count += arrived > dry_at
        dry_at = max(dry_at, arrived) + seconds
    return count


def describe(replies: list[list[tuple[float, float]]]) -> str:
    firsts = [1000 * reply[0][0] for reply in replies]
    audio = median(sum(seconds for _, seconds in reply) for reply in replies)
    took = median(reply[-1][0] for reply in replies)
    return (
        f"text-to-audio p50 {median(firsts):.0f} ms ({min(firsts):.0f} to {max(firsts):.0f}), "
        f"first chunk {1000 * replies[0][0][1]:.0f} ms, {audio:.2f} s of audio in {took:.2f} s, "
        f"real-time factor {took / audio:.2f}, underruns: {sum(map(underruns, replies))}, "
        f"requests: {len(replies)}"
    )
