"""The files as they are on disk, reached by name through descriptors and never through a link."""

import errno
import hashlib
import os
import stat
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import BinaryIO, Literal, NamedTuple, Protocol

from coderuntime import CapabilityError, PermissionDenied
from coderuntime.capabilities import previews
from coderuntime.capabilities.fs.paths import Root, failure, link_refused, scratch_name
from coderuntime.capabilities.turns import heed

Kind = Literal["file", "dir", "link", "other"]
Check = Callable[[], None]
BLOCK = 1 << 20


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

    `check` is called at the last moment before a change, and may refuse it. `after` is the new SHA-256.
    """

    def info(self, name: str) -> Info | None: ...
    def children(self, name: str) -> dict[str, Kind]: ...
    def open(self, name: str, *, any_links: bool = False) -> BinaryIO: ...
    def write(self, name: str, data: bytes, check: Check, *, exclusive: bool = False) -> None: ...
    def append(self, name: str, data: bytes, after: str, check: Check) -> None: ...
    def mkdir(self, name: str) -> None: ...
    def remove(self, name: str) -> None: ...
    def move(self, source: str, target: str) -> None: ...


class HardLinked(PermissionDenied):
    """The file has a second name, which may be denied or outside the root."""


class LostContent(CapabilityError):
    """Staged content that was kept only in the memory of an earlier session."""


def digest(stream: BinaryIO, cancelled: threading.Event | None = None) -> str:
    total = hashlib.sha256()
    while block := stream.read(BLOCK):
        total.update(block)
        if cancelled is not None:
            heed(cancelled)
    return total.hexdigest()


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
    version = found.st_dev, found.st_ino, found.st_size, found.st_mtime_ns, found.st_ctime_ns
    hard_linked = kind == "file" and found.st_nlink > 1
    return Info(kind, found.st_size, found.st_mtime, found.st_mode & 0o777, version, hard_linked)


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

    def write(self, name: str, data: bytes, check: Check, *, exclusive: bool = False) -> None:
        """Readers see the old content or the new, never a part. Other hard links keep the old."""
        old = self.status(name)
        if old is not None:
            require_file(name, _info(old))
            self.require_writable(name)
        with self.root.parent(name, create=True) as (folder, leaf):
            scratch = scratch_name()
            try:
                create(folder, scratch, data, mode=old and old.st_mode & 0o777, owner=old)
                check()
                if exclusive:
                    rename_to_new(folder, scratch, folder, leaf)
                else:
                    os.rename(scratch, leaf, src_dir_fd=folder, dst_dir_fd=folder)
            except BaseException:
                with suppress(OSError):
                    os.unlink(scratch, dir_fd=folder)
                raise

    def append(self, name: str, data: bytes, after: str, check: Check) -> None:
        """In place, and taken back if it fails."""
        flags = os.O_WRONLY | os.O_APPEND | os.O_NOFOLLOW | os.O_NONBLOCK | os.O_NOCTTY
        with (
            self.root.parent(name) as (folder, leaf),
            open(os.open(leaf, flags, dir_fd=folder), "wb") as stream,
        ):
            old = os.fstat(stream.fileno())
            if require_file(name, _info(old)).hard_linked:  # A new link, whose other name may be denied.
                raise previews.outdated(name)
            check()
            if old.st_mode & (stat.S_ISUID | stat.S_ISGID):  # Root's writes leave these bits on.
                with suppress(PermissionError):
                    os.fchmod(stream.fileno(), old.st_mode & 0o777)
            add_synced(stream.fileno(), data)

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
            os.rename(old_leaf, leaf, src_dir_fd=old, dst_dir_fd=new)


def create(
    folder: int, leaf: str, data: bytes, *, mode: int | None, owner: os.stat_result | None = None
) -> None:
    """Make a new file whose content is on the disk when this returns."""
    flags = os.O_WRONLY | os.O_CREAT | os.O_EXCL
    with open(os.open(leaf, flags, 0o666 if mode is None else 0o600, dir_fd=folder), "wb") as stream:
        if owner is not None:
            with suppress(OSError):  # Only a privileged host can give a file away.
                os.fchown(stream.fileno(), owner.st_uid, owner.st_gid)
        if mode is not None:
            os.fchmod(stream.fileno(), mode)
        add_synced(stream.fileno(), data)


def add_synced(descriptor: int, data: bytes) -> None:
    """Add to the end of a file. It is on the disk when this returns, and taken back if this fails."""
    size, unwritten = os.fstat(descriptor).st_size, memoryview(data)
    try:
        while unwritten:
            unwritten = unwritten[os.write(descriptor, unwritten) :]
        os.fsync(descriptor)
    except BaseException:
        with suppress(OSError):  # Unless another program has appended too.
            if os.fstat(descriptor).st_size == size + len(data) - len(unwritten):
                os.ftruncate(descriptor, size)
        raise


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
