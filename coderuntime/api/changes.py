"""Staged writes, as an application reviews them."""

from typing import Any

from coderuntime.core.results import FileChange


class Changes(str):
    """Staged changes as one unified diff, empty when there are none. `files` has them one by one."""

    files: tuple[FileChange, ...]

    def __new__(cls, files: tuple[FileChange, ...] = ()) -> "Changes":
        self = super().__new__(cls, "".join(change.diff for change in files))
        self.files = files
        return self

    def __getnewargs__(self) -> tuple[Any, ...]:
        return (self.files,)
