"""Look for an answer for a moment before sleeping on it.

Waking a process on an idle core takes 15 to 50 microseconds in a virtual machine, which is longer than a
call takes to serve. Where answers don't come that fast, or no core is spare, this soon all but stops trying.
"""

import select
from collections.abc import Callable

_PATIENCE_NS = 120_000
_FIRST_SKIPPED = 3  # A new process is slow to answer.
_MOST_SKIPPED = 255


class Spin:
    def __init__(self, fd: int, clock_ns: Callable[[], int]) -> None:
        poller = select.poll()
        poller.register(fd, select.POLLIN)
        self._poll, self._clock = poller.poll, clock_ns
        self._skip, self._penalty = _FIRST_SKIPPED, 0

    def ready(self) -> bool:
        """True if there is something to read. False if the caller should sleep until there is."""
        if self._skip:
            self._skip -= 1
            return False
        poll, clock = self._poll, self._clock
        give_up = clock() + _PATIENCE_NS
        while True:
            found = poll(0)
            if clock() > give_up:
                self._skip = self._penalty = min(2 * self._penalty + 1, _MOST_SKIPPED)
                return bool(found)
            if found:
                self._penalty >>= 1
                return True
