"""The seccomp filter for programs: it closes the ways out that namespaces and Landlock leave open."""

import functools
import socket
from errno import ENOSYS, EPERM

from coderuntime import ConfinementError, kernel

# io_uring makes sockets without the socket call, and the host's keyrings are inherited.
_REFUSED = (
    "add_key", "bpf", "io_uring_enter", "io_uring_register", "io_uring_setup", "keyctl", "perf_event_open",
    "request_key", "setns", "syslog", "unshare", "userfaultfd",
)  # fmt: skip
_NEW_USER, _NETLINK, _SOCKET_TYPE = 1 << 28, 16, 0xF


@functools.cache
def compiled(network: bool) -> bytes:
    rules: list[tuple[object, ...]] = [(EPERM, name) for name in _REFUSED]
    rules.append((EPERM, "clone", (0, "MASKED_EQ", _NEW_USER, _NEW_USER)))
    rules.append((ENOSYS, "clone3"))  # Its flags can't be seen; libc falls back to clone.
    # A network namespace holds these families. It does not hold vsock, or a Unix socket that has a path.
    families = {socket.AF_INET, socket.AF_INET6, _NETLINK, *([socket.AF_UNIX] if network else [])}
    rules.append((EPERM, "socket", (0, "GT", _NETLINK)))
    rules += [(EPERM, "socket", (0, "EQ", family)) for family in range(_NETLINK) if family not in families]
    if not network:
        for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW):  # Half of such a pair can still send to any path.
            rules.append((EPERM, "socketpair", (1, "MASKED_EQ", _SOCKET_TYPE, kind)))
    try:
        return kernel.syscall_filter(0, rules)
    except OSError as error:
        raise ConfinementError(f"Programs can't be confined: {error}") from None
