"""What `session.changes()`, `commit()` and `discard()` do for staged files."""

import logging
from collections.abc import Iterable, Sequence

from coderuntime import CallRecord, Context, FileChange
from coderuntime.capabilities.fs import diff
from coderuntime.capabilities.fs.changes import LOST, WITHHELD, diff_aside, read_all
from coderuntime.capabilities.fs.commit import commit, on_disk, recover
from coderuntime.capabilities.fs.disk import Disk, HardLinked, LostContent
from coderuntime.capabilities.fs.journal import FOLDER, Journal, StagedEntry, loss
from coderuntime.capabilities.fs.overlay import Overlay
from coderuntime.capabilities.fs.streams import describe
from coderuntime.capabilities.offload import Offload
from coderuntime.capabilities.turns import changing, holding
from coderuntime.text import visible

_REVIEW_CHARS = 1_000_000


class StagedFiles:
    def __init__(self, disk: Disk, offload: Offload) -> None:
        self._disk, self._offload = disk, offload

    def overlay(self, ctx: Context) -> Overlay:
        return Overlay(self._disk, self._ready(ctx), ctx)

    def claims(self, ctx: Context, names: Iterable[str]) -> list[str]:
        """For `turns.holding`. A session's children share its staged files."""
        return [f"{ctx.state_dir}/{name}" for name in names]

    def restore(self, ctx: Context, calls: Sequence[CallRecord]) -> None:
        if lost := self._ready(ctx).lost():
            logging.getLogger("coderuntime").warning("%s", visible(loss(lost), one_line=True))

    def changes(self, ctx: Context) -> Sequence[FileChange]:
        journal = self._journal(ctx)
        with journal.lock:
            journal.refresh()  # A paused session can ask too. It holds no lease, so it must mend nothing.
            found = []
            for name, entry in sorted((journal.attributes | journal.entries).items()):
                before, after = (None if side == FOLDER else side for side in (entry.before, entry.after))
                attributes = self._attributes(name, entry) if name in journal.attributes else ""
                if before or after:
                    text = self._diff(ctx, journal, name, before, after)
                    found.append(FileChange(name, before, after, text + (attributes if after else "")))
                if attributes and entry.after == FOLDER:
                    found.append(FileChange(name + "/", None, None, attributes))
                # A folder that holds changes needs no mention of its own.
                elif FOLDER in (entry.before, entry.after) and not journal.children.get(name):
                    made = entry.after == FOLDER
                    text = diff.notice(name + "/", "empty folder", existed=not made, exists=made)
                    found.append(FileChange(name + "/", None, None, text))
            return found

    def commit(self, ctx: Context) -> Sequence[FileChange]:
        journal, root = self._ready(ctx), self._disk.root
        with changing(ctx), holding(ctx, self.claims(ctx, ["."])), journal.lock:
            changes = self.changes(ctx)
            names = journal.entries | journal.attributes
            for name in names:
                root.require_reachable(name, ctx.protected, writing=True)
            if names:
                # Git would take the files that are renamed aside for deleted ones.
                with holding(ctx, root.claims(names)), holding(ctx, root.layout, group="fs"):
                    commit(self._disk, journal)
            return changes

    def discard(self, ctx: Context) -> None:
        journal = self._journal(ctx)
        with journal.lock:
            recover(self._disk, journal)
            journal.clear()

    def _journal(self, ctx: Context) -> Journal:
        durable, most = ctx.keeps_values or ctx.storage.encrypted, ctx.limits.disk_mb << 20
        journal: Journal = ctx.state.get("journal") or ctx.state.setdefault(
            "journal", Journal(ctx.storage, durable=durable, most_bytes=most)
        )
        return journal

    def _ready(self, ctx: Context) -> Journal:
        """The store is read only once, since nobody else can change it while the session is open."""
        journal = self._journal(ctx)
        with journal.lock:
            if not journal.ready:
                recover(self._disk, journal)
                journal.refresh()
                journal.ready = True
        return journal

    def _attributes(self, name: str, entry: StagedEntry) -> str:
        old = self._disk.info(name) if entry.before else None
        text = entry.attributes.describe(old and old.mode)
        return diff.notice(name + "/" * (entry.after == FOLDER), text, existed=old is not None)

    def _diff(self, ctx: Context, journal: Journal, name: str, before: str | None, after: str | None) -> str:
        def notice(text: str) -> str:
            return diff.notice(name, text, existed=before is not None, exists=after is not None)

        entry = journal.entries.get(name) or journal.attributes[name]
        if not entry.readable:
            return notice(WITHHELD)
        try:
            if before and on_disk(self._disk, name) != before:
                return notice("changed on disk after being staged, so commit will refuse")
            if before == after:
                return ""
            old = read_all(self._disk, name, diff.LARGEST_INPUT) if before else None
            if after is None:
                return diff_aside(self._offload, ctx, name, old, None, _REVIEW_CHARS)
            if entry.size > diff.LARGEST_INPUT and not journal.is_lost(entry):
                return notice(f"too large to show: {describe(entry.size, after)}")
            return diff_aside(self._offload, ctx, name, old, journal.read(name), _REVIEW_CHARS)
        except LostContent:
            return notice(LOST)
        except HardLinked:
            return notice("not shown: the file is a hard link")
        except OSError as error:
            return notice(f"not shown: {error.strerror or 'it changed on disk after being staged'}")
        except ValueError:
            return notice(f"too large to show: {describe(entry.size, after) if after else 'deleted'}")
