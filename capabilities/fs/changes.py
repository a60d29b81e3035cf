"""Changing files, and the account of each change that the log and an approver get."""

import errno
import hashlib
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, NamedTuple

from coderuntime import CapabilityError, Context, PermissionDenied, Resource
from coderuntime.capabilities import previews
from coderuntime.capabilities.fs import diff
from coderuntime.capabilities.fs.attributes import Attributes
from coderuntime.capabilities.fs.disk import HardLinked, Info, Kind, LostContent, Tree, copy_of, require_file
from coderuntime.capabilities.fs.paths import Root, failure, join, within
from coderuntime.capabilities.fs.streams import Content, Streamed, describe, sha256_of
from coderuntime.capabilities.fs.summary import FileSummary
from coderuntime.capabilities.offload import Offload
from coderuntime.capabilities.turns import heed, holding
from coderuntime.text import marked_encoding

MOST_MOVED = 10_000
WITHHELD = "not shown: the policy does not let this file be read"
LOST = "not shown: the staged content held a secret, and was lost when its session closed"
_DIFF_SECONDS = 10
_JOURNAL_MAGIC = bytes.fromhex("d9d505f920a163d7")


class _Reader(NamedTuple):
    """Who a diff is for: how much they get, and under which rulings on `fs.read` they see old content."""

    chars: int
    rulings: tuple[str, ...]


_LOGGED = _Reader(20_000, ("allow",))
_PREVIEWED = _Reader(200_000, ("allow", "ask"))  # An approver who could allow the read may see the content.


def read_all(
    tree: Tree, name: str, most: int, reserve: Callable[[int], None] | None = None, advice: str = ""
) -> bytes:
    with tree.open(name) as stream:
        size = stream.seek(0, 2)
        stream.seek(0)
        if size > most:
            raise ValueError(
                f"{name} has {size:,} bytes, over the limit of {most:,}{advice}. search can still scan it."
            )
        if reserve is not None:
            reserve(size)
        return stream.read(size)


def refuse_forged_journal(tree: Tree, name: str, ending: Content | str) -> None:
    """SQLite deletes whatever path such a journal names as soon as any program opens its database.

    `ending` is the content meant for `name`, or the name of the file that has it.
    """
    if not name.lower().endswith("-journal"):
        return
    if isinstance(ending, str):
        with tree.open(ending) as stream:
            stream.seek(max(stream.seek(0, 2) - len(_JOURNAL_MAGIC), 0))
            ending = stream.read(len(_JOURNAL_MAGIC))
    elif isinstance(ending, Streamed):
        ending = FileSummary().plus(ending).tail
    if ending.endswith(_JOURNAL_MAGIC):
        raise PermissionDenied(f"{name} is refused: as an SQLite journal it could delete another file.")


def entries(tree: Tree, name: str, ctx: Context) -> Iterator[tuple[str, Kind]]:
    """`name` and all that is under it, hidden or not, folders before what they hold."""
    info = tree.info(name)
    waiting = [(name, info.kind)] if info else []
    while waiting:
        heed(ctx.cancelled)
        name, kind = waiting.pop()
        yield name, kind
        if kind == "dir":
            waiting += ((join(name, leaf), kind) for leaf, kind in sorted(tree.children(name).items())[::-1])


def move_needs(root: Root, tree: Tree, source: str, target: str, ctx: Context) -> tuple[Resource, ...]:
    """Moving a folder moves each thing in it, so the policy is asked about each."""
    root.require_removable(source, ctx.protected)
    root.require_removable(target, ctx.protected)
    needs: list[Resource] = []
    for name, kind in entries(tree, source, ctx):
        if len(needs) >= 3 * MOST_MOVED:
            raise ValueError(f"{source} holds over {MOST_MOVED:,} entries. Move it in parts.")
        moved = target + name[len(source) :]
        if not root.reachable(name, ctx.protected, writing=True):
            raise PermissionDenied(f"{source} holds protected files, whatever the policy says.")
        if kind == "link":
            root.require_removable(name, ctx.protected)
        root.require_reachable(moved, ctx.protected, writing=True)
        needs += _one_move(name, moved)
    return tuple(needs or _one_move(source, target))


def _one_move(source: str, target: str) -> list[Resource]:
    return [Resource(source, "fs.read"), Resource(source, "fs.delete"), Resource(target, "fs.write")]


class Changer:
    """One call's changes to a tree. `staged` says that the tree is an overlay."""

    def __init__(self, root: Root, tree: Tree, ctx: Context, offload: Offload, *, staged: bool) -> None:
        self._root, self._tree, self._ctx, self._offload, self._staged = root, tree, ctx, offload, staged
        self._logs_diffs = ctx.keeps_values or ctx.storage.encrypted
        self._rests_on: dict[str, Info | None] = {}

    def rest_on(self, found: dict[str, Info | None]) -> None:
        """Change nothing unless these files are still as found. Other programs heed no lock of ours."""
        self._rests_on = found

    def write(self, name: str, data: Content, *, exclusive: bool = False) -> None:
        if exclusive and self._tree.info(name) is not None:
            raise failure(errno.EEXIST, name)
        refuse_forged_journal(self._tree, name, data)
        record = self._record(name, data)
        self._apply(lambda: self._tree.write(name, data, self._check, exclusive=exclusive), [record], name)

    def append(self, name: str, old: FileSummary, data: Content, *, hard_linked: bool) -> FileSummary:
        new = old.plus(data)
        refuse_forged_journal(self._tree, name, new.tail)
        before, after = old.sha256.hexdigest(), new.sha256.hexdigest()
        record = {"path": name, "before": before, "after": after}
        if self._logs_diffs and data:
            record["diff"] = self._append_diff(name, old, data, _LOGGED)
        if hard_linked:  # Its other names keep what they have.
            whole = copy_of(self._tree, name, new.size, after, self._ctx, data)
            self._apply(lambda: self._tree.write(name, whole, self._check), [record], name)
        else:
            self._apply(lambda: self._tree.append(name, data, before, after, self._check), [record], name)
        return new

    def delete(self, name: str) -> None:
        info = self._tree.info(name)
        if info is None:
            raise failure(errno.ENOENT, name)
        if info.kind == "dir" and self._tree.children(name):
            raise OSError(errno.ENOTEMPTY, "Directory not empty; delete what is in it first", name)
        records = [self._record(name, None)] if info.kind == "file" else []
        self._apply(lambda: self._tree.remove(name), records, name)

    def mkdir(self, name: str) -> None:
        info = self._tree.info(name)
        if info is None:
            self._apply(lambda: self._tree.mkdir(name), [], name)
        elif info.kind != "dir":
            raise failure(errno.EEXIST, name)

    def move(self, source: str, target: str) -> None:
        tree, ctx = self._tree, self._ctx
        moving, there = tree.info(source), tree.info(target)
        if moving is None:
            raise failure(errno.ENOENT, source)
        if source == target:
            return
        if within(target, source):
            raise ValueError(f"{source} can't be moved into itself.")
        if there is not None and there.kind == "dir" and moving.kind != "dir":
            raise OSError(errno.EISDIR, "Is a directory; give the file's whole new path", target)
        if there is not None and moving.kind == "dir":
            raise failure(errno.EEXIST, target)
        if not set(move_needs(self._root, tree, source, target, ctx)) <= set(ctx.resources):
            raise CapabilityError(f"{source} changed after it was checked. Nothing moved.", retryable=True)
        if moving.kind == "file":
            refuse_forged_journal(tree, target, source)
        links = any(kind == "link" for _, kind in entries(tree, source, ctx))
        self._apply(lambda: tree.move(source, target), self._moves(source, target), target, links=links)

    def set_attributes(self, name: str, new: Attributes) -> None:
        change = self._describe(name, new)
        self._apply(lambda: self._tree.set_attributes(name, new), [], name)
        self._ctx.note(change=change, **{"staged": True} if self._staged else {})

    def preview_attributes(self, name: str, new: Attributes) -> str:
        return diff.notice(name, self._describe(name, new))

    def _describe(self, name: str, new: Attributes) -> str:
        if (info := self._tree.info(name)) is None:
            raise failure(errno.ENOENT, name)
        return new.describe(info.mode)

    def preview(self, name: str, data: Content | None) -> str:
        before, old = self._before(name)
        text = self._diff(name, old, data, _PREVIEWED)
        hides = diff.is_partial(text) or self._ctx.holds_secret(text)
        return text + _pinned(before) if before and old and hides else text

    def preview_append(self, name: str, old: FileSummary, data: Content) -> str:
        text = self._append_diff(name, old, data, _PREVIEWED)
        return text + _pinned(old.sha256.hexdigest()) if diff.is_partial(text) else text

    def preview_move(self, source: str, target: str) -> str:
        records = self._moves(source, target)
        # The arguments say what moves where. They don't say that a file would be lost.
        replaced = records[1]["before"] if records and source != target else None
        lost = diff.notice(target, f"replaced by {source}") + _pinned(replaced) if replaced else ""
        return lost + previews.change_notice(self._ctx, records)

    def _moves(self, source: str, target: str) -> list[dict[str, Any]]:
        tree, ctx, records = self._tree, self._ctx, []
        there = tree.info(target)
        for name, kind in entries(tree, source, ctx):
            if kind == "file":
                moved = target + name[len(source) :]
                content = tree.digest(name, ctx.cancelled)
                replaced = self._before(moved)[0] if there is not None and there.kind == "file" else None
                gone = diff.notice(name, f"moved to {moved}", exists=False)
                come = diff.notice(moved, f"moved from {name}", existed=replaced is not None)
                records.append({"path": name, "before": content, "after": None, "diff": gone})
                records.append({"path": moved, "before": replaced, "after": content, "diff": come})
        return records

    def _check(self) -> None:
        heed(self._ctx.cancelled)
        for name, found in self._rests_on.items():
            if self._tree.info(name) != found:
                raise previews.outdated(name)

    def _apply(
        self, effect: Callable[[], None], records: list[dict[str, Any]], name: str, *, links: bool = False
    ) -> None:
        # Git reads by path. A link that moved under it, or a hard link that went before git's output was
        # checked for such, would show it a denied file.
        swaps = not self._staged and (links or ((info := self._tree.info(name)) and info.hard_linked))
        with holding(self._ctx, self._root.layout, group="fs") if swaps else nullcontext():
            self._check()
            effect()
        if records:
            self._ctx.note(
                files=[record | {"staged": True} for record in records] if self._staged else records
            )

    def _record(self, name: str, data: Content | None) -> dict[str, Any]:
        before, old = self._before(name)
        after = None if data is None else sha256_of(data)
        record = {"path": name, "before": before, "after": after}
        if self._logs_diffs and before != after:
            record["diff"] = self._diff(name, old, data, _LOGGED)
        return record

    def _before(self, name: str) -> tuple[str | None, bytes | str | None]:
        """The file's digest, and its content or the reason why a diff can't have it."""
        info = self._tree.info(name)
        if info is None:
            return None, None
        require_file(name, info)
        try:
            stream = self._tree.open(name)
        except HardLinked:
            sha256 = self._tree.digest(name, self._ctx.cancelled, any_links=True)
            return sha256, "not shown: the file is a hard link"
        except LostContent:
            return str(info.version), LOST
        with stream:
            if info.size > diff.LARGEST_INPUT:
                sha256 = self._tree.digest(name, self._ctx.cancelled)
                return sha256, f"too large to show: {info.size:,} bytes before"
            data = stream.read(info.size)
        return hashlib.sha256(data).hexdigest(), data

    def _append_diff(self, name: str, old: FileSummary, data: Content, reader: _Reader) -> str:
        if isinstance(data, Streamed):
            return self._diff(name, f"too large to show: {old.size:,} bytes before", data, reader, adds=True)
        ending, skipped_bytes, skipped_lines = old.ending()
        if old.has_nul and not marked_encoding(old.head):
            binary = f"binary: {old.size:,} bytes before, {old.size + len(data):,} after"
            return self._diff(name, binary, data, reader)
        return self._diff(name, ending, ending + data, reader, (skipped_bytes, skipped_lines))

    def _diff(
        self,
        name: str,
        old: bytes | str | None,
        new: Content | None,
        reader: _Reader,
        skipped: tuple[int, int] = (0, 0),
        *,
        adds: bool = False,
    ) -> str:
        if old is not None and self._ctx.ruling("fs.read", name) not in reader.rulings:
            old = WITHHELD
        if isinstance(new, Streamed):
            why = old if isinstance(old, str) else f"too large to show: {len(old or b''):,} bytes before"
            what = f"{'appends' if adds else 'writes'} {describe(new.size, new.sha256)}"
            return diff.notice(name, what if old is None else f"{why}; {what}", existed=old is not None)
        if isinstance(old, str):
            return diff.notice(name, old, exists=new is not None)
        return diff_aside(self._offload, self._ctx, name, old, new, reader.chars, skipped)


def diff_aside(
    offload: Offload,
    ctx: Context,
    name: str,
    old: bytes | None,
    new: bytes | None,
    limit: int,
    skipped: tuple[int, int] = (0, 0),
) -> str:
    """`diff.unified`, in a helper process unless it is quick."""
    sides, args = (old or b"", new or b""), (name, old, new, limit, skipped)
    try:
        quick = diff.is_quick(*sides)
        text = diff.unified(*args) if quick else offload(ctx, _DIFF_SECONDS, diff.__file__, "unified", *args)
    except (CapabilityError, ValueError):
        why = "not shown: the host had no time, memory or process to spare for it"
        return diff.notice(name, why, existed=old is not None, exists=new is not None)
    if len(text) > limit and diff.is_partial(text) and any(map(ctx.holds_secret, sides)):
        whole, _, note = text[:-1].rsplit("\n", 2)  # The log would not know the half of a secret for one.
        return f"{whole}\n{note}\n"
    return text


def _pinned(sha256: str) -> str:
    """Makes a preview that leaves content out change when that content does."""
    return f"(digest of the present content: {sha256[:16]})\n"
