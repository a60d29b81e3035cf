"""Which store a path belongs to.

Relative paths, and those under /workspace, are the session's files. Installed packages read their own data
directly. This is a convenience and not a guard: the kernel refuses whatever goes round it.
"""

import os
import posixpath
from collections.abc import Iterable
from typing import Any

from coderuntime.worker.handles import OpenFiles
from coderuntime.worker.stores import MemoryFiles, Store, Workspace

WORKSPACE = "/workspace"
"""What `os.getcwd()` says, so that the host's real path stays out of snippets and replay."""
TEMPORARY = "/in-memory"


class Router:
    def __init__(self) -> None:
        self.gate: Workspace | None = None
        self.running = False
        self.cwd = WORKSPACE
        self.open_files = OpenFiles()
        self.temporary = MemoryFiles(TEMPORARY)
        self.held = MemoryFiles()
        """Package data, for workers that may open no file at all."""
        self._installed: tuple[str, ...] = ()

    def attach(self, caps: object, installed: Iterable[str]) -> None:
        """Start routing. Until now the fork server has been loading modules from real files."""
        self.gate = Workspace(caps)
        self._installed = tuple(f"{path}/" for path in installed)

    def hold(self, paths: Iterable[str]) -> None:
        for path in paths:
            with open(path, "rb") as file:
                self.held.write(path, file.read())

    def locate(self, path: Any, *, reading: bool = False) -> tuple[Store, str] | None:
        """The store and the path within it, or None for a matter between the caller and the kernel."""
        if self.gate is None or isinstance(path, int):
            return None
        text = os.fsdecode(path)
        if "\0" in text:
            raise ValueError("embedded null byte")
        if not text:
            raise FileNotFoundError(2, os.strerror(2), text)
        full = posixpath.normpath(posixpath.join(self.cwd, text))
        if text[0] == "/":
            if reading and f"{full}/".startswith(self._installed):
                return (self.held, full) if full in self.held else None
            if not self.running:
                return None
        if f"{full}/".startswith(f"{TEMPORARY}/"):
            return self.temporary, full
        if f"{full}/".startswith(f"{WORKSPACE}/"):
            return self.gate, full[len(WORKSPACE) + 1 :] or "."
        # Outside the root. The gate is the one to refuse that, and to log it.
        return self.gate, text if text[0] == "/" else posixpath.relpath(full, WORKSPACE)

    def is_outside(self, store: Store, path: str) -> bool:
        return store is self.gate and f"{path}/".startswith(("/", "../"))


# The functions of `os` are global to the process, so what they consult is too.
router = Router()
