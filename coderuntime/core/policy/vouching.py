"""The values that the host itself has seen, for `vouched`. They are kept, and logged, as keyed digests."""

import os
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from hashlib import blake2b
from itertools import islice
from typing import Any

from coderuntime.core.policy.quotas import number_of
from coderuntime.core.wire.values import TooLarge, encode

USER = "user"
MOST_VALUES = 50_000
"""From each source. Past that, the oldest are forgotten."""
_SEVERAL = (list, tuple, set, frozenset)

Vouches = Mapping[str, list[str]]
"""Digests, by their source."""


def new_key() -> bytes:
    return os.urandom(32)


class Vouched:
    """Those of one session and its children."""

    __slots__ = ("_finding", "_key", "_seen", "find_key")

    def __init__(self, find_key: Callable[[], bytes] = new_key) -> None:
        self.find_key, self._key, self._finding = find_key, b"", threading.Lock()
        self._seen: dict[str, dict[str, None]] = {}

    def digests(self, values: Iterable[Any], *, every: bool = False) -> list[str]:
        """Of the last `MOST_VALUES`. If `every` one is needed, more raise TooLarge."""
        found = list(dict.fromkeys(self._digest(each) for each in values if each is not None))
        if every and len(found) > MOST_VALUES:
            raise TooLarge(f"a session keeps {MOST_VALUES:,}, and they are {len(found):,}")
        return found[-MOST_VALUES:]

    def in_result(self, sources: Iterable[str], result: Any) -> Vouches:
        return {source: self.digests(_under(source.partition(":")[2], result)) for source in sources}

    def add(self, vouches: Vouches) -> None:
        for source, digests in vouches.items():
            seen = self._seen.setdefault(source, {})
            for digest in digests:
                seen[digest] = seen.pop(digest, None)
            for digest in list(islice(seen, max(len(seen) - MOST_VALUES, 0))):
                del seen[digest]

    def holds(self, sources: Collection[str], argument: Any) -> bool | None:
        """Whether it, or each of its items, came from one of the sources. None is doubtful."""
        known = [self._seen[source] for source in sources if source in self._seen]
        for value in items(argument):
            if value is None:
                return None
            if not known or not any(self._digest(value) in each for each in known):
                return False
        return True

    def _digest(self, value: Any) -> str:
        if not self._key:
            with self._finding:
                self._key = self._key or self.find_key()
        number = number_of(value)  # 7 is 7.0, but not "7", and 1 is not True.
        data = encode(value, rich=True) if number is None else b"#%x/%x" % number.as_integer_ratio()
        return blake2b(data, key=self._key, digest_size=16).hexdigest()


def items(value: Any) -> Iterator[Any]:
    if isinstance(value, _SEVERAL):
        for each in value:
            yield from items(each)
    else:
        yield value


def _under(key: str, value: Any, found: bool = False) -> Iterator[Any]:
    """The values under that key, at any depth. `*` takes every one."""
    if hasattr(value, "columns") and hasattr(value, "to_dict"):  # A DataFrame.
        value = {name: list(value[name]) for name in value.columns}
    elif isinstance(value, tuple) and hasattr(value, "_fields"):
        value = dict(zip(value._fields, value, strict=True))
    if isinstance(value, dict):
        for name, each in value.items():
            yield from _under(key, each, name == key)
    elif isinstance(value, _SEVERAL):
        for each in value:
            yield from _under(key, each, found)
    elif found or key == "*":
        yield value
