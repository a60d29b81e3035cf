"""What a package finds when it sizes up the machine: a small container, with the session's memory."""

import ctypes
import os
import sys

from coderuntime.core.limits import MIB
from coderuntime.worker import levels
from coderuntime.worker.scratch import scratch

CORES = min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1, 4)
"""Each thread's stack counts against the session's memory, so pools stay small on any machine."""
_STACK_BYTES = 2 * MIB
_files = {os.devnull: b"", "/proc/self/cgroup": b"0::/\n", "/proc/self/maps": b""}


def size_pools() -> None:
    """In the fork server. Packages count the cores, and glibc gives a thread the main one's 8 MB or more."""
    real = os.cpu_count
    vars(os)["cpu_count"] = lambda: cores() if levels.has("libraries") else real()
    libc = ctypes.CDLL(None)
    if sys.platform == "linux" and hasattr(libc, "pthread_setattr_default_np"):
        libc.pthread_attr_init(attributes := ctypes.create_string_buffer(128))
        libc.pthread_attr_setstacksize(attributes, ctypes.c_size_t(_STACK_BYTES))
        libc.pthread_setattr_default_np(attributes)


def cores() -> int:
    return min(CORES, scratch.setup.threads or 1) if scratch.inline else 1


def remember_maps() -> None:
    """In the fork server. Libraries look here for each other, and for the main thread's stack."""
    with open("/proc/self/maps", "rb") as maps:
        _files["/proc/self/maps"] = maps.read()


def read(path: str) -> bytes | None:
    match path:
        case "/sys/fs/cgroup/cpu.max":
            return b"%d 100000\n" % (cores() * 100_000)
        case "/sys/fs/cgroup/memory.max":
            return b"%d\n" % (scratch.setup.memory_mb * MIB // 2)  # The rest is for stacks, and for Python.
    return _files.get(path)
