"""A default as a caller would have to pass it, so that policy and the log see the value that is used."""

import dataclasses
import sys
from datetime import time, timedelta
from enum import Enum
from pathlib import PurePath
from typing import Any

from coderuntime.authoring.converters import FROM_PLAIN
from coderuntime.authoring.records import ABSENT, is_model
from coderuntime.core.binding.coercion import IMMUTABLE
from coderuntime.core.wire.conversions import REGISTERED


def plain(value: Any) -> Any:
    """ABSENT for a value that no caller could pass, such as a sentinel."""
    try:
        return _plain(value)
    except TypeError:
        return ABSENT


def _plain(value: Any) -> Any:
    kind = type(value)
    if kind in IMMUTABLE and kind not in (time, timedelta):  # Rules see those as text and as seconds.
        return value
    if kind in FROM_PLAIN:
        return _plain(REGISTERED[kind].convert(value))
    if isinstance(value, Enum):
        return _plain(value.value)
    if isinstance(value, (PurePath, time, getattr(sys.modules.get("uuid"), "UUID", PurePath))):
        return str(value)
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    if kind in (list, set, frozenset):
        return kind(map(_plain, value))
    if kind is dict:
        return {_plain(key): _plain(each) for key, each in value.items()}
    if is_model(kind):
        return _plain(value.model_dump(by_alias=True, round_trip=True))
    if dataclasses.is_dataclass(kind):
        return {
            each.name: _plain(getattr(value, each.name)) for each in dataclasses.fields(kind) if each.init
        }
    raise TypeError(kind)
