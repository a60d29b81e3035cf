"""What a package is told when it tries the network or a process.

This is a courtesy and not a guard. The kernel refuses both, but all that it says is EPERM.
"""

import errno
import os
import socket
import subprocess
from collections.abc import Callable
from functools import wraps
from typing import Any

from coderuntime.worker import allowlist, levels
from coderuntime.worker.refusals import RefusedCall
from coderuntime.worker.routing import router

_NETWORK = f"the sandbox refuses sockets on purpose. {allowlist.advice('socket')}"
_PROCESSES = (
    "the sandbox refuses new processes on purpose. Do the work in this one, as with n_jobs=1 or a plain "
    f"loop. {allowlist.advice('subprocess')}"
)


def install() -> None:
    """Where seccomp is in force, and once the packages are loaded."""
    lookups = ("getaddrinfo", "gethostbyaddr", "gethostbyname", "gethostbyname_ex", "socketpair")
    starts = ("fork", "forkpty", "pipe", "posix_spawn", "posix_spawnp", "system")
    for owner, names, message in (
        (socket, lookups, _NETWORK),
        (socket.socket, ("__init__",), _NETWORK),
        (os, starts, _PROCESSES),
        (subprocess.Popen, ("_get_handles",), _PROCESSES),
    ):
        for name in names:
            setattr(owner, name, refusing(getattr(owner, name), message))


def refusing(function: Callable[..., Any], message: str = _PROCESSES) -> Callable[..., Any]:
    @wraps(function)
    def checked(*args: Any, **options: Any) -> Any:
        if router.running and levels.has("libraries"):
            refusal = RefusedCall(message)
            refusal.errno = errno.EPERM
            raise refusal
        return function(*args, **options)

    return checked
