"""Changes that reach the workspace later: before the snippet's next call, or when its run ends.

Native code can't be told that a `close` failed, and until its call has returned nobody knows whether what it
wrote is whole.
"""

import errno
import sys
from collections.abc import Callable
from contextlib import suppress

from coderuntime.worker import attempts, databases
from coderuntime.worker.attempts import Attempt
from coderuntime.worker.drafts import Draft, InPlace, require_unshared
from coderuntime.worker.scratch import scratch
from coderuntime.worker.stores import Workspace
from coderuntime.worker.tracebacks import reached_snippet

_REOPEN = "Close it, and open it again"


class Failures:
    """No write is lost in silence: its error reaches the snippet, or else fails the run."""

    def __init__(self) -> None:
        self._errors: list[tuple[Exception, str]] = []

    def add(self, error: Exception, note: str) -> None:
        self._errors.append((error, note))

    def handled(self, error: Exception) -> None:
        """Our own code has dealt with this one."""
        self._errors = [each for each in self._errors if each[0] is not error]

    def clear(self) -> None:
        self._errors = []

    def raise_unseen(self) -> None:
        errors, self._errors = self._errors, []
        for error, note in errors:
            if not reached_snippet(error):
                if note:
                    error.add_note(note)
                raise error


def tell_unwritten(path: str, why: str = "the code that was writing it failed") -> None:
    print(f"{path} was not written: {why}.", file=sys.stderr)


def tell_open(path: str) -> None:
    tell_unwritten(path, "it is still open. It will be once you close its writer")


class Deferred:
    def __init__(self, failures: Failures) -> None:
        self.drafts: dict[str, Draft] = {}
        self.deleted: dict[str, tuple[Workspace, Attempt]] = {}
        self.read_only: set[str] = set()
        """Databases that another program had open when SQLite opened them."""
        self._spoiled: dict[Draft, str] = {}  # Still open, but never to be written, with the reason.
        self._failures = failures
        self._settling = False
        self.on_use: Callable[[], None] = lambda: None

    def __bool__(self) -> bool:
        return bool(self.drafts or self.deleted or self._spoiled)

    def add(self, draft: Draft) -> None:
        self.on_use()
        self.deleted.pop(draft.path, None)
        self.drafts[draft.path] = draft

    def moved(self, path: str, target: str | None) -> None:
        if (draft := self.drafts.pop(path, None)) is not None and target is not None:
            draft.path = target
            self.add(draft)

    def spoil(self, draft: Draft, why: str) -> None:
        """The file's name no longer leads to this draft, and any further change to it is an error."""
        if self.drafts.get(draft.path) is draft:
            del self.drafts[draft.path]
        if draft.content.writers:
            self._spoiled[draft] = why

    def settle(self, *, open_too: bool = True) -> bool:
        """Send what is due, and say whether anything may have been. Raises the first failure."""
        if self._settling or not self:
            return False
        errors = list[Exception]()
        with scratch.channel.lock:  # Neither native threads nor finalizers may change the drafts meanwhile.
            self._settling = True
            try:
                attempts.conclude()
                self._send_all(open_too or bool(self.deleted), errors)
                self._delete_all(errors)
            finally:
                self._settling = False
        if errors:
            raise errors[0]
        return True

    def finish(self, error: BaseException | None) -> None:
        """At the end of a run, which `error` ended, if any."""
        for draft in reversed(self.drafts.values()):  # The last alone: a loop's earlier rounds went well.
            if direct := [each for each in draft.attempts if not each.in_package and each.raised(error)]:
                direct[0].failed = True
                break
        with suppress(Exception):
            self.settle()
        for draft in self.drafts.values():
            if draft.replaces:
                tell_open(draft.path)
            elif self._is_mid_transaction(draft.path):
                tell_unwritten(draft.path, "a transaction is open. It will be once you commit or roll back")

    def explain(self, error: BaseException) -> None:
        """SQLite says only "readonly database"."""
        if type(error).__module__ == "sqlite3" and "readonly" in str(error):
            for draft, why in self._spoiled.items():
                error.add_note(f"{draft.path} can't be changed as it was opened: {why}. {_REOPEN}.")
            for path in self.read_only:
                error.add_note(f"{databases.in_use(path).strerror}.")

    def abandon(self) -> None:
        """The run that made these changes was stopped."""
        self.deleted = {}
        for draft in list(self.drafts.values()):
            if draft.replaces or not draft.content.writers or draft.change():
                draft.change()
                self.spoil(draft, "a run was stopped while it was being changed")

    def _send_all(self, open_too: bool, errors: list[Exception]) -> None:
        unsound = {draft.path for draft in self._spoiled} - self.drafts.keys()
        for draft, why in list(self._spoiled.items()):
            if not draft.content.writers:
                del self._spoiled[draft]
            if (open_too or not draft.content.writers) and draft.change():
                message = f"the changes to {draft.path} were not written: {why}. {_REOPEN}"
                errors.append(self._failed(OSError(errno.ESTALE, message)))
        for path, draft in sorted(self.drafts.items()):  # So a database comes before its journals.
            is_open = draft.content.writers > 0
            if draft.has_failed():
                self.drafts.pop(path, None)
                tell_unwritten(path)
            elif databases.owner_of(path) in unsound:
                self.drafts.pop(path, None)
            elif not is_open or (open_too and not draft.replaces):
                if not is_open:
                    self.drafts.pop(path, None)
                try:
                    self._send(draft)
                except Exception as error:
                    unsound.add(path)
                    self.spoil(draft, "an earlier write of it failed")
                    errors.append(self._failed(error, f"{path} was not written", *draft.attempts[:1]))

    def _send(self, draft: Draft) -> None:
        """The workspace gets a database only as it stands between transactions."""
        path, owner = draft.path, databases.owner_of(draft.path)
        if not isinstance(draft, InPlace):
            return draft.send()
        if self._is_mid_transaction(owner or path):
            return None
        if owner and draft.original is None and draft.is_beside_database and not self._holds_commits(draft):
            return None
        for log in (self.drafts.get(path + each) for each in (databases.LOG, databases.DUCK_LOG)):
            # A log is good only with the very database that it was written for, which a resume makes anew.
            if isinstance(log, InPlace) and self._holds_commits(log) and log.is_due():
                draft.send_again()
        return draft.send()

    @staticmethod
    def _holds_commits(draft: Draft) -> bool:
        return draft.path.endswith((databases.LOG, databases.DUCK_LOG)) and draft.content.size > 0

    def _is_mid_transaction(self, path: str) -> bool:
        journal = self.drafts.get(path + databases.JOURNAL)
        return journal is not None and path in self.drafts and databases.is_mid_transaction(journal.content)

    def _delete_all(self, errors: list[Exception]) -> None:
        deleted, self.deleted = self.deleted, {}
        # A journal, or the file that another was to replace, must outlive a write that failed.
        for path, (store, attempt) in sorted(deleted.items()) if not errors else ():
            try:
                if path.endswith(databases.LOG):
                    require_unshared(store, path.removesuffix(databases.LOG))
                with suppress(FileNotFoundError):
                    if not attempt.failed:
                        store.delete(path)
            except Exception as error:
                errors.append(self._failed(error, f"{path} was not deleted", attempt))

    def _failed(self, error: Exception, what: str = "", attempt: Attempt | None = None) -> Exception:
        if what and attempt and attempt.line:
            error.add_note(f"So {what}, as line {attempt.line} asked.")
        self._failures.add(error, "")
        return error
