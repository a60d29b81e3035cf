"""Changes that reach the workspace later: before the snippet's next call, or when its run ends.

Native code can't be told that a `close` failed, and until its call has returned nobody knows whether what it
wrote is whole.
"""

import re
import sys
from collections.abc import Callable
from contextlib import nullcontext, suppress

from coderuntime.worker import attempts, databases
from coderuntime.worker.attempts import Attempt
from coderuntime.worker.collector import HeldOff
from coderuntime.worker.drafts import Draft
from coderuntime.worker.in_place import InPlace, not_written
from coderuntime.worker.stores import Workspace
from coderuntime.worker.tracebacks import reached_snippet

_READ_ONLY = re.compile("readonly database|Read-only file system")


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
        self.read_only: dict[str, OSError] = {}
        """Databases that another program was using when they were last opened."""
        self._spoiled: dict[Draft, str] = {}  # Still open, but never to be written, with the reason.
        self._failures = failures
        self._settling = False
        self._sending: Draft | None = None  # It counts as unchanged from when its sending begins.
        self._taken_back: list[Draft] = []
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

    def settle(self, *, open_too: bool = True, in_native_call: bool = False) -> bool:
        """Send what is due, and say whether anything may have been. Raises the first failure."""
        if self._settling or not self:
            return False
        errors = list[Exception]()
        with HeldOff(nullcontext()):
            self._settling = True
            try:
                attempts.conclude()
                self._send_all(open_too or bool(self.deleted), in_native_call, errors)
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
            elif draft.why_held:
                tell_unwritten(draft.path, draft.why_held)

    def explain(self, error: BaseException) -> None:
        """A database says only that it is read-only."""
        if (self._spoiled or self.read_only) and _READ_ONLY.search(str(error)):
            spoiled = [not_written(draft.path, why) for draft, why in self._spoiled.items()]
            for cause in (*spoiled, *self.read_only.values()):
                error.add_note(f"The cause: {cause.strerror}.")

    def take_back_databases(self) -> list[str]:
        """The run is about to be stopped, to be run again. Gives the open databases that it has changed."""
        still_open = [each for each in self.drafts.values() if type(each) is InPlace and each.content.writers]
        self._taken_back = [each for each in still_open if each is self._sending or each.has_changed()]
        return sorted(each.path for each in self._taken_back)

    def abandon(self, close: Callable[[str], None]) -> None:
        """The run that made these changes was stopped. `close` ends DuckDB's connections to a file."""
        self.deleted = {}
        unsent, taken_back, self._sending, self._taken_back = self._sending, self._taken_back, None, []
        for draft in list(self.drafts.values()):
            if (
                draft in (unsent, *taken_back)
                or draft.has_changed()
                or draft.replaces
                or not draft.content.writers
            ):
                self.spoil(draft, "a run was stopped while it was being changed")
        for draft in taken_back:
            # DuckDB would give a new connection the old copy. It writes as it closes, which is no new change.
            close(draft.path)
            if not draft.content.writers:
                self._spoiled.pop(draft, None)

    def _send_all(self, open_too: bool, in_native_call: bool, errors: list[Exception]) -> None:
        for draft, why in list(self._spoiled.items()):
            if not draft.content.writers:
                del self._spoiled[draft]
            if (open_too or not draft.content.writers) and draft.has_changed():
                errors.append(self._failed(not_written(draft.path, why)))
        for path, draft in sorted(self.drafts.items()):
            is_open = draft.content.writers > 0
            if draft.has_failed():
                self.drafts.pop(path, None)
                tell_unwritten(path)
            elif in_native_call and isinstance(draft, InPlace) and draft.file_beside(databases.DUCK_LOG):
                continue  # It takes DuckDB to merge that, which may be what is calling.
            elif not is_open or (open_too and not draft.replaces):
                self._sending = draft
                try:
                    draft.send()
                except Exception as error:
                    self.spoil(draft, "an earlier write of it failed")
                    errors.append(self._failed(error, f"{path} was not written", *draft.attempts[:1]))
                self._sending = None
                if not (is_open or draft.why_held):
                    self.drafts.pop(path, None)

    def _delete_all(self, errors: list[Exception]) -> None:
        deleted, self.deleted = self.deleted, {}
        # The file that another was to replace must outlive a write that failed.
        for path, (store, attempt) in sorted(deleted.items()) if not errors else ():
            try:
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
