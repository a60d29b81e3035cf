"""The files that one capability keeps in a session's store, encrypted if the session's values are."""

import errno
import io
import re
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any, BinaryIO

from coderuntime.core.journal.cipher import NONCE_BYTES, Cipher, WrongSecret
from coderuntime.core.journal.store import StateFiles

PIECE_BYTES = 1 << 20
_NAME = re.compile(r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}")
_LENGTH = 4
_OVERHEAD = _LENGTH + NONCE_BYTES + 16


class SessionStorage:
    """An encrypted file is a row of pieces, each its length and then its ciphertext, so it can grow."""

    def __init__(self, capability: str, files: Callable[[], StateFiles], cipher: Cipher | None) -> None:
        self._folder, self._files, self._cipher = f"{capability}/", files, cipher
        self._ends: dict[str, tuple[int, int]] = {}
        """Where each file that we wrote ends, in clear and as stored, so that an append reads nothing."""

    @property
    def encrypted(self) -> bool:
        return self._cipher is not None

    def names(self) -> list[str]:
        ours = (name for name in self._files().names() if name.startswith(self._folder))
        return sorted(name.removeprefix(self._folder) for name in ours)

    def open(self, name: str) -> BinaryIO:
        file = self._files().open(path := self._path(name))
        if (cipher := self._cipher) is None:
            return file
        starts = _starts(file)

        def piece_at(position: int) -> tuple[int, bytes]:
            start = starts[index := bisect_right(starts, position) - 1]
            file.seek(start + index * _OVERHEAD + _LENGTH)
            try:
                data = file.read(starts[index + 1] - start + _OVERHEAD - _LENGTH)
                return start, cipher.decrypt(data, self._about(start))
            except WrongSecret:  # The secret was checked when the session opened.
                raise OSError(errno.EBADMSG, "its copy in the store is damaged") from None

        return io.BufferedReader(PieceReader(path, starts[-1], piece_at, file.close))

    def write(self, name: str, blocks: Iterable[bytes], *, at: int = 0) -> None:
        path, cipher = self._path(name), self._cipher
        if cipher is None:
            return self._files().write(path, blocks, at=at)
        end, stored = self._ends.pop(name, (0, 0)) if at else (0, 0)
        if end != at:
            with self._files().open(path) as file:
                index = bisect_right(starts := _starts(file), at) - 1
            end, stored = starts[index], starts[index] + index * _OVERHEAD
            with self.open(name) as file:  # The part of a piece that stays is written again.
                file.seek(end)
                blocks = chain([file.read(at - end)], blocks)

        def encrypted() -> Iterator[bytes]:
            nonlocal end, stored
            for piece in in_pieces(blocks):
                yield len(piece).to_bytes(_LENGTH) + cipher.encrypt(piece, self._about(end))
                end, stored = end + len(piece), stored + len(piece) + _OVERHEAD

        self._ends.pop(name, None)
        self._files().write(path, encrypted(), at=stored)
        self._ends[name] = end, stored

    def rename(self, name: str, new_name: str) -> None:
        self._ends.pop(name, None)
        self._ends.pop(new_name, None)
        self._files().rename(self._path(name), self._path(new_name))

    def remove(self, name: str) -> None:
        self._ends.pop(name, None)
        self._files().remove(self._path(name))

    def _path(self, name: str) -> str:
        if not _NAME.fullmatch(name):
            raise ValueError(f"{name!r} can't name a stored file. Use up to 128 letters, digits, _, - and .")
        return self._folder + name

    def _about(self, start: int) -> bytes:
        return f"{self._folder}{start}".encode()


class PieceReader(io.RawIOBase):
    """A file that is stored in pieces. `piece_at` gives the one around a position, and where it starts."""

    def __init__(
        self,
        name: str,
        size: int,
        piece_at: Callable[[int], tuple[int, bytes]],
        on_close: Callable[[], None] = lambda: None,
    ) -> None:
        self.name, self._size, self._piece_at, self._on_close = f"state/{name}", size, piece_at, on_close
        self._position, self._start, self._piece = 0, 0, b""

    def readable(self) -> bool:
        return True

    seekable = readable

    def seek(self, offset: int, whence: int = 0, /) -> int:
        self._position = max((0, self._position, self._size)[whence] + offset, 0)
        return self._position

    def readinto(self, buffer: Any, /) -> int:
        if self._position >= self._size:
            return 0
        if not 0 <= self._position - self._start < len(self._piece):
            self._start, self._piece = self._piece_at(self._position)
        part = memoryview(self._piece)[self._position - self._start :][: len(buffer)]
        buffer[: len(part)] = part
        self._position += len(part)
        return len(part)

    def close(self) -> None:
        self._on_close()
        super().close()


def in_pieces(blocks: Iterable[bytes]) -> Iterator[memoryview]:
    for block in blocks:
        yield from (memoryview(block)[at : at + PIECE_BYTES] for at in range(0, len(block), PIECE_BYTES))


def open_place(place: str, storage_of: Callable[[str], SessionStorage]) -> BinaryIO:
    """The file that was at a path ending in `state/<capability>/<name>`, wherever the session is now."""
    match place.split("/")[-3:]:
        case ["state", capability, name] if capability.isidentifier() and _NAME.fullmatch(name):
            return storage_of(capability).open(name)
    raise FileNotFoundError(errno.ENOENT, "not in the session's store")


def _starts(file: BinaryIO) -> list[int]:
    """Where each piece starts in clear, and where the last ends. One that a crash cut short is left out."""
    starts, at, size = [0], 0, file.seek(0, io.SEEK_END)
    while file.seek(at) < size and (length := int.from_bytes(file.read(_LENGTH))):
        if length > PIECE_BYTES or (at := at + length + _OVERHEAD) > size:
            break
        starts.append(starts[-1] + length)
    return starts
