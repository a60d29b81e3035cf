"""The Linux calls that confine a process, for capabilities that start programs. See docs/shell.md."""

from coderuntime.core.isolation.kernel import (
    SyscallFilter,
    call,
    die_with_parent,
    drop_privileges,
    export_filter,
    landlock_abi,
    landlock_restrict,
    landlock_ruleset,
    libseccomp,
    lower_limit,
)
from coderuntime.core.isolation.launch import fresh_python, refuse_windows

__all__ = [
    "SyscallFilter", "call", "die_with_parent", "drop_privileges", "export_filter", "fresh_python",
    "landlock_abi", "landlock_restrict", "landlock_ruleset", "libseccomp", "lower_limit", "refuse_windows",
]  # fmt: skip
