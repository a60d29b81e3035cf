"""Which store a path belongs to.

Relative paths, and those under /workspace, are the session's files. Installed packages read their own data
directly. This is a convenience and not a guard: the kernel refuses whatever goes round it.
"""

import os
import posixpath
from collections.abc import Iterable
from typing import Any

from coderuntime.worker import levels
from coderuntime.worker.caps import Calls
from coderuntime.worker.contents import Content
from coderuntime.worker.deferred import Deferred, Failures
from coderuntime.worker.handles import OpenFiles
from coderuntime.worker.stores import IN_MEMORY, PrivateFiles, Store, Workspace

WORKSPACE = "/workspace"
"""What `os.getcwd()` says, so that the host's real path stays out of snippets and replay."""
_TMP = "/tmp"


class Router:
    def __init__(self) -> None:
        self.gate: Workspace | None = None
        self.running = False
        self.cwd = WORKSPACE
        self.failures = Failures()
        self.deferred = Deferred(self.failures)
        self.open_files = OpenFiles(self.failures, self.deferred)
        self.temporary = PrivateFiles(_TMP, IN_MEMORY)
        self.held = PrivateFiles()
        """Package data, for workers that may open no file at all."""
        self._installed: tuple[str, ...] = ()
        self._above_installed: set[str] = set()

    @property
    def temporary_folder(self) -> str:
        return _TMP if levels.has("tmp") else IN_MEMORY

    def attach(self, calls: Calls, installed: Iterable[str]) -> None:
        """Start routing. Until now the fork server has been loading modules from real files."""
        self.gate = Workspace(calls)
        self._installed = tuple(f"{path}/" for path in installed)
        for folder in set(map(posixpath.dirname, installed)):
            while folder not in ("/", _TMP, WORKSPACE):
                self._above_installed.add(folder)
                folder = posixpath.dirname(folder)

    def hold(self, paths: Iterable[str]) -> None:
        for path in paths:
            with open(path, "rb") as file:
                self.held.write(path, Content(file.read()))

    def locate(self, path: Any, *, reading: bool = False) -> tuple[Store, str] | None:
        """The store and the path within it, or None for a matter between the caller and the kernel."""
        if self.gate is None or isinstance(path, int):
            return None
        text = os.fsdecode(path)
        if "\0" in text:
            raise ValueError("embedded null byte")
        if not text:
            raise FileNotFoundError(2, os.strerror(2), text)
        if text[0] != "/":
            place = self.route(posixpath.join(self.cwd, text), False)
            if place and self.is_outside(*place):
                return self.gate, posixpath.relpath(posixpath.join(self.cwd, text), WORKSPACE)
            return place
        place = self.route(text, reading)
        return place if self.running or (place and place[0] is self.held) else None

    def route(self, path: str, reading: bool) -> tuple[Store, str] | None:
        """The same, for an absolute path."""
        assert self.gate is not None
        full = posixpath.normpath(path)
        if reading and f"{full}/".startswith(self._installed):
            return (self.held, full) if full in self.held else None
        if f"{full}/".startswith(f"{WORKSPACE}/"):
            return self.gate, full[len(WORKSPACE) + 1 :] or "."
        if f"{full}/".startswith((f"{IN_MEMORY}/", f"{self.temporary_folder}/")):
            return self.temporary, full
        return self.gate, path  # Outside the root. The gate is the one to refuse that, and to log it.

    def leads_to_installed(self, path: str) -> bool:
        return path in self._above_installed and path not in self.temporary

    def has(self, store: Store) -> bool:
        """False for the workspace of a session that has no files."""
        return not isinstance(store, Workspace) or store.is_offered

    def moved(self, store: Store, path: str, target: tuple[Store, str] | None) -> None:
        """An open file follows a rename, and is not brought back after a delete."""
        self.open_files.moved(store, path, target)
        if store is self.gate:
            self.deferred.moved(path, target and target[1])

    def is_outside(self, store: Store, path: str) -> bool:
        return store is self.gate and f"{path}/".startswith(("/", "../"))


# The functions of `os` are global to the process, so what they consult is too.
router = Router()
