"""The kernel layer: prepared once in the fork server, applied in each worker before any snippet."""

import errno
import fcntl
import os
import resource
import sys
from collections.abc import Collection, Iterable

from coderuntime.core.isolation import kernel

CHANNEL_FD = 3
SERVER_FILES = 1024
"""The fork server holds no descriptor past this. Some Pythons close a range one by one, so it is short."""
_UNCONFINED = 'Or pass isolation="process" (--isolation process), but hostile code could then get out'
# Everything else fails with EPERM: sockets, fork, exec, ptrace, prctl, ioctl and all signalling.
_ALWAYS = """
    read write readv writev pread64 lseek close fstat poll ppoll select pselect6 futex sched_yield
    brk mmap munmap mremap mprotect madvise getrandom getrusage getcwd getpid gettid
    rt_sigaction rt_sigprocmask rt_sigreturn sigaltstack restart_syscall exit exit_group
    clock_gettime clock_getres clock_nanosleep nanosleep gettimeofday time
""".split()  # noqa: SIM905
# For native code: what threads need, and work on descriptors that the worker holds already.
_NATIVE = """
    rseq set_robust_list eventfd2 epoll_create1 epoll_ctl epoll_wait epoll_pwait
    recvmsg dup pwrite64 ftruncate
""".split()  # noqa: SIM905
# No lock may reach a file that others use, and nothing that is the worker's alone needs a lock or a sync.
_PRETENDED = ("flock", "fsync", "fdatasync", "msync")
_THREAD = 0x10F00  # CLONE_VM, FS, FILES, SIGHAND and THREAD.
_THREAD_MAY = 0x17C0000  # SYSVSEM, SETTLS, DETACHED, and the three that write a thread's id.
_FIOCLEX = 0x5451


def available_layers() -> list[str]:
    """All that work here, of which seccomp must be one."""
    try:
        if not kernel.has_seccomp():
            raise OSError("that takes Linux, and a container that allows prctl, as AWS Lambda does not.")
        kernel.libseccomp()
    except OSError as error:
        raise OSError(f"seccomp is missing: {error} {_UNCONFINED}") from None
    return ["rlimits", "landlock", "seccomp"] if kernel.landlock_abi() else ["rlimits", "seccomp"]


class Confinement:
    """The limits that differ by session are set from the host: see `Pool.take`."""

    def __init__(self, layers: Collection[str], readable: Iterable[str], native: bool) -> None:
        self._rlimits, self._native = "rlimits" in layers, native
        self._ruleset = kernel.landlock_ruleset(read=readable) if "landlock" in layers else None
        self._filter = compile_filter("landlock" in layers, native) if "seccomp" in layers else None
        self._confined = "landlock" in layers or "seccomp" in layers
        self._server = os.getpid()
        # What children inherit anyway is done here, once.
        if self._rlimits:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            kernel.lower_limit("RLIMIT_NOFILE", SERVER_FILES)
        if self._rlimits and not native:
            resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
        if self._confined:
            kernel.drop_privileges()

    def apply(self, channel: int) -> None:
        """Confine this process. Any failure raises, and the worker then never takes a run."""
        try:
            if sys.platform == "linux":
                kernel.die_with_parent()
        except OSError as error:  # The host ends a dead server's workers too, but only while it lives itself.
            if self._confined:
                raise OSError(f"{error.strerror}. Allow that call of prctl. {_UNCONFINED}") from None
        if os.getppid() != self._server:
            raise OSError("the fork server is gone")
        if self._ruleset is not None:
            kernel.landlock_restrict(self._ruleset)
        os.dup2(channel, CHANNEL_FD)
        os.closerange(CHANNEL_FD + 1, SERVER_FILES)
        if self._rlimits and not self._native:
            resource.setrlimit(resource.RLIMIT_NPROC, (0, 0))
        if self._filter is not None:
            self._filter.load()


def listen_for_permits(layers: Collection[str]) -> int:
    """Have later forks ask for what `permits` rules on, and wait for the answer on this descriptor.

    Raises OSError, with the cause, where workers can have no native files and threads.
    """
    if missing := [name for name in ("rlimits", "landlock", "seccomp") if name not in layers]:
        raise OSError(f"workers run without {' and '.join(missing)}")
    if os.readlink("/proc/self") != str(os.getpid()):
        raise OSError("/proc belongs to another container")
    rules = [(kernel.NOTIFY, "clone", (0, "MASKED_EQ", _THREAD, _THREAD)), (kernel.NOTIFY, "epoll_ctl")]
    try:
        return kernel.SyscallFilter(kernel.syscall_filter(0, rules)).load_with_listener()
    except OSError as error:
        raise OSError(f"the kernel refuses {error.strerror}") from None


def compile_filter(may_open: bool, native: bool) -> kernel.SyscallFilter:
    """The allowlist. Files may be opened, for reading, only where Landlock says which."""
    rules: list[tuple[object, ...]] = [(0, name) for name in _ALWAYS]
    for name in ("prlimit64", "sched_getaffinity"):  # On itself alone; with no capability, limits only fall.
        rules.append((0, name, (0, "EQ", 0)))
    for command in (fcntl.F_GETFD, fcntl.F_SETFD, fcntl.F_GETFL):  # Not F_SETOWN, which sends signals.
        rules.append((0, "fcntl", (1, "EQ", command)))
    if may_open:
        rules += [(0, name) for name in ("stat", "lstat", "newfstatat", "statx", "getdents64")]
        forbidden = os.O_ACCMODE | os.O_CREAT | os.O_TRUNC | os.O_PATH
        rules += [(0, "open", (1, "MASKED_EQ", forbidden, 0)), (0, "openat", (2, "MASKED_EQ", forbidden, 0))]
    if native:
        rules += [*((0, name) for name in _NATIVE), *((kernel.SUCCEED, name) for name in _PRETENDED)]
        rules += [(0, "fcntl", (1, "EQ", command)) for command in (fcntl.F_DUPFD, fcntl.F_DUPFD_CLOEXEC)]
        rules += [(kernel.SUCCEED, "fcntl", (1, "EQ", lock)) for lock in (fcntl.F_SETLK, fcntl.F_SETLKW)]
        rules += [(0, "ioctl", (1, "EQ", _FIOCLEX))]
        # No filter sees the flags of `clone3`, which are in memory. Without it, libc uses `clone`.
        rules += [(0, "clone", (0, "MASKED_EQ", ~_THREAD_MAY % 2**64, _THREAD)), (errno.ENOSYS, "clone3")]
    return kernel.SyscallFilter(kernel.syscall_filter(errno.EPERM, rules))
