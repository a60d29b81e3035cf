"""The Linux calls that confine a process, for capabilities that start programs. See docs/shell.md."""

from collections.abc import Iterable, Mapping

from coderuntime.core.isolation import kernel as _kernel
from coderuntime.core.isolation.kernel import call, landlock_abi, syscall_filter
from coderuntime.core.isolation.launch import fresh_python, refuse_windows

__all__ = ["call", "confine", "fresh_python", "landlock_abi", "syscall_filter"]

refuse_windows()


def confine(*, limits: Mapping[str, int], files: Mapping[str, Iterable[str]] | None, syscalls: bytes) -> None:
    """Confine this process, which must have one thread, and all that it starts. If this raises, exit.

    `limits` lowers rlimits, by name. `files` has the paths that Landlock leaves to "read", "execute" and
    "write", or is None for no Landlock. `syscalls` comes from `syscall_filter`. Every privilege is given up.
    """
    ruleset = None if files is None else _kernel.landlock_ruleset(**files, network=True)
    for name, most in limits.items():
        _kernel.lower_limit(name, most)
    _kernel.drop_privileges()
    if ruleset is not None:
        _kernel.landlock_restrict(ruleset)
    _kernel.SyscallFilter(syscalls).load()
