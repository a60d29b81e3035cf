"""A change to a file's mode or times: what it may be, and how a reviewer reads of it."""

import stat
from datetime import UTC, datetime
from typing import NamedTuple

from coderuntime import PermissionDenied

Times = tuple[float, float]
"""When the file was last read, and last changed."""
_EARLIEST, _LATEST = -(2**31), 2**33


class Attributes(NamedTuple):
    """None leaves that part as it is."""

    mode: int | None = None
    times: Times | None = None

    def describe(self, old_mode: int | None) -> str:
        parts = []
        if self.mode is not None:
            parts.append(f"mode {'' if old_mode is None else f'{old_mode:03o} '}becomes {self.mode:03o}")
        if self.times is not None:
            parts.append(f"time of change becomes {datetime.fromtimestamp(self.times[1], UTC):%F %T} UTC")
        return "; ".join(parts)


def permissions(mode: int) -> int:
    """The nine permission bits. Like the kernel, this ignores the file's type, which `st_mode` includes."""
    if not 0 <= mode <= 0o177777:
        raise ValueError(f"{mode} is not a file mode. Give one such as 0o755.")
    if mode & (stat.S_ISUID | stat.S_ISGID | stat.S_ISVTX):
        raise PermissionDenied(
            f"The mode {stat.S_IMODE(mode):#o} has a setuid, setgid or sticky bit, and those can't be set, "
            "whatever the policy says. Give an octal mode up to 0o777, such as 0o755."
        )
    return mode & 0o777


def times(modified: float, accessed: float | None) -> Times:
    both = modified if accessed is None else accessed, modified
    if not all(_EARLIEST <= each < _LATEST for each in both):
        raise ValueError("A file's time is in seconds since 1970, between the years 1902 and 2241.")
    return both
