"""The seccomp filter for programs: it closes the ways out that namespaces and Landlock leave open."""

import errno
import functools
import socket

from coderuntime import ConfinementError, kernel

# io_uring makes sockets without the socket call, and the host's keyrings are inherited.
_REFUSED = (
    "add_key", "bpf", "io_uring_enter", "io_uring_register", "io_uring_setup", "keyctl", "perf_event_open",
    "request_key", "setns", "syslog", "unshare", "userfaultfd",
)  # fmt: skip
_NEW_USER, _NETLINK, _SOCKET_TYPE = 1 << 28, 16, 0xF


@functools.cache
def compiled(network: bool) -> tuple[bytes, int]:
    """The filter, and this architecture's number for `pivot_root`, which libc may not wrap."""
    try:
        seccomp = kernel.libseccomp()
    except OSError as error:
        raise ConfinementError(f"Programs can't be confined: {error}") from None
    rules = seccomp.SyscallFilter(seccomp.ALLOW)
    refuse = seccomp.ERRNO(errno.EPERM)
    for name in _REFUSED:
        rules.add_rule(refuse, name)
    rules.add_rule(refuse, "clone", seccomp.Arg(0, seccomp.MASKED_EQ, _NEW_USER, _NEW_USER))
    rules.add_rule(
        seccomp.ERRNO(errno.ENOSYS), "clone3"
    )  # Its flags can't be seen; libc falls back to clone.
    # A network namespace holds these families. It does not hold vsock, or a Unix socket that has a path.
    families = {socket.AF_INET, socket.AF_INET6, _NETLINK, *([socket.AF_UNIX] if network else [])}
    rules.add_rule(refuse, "socket", seccomp.Arg(0, seccomp.GT, _NETLINK))
    for family in sorted(set(range(_NETLINK)) - families):
        rules.add_rule(refuse, "socket", seccomp.Arg(0, seccomp.EQ, family))
    if not network:
        for kind in (socket.SOCK_DGRAM, socket.SOCK_RAW):  # Half of such a pair can still send to any path.
            rules.add_rule(refuse, "socketpair", seccomp.Arg(1, seccomp.MASKED_EQ, _SOCKET_TYPE, kind))
    return kernel.export_filter(rules), seccomp.resolve_syscall(seccomp.Arch.NATIVE, "pivot_root")
