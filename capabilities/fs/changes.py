"""Changing files, and the account of each change that the log and an approver get."""

import errno
import hashlib
from collections.abc import Callable, Iterator
from typing import Any

from coderuntime import CapabilityError, Context, PermissionDenied, Resource
from coderuntime.capabilities.fs import diff
from coderuntime.capabilities.fs.disk import HardLinked, Kind, Tree, digest, heed, require_file
from coderuntime.capabilities.fs.paths import Root, failure, join, within

MOST_MOVED = 10_000
WITHHELD = "not shown: the policy does not let this file be read"
_LOGGED_CHARS = 20_000
_PREVIEW_CHARS = 200_000
_JOURNAL_MAGIC = bytes.fromhex("d9d505f920a163d7")


def read_all(tree: Tree, name: str, most: int) -> bytes:
    with tree.open(name) as stream:
        size = stream.seek(0, 2)
        stream.seek(0)
        if size > most:
            raise ValueError(
                f"{name} has {size:,} bytes, over the limit of {most:,}. search can still scan it."
            )
        return stream.read(size)


def refuse_forged_journal(tree: Tree, name: str, ending: bytes | str) -> None:
    """SQLite deletes whatever path such a journal names as soon as any program opens its database.

    `ending` is the content meant for `name`, or the name of the file that has it.
    """
    if not name.lower().endswith("-journal"):
        return
    if isinstance(ending, str):
        with tree.open(ending) as stream:
            stream.seek(max(stream.seek(0, 2) - len(_JOURNAL_MAGIC), 0))
            ending = stream.read(len(_JOURNAL_MAGIC))
    if ending.endswith(_JOURNAL_MAGIC):
        raise PermissionDenied(f"{name} is refused: as an SQLite journal it could delete another file.")


def entries(tree: Tree, name: str, ctx: Context | None = None) -> Iterator[tuple[str, Kind]]:
    """`name` and all that is under it, hidden or not, folders before what they hold."""
    info = tree.info(name)
    waiting = [(name, info.kind)] if info else []
    while waiting:
        if ctx is not None:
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
    """One call's changes to a tree."""

    def __init__(self, root: Root, tree: Tree, ctx: Context, *, staged: bool) -> None:
        self._root, self._tree, self._ctx, self._staged = root, tree, ctx, staged

    def write(self, name: str, data: bytes, *, exclusive: bool = False) -> None:
        if exclusive and self._tree.info(name) is not None:
            raise failure(errno.EEXIST, name)
        refuse_forged_journal(self._tree, name, data)
        record = self._record(name, data)
        self._apply(lambda: self._tree.write(name, data, exclusive=exclusive), [record])

    def delete(self, name: str) -> None:
        info = self._tree.info(name)
        if info is None:
            raise failure(errno.ENOENT, name)
        if info.kind == "dir" and self._tree.children(name):
            raise OSError(errno.ENOTEMPTY, "Directory not empty; delete what is in it first", name)
        self._apply(
            lambda: self._tree.remove(name), [self._record(name, None)] if info.kind == "file" else []
        )

    def mkdir(self, name: str) -> None:
        info = self._tree.info(name)
        if info is None:
            self._apply(lambda: self._tree.mkdir(name), [])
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
        records = []
        for name, kind in entries(tree, source, ctx):
            if kind == "file":
                moved = target + name[len(source) :]
                with tree.open(name) as stream:
                    content = digest(stream, ctx.cancelled)
                replaced = self._before(moved)[0] if there is not None and there.kind == "file" else None
                gone = diff.notice(name, f"moved to {moved}", exists=False)
                come = diff.notice(moved, f"moved from {name}", existed=replaced is not None)
                records.append({"path": name, "before": content, "after": None, "diff": gone})
                records.append({"path": moved, "before": replaced, "after": content, "diff": come})
        self._apply(lambda: tree.move(source, target), records)

    def preview(self, name: str, data: bytes | None) -> str:
        # An approver who could allow the read may see the content.
        readable = self._ctx.ruling("fs.read", name) in ("allow", "ask")
        return self._diff(name, *self._before(name), data, readable, _PREVIEW_CHARS)

    def _apply(self, effect: Callable[[], None], records: list[dict[str, Any]]) -> None:
        heed(self._ctx.cancelled)
        effect()
        if records:
            self._ctx.note(
                files=[record | {"staged": True} for record in records] if self._staged else records
            )

    def _record(self, name: str, data: bytes | None) -> dict[str, Any]:
        before, old = self._before(name)
        after = None if data is None else hashlib.sha256(data).hexdigest()
        record = {"path": name, "before": before, "after": after}
        if self._ctx.keeps_values and before != after:
            readable = before is None or self._ctx.ruling("fs.read", name) == "allow"
            record["diff"] = self._diff(name, before, old, data, readable, _LOGGED_CHARS)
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
            with self._tree.open(name, any_links=True) as stream:
                return digest(stream, self._ctx.cancelled), "not shown: the file is a hard link"
        with stream:
            if info.size > diff.LARGEST_INPUT:
                return digest(stream, self._ctx.cancelled), f"too large to show: {info.size:,} bytes before"
            data = stream.read(info.size)
        return hashlib.sha256(data).hexdigest(), data

    @staticmethod
    def _diff(
        name: str, before: str | None, old: bytes | str | None, new: bytes | None, readable: bool, limit: int
    ) -> str:
        if before is not None and not readable:
            old = WITHHELD
        if isinstance(old, str):
            return diff.notice(name, old, exists=new is not None)
        return diff.unified(name, old, new, limit)
