"""The files as a session with staged writes sees them."""

import errno
import os
import stat
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import BinaryIO

from coderuntime import Context
from coderuntime.capabilities.fs.attributes import Attributes
from coderuntime.capabilities.fs.changes import entries
from coderuntime.capabilities.fs.disk import Check, Disk, Info, Kind, copy_of, require_file, require_own
from coderuntime.capabilities.fs.journal import FOLDER, Journal, NoRoom, StagedEntry
from coderuntime.capabilities.fs.paths import ancestors, errors_about, failure, join
from coderuntime.capabilities.fs.streams import BLOCK, Content, blocks_of, sha256_of, size_of
from coderuntime.capabilities.turns import heed

_LONGEST_LEAF = 255
_LONGEST_SECRET = 16 << 10


class _HoldsSecret(Exception):
    """Content that was on its way to the disk must stay in memory."""


class Overlay:
    def __init__(self, disk: Disk, journal: Journal, ctx: Context) -> None:
        self._disk, self._journal, self._ctx = disk, journal, ctx
        self._lock = journal.lock

    def info(self, name: str) -> Info | None:
        info, (mode, times) = self._content_info(name), self._attributes(name)
        return info and info._replace(
            mode=info.mode if mode is None else mode, modified=times[1] if times else info.modified
        )

    def _attributes(self, name: str) -> Attributes:
        entry = self._journal.attributes.get(name)
        return entry.attributes if entry else Attributes()

    def _content_info(self, name: str) -> Info | None:
        staged = self._journal.entries
        entry = staged.get(name)
        if entry is None:
            # Whatever was staged in place of a folder hides what the disk has, or later gets, under it.
            return None if any(folder in staged for folder in ancestors(name)) else self._disk.info(name)
        if entry.after is None:
            return None
        kind: Kind = "dir" if entry.after == FOLDER else "file"
        return Info(kind, entry.size, entry.modified, entry.mode, entry.after)

    def children(self, name: str) -> dict[str, Kind]:
        with self._lock:
            info = self.info(name)
            if info is None or info.kind != "dir":
                raise failure(errno.ENOTDIR if info else errno.ENOENT, name)
            # A folder with an entry of its own is new, so the disk has nothing in it.
            found = {} if name in self._journal.entries else self._disk.children(name)
            for leaf in self._journal.children.get(name, ()):
                if child := self.info(join(name, leaf)):
                    found[leaf] = child.kind
                else:
                    found.pop(leaf, None)
            return found

    def open(self, name: str, *, any_links: bool = False) -> BinaryIO:
        with self._lock:
            staged = self._journal.entries
            above = [staged[folder].after for folder in ancestors(name) if folder in staged]
            if any(after not in (None, FOLDER) for after in above):
                raise failure(errno.ENOTDIR, name)
            entry = staged.get(name)
            if entry is None and above:
                raise failure(errno.ENOENT, name)
            if entry is None:
                return self._disk.open(name, any_links=any_links)
            require_file(name, self.info(name))
            with errors_about(name):
                return self._journal.open(name)

    def digest(self, name: str, cancelled: threading.Event, *, any_links: bool = False) -> str:
        with self._lock, self.open(name, any_links=any_links):
            entry = self._journal.entries.get(name)
        return str(entry.after) if entry else self._disk.digest(name, cancelled, any_links=any_links)

    def write(self, name: str, data: Content, check: Check, *, exclusive: bool = False) -> None:
        old = self.info(name)
        self._require_writable(name)
        with self._recording(name) as changed:
            changed |= self._folders(ancestors(name))
            changed[name] = self._file(name, data, old)._replace(new_mode=self._attributes(name).mode)
            check()

    def append(self, name: str, data: Content, before: str, after: str, check: Check) -> None:
        size = require_file(name, self.info(name)).size + size_of(data)
        if entry := self._journal.entries.get(name):
            self._require_writable(name)
            with suppress(_HoldsSecret), self._recording(name) as changed:
                self._journal.extend(entry, size_of(data), self._addition(name, entry, data))
                changed[name] = entry._replace(after=after, size=size, modified=time.time(), times=None)
                return
        self.write(name, copy_of(self, name, size, after, self._ctx, data), check)

    def mkdir(self, name: str) -> None:
        with self._recording(name) as changed:
            changed |= self._folders([*ancestors(name), name])

    def remove(self, name: str) -> None:
        with self._recording(name) as changed:
            changed[name] = self._entry(name, None)

    def move(self, source: str, target: str) -> None:
        with self._recording(target) as changed:
            changed |= self._folders(ancestors(target))
            for name, kind in list(entries(self, source, self._ctx)):
                heed(self._ctx.cancelled)
                moved, info = target + name[len(source) :], self.info(name)
                changed[name] = self._entry(name, None)
                if kind == "dir":
                    changed[moved] = self._entry(moved, FOLDER)._replace(mode=info and info.mode)
                else:
                    changed[moved] = self._moved(name, moved, require_file(name, info))
                mode, times = self._attributes(name)
                changed[moved] = changed[moved]._replace(new_mode=mode, times=times)

    def set_attributes(self, name: str, new: Attributes) -> None:
        with self._recording(name) as changed:
            entry = self._journal.entries.get(name)
            if entry is None:
                require_own(name, self._disk.status(name))
                entry = self._journal.attributes.get(name) or self._entry(name, None)
                entry = entry._replace(after=entry.before)
            mode = entry.new_mode if new.mode is None else new.mode
            changed[name] = entry._replace(new_mode=mode, times=new.times or entry.times)

    def _require_writable(self, name: str) -> None:
        if (mode := self._attributes(name).mode) is not None:
            if not mode & stat.S_IWUSR and os.geteuid():
                raise failure(errno.EACCES, name)
        elif name not in self._journal.entries and self.info(name) is not None:
            self._disk.require_writable(name)

    @contextmanager
    def _recording(self, about: str) -> Iterator[dict[str, StagedEntry]]:
        changed: dict[str, StagedEntry] = {}
        with self._lock, errors_about(about):
            try:
                yield changed
                if self._secret("\n".join(changed).encode(errors="replace")):
                    raise ValueError("A file whose name holds a secret can't be staged. Choose another name.")
                self._journal.record(changed)
            except NoRoom as error:
                self._ctx.exceed(f"{about} was not written: {error}. Write less, or delete some.")
            finally:
                self._journal.drop_unrecorded()

    def _secret(self, data: bytes) -> bool:
        return self._ctx.keeps_values and self._ctx.holds_secret(data)

    def _screened(self, blocks: Iterable[bytes], preceding: bytes = b"") -> Iterator[bytes]:
        """Each block, once it is known to hold no part of a secret, whatever lies on either side of it."""
        held = b""
        for block in blocks:
            if self._secret(preceding + held + block):
                raise _HoldsSecret
            held += block
            if len(held) > BLOCK:
                yield held[:-BLOCK]
                preceding, held = b"", held[-BLOCK:]
        yield held

    def _addition(self, name: str, entry: StagedEntry, data: Content) -> Iterable[bytes]:
        if self._journal.in_memory(entry) or self._ctx.storage.encrypted:
            return blocks_of(data)
        with self.open(name) as stream:
            stream.seek(max(entry.size - _LONGEST_SECRET, 0))
            return self._screened(blocks_of(data), stream.read())

    def _folders(self, names: list[str]) -> dict[str, StagedEntry]:
        missing = {}
        for name in names:
            info = self.info(name)
            if info is None:
                missing[name] = self._entry(name, FOLDER)
            elif info.kind != "dir":
                raise failure(errno.ENOTDIR, name)
        return missing

    def _file(self, name: str, data: Content, like: Info | None) -> StagedEntry:
        entry, size = self._entry(name, sha256_of(data)), size_of(data)
        if entry.before == entry.after:
            return entry
        try:
            blob = self._journal.keep(size, self._screened(blocks_of(data)), replacing=name, secret=False)
        except _HoldsSecret:
            blob = self._journal.keep(size, blocks_of(data), replacing=name, secret=True)
        return entry._replace(blob=blob, size=size, mode=like and like.mode)

    def _moved(self, name: str, target: str, info: Info) -> StagedEntry:
        sha256 = self.digest(name, self._ctx.cancelled)
        if staged := self._journal.entries.get(name):
            return self._entry(target, sha256)._replace(blob=staged.blob, size=staged.size, mode=staged.mode)
        return self._file(target, copy_of(self, name, info.size, sha256, self._ctx), info)

    def _entry(self, name: str, after: str | None) -> StagedEntry:
        """A change to `name`, tied to what the disk had when the session first changed it."""
        if earlier := self._journal.entries.get(name):
            return StagedEntry(earlier.before, after, earlier.readable, modified=time.time())
        if len(name.rpartition("/")[2].encode(errors="surrogateescape")) > _LONGEST_LEAF:
            raise failure(errno.ENAMETOOLONG, name)
        info = self._disk.info(name)
        if info is None or info.kind == "dir":
            return StagedEntry(FOLDER if info else None, after, modified=time.time())
        if info.kind != "file":
            raise OSError(f"{name} is a link or a special file, and changes to those can't be staged.")
        before = self._disk.digest(name, self._ctx.cancelled, any_links=True)
        return StagedEntry(
            before, after, self._ctx.ruling("fs.read", name) in ("allow", "ask"), modified=time.time()
        )
