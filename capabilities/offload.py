"""Run a model's regular expressions and SQL in a child process, which can be stopped and has little memory.

Neither can be bounded inside the host: `re` holds the GIL while it backtracks, compiling a short pattern
can take a gigabyte, and SQLite looks at its clock only between operations.
"""

import marshal
import os
import select
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from coderuntime import CapabilityError

_MOST_AT_ONCE = 8
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 0.3


class Stopped(Exception):
    """The job ran out of time, was cancelled or died, and its process is gone."""


class _Child:
    def __init__(self, job: Path) -> None:
        import subprocess

        self.owner = os.getpid()
        self.process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-X", "utf8", Path(__file__).with_name("offload_loop.py"), job],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            cwd="/",
            env={name: os.environ[name] for name in ("LD_LIBRARY_PATH", "TMPDIR") if name in os.environ},
            start_new_session=True,
        )

    def ask(self, request: tuple[Any, ...], deadline: float, cancelled: threading.Event) -> Any:
        requests, replies = self.process.stdin, self.process.stdout
        assert requests is not None and replies is not None
        body = marshal.dumps((max(deadline - time.monotonic(), 0), request))
        try:
            requests.write(len(body).to_bytes(8, "big") + body)
            requests.flush()
            ready = select.poll()
            ready.register(replies, select.POLLIN)
            while not ready.poll(_POLL_SECONDS * 1000):
                if cancelled.is_set() or time.monotonic() > deadline:
                    self.process.terminate()  # A job that can stop cleanly, and roll back, does so now.
                    if not ready.poll(_GRACE_SECONDS * 1000):
                        raise Stopped
            return marshal.loads(replies.read(int.from_bytes(replies.read(8), "big")))
        except (OSError, EOFError):
            raise Stopped from None

    def end(self) -> None:
        if self.owner == os.getpid():
            self.process.kill()
            with suppress(OSError):
                self.process.communicate()


class Offload:
    """Calls `handle` in the file `job`, which may import the standard library only. Starts on first use."""

    def __init__(self, job: Path) -> None:
        self._job = job
        self._idle: list[_Child] = []
        self._slots = threading.Semaphore(_MOST_AT_ONCE)
        self._closings = 0

    def __call__(self, *request: Any, deadline: float, cancelled: threading.Event) -> Any:
        with self._slot(deadline, cancelled):
            closings = self._closings
            child = self._take()
            try:
                reply = child.ask(request, deadline, cancelled)
            except BaseException:
                child.end()
                raise
            if closings != self._closings or cancelled.is_set() or time.monotonic() > deadline:
                child.end()  # It may have been told to stop, and must not stop the next job instead.
            else:
                self._idle.append(child)
            return reply

    def close(self) -> None:
        self._closings += 1
        with suppress(IndexError):
            while True:
                self._idle.pop().end()

    @contextmanager
    def _slot(self, deadline: float, cancelled: threading.Event) -> Iterator[None]:
        while not self._slots.acquire(timeout=_POLL_SECONDS):
            if cancelled.is_set() or time.monotonic() > deadline:
                raise CapabilityError("Too many calls like this one are running. Try again.", retryable=True)
        try:
            if cancelled.is_set():
                raise CapabilityError("The call was cancelled before it began.", retryable=True)
            yield
        finally:
            self._slots.release()

    def _take(self) -> _Child:
        with suppress(IndexError):
            while True:
                child = self._idle.pop()
                # After a fork the pipes are still the parent's, and two users would mix up their replies.
                if child.owner == os.getpid() and child.process.poll() is None:
                    return child
                child.end()
        try:
            return _Child(self._job)
        except OSError as error:
            raise CapabilityError(f"Can't start a process: {error.strerror}.", retryable=True) from None
