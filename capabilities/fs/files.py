"""The actions of `caps.fs`. Each resolves its paths for the policy, then acts on just those names."""

import errno
import math
import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, wraps
from typing import Any, Literal, TypedDict

from coderuntime import Capability, ConfigError, Context, PermissionDenied, Resource
from coderuntime.capabilities import previews
from coderuntime.capabilities.fs import content as contents
from coderuntime.capabilities.fs import diff
from coderuntime.capabilities.fs.attributes import Attributes, permissions, times
from coderuntime.capabilities.fs.changes import Changer, move_needs, read_all
from coderuntime.capabilities.fs.disk import Disk, Info, Tree, require_file
from coderuntime.capabilities.fs.lending import lend
from coderuntime.capabilities.fs.paths import LinkSwapped, Root, failure, join, scratch_name
from coderuntime.capabilities.fs.search import Hit, search
from coderuntime.capabilities.fs.streams import Content, received, size_of
from coderuntime.capabilities.fs.summary import FileSummary, Summaries
from coderuntime.capabilities.fs.walk import divide, is_literal, walk
from coderuntime.capabilities.offload import Offload
from coderuntime.capabilities.turns import changing, holding, largest_load, working

_ERRORS = (FileNotFoundError, FileExistsError, IsADirectoryError, NotADirectoryError, OSError, ValueError)
_QUICK_EDIT_BYTES = 256 << 10
_MOST_WHOLE = 64 << 20
_HOW_TO_STREAM = (
    " for a file that is passed whole. open() streams a file of any size, unless a hook must see each result,"
    " the file is staged in memory, or the host can't hand over files"
)


class Stat(TypedDict):
    path: str
    type: Literal["file", "dir"]
    size: int
    modified: float
    mode: int


def _allowed(ctx: Context) -> str:
    """The name that the policy saw. A folder's has a final slash there."""
    return ctx.resources[0].name.removesuffix("/")


def _target(ctx: Context) -> str:
    return next(each.name for each in ctx.resources if each.operation == "fs.write")


def _taken(ctx: Context, content: str | bytes | dict[str, Any]) -> str | Content:
    return received(ctx, content["size"], content["sha256"]) if isinstance(content, dict) else content


def _mode(info: Info, usual: int) -> int:
    """What is new and staged gets its mode from the umask, once it is committed."""
    return usual if info.mode is None else info.mode


def _refuse_folder(path: str) -> None:
    """Resolving drops a final slash, so `archive/` would become a file named archive."""
    if path.endswith("/"):
        raise IsADirectoryError(f"{path} names a folder. Add the file's name, as in {path}notes.txt.")


class Files(Capability):
    """`caps.fs`: the files under `root`.

    With `staged`, a session's writes stay in an overlay until `session.commit()`. `max_bytes` bounds every
    file that is read or written. Without it, a file that is streamed may have any size, and one that is
    passed whole 64 MiB. `hard_links` allows reading files that have a second name.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        staged: bool = False,
        *,
        max_bytes: int | None = None,
        hard_links: bool = False,
    ) -> None:
        super().__init__("fs", "Files in the workspace. Paths are relative to its root.")
        if type(staged) is not bool or type(hard_links) is not bool:
            raise ConfigError("The fs settings staged and hard_links must be true or false.")
        if max_bytes is not None and (type(max_bytes) is not int or max_bytes <= 0):
            raise ConfigError(
                f"The fs setting max_bytes must be a whole number above zero, not {max_bytes!r}."
            )
        self._root = Root(root)
        self._disk = Disk(self._root, hard_links=hard_links)
        self._max_bytes, self._most_whole = max_bytes, max_bytes or _MOST_WHOLE
        self._offload = Offload("fs")
        self._summaries = Summaries()
        self._stage = None
        self.root = self._root.path
        self.on_close(self._offload.close)
        if staged:
            from coderuntime.capabilities.fs.stage import StagedFiles

            self.stage = self._stage = StagedFiles(self._disk, self._offload)
            self.on_restore(self._stage.restore)
        self._offer()

    def _offer(self) -> None:
        reads = partial(self.action, effect="read", errors=_ERRORS, operations=("fs.read",))
        reads(name="read", resource=self._to_read, brief="")(self._read)
        reads(name="read_bytes", resource=self._to_read, brief="")(self._read_bytes)
        lists = partial(reads, names_only=True)
        lists(name="list", resource=self._to_list, brief="Gives sorted paths, from the root.")(self._list)
        lists(name="glob", resource=self._to_glob, brief='Takes a pattern such as "src/**/*.py".')(self._glob)
        searches = partial(reads, brief="The lines of text files that match a regular expression.")
        searches(name="search", resource=self._to_search, added=("encoding",))(self._search)
        reads(name="stat", resource=self._to_stat, brief="`modified` is in seconds since 1970.")(self._stat)
        writes = partial(self.action, effect="write", errors=_ERRORS, operations=("fs.write",))
        streams = partial(writes, streams="content")
        streams(name="write", resource=self._to_write, preview=_offered(self._preview_write))(self._write)
        writes(name="edit", resource=self._to_edit, preview=_offered(self._preview_edit))(self._edit)
        writes(name="mkdir", resource=self._to_write)(self._mkdir)
        sets = partial(writes, brief="")
        sets(name="chmod", resource=self._to_chmod, preview=_offered(self._preview_chmod))(self._chmod)
        sets(name="utime", resource=self._to_write, preview=_offered(self._preview_utime))(self._utime)
        deletes = partial(writes, operations=("fs.delete",))
        deletes(name="delete", resource=self._to_delete, preview=_offered(self._preview_delete))(self._delete)
        moves = partial(writes, operations=("fs.read", "fs.delete", "fs.write"))
        moves(name="move", resource=self._to_move, preview=_offered(self._preview_move))(self._move)

    def _read(self, ctx: Context, path: str, encoding: str | None = None) -> str:
        """A file's text. UTF-8 unless it has a byte order mark or you give `encoding`."""
        return contents.decode(self._load(ctx), _allowed(ctx), encoding)[0]

    def _read_bytes(self, ctx: Context, path: str) -> bytes:
        """A file's bytes."""
        lent: Any = ctx.can_lend and lend(self._root, self._tree(ctx), _allowed(ctx), self._max_bytes, ctx)
        return lent or self._load(ctx)  # A snippet's own call always gets bytes, so the stub says so.

    def _list(self, ctx: Context, path: str = ".") -> list[str]:
        """The sorted paths of a folder's files and folders, from the root."""
        name, tree = _allowed(ctx), self._tree(ctx)
        info = tree.info(name)
        if info is None or info.kind != "dir":
            raise failure(errno.ENOTDIR if info and ctx.check("fs.read", name) else errno.ENOENT, name)
        with working(ctx):
            return sorted(found for found, _ in walk(self._root, tree, ctx, name, ["*"]))

    def _glob(self, ctx: Context, pattern: str) -> list[str]:
        """The sorted paths that match a pattern, such as "src/**/*.py"."""
        found = walk(self._root, self._tree(ctx), ctx, _allowed(ctx), divide(pattern)[1])
        with working(ctx):
            return sorted(name for name, kind in found if kind == "dir" or not pattern.endswith("/"))

    def _search(
        self, ctx: Context, pattern: str, glob: str = "**/*", encoding: str | None = None
    ) -> list[Hit]:
        """The lines that match a regular expression, in the text files that match `glob`."""
        start, tree = _allowed(ctx), self._tree(ctx)
        codec = None if encoding is None else contents.codec_named(encoding)
        with working(ctx):
            if ctx.resources[0].name.endswith("/"):
                segments = ["**"] if is_literal(glob) else divide(glob)[1]
                found = walk(self._root, tree, ctx, start, segments, links=False)
                names = sorted(name for name, kind in found if kind == "file")
            else:
                require_file(start, tree.info(start))
                names = [start]
            return search(tree, names, pattern, codec, self._offload, ctx)

    def _stat(self, ctx: Context, path: str) -> Stat:
        """A file's or folder's type, size in bytes, time of change in seconds since 1970, and mode."""
        name = _allowed(ctx)
        info = self._tree(ctx).info(name)
        if info is not None and info.kind == "dir":
            return Stat(path=name, type="dir", size=0, modified=info.modified, mode=_mode(info, 0o755))
        info = require_file(name, None if ctx.resources[0].name.endswith("/") else info)
        return Stat(path=name, type="file", size=info.size, modified=info.modified, mode=_mode(info, 0o644))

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
        if exclusive and (link := self._root.resolve(path, follow=False)) != name:
            # As for O_EXCL, a link takes the name even if it leads nowhere.
            raise failure(errno.EEXIST, link)
        preview = partial(self._preview_write, ctx, content, encoding, append)
        with self._changing(ctx, preview, name) as changer:
            tree, new = self._tree(ctx), _taken(ctx, content)
            if not append or exclusive or (info := tree.info(name)) is None:
                changer.write(name, self._whole(name, new, encoding), exclusive=exclusive)
                return
            old, data = self._addition(ctx, name, info, new, encoding)
            summary = changer.append(name, old, data, hard_linked=info.hard_linked)
            self._summaries.keep(tree.info(name), summary, instead_of=info)

    def _edit(self, ctx: Context, path: str, old: str, new: str, encoding: str | None = None) -> None:
        """Replace `old`, which must occur exactly once, with `new`."""
        name = _allowed(ctx)
        preview = partial(self._preview_edit, ctx, old, new, encoding)
        with self._changing(ctx, preview, name, reads=True) as changer:
            changer.write(name, self._edited(ctx, old, new, encoding))

    def _mkdir(self, ctx: Context, path: str) -> None:
        """Make a folder and its parents, unless it exists."""
        # A claim on a name inside it, since the folder may be there already, and in use.
        with self._changing(ctx, str, join(_allowed(ctx), scratch_name())) as changer:
            changer.mkdir(_allowed(ctx))

    def _chmod(self, ctx: Context, path: str, mode: int) -> None:
        """Set a file's or folder's permission bits, such as 0o755, which is 493."""
        with self._changing(ctx, partial(self._preview_chmod, ctx, mode), _allowed(ctx)) as changer:
            changer.set_attributes(_allowed(ctx), Attributes(mode=permissions(mode)))

    def _utime(
        self, ctx: Context, path: str, modified: float | None = None, accessed: float | None = None
    ) -> None:
        """Set a file's or folder's times, in seconds since 1970. Without `modified`, it is the present."""
        preview = partial(self._preview_utime, ctx, modified, accessed)
        with self._changing(ctx, preview, _allowed(ctx)) as changer:
            new = times(time.time() if modified is None else modified, accessed)
            changer.set_attributes(_allowed(ctx), Attributes(times=new))

    def _delete(self, ctx: Context, path: str) -> None:
        """Delete a file or an empty folder."""
        name = _allowed(ctx)
        with self._changing(ctx, partial(self._preview_delete, ctx), name) as changer:
            self._root.require_removable(name, ctx.protected)
            changer.delete(name)

    def _move(self, ctx: Context, source: str, target: str) -> None:
        """Move a file or folder to the path `target`, replacing a file there."""
        old, new = _allowed(ctx), _target(ctx)
        with self._changing(ctx, partial(self._preview_move, ctx), old, new) as changer:
            if target.endswith("/") and (info := self._tree(ctx).info(old)) and info.kind == "file":
                _refuse_folder(target)
            changer.move(old, new)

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

    def _to_chmod(self, ctx: Context, path: str, mode: int) -> Resource:
        permissions(mode)
        write = self._to_write(ctx, path)
        # A folder's mode opens or shuts the way to all that is under it.
        if write.name == ".":
            raise PermissionDenied("The mode of the root itself can't be changed.")
        self._root.require_removable(write.name, ctx.protected)
        return write

    def _to_delete(self, ctx: Context, path: str) -> Resource:
        name = self._root.resolve(path, follow=False)
        self._root.require_removable(name, ctx.protected)
        return Resource(name, "fs.delete")

    def _to_move(self, ctx: Context, source: str, target: str) -> tuple[Resource, ...]:
        source, target = (self._root.resolve(path, follow=False) for path in (source, target))
        return move_needs(self._root, self._tree(ctx), source, target, ctx)

    def _preview_write(self, ctx: Context, content: str | bytes, encoding: str | None, append: bool) -> str:
        name, changer, new = _allowed(ctx), self._changer(ctx), _taken(ctx, content)
        if append and (info := self._tree(ctx).info(name)):
            return changer.preview_append(name, *self._addition(ctx, name, info, new, encoding))
        return changer.preview(name, self._whole(name, new, encoding))

    def _preview_edit(self, ctx: Context, old: str, new: str, encoding: str | None) -> str:
        return self._changer(ctx).preview(_allowed(ctx), self._edited(ctx, old, new, encoding))

    def _preview_chmod(self, ctx: Context, mode: int) -> str:
        return self._changer(ctx).preview_attributes(_allowed(ctx), Attributes(mode=permissions(mode)))

    def _preview_utime(self, ctx: Context, modified: float | None, accessed: float | None) -> str:
        if modified is None:
            return diff.notice(_allowed(ctx), "time of change becomes the present")
        return self._changer(ctx).preview_attributes(
            _allowed(ctx), Attributes(times=times(modified, accessed))
        )

    def _preview_delete(self, ctx: Context) -> str:
        info = self._tree(ctx).info(_allowed(ctx))  # A folder or a link has no content to show.
        return self._changer(ctx).preview(_allowed(ctx), None) if info and info.kind == "file" else ""

    def _preview_move(self, ctx: Context) -> str:
        return self._changer(ctx).preview_move(_allowed(ctx), _target(ctx))

    def _load(self, ctx: Context) -> bytes:
        most = min(self._most_whole, largest_load(ctx))
        advice = "" if most == self._max_bytes else _HOW_TO_STREAM
        return read_all(self._tree(ctx), _allowed(ctx), most, ctx.reserve, advice)

    def _whole(self, name: str, new: str | Content, encoding: str | None) -> Content:
        data = contents.encode(new, name, encoding) if isinstance(new, str) else new
        self._require_fits(name, size_of(data))
        return data

    def _addition(
        self, ctx: Context, name: str, info: Info, new: str | Content, encoding: str | None
    ) -> tuple[FileSummary, Content]:
        self._require_fits(name, require_file(name, info).size)
        old = self._summaries.of(self._tree(ctx), name, info, ctx)
        if isinstance(new, str):
            new = contents.continuation(old.head, old.unfinished == b"", new, name, encoding)
        self._require_fits(name, old.size + size_of(new))
        return old, new

    def _edited(self, ctx: Context, old: str, new: str, encoding: str | None) -> Content:
        name = _allowed(ctx)
        data = read_all(self._tree(ctx), name, self._most_whole)
        args = data, old, new, name, encoding
        if len(data) + len(old) + len(new) <= _QUICK_EDIT_BYTES:
            return self._whole(name, contents.edited(*args), None)
        return self._whole(name, self._offload(ctx, math.inf, contents.__file__, "edited", *args), None)

    def _require_fits(self, name: str, size: int) -> None:
        if self._max_bytes is not None and size > self._max_bytes:
            raise ValueError(f"{name} would have {size:,} bytes, over the limit of {self._max_bytes:,}.")

    def _tree(self, ctx: Context) -> Tree:
        return self._disk if self._stage is None else self._stage.overlay(ctx)

    def _changer(self, ctx: Context) -> Changer:
        return Changer(self._root, self._tree(ctx), ctx, self._offload, staged=self._stage is not None)

    @contextmanager
    def _changing(
        self, ctx: Context, preview: Callable[[], str], *names: str, reads: bool = False
    ) -> Iterator[Changer]:
        """A change to `names`. If it was approved, or `reads` them, they must not change meanwhile."""
        # A staged change only reads the disk, so such changes need not wait for each other there.
        own, group = (self._stage.claims(ctx, names), "staged") if self._stage else ([], "")
        with changing(ctx), holding(ctx, own), holding(ctx, self._root.claims(names), group=group):
            changer, found = self._changer(ctx), {name: self._tree(ctx).info(name) for name in names}
            if previews.confirm(ctx, " or ".join(names), preview) or reads:
                changer.rest_on(found)
            yield changer


def _offered(preview: Callable[..., str]) -> Callable[..., str]:
    @wraps(preview)
    def offer(ctx: Context, **args: object) -> str:
        with changing(ctx):
            try:
                return previews.shown(ctx, preview(ctx, **args))
            except LinkSwapped:  # The name no longer means what the policy saw, so there is nothing to ask.
                raise
            except (OSError, ValueError) as error:
                return previews.shown(ctx, f"This call would fail: {error}")

    return offer
