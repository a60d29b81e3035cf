"""What `session.changes()`, `commit()` and `discard()` do for staged files."""

from collections.abc import Sequence

from coderuntime import CallRecord, Context, FileChange
from coderuntime.capabilities.fs import diff
from coderuntime.capabilities.fs.changes import WITHHELD, read_all
from coderuntime.capabilities.fs.commit import commit, on_disk, recover
from coderuntime.capabilities.fs.disk import Disk, HardLinked
from coderuntime.capabilities.fs.journal import FOLDER, Entry, Journal
from coderuntime.capabilities.fs.overlay import Overlay

_REVIEW_CHARS = 1_000_000


class Stage:
    def __init__(self, disk: Disk, max_bytes: int) -> None:
        self._disk, self._lock, self._max_bytes = disk, disk.root.lock, max_bytes

    def overlay(self, ctx: Context) -> Overlay:
        return Overlay(self._disk, self._journal(ctx), ctx, self._max_bytes)

    def restore(self, ctx: Context, calls: Sequence[CallRecord]) -> None:
        self._journal(ctx)

    def changes(self, ctx: Context) -> Sequence[FileChange]:
        with self._lock:
            journal = self._journal(ctx)
            found = []
            for name, entry in sorted(journal.entries.items()):
                before, after = (None if side == FOLDER else side for side in (entry.before, entry.after))
                if before or after:
                    found.append(
                        FileChange(name, before, after, self._diff(journal, name, entry, before, after))
                    )
                # A folder that holds changes needs no mention of its own.
                if FOLDER in (entry.before, entry.after) and not journal.children.get(name):
                    made = entry.after == FOLDER
                    text = diff.notice(name + "/", "empty folder", existed=not made, exists=made)
                    found.append(FileChange(name + "/", None, None, text))
            return found

    def commit(self, ctx: Context) -> Sequence[FileChange]:
        with self._lock:
            journal, changes = self._journal(ctx), self.changes(ctx)
            for name in journal.entries:
                self._disk.root.require_reachable(name, ctx.protected, writing=True)
            if journal.entries:
                commit(self._disk, journal)
            return changes

    def discard(self, ctx: Context) -> None:
        with self._lock:
            self._journal(ctx, load=False).clear()

    def _journal(self, ctx: Context, *, load: bool = True) -> Journal:
        with self._lock:
            journal: Journal | None = ctx.state.get("journal")
            if journal is None:
                journal = ctx.state["journal"] = Journal(ctx.state_dir, durable=ctx.keeps_values)
            recover(self._disk, journal)
            if load:
                journal.refresh()
            return journal

    def _diff(self, journal: Journal, name: str, entry: Entry, before: str | None, after: str | None) -> str:
        def notice(text: str) -> str:
            return diff.notice(name, text, existed=before is not None, exists=after is not None)

        if not entry.readable:
            return notice(WITHHELD)
        try:
            if before and on_disk(self._disk, name) != before:
                return notice("changed on disk after being staged, so commit will refuse")
            old = read_all(self._disk, name, diff.LARGEST_INPUT) if before else None
            if after is None:
                return diff.unified(name, old, None, _REVIEW_CHARS)
            with journal.open(entry.blob) as stream:
                return diff.unified(name, old, stream.read(), _REVIEW_CHARS)
        except HardLinked:
            return notice("not shown: the file is a hard link")
        except OSError as error:
            return notice(f"not shown: {error.strerror or 'it changed on disk after being staged'}")
        except ValueError:
            return notice(f"too large to show: {entry.size:,} bytes after")
