"""A file that is being written, and the `caps.fs` call that brings the workspace up to date with it."""

import hashlib
import io
from typing import Any

from coderuntime.worker import attempts
from coderuntime.worker.attempts import Attempt
from coderuntime.worker.contents import UNCHANGED, Content, Lent, Version
from coderuntime.worker.scratch import scratch
from coderuntime.worker.stores import PrivateFiles, Store, Workspace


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
        self.why_held = ""
        """Why `send` has left changes for later, if it has."""
        self.abandoned = False
        self._appends = appends
        self._stored: Version | None = None
        self._hash: Any = None  # Of what is stored, to go on from.
        if isinstance(old, Lent):
            self._stored = old.version()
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
        if (change := self._change()) is None:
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

    def has_changed(self) -> bool:
        """Since this was last asked, or it was last sent."""
        return self._change() is not None

    def _change(self) -> tuple[int, int | None, Any, Any] | None:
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
