"""Run patterns, SQL, large diffs and large edits in a child process, which can be stopped.

None can be bounded inside the host: `re` holds the GIL while it backtracks, compiling a short pattern can
take a gigabyte, and SQLite looks at its clock only between operations. Callers take a turn first (see
`turns`), which bounds the number of processes.
"""

import os
import pickle
import select
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from pathlib import Path
from typing import Any, Protocol
from weakref import WeakSet

from coderuntime import CapabilityError
from coderuntime.capabilities.offload_loop import NICENESS

_LOOP = Path(__file__).with_name("offload_loop.py")
_MOST_IDLE = 8
_POLL_SECONDS = 0.05
_LONG_SECONDS = 1
_DATA_CLASSES = {
    "datetime": ("date", "time", "datetime", "timedelta", "timezone"),
    "decimal": ("Decimal",),
}
_STOPPED = "The work was stopped: it ran out of time or memory, or was cancelled. Do less in one call."

_no_fork = threading.RLock()
_starts: WeakSet[threading.Lock] = WeakSet()


@contextmanager
def starting() -> Iterator[None]:
    """Keep forks away while a process starts: one would keep its pipes open, and the start would hang.

    Each start has a lock of its own. On a busy host one takes tens of milliseconds, so they must not queue.
    """
    with (start := threading.Lock()):
        with _no_fork:
            _starts.add(start)
        yield


def _before_fork() -> None:
    _no_fork.acquire()
    for start in _starts:
        with start:
            pass


os.register_at_fork(before=_before_fork, after_in_parent=_no_fork.release, after_in_child=_no_fork.release)


class JobStopped(CapabilityError):
    """The job ran out of time, was cancelled or died, and its process is gone."""


class Caller(Protocol):
    """What a job needs of its `Context`."""

    @property
    def session_id(self) -> str: ...

    @property
    def deadline(self) -> float: ...

    @property
    def cancelled(self) -> threading.Event: ...


class _PlainData(pickle.Unpickler):
    """Pickle, unlike marshal, reads a large reply in pieces and lets other threads run between them."""

    def find_class(self, module: str, name: str) -> Any:
        if name not in _DATA_CLASSES.get(module, ()):
            raise pickle.UnpicklingError(name)
        return super().find_class(module, name)


class _Helper:
    def __init__(self, purpose: str, grace: float, packages: tuple[str, ...]) -> None:
        import subprocess

        from coderuntime.kernel import fresh_python

        # Not all of sys.path, which may have a folder where snippets write.
        origins = (spec.origin for spec in map(find_spec, packages) if spec and spec.origin)
        folders = [os.path.dirname(each.removesuffix("/__init__.py")) for each in origins]
        argv, env = fresh_python(f"sys.path += {folders!r}; exec(open({os.fspath(_LOOP)!r}, 'rb').read())")
        del env["TZ"]  # SQL's 'localtime' is the machine's.
        with starting():
            self._process = subprocess.Popen(
                [*argv, purpose],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                cwd="/",
                env=env | {name: value for name, value in os.environ.items() if name == "TMPDIR"},
                process_group=0,  # Not a session: Linux can give each of those equal time, however nice.
            )
        assert self._process.stdin is not None and self._process.stdout is not None
        self._requests, self._replies = self._process.stdin, self._process.stdout
        self._first_niceness, self._grace = self._niceness(), grace
        os.set_blocking(self._requests.fileno(), False)

    def ask(self, request: tuple[Any, ...], deadline: float, cancelled: threading.Event) -> Any:
        unsent = memoryview(pickle.dumps(request))
        try:
            while unsent:
                self._wait(self._requests.fileno(), select.POLLOUT, deadline, cancelled)
                unsent = unsent[self._requests.write(unsent) or 0 :]
            self._wait(self._replies.fileno(), select.POLLIN, deadline, cancelled)
            with open(self._replies.fileno(), "rb", closefd=False) as reply:
                return _PlainData(reply).load()
        except (OSError, EOFError, pickle.UnpicklingError):
            raise JobStopped(_STOPPED) from None

    def usable(self) -> bool:
        """False too in a fork of the host, where `poll` finds no such child: the pipes are the parent's."""
        return self._process.poll() is None and self._niceness() == self._first_niceness

    def end(self) -> None:
        with self._process:
            self._process.kill()

    def _niceness(self) -> int:
        return os.getpriority(os.PRIO_PROCESS, self._process.pid)

    def _wait(self, pipe: int, event: int, deadline: float, cancelled: threading.Event) -> None:
        ready, long = select.poll(), time.monotonic() + _LONG_SECONDS
        ready.register(pipe, event)
        while not ready.poll(_POLL_SECONDS * 1000):
            if time.monotonic() > long:  # Inside one long operation of SQLite's, it can't do this itself.
                with suppress(OSError):
                    os.setpriority(os.PRIO_PROCESS, self._process.pid, self._first_niceness + NICENESS)
            if cancelled.is_set() or time.monotonic() > deadline:
                self._process.terminate()  # A job that can stop cleanly, and roll back, does so now.
                if not ready.poll(self._grace * 1000):
                    raise JobStopped(_STOPPED)


class Offload:
    """Helper processes, started on first use and kept for the next. `ps` shows their `purpose`.

    One that is told to stop has `grace` seconds before it is killed. A job may import the `packages`.
    """

    def __init__(self, purpose: str, grace: float = 0.3, *, packages: tuple[str, ...] = ()) -> None:
        self._purpose, self._grace, self._packages = purpose, grace, packages
        self._idle: dict[_Helper, str] = {}  # With the session that each last served, the latest last.
        self._closings = 0

    def __call__(self, ctx: Caller, seconds: float, job: str | Path, function: str, *args: Any) -> Any:
        """Call a function of `job`: a standard module, or a file that imports those and `coderuntime.text`.

        Arguments and results are plain data, dates and Decimals. A ValueError comes back as one.
        """
        closings, deadline = self._closings, min(ctx.deadline, time.monotonic() + seconds)
        child, keep = self._take(ctx.session_id), False
        try:
            request = (max(deadline - time.monotonic(), 0), os.fspath(job), function, args)
            value, problem = child.ask(request, deadline, ctx.cancelled)
            # One that may have been told to stop must not stop the next job instead.
            keep = child.usable() and not ctx.cancelled.is_set() and time.monotonic() <= deadline
        finally:
            if keep and closings == self._closings and len(self._idle) < _MOST_IDLE:
                self._idle[child] = ctx.session_id
            else:
                child.end()
        if problem is not None:
            raise ValueError(problem)
        return value

    def close(self) -> None:
        self._closings += 1
        with suppress(KeyError):
            while True:
                self._idle.popitem()[0].end()

    def _take(self, session: str) -> _Helper:
        """Newcomers leave the latest one to its session, which would else wait for a start behind theirs."""
        idle = self._idle.copy()
        for child in [each for each in idle if idle[each] == session] + list(idle)[:-1]:
            if self._idle.pop(child, None) is not None:
                if child.usable():
                    return child
                child.end()
        try:
            return _Helper(self._purpose, self._grace, self._packages)
        except OSError as error:
            raise CapabilityError(f"Can't start a process: {error.strerror}.", retryable=True) from None
