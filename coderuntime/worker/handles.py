"""What `open` returns. A file that is open for writing reaches its store when it is flushed or closed.

Opening for writing sends nothing: an approver who passed an empty write and refused the real one would
have emptied the file.
"""

import codecs
import errno
import gc
import io
import os
import sys
import weakref
from contextlib import suppress
from typing import Any

from coderuntime.worker import attempts, levels
from coderuntime.worker.contents import Content, Lent, copy_of
from coderuntime.worker.deferred import Deferred, Failures, tell_open, tell_unwritten
from coderuntime.worker.drafts import Draft
from coderuntime.worker.scratch import scratch
from coderuntime.worker.stores import PrivateFiles, Store

_WITH_MARK = ("utf-8-sig", "utf-16", "utf-32")


class _File(io.BufferedIOBase):
    """A position in a content. Once it has a descriptor, the position is that descriptor's."""

    name: Any
    mode = "rb"

    def __init__(self, content: Content) -> None:
        self._content, self._at, self._descriptor = content, 0, -1

    def readable(self) -> bool:
        return self.mode[0] == "r" or "+" in self.mode

    def seekable(self) -> bool:
        return True

    def tell(self) -> int:
        if self.closed:
            raise ValueError("I/O operation on closed file.")
        return self._at if self._descriptor < 0 else os.lseek(self._descriptor, 0, io.SEEK_CUR)

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        here = self.tell()
        if whence not in (io.SEEK_SET, io.SEEK_CUR, io.SEEK_END) or (whence == io.SEEK_SET and offset < 0):
            raise ValueError(f"can't seek to {offset} with whence {whence}")
        return self._move(max(offset + (self._content.size if whence == io.SEEK_END else here * whence), 0))

    def peek(self, size: int = 0, /) -> bytes:
        if not self.readable():
            raise io.UnsupportedOperation("read")
        return self._content.read(self.tell(), max(size, 256))

    def read(self, size: int | None = -1, /) -> bytes:
        if not self.readable():
            raise io.UnsupportedOperation("read")
        data = self._content.read(at := self.tell(), -1 if size is None else size)
        self._move(at + len(data))
        return data

    read1 = readall = read

    def fileno(self) -> int:
        if not scratch.inline:
            raise io.UnsupportedOperation("this file has no descriptor. Use its read() and write()")
        if (at := self.tell()) >= 0 > self._descriptor:
            content, appends = self._content, self.mode[0] == "a"
            self._descriptor = (
                content.open_to_write(append=appends, may_map=self.readable())
                if self.writable()
                else content.open_to_read()
            )
            self._move(at)
        return self._descriptor

    def close(self) -> None:
        with suppress(AttributeError):  # It was interrupted as it was being made.
            descriptor, self._descriptor = self._descriptor, -1
            if descriptor >= 0:
                os.close(descriptor)
        super().close()

    def _move(self, at: int) -> int:
        self._at = at if self._descriptor < 0 else os.lseek(self._descriptor, at, io.SEEK_SET)
        return at


class _Opened:
    """A draft, and the file objects that write it."""

    def __init__(self, draft: Draft) -> None:
        self.draft = draft
        self.file: weakref.ref[Any] | None = None
        self.buffer: _Writer | None = None
        self.flushed = False
        self.collected = False
        """Whether the garbage collector closed it."""


def _close_quietly(file: io.IOBase) -> None:
    with suppress(Exception):  # OpenFiles keeps the error, and fails the run with it.
        file.close()


class _Writer(_File):
    opened: _Opened
    files: "OpenFiles"
    _closing = False

    def writable(self) -> bool:
        return True

    def write(self, data: Any, /) -> int:
        at = self.tell()
        if type(data) is not bytes:
            data = memoryview(data).cast("B") if memoryview(data).nbytes else b""
        if self.mode[0] == "a":
            at = self._content.size
        if data:
            self._content.write(at, data)
        self._move(at + len(data))
        return len(data)

    def truncate(self, size: int | None = None, /) -> int:
        here = self.tell()
        if (size := here if size is None else size) < 0:
            raise ValueError(f"negative size value {size}")
        self._content.truncate(size if levels.has("growth") else min(size, self._content.size))
        return size

    def flush(self) -> None:
        self.tell()
        if not self._closing:
            self.files.flushed(self.opened)

    def close(self) -> None:
        if not self.closed:
            self._closing = True
            super().close()
            self.files.closed(self.opened)

    __del__ = _close_quietly


class _WriteBuffer(io.BufferedWriter):
    """Small writes cost far less in C. The built-in buffers don't pass a flush on."""

    def flush(self) -> None:
        super().flush()
        self.raw.flush()

    __del__ = _close_quietly


class _RandomBuffer(io.BufferedRandom):
    def flush(self) -> None:
        super().flush()
        self.raw.flush()

    __del__ = _close_quietly


class OpenFiles:
    """The files open for writing. None is lost: each is sent, or its error reaches the snippet or the run."""

    def __init__(self, failures: Failures, deferred: Deferred) -> None:
        self._open: dict[_Opened, None] = {}
        self._failures, self._deferred = failures, deferred
        self._collecting = False
        self.used = False
        """Whether a file has been open for writing since `finish` last left none."""

    def open(
        self, store: Store, path: str, name: Any, mode: str, buffering: int, **text: str | None
    ) -> io.IOBase:
        kind = _check_mode(mode, buffering, text)
        encoding = text["encoding"] = "utf-8" if text["encoding"] in (None, "locale") else text["encoding"]
        # Before anything is created: a wrong encoding or newline must not cost the file its contents.
        io.TextIOWrapper(io.BytesIO(), **text)  # type: ignore[arg-type]
        self.sync(store, path)
        raw: Any
        file: Any
        if kind != "r" or "+" in mode:
            whole = "+" in mode or codecs.lookup(str(encoding)).name in _WITH_MARK
            file = raw = self._writer(store, path, kind, whole)
            raw.mode = kind + "b" + "+" * ("+" in mode)
            if "b" in mode and buffering:
                file = (_RandomBuffer if "+" in mode else _WriteBuffer)(raw)
        else:
            file = io.BufferedReader(raw := _reader(store, path))
        raw.name = name
        if "b" not in mode:
            file = io.TextIOWrapper(file, **text)  # type: ignore[arg-type]
            file.mode = mode
        if isinstance(raw, _Writer):
            raw.opened.file = weakref.ref(file)
            # The collector could otherwise close this before the layer above has flushed into it.
            raw.opened.buffer = None if file is raw else raw
        return file  # type: ignore[no-any-return]

    def flushed(self, opened: _Opened) -> None:
        opened.flushed = True
        if not (opened.draft.replaces or self._collecting):
            self._send(opened.draft)

    def closed(self, opened: _Opened) -> None:
        draft, opened.buffer = opened.draft, None
        if self._collecting:  # That can start anywhere, even inside another call, and not so again in replay.
            opened.collected = True
            return
        self._open.pop(opened, None)
        if draft.replaces:
            draft.attempts.append(attempts.current())
        if draft.abandoned or isinstance(draft.store, PrivateFiles):
            draft.send()
        elif draft.content.writers:  # A mapping of it lives on.
            draft.replaces = False
            self._deferred.add(draft)
        elif draft.replaces and sys.exception() is not None:  # The package may yet get over that, or not.
            self._deferred.add(draft)
        else:
            self._send(draft)

    def sync(self, store: Store, path: str) -> None:
        """Send what has been written at or under `path`, which is about to be looked at."""
        for opened in list(self._open):
            draft = opened.draft
            if draft.store is store and (path == "." or f"{draft.path}/".startswith(f"{path}/")):
                flushed = opened.flushed
                self._flush(opened)
                if draft.replaces and opened in self._open:
                    opened.flushed = flushed  # Unless its package did that, it may be far from whole.
                    if flushed and draft.path == path:
                        self._send(draft)

    def moved(self, store: Store, path: str, target: tuple[Store, str] | None) -> None:
        """An open file follows a rename, and is not brought back after a delete."""
        for draft in (opened.draft for opened in self._open):
            if draft.store is store and draft.path == path:
                draft.store, draft.path = target or (store, path)
                draft.abandoned = target is None
                if draft.store is not store:
                    draft.take_as_stored()

    def finish(self) -> None:
        """Send the files left unclosed."""
        attempts.conclude()
        for opened in list(self._open):
            draft, flushed = opened.draft, opened.flushed
            with suppress(Exception):
                _flush_wrappers(opened)
                self._flush(opened)
                if draft.replaces and opened in self._open and not draft.abandoned:
                    opened.flushed = flushed
                    self._send(draft) if flushed or draft.has_failed() else tell_open(draft.path)
        if self.used and not self._open:
            self.used = False
            gc.callbacks.remove(self._note_collection)

    def abandon(self) -> None:
        """Close without writing: the run that made these changes was stopped."""
        left, self._open = self._open, {}
        for opened in left:
            opened.draft.abandoned = True
            if opened.file and (file := opened.file()):
                with suppress(ValueError):
                    file.close()

    def _send(self, draft: Draft) -> None:
        if draft.has_failed() and not draft.abandoned:
            draft.abandoned = True
            tell_unwritten(draft.path)
        try:
            draft.send()
        except Exception as error:
            note = f"{draft.path} was left unclosed, and was not written. Use `with open(...)`."
            self._failures.add(error, note)
            raise

    def _flush(self, opened: _Opened) -> None:
        if opened.collected:
            opened.collected = False
            self.closed(opened)
        elif file := (opened.file and opened.file()) or opened.buffer:
            # A layer that has been detached has nothing beneath it, and leaves that open.
            attached = getattr(file, "buffer", file) and getattr(file, "raw", file)
            (file if attached else opened.buffer or file).flush()

    def _writer(self, store: Store, path: str, kind: str, whole: bool) -> _Writer:
        old: Content | Lent | None = None
        if isinstance(store, PrivateFiles):
            old = store.open(path, create=kind != "r", exclusive=kind == "x", empty=kind == "w")
        elif kind == "x":
            store.write(path, old := Content(), exclusive=True)
        elif kind == "r":
            old = store.read(path)
        elif kind == "a":
            old = Content()
            if whole:
                with suppress(FileNotFoundError):
                    old = store.read(path)
        draft = Draft(store, path, old, appends=kind == "a")
        if old is None and levels.has("whole writes") and (attempt := attempts.current()).in_package:
            draft.replaces, draft.attempts = True, [attempt]
        writer = _Writer(draft.content)
        writer.files, writer.opened = self, _Opened(draft)
        if kind == "a":
            writer.seek(0, io.SEEK_END)
        self._open[writer.opened] = None
        if not self.used:
            self.used = True
            gc.callbacks.append(self._note_collection)
        return writer

    def _note_collection(self, phase: str, info: object) -> None:
        self._collecting = phase == "start"


def _reader(store: Store, path: str) -> Any:
    found = store.read(path)
    if isinstance(found, Content) and found.key is None:
        return _File(found if levels.has("tmp") else copy_of(found))
    try:
        return io.FileIO(found.open_to_read())
    except OSError as error:
        if error.errno != errno.ESTALE or isinstance(store, PrivateFiles):
            raise
    return _File(store.read_copy(path))


def _flush_wrappers(opened: _Opened) -> None:
    """Flush any text layer that the snippet itself put round a binary file."""
    if opened.file and isinstance(file := opened.file(), io.BufferedIOBase):
        for holder in gc.get_referrers(file):
            if isinstance(holder, io.TextIOWrapper):
                holder.flush()


def _check_mode(mode: str, buffering: int, text: dict[str, str | None]) -> str:
    """Which of r, w, x and a the mode is."""
    letters = set(mode)
    if len(letters) != len(mode) or not letters <= set("rwxabt+"):
        raise ValueError(f"invalid mode: {mode!r}")
    if {"b", "t"} <= letters:
        raise ValueError("can't have text and binary mode at once")
    if len(kinds := letters & set("rwxa")) != 1:
        raise ValueError("must have exactly one of create/read/write/append mode")
    for option, value in text.items():
        if "b" in letters and value is not None:
            raise ValueError(
                f"binary mode doesn't take {'a' if option == 'newline' else 'an'} {option} argument"
            )
    if buffering == 0 and "b" not in letters:
        raise ValueError("can't have unbuffered text I/O")
    return kinds.pop()
