"""The server's log: one record a line, as text or JSON, with whatever fields were passed as `extra`."""

import argparse
import json
import logging
import re
from collections.abc import Callable, Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import TypeVar

A = TypeVar("A")
T = TypeVar("T")

_USUAL_FIELDS = {*vars(logging.makeLogRecord({})), "message", "asctime"}
_PLAIN = re.compile(r"[\w.:/-]+")
_SHORTEST_SECRET = 6  # a shorter one would blot out parts of ordinary words


def add_log_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("seeing inside").add_argument
    add("--log-level", choices=("debug", "info", "warning", "error"), default="info", help="(default: info)")
    add("--log-format", choices=("text", "json"), default="text", help="(default: text)")
    add("--log-transcripts", action="store_true", help="also log what callers and the agent say")
    add("--trace", type=Path, metavar="FILE", help="on stopping, write the latest steps here, for Perfetto")


def start_logging(args: argparse.Namespace, keys: Iterable[str]) -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(Formatter(keys, as_json=args.log_format == "json"))
    logging.basicConfig(handlers=[handler], level=max(logging.WARNING, _level(args)))
    logging.getLogger("antiphon").setLevel(_level(args))


def logged(args: argparse.Namespace, keys: Iterable[str], function: Callable[[A], T], argument: A) -> T:
    """Call the function in another process, whose log is to be like the server's."""
    start_logging(args, keys)
    return function(argument)


def _level(args: argparse.Namespace) -> int:
    return logging.getLevelNamesMapping()[args.log_level.upper()]


class Formatter(logging.Formatter):
    """Blots out keys, which a library may quote from a malformed request."""

    def __init__(self, keys: Iterable[str], *, as_json: bool) -> None:
        super().__init__()
        known = sorted((key for key in keys if len(key) >= _SHORTEST_SECRET), key=len, reverse=True)
        self._secrets = re.compile("|".join([*map(re.escape, known), r"\bek_[0-9a-f]{32}"]))
        self._as_json = as_json

    def format(self, record: logging.LogRecord) -> str:
        when = datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds")
        message = self._hide(record.getMessage())
        extras = {
            name: self._hide(value) if isinstance(value, str) else value
            for name, value in vars(record).items()
            if name not in _USUAL_FIELDS and value is not None
        }
        cause = self._hide(self.formatException(record.exc_info)) if record.exc_info else None
        if self._as_json:
            head = {
                "time": when,
                "level": record.levelname.lower(),
                "logger": record.name,
                "message": message,
            }
            return json.dumps(head | extras | ({"exception": cause} if cause else {}), default=str)
        pairs = (f"{name}={_quote(value)}" for name, value in extras.items())
        line = " ".join([when, record.levelname, f"{record.name}:", *message.splitlines(), *pairs])
        return f"{line}\n{cause}" if cause else line

    def _hide(self, text: str) -> str:
        return self._secrets.sub("***", text)


def _quote(value: object) -> str:
    return str(value) if _PLAIN.fullmatch(str(value)) else json.dumps(str(value))
