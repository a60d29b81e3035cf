"""Sums over sliding windows. The logic is the same wherever they are kept: in a store, or in memory."""

import hashlib
import json
import math
import time
from collections.abc import Callable, Mapping, Sequence
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from coderuntime.core.journal.cipher import Secret

Entry = tuple[float, str, int]
"""When a call was counted, a name for that call, and its amount."""
Changed = Mapping[str, tuple[bytes, float | None]]
"""By key: a count's new data, and the time after which it can be deleted."""
Update = Callable[[Mapping[str, bytes], float], Changed]
"""Takes the counts that exist, and the time."""

_NEWEST, _SLICES = 128, 128
_MOST_ENTRIES = 2 * _NEWEST + _SLICES


class Counters(Protocol):
    def change_counts(self, keys: Sequence[str], update: Update) -> None:
        """Read these counts and write what `update` gives, as one step that survives a power cut.

        Nobody else changes them in between. It may call `update` again. Raises AuditError.
        """


class MemoryCounters(dict[str, bytes]):
    def change_counts(self, keys: Sequence[str], update: Update) -> None:
        changed = update({key: self[key] for key in keys if key in self}, time.time())
        self.update({key: data for key, (data, _) in changed.items()})


class Draw(NamedTuple):
    """What one call adds to one count."""

    name: str
    amount: int
    limit: int
    window: float | None


class Shortfall(NamedTuple):
    draw: Draw
    left: int
    fits_at: float
    """When enough will have left the window. Infinite if it never will."""
    now: float


class Counts:
    """With a secret, a store learns neither what is counted nor how much. Without one, it sees digests."""

    def __init__(self, counters: Counters, secret: "Secret | None" = None) -> None:
        self._counters, self._cipher = counters, secret.cipher("counts") if secret else None

    def take(
        self, draws: Sequence[Draw], call: str, at: float | None, *, keep: bool = True, force: bool = False
    ) -> Shortfall | None:
        """Add all of the draws or, unless `force`, none. A call that comes again replaces its own entry."""
        keys, short = [self._key(draw) for draw in draws], list[Shortfall]()

        def update(stored: Mapping[str, bytes], now: float) -> Changed:
            now, changed = at or now, {}
            short.clear()
            for key, draw in zip(keys, draws, strict=True):
                entries = self._others(stored, key, call, now - (draw.window or math.inf))
                if not force and (found := _shortfall(entries, draw, now)):
                    short.append(found)
                elif keep and draw.amount:
                    entries = _compacted(sorted([*entries, (now, call, draw.amount)]), draw.window)
                    changed[key] = self._stored(key, entries, draw.window)
            return {} if short else changed

        self._counters.change_counts(keys, update)
        return max(short, key=lambda each: each.fits_at, default=None)

    def give_back(self, draws: Sequence[Draw], call: str) -> None:
        windows = {self._key(draw): draw.window for draw in draws}

        def update(stored: Mapping[str, bytes], now: float) -> Changed:
            return {k: self._stored(k, self._others(stored, k, call, -math.inf), windows[k]) for k in stored}

        self._counters.change_counts(list(windows), update)

    def _key(self, draw: Draw) -> str:
        name = draw.name.encode()
        return self._cipher.digest(name) if self._cipher else hashlib.sha256(name).hexdigest()

    def _others(self, stored: Mapping[str, bytes], key: str, call: str, since: float) -> list[Entry]:
        if key not in stored:
            return []
        entries = json.loads(self._cipher.decrypt(stored[key], key.encode()) if self._cipher else stored[key])
        return [(at, name, amount) for at, name, amount in entries if at > since and name != call]

    def _stored(self, key: str, entries: list[Entry], window: float | None) -> tuple[bytes, float | None]:
        data = json.dumps(entries, separators=(",", ":")).encode()
        expires = (window and entries[-1][0] + window) if entries else 0.0
        return self._cipher.encrypt(data, key.encode()) if self._cipher else data, expires


def _shortfall(entries: list[Entry], draw: Draw, now: float) -> Shortfall | None:
    used = sum(amount for _, _, amount in entries)
    if (excess := used + draw.amount - draw.limit) <= 0:
        return None
    left = max(draw.limit - used, 0)
    for at, _, amount in entries:
        if (excess := excess - amount) <= 0:
            return Shortfall(draw, left, at + (draw.window or math.inf), now)
    return Shortfall(draw, left, math.inf, now)


def _compacted(entries: list[Entry], window: float | None) -> list[Entry]:
    """Merge the older entries by slices of the window. Each then leaves it with the last of its slice."""
    if len(entries) <= _MOST_ENTRIES:
        return entries
    width = (window or math.inf) / _SLICES
    slices = (list(each) for _, each in groupby(entries[:-_NEWEST], lambda entry: entry[0] // width))
    return [(each[-1][0], "", sum(amount for _, _, amount in each)) for each in slices] + entries[-_NEWEST:]
