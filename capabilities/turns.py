"""Who may use the host next, so that a session which floods a capability delays only itself.

So that no two calls wait for each other, take turns in this order: `changing` or `working`, then `holding` on
staged files, on the disk's files, and on a root's layout.
"""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Generic, NamedTuple, TypeVar

from coderuntime import CapabilityError, Context

Key = TypeVar("Key")
_SPARE = min(max(os.cpu_count() or 2, 2), 8)
_UNKNOWN_AT_ONCE = 4
_POLL_SECONDS = 0.25


class _Line(Generic[Key]):
    """Calls wait here until `may_start(key, keys running, keys that have waited longer)`."""

    def __init__(self, may_start: Callable[[Key, list[Key], list[Key]], bool]) -> None:
        self._may_start = may_start
        self._empty()
        os.register_at_fork(after_in_child=self._empty)  # The threads that had turns are not in the child.

    def _empty(self) -> None:
        self._lock = threading.Lock()
        self._calls: dict[threading.Event, Key] = {}

    @contextmanager
    def turn(self, ctx: Context, key: Key) -> Iterator[None]:
        started = threading.Event()
        try:
            with self._lock:
                self._calls[started] = key
                self._start_some()
            while not started.wait(_POLL_SECONDS) and not ctx.cancelled.is_set():
                if time.monotonic() > ctx.deadline:
                    raise CapabilityError("The call ran out of time before its turn came.", retryable=True)
            heed(ctx.cancelled)
            yield
        finally:
            with self._lock:
                self._calls.pop(started, None)
                self._start_some()

    def _start_some(self) -> None:
        running = [key for started, key in self._calls.items() if started.is_set()]
        ahead: list[Key] = []
        for started, key in self._calls.items():
            if started.is_set():
                continue
            if self._may_start(key, running, ahead):
                running.append(key)
                started.set()
            else:
                ahead.append(key)


class _Claim(NamedTuple):
    paths: frozenset[str]
    folders: frozenset[str]  # All that lie above the paths.
    group: str

    def crosses(self, other: "_Claim") -> bool:
        apart = self.paths.isdisjoint(other.paths) and self.paths.isdisjoint(other.folders)
        allied = self.group != "" and self.group == other.group
        return not allied and not (apart and self.folders.isdisjoint(other.paths))

    def is_free(self, running: list["_Claim"], ahead: list["_Claim"]) -> bool:
        """First come, first served for one path. A wait for a folder does not hold up all that is in it."""
        queued = [other for other in ahead if not self.paths.isdisjoint(other.paths)]
        return not any(map(self.crosses, running + queued))


_WORK: _Line[str] = _Line(lambda session, running, _: session not in running or len(running) < _SPARE)
_CHANGES: _Line[str] = _Line(lambda session, running, _: session not in running)
_CLAIMS: _Line[_Claim] = _Line(_Claim.is_free)


def heed(cancelled: threading.Event) -> None:
    if cancelled.is_set():
        raise CapabilityError("The call was cancelled.", retryable=True)


def largest_load(ctx: Context) -> int:
    """More bytes than this can't become a result that the run may have, so they need not be loaded."""
    return max(2 * ctx.limits.value_bytes, 1 << 20)


def working(ctx: Context, *, loads: int | None = None) -> AbstractContextManager[None]:
    """For costly work. A session can always have one such call running, and more while cores are idle.

    `loads` is the size of the result, if that is known. Room for it is made first: a call that waited for
    room during its turn could be waiting for a call that waits for the turn.
    """
    ctx.reserve(ctx.limits.value_bytes // _UNKNOWN_AT_ONCE if loads is None else loads)
    return _WORK.turn(ctx, ctx.session_id)


def changing(ctx: Context) -> AbstractContextManager[None]:
    """A session changes files one call at a time, so it has at most one claim in the way of others."""
    return _CHANGES.turn(ctx, ctx.session_id)


def holding(ctx: Context, paths: Iterable[str], *, group: str = "") -> AbstractContextManager[None]:
    """Keep other calls off these paths, and all above and below them. Those of a `group` admit each other."""
    held = frozenset(os.path.normpath(path).casefold() for path in paths)  # Some disks ignore case.
    folders = frozenset(path[:at] for path in held for at, letter in enumerate(path) if letter == "/")
    return _CLAIMS.turn(ctx, _Claim(held, folders, group))
