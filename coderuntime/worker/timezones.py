"""Local time. The C library works it out, from the `tzdata` package, so native code agrees with Python."""

import io
import os
import re
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from coderuntime.core.isolation import grants
from coderuntime.core.spelling import unknown

_RULE = re.compile(r"(<[\w+-]{3,}>|[A-Za-z]{3,})[+-]?\d[\w<>+:,./-]*")  # As in "CET-1CEST,M3.5.0,M10.5.0/3".
_DERIVED = ("altzone", "daylight", "timezone", "tzname")


def folder() -> str:
    """The folder of time zones."""
    return os.path.join(grants.location("tzdata")[0], "zoneinfo")


@cache
def known() -> frozenset[str]:
    return frozenset(Path(folder()).with_name("zones").read_text("ascii").split())


def not_known(name: str) -> str:
    """What to tell someone who asked for a zone that there is not."""
    city = name.strip().rpartition("/")[2].replace(" ", "_").lower()
    same_city = [each for each in known() if each.rpartition("/")[2].lower() == city]
    message = unknown("time zone", name, same_city or known())
    if same_city or "Did you mean" in message:
        return message
    return f"unknown time zone {name!r}. Give a name from the IANA database, such as 'Asia/Tokyo'."


def tzset(view: Callable[[str], Any]) -> None:
    """`time.tzset` for a snippet, which has its own `os.environ` and its own copy of `time`."""
    zone = view("os").environ.get("TZ", "").removeprefix(":") or "UTC"
    if zone in known():
        zone = _as_libc_can_read(zone)
    elif not _RULE.fullmatch(zone):  # The C library would take it for UTC, and say nothing.
        raise ValueError(f"TZ has an {not_known(zone)}")
    os.environ["TZ"] = zone
    time.tzset()
    vars(view("time")).update({name: getattr(time, name) for name in _DERIVED})


def _as_libc_can_read(zone: str) -> str:
    """Where a worker may open no file, the zone's present rule, which is the last line of its file."""
    path = Path(folder(), zone)
    try:
        io.FileIO(path).close()
    except OSError:
        return path.read_bytes().splitlines()[-1].decode()
    return zone
