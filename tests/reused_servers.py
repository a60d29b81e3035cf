"""A pytest plugin that lets a runtime take over the fork server of an earlier test's closed runtime.

Starting a server is most of what a typical test costs. A server runs no snippet and knows nothing of its
runtime, and each session still gets a newly forked worker. No test gets the same server twice, so what one
of its runtimes records, another replays from a different server. A test of the servers themselves, or one
that counts processes or descriptors, is marked `own_servers` and reuses none.
"""

import os
import resource
import threading
from contextlib import closing, suppress
from io import FileIO
from pathlib import Path

import pytest

from coderuntime.core import forks
from coderuntime.core.isolation import launch, pool
from coderuntime.core.isolation.pool import Server
from coderuntime.core.isolation.process import Gone

_MOST_IDLE = 12
_RLIMITS = [number for name, number in vars(resource).items() if name.startswith("RLIMIT_")]


class Loan(Server):
    """A server for as long as one pool has it. Closing it gives it back."""

    def __init__(self, settings, terms, earlier=None):
        if earlier:
            vars(self).update(vars(earlier))
            self.listeners.pop().close()
        else:
            super().__init__(*settings)
        self.terms, self.silent_since, self._bell, self._returned = terms, None, None, False

    def facts(self, patience=0):
        facts = super().facts(patience)
        if self._bell is None:  # The pool's patrol sleeps on the listeners until one of them hangs up.
            heard, bell = os.pipe()
            self.listeners.append(FileIO(heard))
            self._bell = FileIO(bell, "w")
        return facts

    def sound(self):
        return self._bell is not None and not self.stuck and self._process.poll() is None

    def alive(self):
        return not self._returned and super().alive()

    def close(self, reap=True):
        if self._returned:
            return
        children = Path(f"/proc/{self._process.pid}/task/{self._process.pid}/children")
        if self.sound() and children.exists() and self._caught_up():
            for pid in children.read_text().split():  # As the server's end would, or spares stay as zombies.
                self.release(int(pid))
            self._returned = True
            self._bell.close()
            shelf.returned.append(self)
        else:
            self.end(reap)

    def _caught_up(self):
        """Requests are served in order, so once this one is, every spare that was asked for is a child."""
        with suppress(OSError, Gone), closing(self.fork()) as last:
            return any(last.read() for _ in range(100))
        return False

    def end(self, reap=True):
        super().close(reap)
        if self._bell is not None:
            self._bell.close()
            self._bell = None


class Shelf:
    def __init__(self):
        self.idle = []  # The oldest first.
        self.returned = []  # During this test.
        self._lock = threading.Lock()

    def lend(self, imports, *rest):
        inherited = launch._search_path(), launch.fresh_python(""), [*map(resource.getrlimit, _RLIMITS)]
        terms = (tuple(imports), *rest, *inherited)
        with self._lock:
            if earlier := next((each for each in self.idle if each.terms == terms and each.sound()), None):
                self.idle.remove(earlier)
        return Loan((imports, *rest), terms, earlier)

    def restock(self, most):
        with self._lock:
            while self.returned:
                self.idle.append(self.returned.pop())
            while len(self.idle) > most:
                self.idle.pop(0).end()

    def forked(self):
        for loan in (*self.idle, *self.returned):
            loan.forked()
        self.__init__()
        pool.Server = Server


shelf = Shelf()
forks.watch(shelf)


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    own = item.get_closest_marker("own_servers")
    shelf.restock(0 if own else _MOST_IDLE)
    pool.Server = Server if own else shelf.lend


def pytest_sessionfinish():
    shelf.restock(0)
