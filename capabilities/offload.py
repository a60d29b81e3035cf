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
from contextlib import suppress
from pathlib import Path
from typing import Any, NoReturn
from weakref import WeakSet

from coderuntime import CapabilityError, Context

_LOOP = Path(__file__).with_name("offload_loop.py")
_MOST_IDLE = 8
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 0.3
_STOPPED = "The work was stopped: it ran out of time or memory, or was cancelled. Do less in one call."

STARTING = threading.RLock()
"""Held to start a process. A fork just then would keep its pipes open, and the start would hang."""
_children: "WeakSet[_Helper]" = WeakSet()


class Stopped(CapabilityError):
    """The job ran out of time, was cancelled or died, and its process is gone."""


class _PlainData(pickle.Unpickler):
    """Pickle, unlike marshal, reads a large reply in pieces and lets other threads run between them."""

    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(name)


class _Helper:
    def __init__(self, purpose: str) -> None:
        import subprocess

        from coderuntime.kernel import fresh_python

        argv, env = fresh_python(f"exec(open({os.fspath(_LOOP)!r}, 'rb').read())")
        del env["TZ"]  # SQL's 'localtime' is the machine's.
        with STARTING:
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
            _children.add(self)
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
            raise Stopped(_STOPPED) from None

    def usable(self) -> bool:
        return not self._requests.closed and self._process.poll() is None

    def end(self) -> None:
        if not self._requests.closed:
            self._process.kill()
            self._process.wait()
            self.disown()

    def disown(self) -> None:
        self._requests.close()
        self._replies.close()

    def _wait(self, pipe: int, event: int, deadline: float, cancelled: threading.Event) -> None:
        ready = select.poll()
        ready.register(pipe, event)
        while not ready.poll(_POLL_SECONDS * 1000):
            if cancelled.is_set() or time.monotonic() > deadline:
                self._process.terminate()  # A job that can stop cleanly, and roll back, does so now.
                if not ready.poll(_GRACE_SECONDS * 1000):
                    raise Stopped(_STOPPED)


def _forked() -> None:
    """The pipes are still the parent's, and two users would mix up their replies."""
    STARTING.release()
    for child in _children:
        child.disown()


os.register_at_fork(before=STARTING.acquire, after_in_parent=STARTING.release, after_in_child=_forked)


class Offload:
    """Helper processes, started on first use and kept for the next. `ps` shows their `purpose`."""

    def __init__(self, purpose: str) -> None:
        self._purpose = purpose
        self._idle: list[_Helper] = []
        self._closings = 0

    def __call__(self, ctx: Context, seconds: float, job: str | Path, function: str, *args: Any) -> Any:
        """Call a function in the file `job`, which may import the standard library and `coderuntime.text`.

        Arguments and results are plain data. A ValueError comes back as one.
        """
        closings, deadline = self._closings, min(ctx.deadline, time.monotonic() + seconds)
        child, keep = self._take(), False
        try:
            request = (max(deadline - time.monotonic(), 0), os.fspath(job), function, args)
            value, problem, fresh = child.ask(request, deadline, ctx.cancelled)
            # One that may have been told to stop must not stop the next job instead.
            keep = fresh and not ctx.cancelled.is_set() and time.monotonic() <= deadline
        finally:
            if keep and closings == self._closings and len(self._idle) < _MOST_IDLE:
                self._idle.append(child)
            else:
                child.end()
        if problem is not None:
            raise ValueError(problem)
        return value

    def close(self) -> None:
        self._closings += 1
        with suppress(IndexError):
            while True:
                self._idle.pop().end()

    def _take(self) -> _Helper:
        with suppress(IndexError):
            while not (child := self._idle.pop()).usable():
                child.end()
            return child
        try:
            return _Helper(self._purpose)
        except OSError as error:
            raise CapabilityError(f"Can't start a process: {error.strerror}.", retryable=True) from None
