"""Everything a snippet can observe that would differ in a second run: clocks, randomness, reply order.

Live, each observation is marked on a tape that goes to the log with the next call. In a replay the same
observations are read back. Marks are triples: the source, the count of its readings so far, the value.
"""

import ctypes
import datetime
import gc
import hashlib
import os
import random
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

WALL, MONOTONIC, CPU, DELIVERY, FACT = _SOURCES = range(5)
_CLOCKS = (time.time_ns, time.monotonic_ns, time.process_time_ns)
REAL_TIME_NS, REAL_MONOTONIC_NS = time.time_ns, time.monotonic_ns
_sleep, _urandom = time.sleep, os.urandom
# A loop that polls a clock would fill the log, so after its first marks a run's clocks move in steps.
_EXACT_MARKS, _FINE_MARKS = 2_000, 20_000
_FINE_STEP_NS = 1_000_000


class Tape:
    def __init__(self) -> None:
        self.replaying = False
        self._on = False
        self.marks: list[int] = []
        self._marked = 0
        self._counts = [0] * len(_SOURCES)
        self._last = [0] * 3
        self._offsets = [0] * 3
        self._recorded: list[deque[tuple[int, int]]] = []
        self._seed = b""
        self._draws = 0

    def seed(self, seed: bytes) -> None:
        self._seed = seed
        random.seed(int.from_bytes(seed[:16]))  # The other half keeps `secrets` unguessable from `random`.

    def stop(self) -> None:
        self._on, self._seed = False, b""

    def start(self, recorded: list[int] | None) -> None:
        self._on, self.marks, self._marked, self._counts = True, [], 0, [0] * len(_SOURCES)
        if recorded is None:
            if self.replaying:
                self.go_live()
            return
        self.replaying = True
        self._recorded = [deque() for _ in _SOURCES]
        for at in range(0, len(recorded) - 2, 3):
            self._recorded[recorded[at]].append((recorded[at + 1], recorded[at + 2]))

    def go_live(self) -> None:
        """Carry on from the last recorded readings, so that a pause sets off no timeout in the snippet."""
        self.replaying = False
        for source in (MONOTONIC, CPU):
            if self._last[source]:
                self._offsets[source] = self._last[source] - _CLOCKS[source]()

    @contextmanager
    def set_aside(self) -> Iterator[list[Any]]:
        """For work that no replay repeats. Gives the tape's position, from which it goes on afterwards."""
        last, state = self._last[:], random.getstate()
        position: list[Any] = [self._seed, self._draws, last]
        self.stop()
        try:
            yield position
        finally:
            self._seed, self._draws, self._last = position
            if self._last is last:
                random.setstate(state)
            else:  # It is another worker's, whose clocks were others.
                self.replaying = True

    def is_spent(self) -> bool:
        return not any(self._recorded)

    def take(self) -> list[int]:
        marks, self.marks = self.marks, []
        return marks

    def read(self, source: int) -> int:
        if not self._on:
            return _CLOCKS[source]()
        count = self._counts[source] = self._counts[source] + 1
        if self.replaying:
            recorded = self._recorded[source]
            if recorded and recorded[0][0] == count:
                self._last[source] = recorded.popleft()[1]
            return self._last[source]
        now = _CLOCKS[source]() + self._offsets[source]
        step = 0 if self._marked < _EXACT_MARKS else _FINE_STEP_NS << (self._marked // _FINE_MARKS * 3)
        if abs(now - self._last[source]) > step:
            self._last[source] = now
            self.marks += (source, count, now)
            self._marked += 1
        return self._last[source]

    def next_turn(self) -> list[int]:
        """Count a turn of the event loop. In a replay, gives the calls whose replies arrived in it."""
        count = self._counts[DELIVERY] = self._counts[DELIVERY] + 1
        calls = []
        while self.replaying and self._recorded[DELIVERY] and self._recorded[DELIVERY][0][0] == count:
            calls.append(self._recorded[DELIVERY].popleft()[1])
        return calls

    def delivered(self, call: int) -> None:
        self.marks += (DELIVERY, self._counts[DELIVERY], call)

    def fact(self, value: int) -> int:
        """Mark a number. In a replay, gives the one that was marked here instead."""
        count = self._counts[FACT] = self._counts[FACT] + 1
        if self.replaying:
            recorded = self._recorded[FACT]
            return recorded.popleft()[1] if recorded and recorded[0][0] == count else 0
        if value:
            self.marks += (FACT, count, int(value))
        return value

    def random_bytes(self, size: int, /) -> bytes:
        if not self._seed or size < 0:
            return _urandom(size)
        self._draws += 1
        return hashlib.shake_256(self._seed + self._draws.to_bytes(8)).digest(size)

    def sleep(self, seconds: float, /) -> None:
        _sleep(min(seconds, 0) if self.replaying else seconds)


def install(tape: Tape) -> None:
    """Route the standard library's clocks and entropy through the tape. Runs before other imports."""
    sources = {"time": WALL, "monotonic": MONOTONIC, "perf_counter": MONOTONIC}
    for name, source in {**sources, "process_time": CPU, "thread_time": CPU}.items():
        _replace(time, name, lambda source=source: tape.read(source) / 1e9)
        _replace(time, f"{name}_ns", lambda source=source: tape.read(source))
    by_id = {time.CLOCK_REALTIME: WALL, time.CLOCK_PROCESS_CPUTIME_ID: CPU, time.CLOCK_THREAD_CPUTIME_ID: CPU}
    _replace(time, "clock_gettime", lambda id, /: tape.read(by_id.get(id, MONOTONIC)) / 1e9)
    _replace(time, "clock_gettime_ns", lambda id, /: tape.read(by_id.get(id, MONOTONIC)))
    _replace(time, "sleep", tape.sleep)

    def defaulting(function: Callable[[Any], Any], default: Callable[[], Any]) -> Callable[..., Any]:
        return lambda value=None, /: function(default() if value is None else value)

    for name in ("localtime", "gmtime", "ctime"):
        _replace(time, name, defaulting(getattr(time, name), time.time))
    _replace(time, "asctime", defaulting(time.asctime, time.localtime))
    strftime = time.strftime
    _replace(
        time, "strftime", lambda format, t=None, /: strftime(format, time.localtime() if t is None else t)
    )

    def now(cls: type[datetime.datetime], tz: datetime.tzinfo | None = None) -> datetime.datetime:
        return cls.fromtimestamp(tape.read(WALL) // 1000 / 1e6, tz)

    def utcnow(cls: type[datetime.datetime]) -> datetime.datetime:
        return now(cls, datetime.UTC).replace(tzinfo=None)

    # A subclass would break `type(x) is datetime`, so the methods go into the built-in type itself.
    gc.get_referents(datetime.datetime.__dict__)[0].update(now=classmethod(now), utcnow=classmethod(utcnow))
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(datetime.datetime))

    _replace(os, "urandom", tape.random_bytes)
    _replace(random, "_urandom", tape.random_bytes)
    seed = random.Random.seed

    def seed_from_tape(self: random.Random, a: Any = None, version: int = 2) -> None:
        seed(self, int.from_bytes(tape.random_bytes(32)) if a is None else a, version)

    random.Random.seed = seed_from_tape  # type: ignore[method-assign]
    random.seed = random._inst.seed


class _Unbound(staticmethod):  # type: ignore[type-arg]
    """Like the C function that it replaces, it does not become a method when stored on a class."""


def _replace(module: Any, name: str, function: Callable[..., Any]) -> None:
    builtin = _Unbound(function)
    vars(builtin).update(__name__=name, __qualname__=name, __doc__=getattr(module, name).__doc__)
    setattr(module, name, builtin)
