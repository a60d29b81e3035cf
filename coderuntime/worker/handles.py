"""File objects over a store. A file is read whole when opened, and written when flushed or closed.

Opening for writing sends nothing: an approver who passed an empty write and refused the real one would
have emptied the file.
"""

import codecs
import gc
import io
import weakref
from contextlib import suppress
from typing import Any

from coderuntime.worker.stores import Store
from coderuntime.worker.tracebacks import reached_snippet

_WITH_MARK = ("utf-8-sig", "utf-16", "utf-32")


class _Contents(io.BytesIO):
    name: Any
    mode: str

    def fileno(self) -> int:
        raise io.UnsupportedOperation("this file has no descriptor. Use its read() and write()")


class _Draft:
    """What the store has of a file being written, so that each flush sends only what is new."""

    def __init__(self, store: Store, path: str, stored: bytes | None, appends: bool) -> None:
        self.store, self.path = store, path
        self.file: weakref.ref[Any] | None = None
        self.buffer: _Writer | None = None
        self.last: bytes | None = None
        """The contents of a file that the garbage collector closed."""
        self.abandoned = False
        self._stored = self._tried = stored
        self._appends = appends
        if appends and not stored:
            self._tried = None  # Opening creates the file, even if nothing is written.

    def send(self, data: bytes) -> None:
        if data == self._tried or self.abandoned:
            return
        self._tried, stored = data, self._stored
        if stored is not None and (stored or self._appends) and data.startswith(stored):
            self.store.write(self.path, data[len(stored) :], append=True)
        elif self._appends and not stored:
            raise io.UnsupportedOperation("open the file with mode 'r+' to change what it already holds")
        else:
            self.store.write(self.path, data)
        self._stored = data


class _Writer(_Contents):
    draft: _Draft
    files: "OpenFiles"

    def readable(self) -> bool:
        return "+" in self.mode

    def read(self, size: int | None = -1, /) -> bytes:
        if not self.readable():
            raise io.UnsupportedOperation("read")
        return super().read(size)

    def flush(self) -> None:
        self.files.send(self.draft, self.getvalue())

    def close(self) -> None:
        if not self.closed:
            try:
                self.flush()
            finally:
                super().close()
                self.files.forget(self.draft)

    def __del__(self) -> None:
        with suppress(Exception):  # OpenFiles keeps the error, and fails the run with it.
            self.close()


class _Appender(_Writer):
    def write(self, data: Any, /) -> int:
        self.seek(0, io.SEEK_END)
        return super().write(data)


class OpenFiles:
    """The files open for writing. None is lost: each is sent, or its error reaches the snippet or the run."""

    def __init__(self) -> None:
        self._drafts: dict[_Draft, None] = {}
        self._failures: list[tuple[Exception, str]] = []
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
        raw: _Contents
        if kind == "r" and "+" not in mode:
            raw = _Contents(store.read(path))
            file: Any = io.BufferedReader(raw)
        else:
            whole = "+" in mode or codecs.lookup(str(encoding)).name in _WITH_MARK
            file = raw = self._writer(store, path, kind, whole)
        raw.name, raw.mode = name, kind + "b" + "+" * ("+" in mode)
        if "b" not in mode:
            file = io.TextIOWrapper(file, **text)  # type: ignore[arg-type]
            file.mode = mode
        if isinstance(raw, _Writer):
            raw.draft.file = weakref.ref(file)
            # The collector could otherwise close the buffer before the text layer has flushed into it.
            raw.draft.buffer = None if file is raw else raw
        return file  # type: ignore[no-any-return]

    def send(self, draft: _Draft, data: bytes) -> None:
        if self._collecting:  # That can start anywhere, even inside another call, and not so again in replay.
            draft.last = data
            return
        try:
            draft.send(data)
        except Exception as error:
            self._failures.append((error, draft.path))
            raise

    def handled(self, error: Exception) -> None:
        """Our own code has dealt with this failure, so it need not end the run."""
        self._failures = [each for each in self._failures if each[0] is not error]

    def forget(self, draft: _Draft) -> None:
        draft.buffer = None
        if draft.last is None:
            self._drafts.pop(draft, None)

    def sync(self, store: Store, path: str) -> None:
        """Send what has been written at or under `path`, which is about to be looked at."""
        for draft in list(self._drafts):
            if draft.store is store and (path == "." or f"{draft.path}/".startswith(f"{path}/")):
                self._flush(draft)

    def moved(self, store: Store, path: str, target: tuple[Store, str] | None) -> None:
        """An open file follows a rename, and is not brought back after a delete."""
        for draft in self._drafts:
            if draft.store is store and draft.path == path:
                draft.store, draft.path = target or (store, path)
                draft.abandoned = target is None

    def finish(self) -> None:
        """Send the files left unclosed, and raise the first failure that the snippet never saw."""
        for draft in list(self._drafts):
            with suppress(Exception):
                _flush_wrappers(draft)
                self._flush(draft)
        if self.used and not self._drafts:
            self.used = False
            gc.callbacks.remove(self._note_collection)
        failures, self._failures = self._failures, []
        for error, path in failures:
            if not reached_snippet(error):
                error.add_note(f"{path} was left unclosed, and was not written. Use `with open(...)`.")
                raise error

    def abandon(self) -> None:
        """Close without writing: the run that made these changes was stopped."""
        drafts, self._drafts, self._failures = self._drafts, {}, []
        for draft in drafts:
            draft.abandoned = True
            if draft.file and (file := draft.file()):
                with suppress(ValueError):
                    file.close()

    def _flush(self, draft: _Draft) -> None:
        if (data := draft.last) is not None:
            draft.last = None
            del self._drafts[draft]
            self.send(draft, data)
        elif file := (draft.file and draft.file()) or draft.buffer:
            # A detached text layer has no buffer, and leaves the one beneath it open.
            (file if getattr(file, "buffer", file) else draft.buffer or file).flush()

    def _writer(self, store: Store, path: str, kind: str, whole: bool) -> _Writer:
        stored = None
        if kind == "x":
            store.write(path, stored := b"", exclusive=True)
        elif kind == "r":
            stored = store.read(path)
        elif kind == "a":
            stored = b""
            if whole:
                with suppress(FileNotFoundError):
                    stored = store.read(path)
        writer = (_Appender if kind == "a" else _Writer)(stored or b"")
        if kind == "a":
            writer.seek(0, io.SEEK_END)
        writer.files, writer.draft = self, _Draft(store, path, stored, kind == "a")
        self._drafts[writer.draft] = None
        if not self.used:
            self.used = True
            gc.callbacks.append(self._note_collection)
        return writer

    def _note_collection(self, phase: str, info: object) -> None:
        self._collecting = phase == "start"


def _flush_wrappers(draft: _Draft) -> None:
    """Flush any text layer that the snippet itself put round a binary file."""
    if draft.file and isinstance(file := draft.file(), _Writer):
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
