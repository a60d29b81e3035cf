"""Sums over sliding windows. The logic is the same wherever they are kept: in a store, or in memory."""

import json
import math
import time
from bisect import insort
from collections.abc import Callable, Mapping, Sequence
from hashlib import sha256
from itertools import groupby
from typing import TYPE_CHECKING, NamedTuple, Protocol

if TYPE_CHECKING:
    from coderuntime.core.journal.cipher import Secret

Entry = tuple[float, str, int]
"""When a call was counted, a name for that call, and its amount."""
Entries = Mapping[str, list[Entry]]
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
    """In memory, for one session or for a replay."""

    def __init__(self) -> None:
        self._kept: dict[str, list[Entry]] = {}

    def take(
        self, draws: Sequence[Draw], call: str, at: float | None, *, keep: bool = True, force: bool = False
    ) -> Shortfall | None:
        """Add all of the draws or, unless `force`, none. A call that comes again replaces its own entry."""
        short: list[Shortfall] = []

        def add(counts: Entries, now: float) -> Entries:
            now, changed = at or now, {}
            short.clear()
            for draw in draws:
                since = now - (draw.window or math.inf)
                entries = [each for each in counts.get(draw.name, ()) if each[0] > since and each[1] != call]
                if not force and (found := _shortfall(entries, draw, now)):
                    short.append(found)
                elif keep and draw.amount:
                    insort(entries, (now, call, draw.amount))
                    changed[draw.name] = _compacted(entries, draw.window)
            return {} if short else changed

        self._change(draws, add)
        return max(short, key=lambda each: each.fits_at, default=None)

    def give_back(self, draws: Sequence[Draw], call: str) -> None:
        def remove(counts: Entries, now: float) -> Entries:
            return {name: [each for each in entries if each[1] != call] for name, entries in counts.items()}

        self._change(draws, remove)

    def _change(self, draws: Sequence[Draw], change: Callable[[Entries, float], Entries]) -> None:
        self._kept |= change({draw.name: self._kept.get(draw.name, []) for draw in draws}, time.time())


class StoredCounts(Counts):
    """With a secret, a store learns neither what is counted nor how much. Without one, it sees digests."""

    def __init__(self, counters: Counters, secret: "Secret | None" = None) -> None:
        self._counters, self._cipher = counters, secret.cipher("counts") if secret else None

    def _change(self, draws: Sequence[Draw], change: Callable[[Entries, float], Entries]) -> None:
        keys = {draw.name: self._key(draw.name) for draw in draws}
        windows = {draw.name: draw.window for draw in draws}

        def update(stored: Mapping[str, bytes], now: float) -> Changed:
            counts = {name: self._read(key, stored[key]) for name, key in keys.items() if key in stored}
            changed = change(counts, now).items()
            return {keys[name]: self._written(keys[name], each, windows[name]) for name, each in changed}

        self._counters.change_counts(list(keys.values()), update)

    def _key(self, name: str) -> str:
        return self._cipher.digest(name.encode()) if self._cipher else sha256(name.encode()).hexdigest()

    def _read(self, key: str, data: bytes) -> list[Entry]:
        return [*map(tuple, json.loads(self._cipher.decrypt(data, key.encode()) if self._cipher else data))]

    def _written(self, key: str, entries: list[Entry], window: float | None) -> tuple[bytes, float | None]:
        data = json.dumps(entries, separators=(",", ":")).encode()
        expires = (window and entries[-1][0] + window) if entries else 0.0
        return self._cipher.encrypt(data, key.encode()) if self._cipher else data, expires


def _shortfall(entries: list[Entry], draw: Draw, now: float) -> Shortfall | None:
    used = sum([each[2] for each in entries])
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
