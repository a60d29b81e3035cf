"""The actions of `caps.fs`. Each resolves its paths for the policy, then acts on just those names."""

import errno
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Literal, TypedDict

from coderuntime import Capability, ConfigError, Context, Resource
from coderuntime.capabilities.fs import content as contents
from coderuntime.capabilities.fs.changes import Changer, move_needs, read_all
from coderuntime.capabilities.fs.disk import Disk, Tree, require_file
from coderuntime.capabilities.fs.paths import Root, failure
from coderuntime.capabilities.fs.search import MATCHING, Hit, search
from coderuntime.capabilities.fs.walk import divide, is_literal, walk
from coderuntime.capabilities.offload import Offload

_ERRORS = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError, OSError, ValueError)


class Stat(TypedDict):
    path: str
    type: Literal["file", "dir"]
    size: int
    modified: float


def _allowed(ctx: Context) -> str:
    """The name that the policy saw. A folder's has a final slash there."""
    return ctx.resources[0].name.removesuffix("/")


def _refuse_folder(path: str) -> None:
    """Resolving drops a final slash, so `archive/` would become a file named archive."""
    if path.endswith("/"):
        raise IsADirectoryError(f"{path} names a folder. Add the file's name, as in {path}notes.txt.")


class Files(Capability):
    """`caps.fs`: the files under `root`.

    With `staged`, a session's writes stay in an overlay until `session.commit()`. `max_bytes` bounds a file
    that is read or written whole. `hard_links` allows reading files that have a second name.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        staged: bool = False,
        *,
        max_bytes: int = 64 << 20,
        hard_links: bool = False,
    ) -> None:
        super().__init__("fs", "Files in the workspace. Paths are relative to its root.")
        if type(staged) is not bool or type(hard_links) is not bool:
            raise ConfigError("The fs settings staged and hard_links must be true or false.")
        if type(max_bytes) is not int or max_bytes <= 0:
            raise ConfigError(
                f"The fs setting max_bytes must be a whole number above zero, not {max_bytes!r}."
            )
        self._root = Root(root)
        self._disk = Disk(self._root, hard_links=hard_links)
        self._max_bytes = max_bytes
        self._match = Offload(MATCHING)
        self._stage = None
        self.root = self._root.path
        self.on_close(self._match.close)
        if staged:
            from coderuntime.capabilities.fs.stage import Stage

            self.stage = self._stage = Stage(self._disk, max_bytes)
            self.on_restore(self._stage.restore)
        self._offer()

    def _offer(self) -> None:
        reads = partial(self.action, effect="read", errors=_ERRORS, operations=("fs.read",))
        reads(name="read", resource=self._to_read)(self._read)
        reads(name="read_bytes", resource=self._to_read)(self._read_bytes)
        reads(name="list", resource=self._to_list)(self._list)
        reads(name="glob", resource=self._to_glob)(self._glob)
        reads(name="search", resource=self._to_search, added=("encoding",))(self._search)
        reads(name="stat", resource=self._to_stat)(self._stat)
        writes = partial(self.action, effect="write", errors=_ERRORS, operations=("fs.write",))
        writes(name="write", resource=self._to_write, preview=self._preview_write)(self._write)
        writes(name="edit", resource=self._to_edit, preview=self._preview_edit)(self._edit)
        writes(name="mkdir", resource=self._to_write)(self._mkdir)
        deletes = partial(writes, operations=("fs.delete",))
        deletes(name="delete", resource=self._to_delete, preview=self._preview_delete)(self._delete)
        moves = partial(writes, operations=("fs.read", "fs.delete", "fs.write"))
        moves(name="move", resource=self._to_move)(self._move)

    def _read(self, ctx: Context, path: str, encoding: str | None = None) -> str:
        """A file's text. UTF-8 unless it has a byte order mark or you give `encoding`."""
        return contents.decode(self._read_bytes(ctx, path), _allowed(ctx), encoding)[0]

    def _read_bytes(self, ctx: Context, path: str) -> bytes:
        """A file's bytes."""
        return read_all(self._tree(ctx), _allowed(ctx), self._max_bytes)

    def _list(self, ctx: Context, path: str = ".") -> list[str]:
        """The sorted paths of a folder's files and folders, from the root."""
        name, tree = _allowed(ctx), self._tree(ctx)
        info = tree.info(name)
        if info is None or info.kind != "dir":
            raise failure(errno.ENOTDIR if info and ctx.check("fs.read", name) else errno.ENOENT, name)
        return sorted(found for found, _ in walk(self._root, tree, ctx, name, ["*"]))

    def _glob(self, ctx: Context, pattern: str) -> list[str]:
        """The sorted paths that match, such as "src/**/*.py"."""
        found = walk(self._root, self._tree(ctx), ctx, _allowed(ctx), divide(pattern)[1])
        return sorted(name for name, kind in found if kind == "dir" or not pattern.endswith("/"))

    def _search(
        self, ctx: Context, pattern: str, glob: str = "**/*", encoding: str | None = None
    ) -> list[Hit]:
        """The lines that match a regular expression, in the text files that match `glob`."""
        start, tree = _allowed(ctx), self._tree(ctx)
        if ctx.resources[0].name.endswith("/"):
            segments = ["**"] if is_literal(glob) else divide(glob)[1]
            found = walk(self._root, tree, ctx, start, segments, links=False)
            names = sorted(name for name, kind in found if kind == "file")
        else:
            require_file(start, tree.info(start))
            names = [start]
        return search(tree, names, pattern, encoding and contents.codec_named(encoding), self._match, ctx)

    def _stat(self, ctx: Context, path: str) -> Stat:
        """A file's or folder's type, size in bytes and time of change in seconds since 1970."""
        name = _allowed(ctx)
        info = self._tree(ctx).info(name)
        if info is not None and info.kind == "dir":
            return Stat(path=name, type="dir", size=0, modified=info.modified)
        info = require_file(name, None if ctx.resources[0].name.endswith("/") else info)
        return Stat(path=name, type="file", size=info.size, modified=info.modified)

    def _write(
        self,
        ctx: Context,
        path: str,
        content: str | bytes,
        encoding: str | None = None,
        append: bool = False,
        exclusive: bool = False,
    ) -> None:
        """Create or replace a file, and its folders. `exclusive` fails if it exists."""
        name = _allowed(ctx)
        _refuse_folder(path)
        with self._changer(ctx) as changer:
            changer.write(name, self._written(ctx, name, content, encoding, append), exclusive=exclusive)

    def _edit(self, ctx: Context, path: str, old: str, new: str, encoding: str | None = None) -> None:
        """Replace `old`, which must occur exactly once, with `new`."""
        name = _allowed(ctx)
        with self._changer(ctx) as changer:
            changer.write(name, self._edited(ctx, name, old, new, encoding))

    def _mkdir(self, ctx: Context, path: str) -> None:
        """Make a folder and its parents, unless it exists."""
        with self._changer(ctx) as changer:
            changer.mkdir(_allowed(ctx))

    def _delete(self, ctx: Context, path: str) -> None:
        """Delete a file or an empty folder."""
        with self._changer(ctx) as changer:
            self._root.require_removable(_allowed(ctx), ctx.protected)
            changer.delete(_allowed(ctx))

    def _move(self, ctx: Context, source: str, target: str) -> None:
        """Move a file or folder to the path `target`, replacing a file there."""
        with self._changer(ctx) as changer:
            if target.endswith("/") and (info := self._tree(ctx).info(_allowed(ctx))) and info.kind == "file":
                _refuse_folder(target)
            changer.move(_allowed(ctx), next(r.name for r in ctx.resources if r.operation == "fs.write"))

    def _name(self, ctx: Context, path: str, *, writing: bool = False) -> str:
        name = self._root.resolve(path)
        self._root.require_reachable(name, ctx.protected, writing=writing)
        return name

    def _to_read(self, ctx: Context, path: str) -> Resource:
        return Resource(self._name(ctx, path), "fs.read")

    def _to_list(self, ctx: Context, path: str) -> Resource:
        # The final slash asks whether anything in the folder may be read; each entry is then checked.
        return Resource(self._name(ctx, path) + "/", "fs.read")

    def _to_glob(self, ctx: Context, pattern: str) -> Resource:
        return self._to_list(ctx, divide(pattern)[0])

    def _to_search(self, ctx: Context, glob: str) -> Resource:
        return self._to_stat(ctx, glob) if is_literal(glob) else self._to_glob(ctx, glob)

    def _to_stat(self, ctx: Context, path: str) -> Resource:
        name = self._name(ctx, path)
        info = self._tree(ctx).info(name)
        return Resource(name + "/" if info and info.kind == "dir" else name, "fs.read")

    def _to_write(self, ctx: Context, path: str) -> Resource:
        return Resource(self._name(ctx, path, writing=True), "fs.write")

    def _to_edit(self, ctx: Context, path: str) -> list[Resource]:
        write = self._to_write(ctx, path)
        # Whether `old` is found tells of the content, so a rule against reading the file applies too.
        guarded = ctx.ruling("fs.read", write.name) in ("ask", "deny")
        return [write, Resource(write.name, "fs.read")] if guarded else [write]

    def _to_delete(self, ctx: Context, path: str) -> Resource:
        name = self._root.resolve(path, follow=False)
        self._root.require_removable(name, ctx.protected)
        return Resource(name, "fs.delete")

    def _to_move(self, ctx: Context, source: str, target: str) -> tuple[Resource, ...]:
        source, target = (self._root.resolve(path, follow=False) for path in (source, target))
        return move_needs(self._root, self._tree(ctx), source, target, ctx)

    def _preview_write(
        self, ctx: Context, path: str, content: str | bytes, encoding: str | None, append: bool
    ) -> str:
        return self._preview(ctx, path, lambda name: self._written(ctx, name, content, encoding, append))

    def _preview_edit(self, ctx: Context, path: str, old: str, new: str, encoding: str | None) -> str:
        return self._preview(ctx, path, lambda name: self._edited(ctx, name, old, new, encoding))

    def _preview(self, ctx: Context, path: str, content_for: Callable[[str], bytes]) -> str:
        name = self._name(ctx, path, writing=True)
        try:
            with self._changer(ctx) as changer:
                return changer.preview(name, content_for(name))
        except (OSError, ValueError) as error:
            return f"This call would fail: {error}"

    def _preview_delete(self, ctx: Context, path: str) -> str:
        name = self._to_delete(ctx, path).name
        try:
            with self._changer(ctx) as changer:
                return changer.preview(name, None)
        except OSError:  # A folder or a link has no content to show.
            return ""

    def _written(
        self, ctx: Context, name: str, new: str | bytes, encoding: str | None, append: bool
    ) -> bytes:
        tree = self._tree(ctx)
        old = read_all(tree, name, self._max_bytes) if append and tree.info(name) else b""
        return self._bounded(
            name, contents.appended(old, new, name, encoding) if isinstance(new, str) else old + new
        )

    def _edited(self, ctx: Context, name: str, old: str, new: str, encoding: str | None) -> bytes:
        data = read_all(self._tree(ctx), name, self._max_bytes)
        return self._bounded(name, contents.edited(data, old, new, name, encoding))

    def _bounded(self, name: str, data: bytes) -> bytes:
        if len(data) > self._max_bytes:
            raise ValueError(f"{name} would have {len(data):,} bytes, over the limit of {self._max_bytes:,}.")
        return data

    def _tree(self, ctx: Context) -> Tree:
        return self._disk if self._stage is None else self._stage.overlay(ctx)

    @contextmanager
    def _changer(self, ctx: Context) -> Iterator[Changer]:
        with self._root.lock:
            yield Changer(self._root, self._tree(ctx), ctx, staged=self._stage is not None)
