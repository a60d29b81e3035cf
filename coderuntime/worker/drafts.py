"""A file that is being written, and the `caps.fs` call that brings the workspace up to date with it."""

import errno
import hashlib
import io
import os
from typing import Any

from coderuntime.worker import attempts, databases
from coderuntime.worker.attempts import Attempt
from coderuntime.worker.contents import UNCHANGED, Content, Lent
from coderuntime.worker.scratch import scratch
from coderuntime.worker.stores import Facts, PrivateFiles, Store, Workspace
from coderuntime.worker.tape import REAL_TIME_NS

Version = tuple[int, str]
"""A size and a SHA-256."""
_TICK_NS = 20_000_000  # Two writes this close together may leave a file the same time.


class Draft:
    """It knows what the store has of the file, so that each flush sends only what is new."""

    def __init__(self, store: Store, path: str, old: Content | Lent | None, *, appends: bool = False) -> None:
        """`old` is what it starts from, which the store has already."""
        self.store, self.path = store, path
        self.content = old.copy() if isinstance(old, Lent) else old or Content()
        self.replaces = False
        """Whether a package is writing it anew, so that it is of use only when whole."""
        self.attempts: list[Attempt] = []
        self.exclusive = False
        """Whether it must not replace a file."""
        self.abandoned = False
        self._appends = appends
        self._stored: Version | None = None
        self._hash: Any = None  # Of what is stored, to go on from.
        self._stamp: object = None
        if isinstance(old, Lent):
            self._stored = old.size, old.sha256
        elif old is not None and not isinstance(store, PrivateFiles):
            self.take_as_stored()
        # Opening creates the file, even if nothing is written.
        self._tried: Version | None = None if appends and not self.content.size else self._stored

    def take_as_stored(self) -> None:
        self._hash = self.content.sha256(0, size := self.content.size)
        self._stored = size, self._hash.hexdigest()
        self._tried = self._stored
        self.content.changed_from = UNCHANGED

    def has_failed(self) -> bool:
        attempts.conclude()
        return self.replaces and any(each.failed for each in self.attempts)

    def send(self) -> None:
        if self.abandoned:
            return
        if isinstance(self.store, PrivateFiles):  # It holds this very content.
            return self.store.count(self.content)
        if (change := self.change()) is None:
            return
        size, start, tail, whole = change
        if start is None and self._appends and not (self._stored and self._stored[0]):
            raise io.UnsupportedOperation("open the file with mode 'r+' to change what it already holds")
        try:
            self._write(start, (size - (start or 0), tail.hexdigest()))
        except BaseException:
            self._hash = None
            raise
        self._stored, self._hash = (size, whole.hexdigest()), whole

    def change(self) -> tuple[int, int | None, Any, Any] | None:
        """If it has changed since last asked: its size, where an addition starts, and the two hashes."""
        content = self.content
        if not self._may_have_changed():
            return None
        size, (kept, digest) = content.size, self._stored or (0, "")
        scratch.require_room(size * (content.key is not None))
        intact = self._hash is not None and content.changed_from >= kept and not content.writers
        whole = self._hash.copy() if intact else self.content.sha256(0, min(kept, size))
        adds = bool(kept or self._appends) and kept <= size and whole.hexdigest() == digest
        tail = hashlib.sha256() if adds and kept else whole
        for block in content.blocks(kept, size):
            whole.update(block)
            if tail is not whole:
                tail.update(block)
        content.changed_from = UNCHANGED
        if (size, whole.hexdigest()) == self._tried:
            return None
        self._tried = size, whole.hexdigest()
        return size, kept if adds else None, tail, whole

    def _write(self, start: int | None, sent: Version) -> None:
        assert isinstance(self.store, Workspace)
        try:
            self.store.write(self.path, self.content, start=start, sent=sent, exclusive=self.exclusive)
        except FileExistsError as error:
            error.add_note("The package took it for a new file. To replace one, it needs fs.read as well.")
            raise
        self.exclusive = False

    def _may_have_changed(self) -> bool:
        content = self.content
        return self._tried is None or content.changed_from != UNCHANGED or content.writers > 0


class InPlace(Draft):
    """A file that native code changes where it stands, as a database does. It works on a copy."""

    store: Workspace

    def __init__(
        self, store: Workspace, path: str, old: Content | Lent | None, original: Facts | None
    ) -> None:
        super().__init__(store, path, old)
        self.original = original
        self.is_beside_database = False
        """Whether it is a database's journal, log or index, and not merely named like one."""

    def is_due(self) -> bool:
        """Whether it has changed since it was last sent. `send` then sends it."""
        due = self.change() is not None
        if due:
            self.send_again()
        return due

    def send_again(self) -> None:
        self._tried = None

    def _write(self, start: int | None, sent: Version) -> None:
        if self.original is not None and self.original != self.store.look(self.path):
            raise OSError(
                errno.ESTALE,
                f"something else changed {self.path} while it was open, so the changes to it were not "
                "written. Close it, open it again and repeat them",
            )
        if self.path.endswith(databases.LOG) or databases.is_in_wal_mode(self.content):
            require_unshared(self.store, self.path.removesuffix(databases.LOG))
        # Always whole: after a resume, this copy may differ from the stored one in its random parts.
        whole = sent if start is None else None
        self.store.write(self.path, self.content, sent=whole, exclusive=self.original is None)
        self.original = self.store.look(self.path)

    def _may_have_changed(self) -> bool:
        """A database may stay open for many runs, and is too large to hash after each."""
        content = self.content
        if self._tried is None or not content.writers or content.changed_from != UNCHANGED:
            return super()._may_have_changed()
        if not (databases.is_database(content) or databases.owner_of(self.path)):
            return True  # A write through a mapping may leave the time as it was.
        found, seen = os.fstat(content.descriptor), self._stamp
        stamp = found.st_size, found.st_mtime_ns
        self._stamp = stamp if REAL_TIME_NS() - found.st_mtime_ns > _TICK_NS else None
        return stamp != seen


def require_unshared(store: Workspace, database: str) -> None:
    """Replacing a database's files under a program that has them open would lose its later commits."""
    if store.look(database + databases.INDEX):
        raise databases.in_use(database)
