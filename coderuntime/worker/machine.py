"""What a package finds when it sizes up the machine: a small container, with the session's memory."""

import os

from coderuntime.core.limits import MIB
from coderuntime.worker.scratch import scratch

CORES = min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1, 4)
"""Each thread's stack counts against the session's memory, so pools stay small on any machine."""
_files = {os.devnull: b"", "/proc/self/cgroup": b"0::/\n", "/proc/self/maps": b""}


def remember_maps() -> None:
    """In the fork server. Libraries look here for each other, and for the main thread's stack."""
    with open("/proc/self/maps", "rb") as maps:
        _files["/proc/self/maps"] = maps.read()


def read(path: str) -> bytes | None:
    match path:
        case "/sys/fs/cgroup/cpu.max":
            return b"%d 100000\n" % (min(CORES, scratch.setup.threads or 1) * 100_000)
        case "/sys/fs/cgroup/memory.max":
            return b"%d\n" % (scratch.setup.memory_mb * MIB // 2)  # The rest is for stacks, and for Python.
    return _files.get(path)
