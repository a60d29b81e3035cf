"""The files as they are on disk, reached by name through descriptors and never through a link."""

import errno
import os
import stat
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import chain
from typing import BinaryIO, Literal, NamedTuple, Protocol

from coderuntime import CapabilityError, Context, PermissionDenied
from coderuntime.capabilities import previews
from coderuntime.capabilities.fs import digests
from coderuntime.capabilities.fs.attributes import Attributes
from coderuntime.capabilities.fs.paths import Root, ancestors, failure, link_refused, scratch_name
from coderuntime.capabilities.fs.streams import Content, Streamed, blocks_of, read_blocks, sha256_of, verified

Kind = Literal["file", "dir", "link", "other"]
Check = Callable[[], None]


class Info(NamedTuple):
    kind: Kind
    size: int = 0
    modified: float = 0
    mode: int | None = None
    version: object = None
    """Differs whenever the content may."""
    hard_linked: bool = False


class Tree(Protocol):
    """What the actions need of the disk, or of staged changes laid over it.

    `check` is called at the last moment before a change, and may refuse it. `before` and `after` are the
    file's SHA-256.
    """

    def info(self, name: str) -> Info | None: ...
    def children(self, name: str) -> dict[str, Kind]: ...
    def open(self, name: str, *, any_links: bool = False) -> BinaryIO: ...
    def digest(self, name: str, cancelled: threading.Event, *, any_links: bool = False) -> str: ...
    def write(self, name: str, data: Content, check: Check, *, exclusive: bool = False) -> None: ...
    def append(self, name: str, data: Content, before: str, after: str, check: Check) -> None: ...
    def mkdir(self, name: str) -> None: ...
    def remove(self, name: str) -> None: ...
    def move(self, source: str, target: str) -> None: ...
    def set_attributes(self, name: str, new: Attributes) -> None: ...


class HardLinked(PermissionDenied):
    """The file has a second name, which may be denied or outside the root."""


class LostContent(CapabilityError):
    """Staged content that was kept only in the memory of an earlier session."""


def copy_of(tree: Tree, name: str, size: int, sha256: str, ctx: Context, more: Content = b"") -> Streamed:
    """A file's content and then `more`, which together have that size and digest."""

    def blocks() -> Iterator[bytes]:
        with tree.open(name) as stream:
            both = chain(read_blocks(stream), blocks_of(more))
            yield from verified(both, sha256, previews.outdated(name))

    return Streamed(size, sha256, blocks, ctx.cancelled)


def require_file(name: str, info: Info | None) -> Info:
    if info is None:
        raise failure(errno.ENOENT, name)
    if info.kind == "dir":
        raise failure(errno.EISDIR, name)
    if info.kind == "link":
        raise link_refused(name)
    if info.kind == "other":
        raise OSError(f"{name} is a pipe, socket or device, not a regular file.")
    return info


def _info(found: os.stat_result) -> Info:
    kinds: dict[int, Kind] = {stat.S_IFREG: "file", stat.S_IFDIR: "dir", stat.S_IFLNK: "link"}
    kind = kinds.get(stat.S_IFMT(found.st_mode), "other")
    hard_linked = kind == "file" and found.st_nlink > 1
    return Info(
        kind, found.st_size, found.st_mtime, found.st_mode & 0o777, digests.version(found), hard_linked
    )


def _kind(entry: os.DirEntry[str]) -> Kind:
    if entry.is_symlink():
        return "link"
    return "file" if entry.is_file() else "dir" if entry.is_dir() else "other"


class Disk:
    def __init__(self, root: Root, *, hard_links: bool = False) -> None:
        self.root = root
        self._hard_links = hard_links

    def status(self, name: str) -> os.stat_result | None:
        try:
            with self.root.parent(name) as (folder, leaf):
                return os.lstat(leaf, dir_fd=folder)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def info(self, name: str) -> Info | None:
        found = self.status(name)
        return None if found is None else _info(found)

    def children(self, name: str) -> dict[str, Kind]:
        with self.root.folder(name) as folder:
            listing = os.open(".", os.O_RDONLY | os.O_DIRECTORY, dir_fd=folder)
            try:
                with os.scandir(listing) as entries:
                    return {entry.name: _kind(entry) for entry in entries}
            finally:
                os.close(listing)

    def open(self, name: str, *, any_links: bool = False) -> BinaryIO:
        with self.root.parent(name) as (folder, leaf):
            # Look first, since merely opening a device can act on it; then look at what was opened.
            require_file(name, _info(os.lstat(leaf, dir_fd=folder)))
            descriptor = os.open(
                leaf, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=folder
            )
            try:
                found = os.fstat(descriptor)
                require_file(name, _info(found))
                if not any_links:
                    self.require_one_name(name, found)
            except BaseException:
                os.close(descriptor)
                raise
            return open(descriptor, "rb")

    def digest(self, name: str, cancelled: threading.Event | None = None, *, any_links: bool = False) -> str:
        with self.open(name, any_links=any_links) as stream:
            return digests.digest(stream, cancelled)

    def require_one_name(self, name: str, found: os.stat_result) -> None:
        if found.st_nlink > 1 and not self._hard_links:
            raise HardLinked(
                f"{name} is a hard link, so its content may be that of a denied file. "
                "The application can allow this with hard_links=True."
            )

    def require_writable(self, name: str) -> None:
        """Replacing a file takes only the folder's permission, but a read-only file means what it says."""
        with self.root.parent(name) as (folder, leaf):
            if not os.access(leaf, os.W_OK, dir_fd=folder):
                raise failure(errno.EACCES, name)

    def write(self, name: str, data: Content, check: Check, *, exclusive: bool = False) -> None:
        """Readers see the old content or the new, never a part. Other hard links keep the old."""
        old = self.status(name)
        if old is not None:
            require_file(name, _info(old))
            self.require_writable(name)
        # Missing folders are made last, so that a write which fails leaves none.
        nearest = next((folder for folder in reversed(ancestors(name)) if self.status(folder)), ".")
        with self.root.folder(nearest, about=name) as home:
            scratch, mode = scratch_name(), old and old.st_mode & 0o777
            try:
                stamped = create(home, scratch, blocks_of(data), mode=mode, owner=old, named_last=True)
                check()
                with self.root.parent(name, create=True) as (folder, leaf):
                    if exclusive:
                        rename_to_new(home, scratch, folder, leaf)
                    else:
                        os.rename(scratch, leaf, src_dir_fd=home, dst_dir_fd=folder)
            except BaseException:
                with suppress(OSError):
                    os.unlink(scratch, dir_fd=home)
                raise
        if stamped:
            self.keep_digest(name, stamped, sha256_of(data))

    def keep_digest(self, name: str, stamped: os.stat_result, sha256: str) -> None:
        with suppress(OSError):  # The change has been made, whatever has become of the file since.
            digests.keep_written(stamped, self.status(name), sha256)

    def append(self, name: str, data: Content, before: str, after: str, check: Check) -> None:
        """In place, and taken back if it fails."""
        flags = os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
        with (
            self.root.parent(name) as (folder, leaf),
            _final(data, folder) as blocks,
            open(os.open(leaf, flags, dir_fd=folder), "wb") as stream,
        ):
            old = os.fstat(stream.fileno())
            if require_file(name, _info(old)).hard_linked:  # A new link, whose other name may be denied.
                raise previews.outdated(name)
            check()
            if old.st_mode & (stat.S_ISUID | stat.S_ISGID):  # Root's writes leave these bits on.
                with suppress(PermissionError):
                    os.fchmod(stream.fileno(), old.st_mode & 0o777)
            size = add_synced(stream.fileno(), blocks)
            stamped = digests.known(old) == before and digests.stamp(stream.fileno())
            if stamped and stamped.st_size == size:
                digests.keep_written(stamped, stamped, after)

    def mkdir(self, name: str) -> None:
        with self.root.folder(name, create=True):
            pass

    def remove(self, name: str) -> None:
        with self.root.parent(name) as (folder, leaf):
            is_folder = stat.S_ISDIR(os.lstat(leaf, dir_fd=folder).st_mode)
            (os.rmdir if is_folder else os.unlink)(leaf, dir_fd=folder)

    def move(self, source: str, target: str) -> None:
        with (
            self.root.parent(source) as (old, old_leaf),
            self.root.parent(target, create=True) as (new, leaf),
        ):
            found = os.lstat(old_leaf, dir_fd=old)
            os.rename(old_leaf, leaf, src_dir_fd=old, dst_dir_fd=new)
        if sha256 := digests.known(found):
            self.keep_digest(target, found, sha256)

    def set_attributes(self, name: str, new: Attributes) -> None:
        # O_PATH holds a file of any mode, and opens no device, but only /proc leads back to what it holds.
        holds = getattr(os, "O_PATH", 0)
        with self.root.parent(name) as (folder, leaf):
            held = os.open(leaf, holds | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY, dir_fd=folder)
            try:
                require_own(name, os.fstat(held))
                target = f"/proc/self/fd/{held}" if holds else held
                if new.mode is not None:
                    os.chmod(target, new.mode)
                if new.times is not None:
                    os.utime(target, new.times)
            finally:
                os.close(held)


def require_own(name: str, found: os.stat_result | None) -> None:
    """Refuse what is not ours alone to give another mode or time."""
    info = found and _info(found)
    if (info is None or info.kind != "dir") and require_file(name, info).hard_linked:
        raise HardLinked(
            f"{name} is a hard link, so its mode and times are also those of a file that may be denied. "
            "Write its content to it first, which gives it a file of its own."
        )
    if found and os.geteuid() not in (0, found.st_uid):
        raise failure(errno.EPERM, name)


@contextmanager
def _final(data: Content, folder: int) -> Iterator[Iterable[bytes]]:
    """Blocks that may be seen as they are written: streamed ones are first taken in whole, and so checked."""
    if not isinstance(data, Streamed):
        yield (data,)
        return
    scratch = scratch_name()
    with open(os.open(scratch, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600, dir_fd=folder), "r+b") as copy:
        os.unlink(scratch, dir_fd=folder)
        copy.writelines(blocks_of(data))
        yield read_blocks(copy, data.cancelled)


def create(
    folder: int,
    leaf: str,
    blocks: Iterable[bytes],
    *,
    mode: int | None,
    owner: os.stat_result | None = None,
    named_last: bool = False,
) -> os.stat_result | None:
    """Make a new file whose content is on the disk when this returns. Gives its `digests.stamp`.

    With `named_last`, a process that is killed before then leaves nothing, where the file system allows.
    """
    flags, first_mode = os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666 if mode is None else 0o600
    nameless = _nameless(folder, first_mode) if named_last else None
    descriptor = os.open(leaf, flags, first_mode, dir_fd=folder) if nameless is None else nameless
    with open(descriptor, "wb") as stream:
        if owner is not None:
            with suppress(OSError):  # Only a privileged host can give a file away.
                os.fchown(stream.fileno(), owner.st_uid, owner.st_gid)
        if mode is not None:
            os.fchmod(stream.fileno(), mode)
        add_synced(stream.fileno(), blocks)
        if nameless is not None:
            os.link(f"/proc/self/fd/{nameless}", leaf, dst_dir_fd=folder, follow_symlinks=True)
        return digests.stamp(stream.fileno())


def _nameless(folder: int, mode: int) -> int | None:
    """A new file that only /proc leads to. None on macOS, and on file systems such as NFS."""
    if (flag := getattr(os, "O_TMPFILE", 0)) and os.path.isdir("/proc/self/fd"):
        with suppress(OSError):
            return os.open(".", flag | os.O_WRONLY, mode, dir_fd=folder)
    return None


def add_synced(descriptor: int, blocks: Iterable[bytes]) -> int:
    """Add to a file's end, and give its new size. It is then on the disk, or taken back if this fails."""
    size = reached = os.fstat(descriptor).st_size
    try:
        for block in blocks:
            unwritten = memoryview(block)
            while unwritten:
                written = os.write(descriptor, unwritten)
                unwritten, reached = unwritten[written:], reached + written
        os.fsync(descriptor)
    except BaseException:
        with suppress(OSError):  # Unless another program has appended too.
            if os.fstat(descriptor).st_size == reached:
                os.ftruncate(descriptor, size)
        raise
    return reached


def rename_to_new(old: int, old_leaf: str, new: int, leaf: str) -> None:
    """Rename, but never over something that is there."""
    try:
        os.link(old_leaf, leaf, src_dir_fd=old, dst_dir_fd=new, follow_symlinks=False)
    except FileExistsError:
        raise
    except OSError:  # Folders can't be linked, nor can anything on some file systems.
        try:
            os.lstat(leaf, dir_fd=new)
        except FileNotFoundError:
            os.rename(old_leaf, leaf, src_dir_fd=old, dst_dir_fd=new)
        else:
            raise failure(errno.EEXIST, leaf) from None
    else:
        os.unlink(old_leaf, dir_fd=old)
