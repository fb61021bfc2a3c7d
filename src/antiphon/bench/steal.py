"""The processor time that a virtual machine's host gives to other guests, which spoils a timing."""

from collections.abc import Callable
from pathlib import Path

_STAT = Path("/proc/stat")
_STEAL = 7  # the last of the columns that add up to the whole; see proc_stat(5)


def watch_steal(stat: Path = _STAT) -> Callable[[], float]:
    """Returns a function for the share that was taken since this call: 0 where the system does not say."""
    before = _ticks(stat)

    def share() -> float:
        spent = [now - then for now, then in zip(_ticks(stat), before, strict=True)]
        return spent[_STEAL] / sum(spent) if any(spent) else 0.0

    return share


def _ticks(stat: Path) -> list[int]:
    return [int(word) for word in stat.read_text().split()[1 : _STEAL + 2]] if stat.exists() else []
