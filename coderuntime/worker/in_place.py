"""A file that native code changes where it stands, as a database does. The code works on a copy."""

import errno
import os

from coderuntime.worker import databases
from coderuntime.worker.contents import UNCHANGED, Content, Lent, Version
from coderuntime.worker.drafts import Draft
from coderuntime.worker.scratch import scratch
from coderuntime.worker.stores import Facts, PrivateFiles, Workspace
from coderuntime.worker.tape import REAL_TIME_NS

_TICK_NS = 20_000_000  # Two writes this close together may leave a file the same time.
_MID_TRANSACTION = "a transaction is open. It will be once you commit or roll back"
_UNMERGED = "its latest changes are in DuckDB's log. They will be once you close it"


class InPlace(Draft):
    store: Workspace

    def __init__(
        self,
        store: Workspace,
        path: str,
        old: Content | Lent | None,
        original: Facts | None,
        temporary: PrivateFiles,
    ) -> None:
        super().__init__(store, path, old)
        self.original = original
        self.beside = PrivateFiles()
        """A database's journal, log and index, by their endings."""
        self._temporary, self._sent = temporary, self._stored
        self._log_seen: Version | None = None
        self._stamp: object = None
        self._differs = False

    @property
    def may_be_database(self) -> bool:
        return not self.content.size or bool(databases.endings(self.content))

    def file_beside(self, *endings: str) -> Content | None:
        found = (self.beside.read(f"/{each}") for each in endings if f"/{each}" in self.beside)
        return next((each for each in found if each.size), None)

    def has_changed(self) -> bool:
        log = self.file_beside(databases.LOG, databases.DUCK_LOG)
        seen, self._log_seen = self._log_seen, log.version() if log else None
        held, self.why_held = self.why_held, ""
        return super().has_changed() or self._log_seen != seen or bool(held)

    def why_outdated(self, stored: Facts | None) -> str:
        """Why this copy must not replace the workspace's file, which is as `stored` says, if it must not."""
        # The tape has the answer, so that a later replay refuses where this run does.
        if scratch.tape.fact(self._differs):
            return "a resume has made it anew with other content, as after now() or random()"
        if self.original is None or (stored and stored._replace(mode=self.original.mode)) == self.original:
            return ""
        # Committing staged files changes their time.
        same_size = stored and self._sent and stored.size == self._sent[0]
        if same_size and scratch.tape.fact(self.store.read(self.path).version() == self._sent):
            self.original = stored
            return ""
        return "something else has changed it since it was opened"

    def send(self) -> None:
        if self.abandoned or not self.has_changed() or (whole := self._between_transactions()) is None:
            return
        version = self._tried if whole is self.content and self._tried else whole.version()
        if version == self._sent:
            return
        if why := self.why_outdated(self.original and self.store.look(self.path)):
            raise not_written(self.path, why)
        for ending in databases.endings(whole) if self.original else ():
            if is_sign(self._look_beside(ending)):  # That program would lose its later commits.
                raise databases.in_use(self.path, ending)
        start_of_digest = int(version[1][:12], 16)
        self._differs = scratch.tape.fact(start_of_digest) != start_of_digest
        self.store.write(self.path, whole, sent=version, exclusive=self.original is None)
        self.original, self._sent = self.store.look(self.path), version

    def _between_transactions(self) -> Content | None:
        """The file with all that is committed and nothing else, unless there is a reason to hold it."""
        if (journal := self.file_beside(databases.JOURNAL)) and databases.is_mid_transaction(journal):
            self.why_held = _MID_TRANSACTION
            return None
        if log := self.file_beside(databases.LOG):
            return databases.merge_sqlite(self.content, log)
        if log := self.file_beside(databases.DUCK_LOG):
            merged = databases.merge_duckdb(self.content, log, self._temporary)
            self.why_held = "" if merged else _UNMERGED
            return merged
        return self.content

    def _look_beside(self, ending: str) -> Facts | None:
        try:
            return self.store.look(self.path + ending)
        except PermissionError:
            return None  # Where that matters, opening the database was refused for it.

    def _may_have_changed(self) -> bool:
        """A database may stay open for many runs, and is too large to hash after each."""
        content = self.content
        if self._tried is None or not content.writers or content.changed_from != UNCHANGED:
            return super()._may_have_changed()
        if not self.may_be_database:
            return True  # A write through a mapping may leave the time as it was.
        found, seen = os.fstat(content.descriptor), self._stamp
        stamp = found.st_size, found.st_mtime_ns
        self._stamp = stamp if REAL_TIME_NS() - found.st_mtime_ns > _TICK_NS else None
        return stamp != seen


def is_sign(beside: Facts | None) -> bool:
    """Whether a file beside a database in the workspace shows another program at work."""
    return beside is not None and beside.size > 0


def not_written(path: str, why: str) -> OSError:
    return OSError(
        errno.ESTALE, f"the changes to {path} were not written: {why}. Close it, and open it again"
    )
