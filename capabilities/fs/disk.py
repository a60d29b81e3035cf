"""The files as they are on disk, reached by name through descriptors and never through a link."""

import errno
import hashlib
import os
import stat
import threading
from contextlib import suppress
from typing import BinaryIO, Literal, NamedTuple, Protocol

from coderuntime import CapabilityError, PermissionDenied
from coderuntime.capabilities.fs.paths import Root, failure, link_refused, scratch_name

Kind = Literal["file", "dir", "link", "other"]
_BLOCK = 1 << 20


class Info(NamedTuple):
    kind: Kind
    size: int = 0
    modified: float = 0
    mode: int | None = None


class Tree(Protocol):
    """What the actions need of the disk, or of staged changes laid over it."""

    def info(self, name: str) -> Info | None: ...
    def children(self, name: str) -> dict[str, Kind]: ...
    def open(self, name: str, *, any_links: bool = False) -> BinaryIO: ...
    def write(self, name: str, data: bytes, *, exclusive: bool = False) -> None: ...
    def mkdir(self, name: str) -> None: ...
    def remove(self, name: str) -> None: ...
    def move(self, source: str, target: str) -> None: ...


class HardLinked(PermissionDenied):
    """The file has a second name, which may be denied or outside the root."""


def heed(cancelled: threading.Event) -> None:
    if cancelled.is_set():
        raise CapabilityError("The call was cancelled.", retryable=True)


def digest(stream: BinaryIO, cancelled: threading.Event | None = None) -> str:
    total = hashlib.sha256()
    while block := stream.read(_BLOCK):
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
    return Info(kind, found.st_size, found.st_mtime, found.st_mode & 0o777)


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

    def write(self, name: str, data: bytes, *, exclusive: bool = False) -> None:
        """Readers see the old content or the new, never a part. Other hard links keep the old."""
        old = self.status(name)
        if old is not None:
            require_file(name, _info(old))
            self.require_writable(name)
        with self.root.parent(name, create=True) as (folder, leaf):
            scratch = scratch_name()
            try:
                create(folder, scratch, data, mode=old and old.st_mode & 0o777, owner=old)
                if exclusive:
                    rename_to_new(folder, scratch, folder, leaf)
                else:
                    os.rename(scratch, leaf, src_dir_fd=folder, dst_dir_fd=folder)
            except BaseException:
                with suppress(OSError):
                    os.unlink(scratch, dir_fd=folder)
                raise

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
        stream.write(data)
        stream.flush()
        os.fsync(stream.fileno())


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
