"""The Linux calls that confine a process, for the worker and for capabilities that start programs."""

import ctypes
import errno
import os
import struct
import sys
from collections.abc import Iterable
from functools import cache, partial
from typing import Any

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446  # The same on every architecture.
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_DIR, _TRUNCATE, _IOCTL_DEV = 1, 2, 4, 8, 1 << 14, 1 << 15
_MAKE_DEVICES = 1 << 6 | 1 << 11
_FILE_RIGHTS = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _IOCTL_DEV
_PR_SET_PDEATHSIG, _PR_SET_SECCOMP, _PR_SET_NO_NEW_PRIVS, _SIGKILL = 1, 22, 38, 9
SUCCEED, TRAP, NOTIFY = 0x50000, 0x30000, 0x7FC00000  # What a filter can do besides allow and fail.
_CAPABILITY_HEADER = struct.pack("Ii", 0x20080522, 0)
# PyDLL keeps the interpreter's lock through a call, as a fork must.
_libc: Any = ctypes.PyDLL(None, use_errno=True) if sys.platform == "linux" else None


def call(function: str | int, *arguments: object, what: str = "") -> int:
    """Make a quick call: of the C library by name, or of the kernel by number. A failure raises `OSError`."""
    target = getattr(_libc, function) if isinstance(function, str) else partial(_libc.syscall, function)
    if (result := target(*[ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in arguments])) < 0:
        code = ctypes.get_errno()
        raise OSError(code, f"{what or function}: {os.strerror(code)}")
    return int(result)


def landlock_abi() -> int:
    """The kernel's Landlock version, or 0 where it has none."""
    return max(int(_libc.syscall(_CREATE_RULESET, None, None, 1)), 0) if _libc else 0


def landlock_ruleset(
    *, read: Iterable[str] = (), execute: Iterable[str] = (), write: Iterable[str] = (), network: bool = False
) -> int:
    """A descriptor for rules that deny all but these paths and what lies under them.

    Each right includes those before it. Paths that don't exist are skipped. Where the kernel can, the
    rules also deny TCP (unless `network`), signals and abstract sockets that lead out of the domain.
    It is for a process that ends if this fails, and so leaves descriptors open then.
    """
    abi = landlock_abi()
    handled = (1 << {1: 13, 2: 14, 3: 15, 4: 15}.get(abi, 16)) - 1
    tcp = 3 if abi >= 4 and not network else 0
    attributes = struct.pack("QQQ", handled, tcp, 3 if abi >= 6 else 0)
    ruleset = call(_CREATE_RULESET, attributes, len(attributes), 0, what="landlock_create_ruleset")
    reading = _READ_FILE | _READ_DIR
    for paths, rights in ((read, reading), (execute, reading | _EXECUTE), (write, ~_MAKE_DEVICES)):
        for path in paths:
            try:
                target = os.open(path, os.O_PATH)
            except (FileNotFoundError, NotADirectoryError, PermissionError):
                continue
            granted = rights & handled & (-1 if os.path.isdir(target) else _FILE_RIGHTS)
            call(
                _ADD_RULE,
                ruleset,
                1,
                struct.pack("=Qi", granted, target),
                0,
                what=f"landlock_add_rule {path}",
            )
            os.close(target)
    return ruleset


def landlock_restrict(ruleset: int) -> None:
    """Bind this thread and its future children to the rules. Call `drop_privileges` first."""
    call(_RESTRICT_SELF, ruleset, 0, what="landlock_restrict_self")


def drop_privileges() -> None:
    """Give up every capability, and the means to gain any by `exec`. The uid stays."""
    call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0, what="no_new_privs")
    call("capset", _CAPABILITY_HEADER, bytes(24))


def die_with_parent() -> None:
    """Have the kernel kill this process when the thread that made it ends."""
    call("prctl", _PR_SET_PDEATHSIG, _SIGKILL, 0, 0, 0, what="PR_SET_PDEATHSIG")


def lower_limit(name: str, most: int, pid: int = 0) -> None:
    """Lower a limit such as "RLIMIT_AS" for good, in process `pid` or this one. One that is lower stays."""
    import resource

    held = resource.prlimit(pid, getattr(resource, name))[1]
    most = most if held == resource.RLIM_INFINITY else min(most, held)
    resource.prlimit(pid, getattr(resource, name), (most, most))


def has_seccomp() -> bool:
    """Whether the kernel takes filters: one that does faults on a null program before it refuses."""
    refused = _libc and _libc.prctl(_PR_SET_SECCOMP, ctypes.c_long(2), None, None, None) < 0
    return bool(refused) and ctypes.get_errno() == errno.EFAULT


@cache
def libseccomp() -> Any:
    """The `pyseccomp` module. By itself it finds its libraries only through ldconfig or a compiler."""
    import ctypes.util

    find, known = ctypes.util.find_library, {"c": None, "seccomp": "libseccomp.so.2"}
    ctypes.util.find_library = lambda name: known[name] if name in known else find(name)
    try:
        import pyseccomp
    except (ImportError, OSError, RuntimeError) as error:
        raise OSError(
            f"libseccomp did not load ({error}). Install it (Debian: apt install libseccomp2; "
            "Alpine: apk add libseccomp) and the pyseccomp package."
        ) from None
    finally:
        ctypes.util.find_library = find
    return pyseccomp


def syscall_number(name: str) -> int:
    """Negative where this architecture has no such call."""
    return int(libseccomp().resolve_syscall(libseccomp().Arch.NATIVE, name))


def syscall_filter(default: int, rules: Iterable[tuple[Any, ...]]) -> bytes:
    """Compile a seccomp program. `default`, and the first item of a rule, is an errno, or 0 to allow.

    A rule goes on with the call's name and any conditions, as in `(EPERM, "socket", (0, "EQ", AF_VSOCK))`.
    """
    seccomp = libseccomp()
    program = seccomp.SyscallFilter(seccomp.ERRNO(default) if default else seccomp.ALLOW)
    for error, name, *conditions in rules:
        if 0 < error < TRAP or syscall_number(name) >= 0:  # Arm has no `open` to allow.
            tests = [seccomp.Arg(at, getattr(seccomp, test), *values) for at, test, *values in conditions]
            action = error if error >= TRAP else seccomp.ERRNO(error) if error else seccomp.ALLOW
            program.add_rule(action, name, *tests)
    reading, writing = os.pipe()  # It holds twice the longest program that the kernel takes.
    with open(reading, "rb", 0) as output, open(writing, "wb") as pipe:
        program.export_bpf(pipe)
        return output.read(1 << 16)


class SyscallFilter:
    """A compiled seccomp program, laid out once so that each process only has to load it."""

    def __init__(self, program: bytes) -> None:
        self._program = ctypes.create_string_buffer(program, len(program))
        self._header = struct.pack("HP", len(program) // 8, ctypes.addressof(self._program))

    def load(self) -> None:
        call("prctl", _PR_SET_SECCOMP, 2, self._header, 0, 0, what="seccomp")

    def load_with_listener(self) -> int:
        """Gives the descriptor on which its `NOTIFY` rules ask."""
        call("prctl", _PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0, what="no_new_privs")
        return call(syscall_number("seccomp"), 1, 8, self._header, what="a seccomp listener")
