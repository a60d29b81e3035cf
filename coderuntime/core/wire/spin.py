"""Look for an answer for a moment before sleeping on it.

Waking a process on an idle core takes 15 to 50 microseconds in a virtual machine, which is longer than a
call takes to serve. Where answers don't come that fast, or no core is spare, this soon all but stops trying.
"""

import os
import select
from collections.abc import Callable

_PATIENCE_NS = 120_000
_FIRST_SKIPPED = 3  # A new process is slow to answer.
_MOST_SKIPPED = 255


def waiter(fd: int, clock_ns: Callable[[], int]) -> Callable[[float | None], object]:
    """A function that says whether `fd` can be read within so many milliseconds. None waits for good."""
    poller = select.poll()
    poller.register(fd, select.POLLIN)
    poll, skip, penalty = poller.poll, _FIRST_SKIPPED, 0

    def spin_first(milliseconds: float | None) -> object:
        nonlocal skip, penalty
        if skip:
            skip -= 1
            return poll(milliseconds)
        give_up = clock_ns() + _PATIENCE_NS
        while True:
            found = poll(0)
            if clock_ns() > give_up:
                skip = penalty = min(2 * penalty + 1, _MOST_SKIPPED)
                return found or poll(milliseconds)
            if found:
                penalty >>= 1
                return found

    # On one core, the answer can't come until this process sleeps.
    return poll if hasattr(os, "sched_getaffinity") and len(os.sched_getaffinity(0)) == 1 else spin_first
