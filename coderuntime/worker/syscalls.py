"""Answer the system calls that `traps.py` catches: read their arguments, and write what the kernel would.

Each function gives the call's result, or None to make the real call, on which the confinement rules as ever.
"""

import ctypes
import encodings
import errno
import fcntl
import hashlib
import os
import posixpath
import struct
from collections.abc import Callable
from itertools import count
from typing import Any

from coderuntime.worker import attempts, machine, traps
from coderuntime.worker.contents import Content
from coderuntime.worker.files import inode_of
from coderuntime.worker.native import Place, native
from coderuntime.worker.routing import WORKSPACE, router
from coderuntime.worker.scratch import FIRST_WATCHED, scratch
from coderuntime.worker.stores import Facts, Store, os_error
from coderuntime.worker.tape import REAL_MONOTONIC_NS

_HERE, _REMOVE_FOLDER, _BY_DESCRIPTOR, _NO_REPLACE = -100, 0x200, 0x1000, 1
_STAND_INS = {False: os.fsencode(encodings.__file__), True: os.fsencode(encodings.__path__[0])}
# Where each struct has the inode, the size and the time of change.
_STAT, _STATX = (8, 48, 88), (32, 40, 112)
_RANDOM, _RANDOM_BYTES = "/dev/urandom", 4096
_TOO_SMALL, _NOT_A_LINK = -errno.ERANGE, -errno.EINVAL
_draws = count()


class _Folder:
    """What a descriptor for a folder leads to. The real one behind it is a folder of the standard library."""

    def __init__(self, place: Place) -> None:
        self.place = place
        self.unread: list[tuple[str, bool]] | None = None

    def opened(self) -> None: ...
    def closed(self) -> None: ...


def _path(folder: int, address: int) -> str:
    """From the root of the worker's own tree, or empty where the path is the kernel's business."""
    path = os.fsdecode(ctypes.string_at(address)) if address else ""
    if path[:1] == "<" and path[-1] == ">":  # Python looks for the source of "<string>" to quote an error.
        raise os_error(errno.ENOENT, path)
    if path[:1] in ("", "/"):
        return path
    if ctypes.c_int(folder).value == _HERE:
        return posixpath.join(router.cwd, path)
    owner = scratch.watched.get(folder)
    return posixpath.join(WORKSPACE, owner.place[1], path) if isinstance(owner, _Folder) else ""


def _looking(answer: Callable[..., int]) -> Callable[..., int | None]:
    """For a call that changes nothing. Of the host's own files, only installed ones are there."""

    def look(folder: int, address: int, *rest: int) -> int | None:
        path = _path(folder, address)
        if not path or router.leads_to_installed(path) or (place := native.route(path, True)) is None:
            return None
        if (data := machine.read(posixpath.normpath(path))) is not None:
            return answer(Facts(False, len(data)), *rest)
        if router.is_outside(*place) or not router.has(place[0]):
            return -errno.ENOENT
        with scratch.channel.lock:
            return answer(native.stat(*place), *rest, path=place[1])

    return look


def _changing(answer: Callable[..., Any]) -> Callable[..., int | None]:
    def change(folder: int, address: int, *rest: int) -> int | None:
        if not (path := _path(folder, address)) or (place := native.route(path, False)) is None:
            return None
        with scratch.channel.lock:
            return answer(*place, *rest) or 0

    return change


def _open(folder: int, address: int, flags: int, *_: int) -> int | None:
    writes = bool(flags & (os.O_ACCMODE | os.O_CREAT | os.O_TRUNC))
    if not (path := _path(folder, address)) or (place := native.route(path, not writes)) is None:
        return None
    if flags & os.O_TMPFILE == os.O_TMPFILE:
        return -errno.EOPNOTSUPP
    data = _random_bytes(_RANDOM_BYTES) if path == _RANDOM else machine.read(posixpath.normpath(path))
    if data is None and router.is_outside(*place) and not writes:
        return -errno.ENOENT
    with scratch.channel.lock:
        if data is not None:
            return Content(data).open_to_read()
        if flags & os.O_DIRECTORY:
            return _open_folder(place) if native.is_folder(*place) else -errno.ENOTDIR
        if writes:
            return native.open_to_write(*place, flags)
        try:
            return native.open_to_read(*place)
        except IsADirectoryError:
            return _open_folder(place)


def _open_folder(place: Place) -> int:
    descriptor = traps.real("open", _STAND_INS[True], os.O_DIRECTORY)
    try:
        return scratch.watch(descriptor, _Folder(place))
    finally:
        os.close(descriptor)


def _describe(found: Content | Facts, path: str, call: Callable[..., int], at: int, layout: Any) -> int:
    """Have the kernel fill in the struct, for the file itself if it is on disk, or else for a stand-in."""
    if isinstance(found, Content) and found.key is not None:
        return call(found.descriptor, b"", _BY_DESCRIPTOR)
    facts = Facts(False, found.size) if isinstance(found, Content) else found
    if (result := call(_HERE, _STAND_INS[facts.is_folder], 0)) == 0:
        for offset, value in zip(layout, (inode_of(path), facts.size, int(facts.modified)), strict=True):
            ctypes.c_int64.from_address(at + offset).value = value
        ctypes.c_uint32.from_address(at + layout[2] + 8).value = int(facts.modified % 1 * 1e9)
    return result


@_looking
def _stat(found: Content | Facts, at: int, *_: int, path: str = "") -> int:
    return _describe(
        found, path, lambda fd, name, how: traps.real("newfstatat", fd, name, at, how), at, _STAT
    )


@_looking
def _statx(found: Content | Facts, _: int, mask: int, at: int, *rest: int, path: str = "") -> int:
    return _describe(
        found, path, lambda fd, name, how: traps.real("statx", fd, name, how, mask, at), at, _STATX
    )


def _access(folder: int, address: int, mode: int, *_: int) -> int | None:
    """The confinement has no `access`, so an installed file is looked at in its place."""
    if (result := _stat(folder, address, ctypes.addressof(room := ctypes.create_string_buffer(256)))) is None:
        return traps.real("newfstatat", folder, address, room, 0)
    return result


def _readlink(folder: int, address: int, *_: int) -> int:
    """caps.fs follows links itself, so there are none to see."""
    return _access(folder, address, os.F_OK) or _NOT_A_LINK


@_changing
def _rename(store: Store, path: str, folder: int, address: int, flags: int = 0, *_: int) -> int:
    if flags & ~_NO_REPLACE or (target := native.route(_path(folder, address) or "/", False)) is None:
        return -errno.EINVAL
    native.rename(store, path, *target, exclusive=bool(flags))
    return 0


def _getcwd(at: int, room: int, *_: int) -> int:
    if len(path := os.fsencode(router.cwd) + b"\0") > room:
        return _TOO_SMALL
    ctypes.memmove(at, path, len(path))
    return len(path)


def _list(descriptor: int, at: int, room: int, *_: int) -> int | None:
    if not isinstance(folder := scratch.watched.get(descriptor), _Folder):
        return None
    if folder.unread is None:
        with scratch.channel.lock:
            folder.unread = [*reversed(native.entries(*folder.place).items())]
    records = b""
    while folder.unread:
        name, is_folder = folder.unread[-1]
        size = (20 + len(os.fsencode(name)) + 7) // 8 * 8
        if len(records) + size > room:
            break
        head = struct.pack("=QqHB", inode_of(name), len(folder.unread), size, 4 if is_folder else 8)
        records += (head + os.fsencode(name)).ljust(size, b"\0")
        folder.unread.pop()
    ctypes.memmove(at, records, len(records))
    return len(records)


def _random_bytes(size: int) -> bytes:
    """From the session's seed, so that a resume makes the very database that an approver was asked about."""
    if not attempts.on_main_thread():  # Threads come in any order, and must not shift the main one's draws.
        return hashlib.shake_256(b"%b%d" % (scratch.setup.seed, REAL_MONOTONIC_NS())).digest(size)
    return hashlib.shake_256(b"%bnative %d" % (scratch.setup.seed, next(_draws))).digest(size)


def _getrandom(at: int, size: int, *_: int) -> int:
    ctypes.memmove(at, _random_bytes(size), size)
    return size


def _affinity(thread: int, size: int, at: int, *_: int) -> int:
    """The confinement lets a thread ask only as 0. A library that is refused may count no cores at all."""
    ctypes.memmove(at, (2 ** machine.cores() - 1).to_bytes(size, "little"), size)
    return size


def _close(descriptor: int, raising: bool) -> None:
    if (owner := scratch.watched.pop(descriptor, None)) is not None:
        owner.closed()
        if isinstance(owner, Content):
            native.closing(owner, raising)


def _copy(descriptor: int, *_: int) -> int | None:
    if (owner := scratch.watched.get(descriptor)) is None:
        return None
    if (copy := traps.real("fcntl", descriptor, fcntl.F_DUPFD_CLOEXEC, FIRST_WATCHED)) >= 0:
        scratch.watched[copy] = owner
        owner.opened()
    return copy


def _fcntl(descriptor: int, command: int, at: int, *_: int) -> int | None:
    if command != fcntl.F_GETLK:
        return _copy(descriptor)
    ctypes.c_short.from_address(at).value = fcntl.F_UNLCK  # No lock is real, so none is in the way.
    return 0


@_changing
def _mkdir(store: Store, path: str, *_: int) -> None:
    native.mkdir(store, path)


@_changing
def _remove(store: Store, path: str, how: int, *_: int) -> None:
    (native.rmdir if how & _REMOVE_FOLDER else native.unlink)(store, path)


_WATCHED = (0, "GE", FIRST_WATCHED)

ANSWERS: dict[str, Callable[..., int | None]] = {
    "open": lambda *args: _open(_HERE, *args),
    "creat": lambda path, *_: _open(_HERE, path, os.O_CREAT | os.O_WRONLY | os.O_TRUNC),
    "openat": _open,
    "stat": lambda *args: _stat(_HERE, *args),
    "lstat": lambda *args: _stat(_HERE, *args),
    "newfstatat": _stat,
    "statx": _statx,
    "access": lambda *args: _access(_HERE, *args),
    "faccessat": _access,
    "faccessat2": _access,
    "readlink": lambda *args: _readlink(_HERE, *args),
    "readlinkat": _readlink,
    "mkdir": lambda *args: _mkdir(_HERE, *args),
    "mkdirat": _mkdir,
    "unlink": lambda path, *_: _remove(_HERE, path, 0),
    "rmdir": lambda path, *_: _remove(_HERE, path, _REMOVE_FOLDER),
    "unlinkat": _remove,
    "rename": lambda source, target, *_: _rename(_HERE, source, _HERE, target),
    "renameat": lambda *args: _rename(*args[:4]),
    "renameat2": _rename,
    "getcwd": _getcwd,
    "getdents64": _list,
    "getrandom": _getrandom,
    "sched_getaffinity": _affinity,
    "close": _close,
    "dup": _copy,
    "fcntl": _fcntl,
}
ONLY_IF: dict[str, list[list[tuple[Any, ...]]]] = {
    "newfstatat": [[(3, "MASKED_EQ", _BY_DESCRIPTOR, 0)]],  # Some C libraries make `fstat` of this.
    "statx": [[(2, "MASKED_EQ", _BY_DESCRIPTOR, 0)]],
    # As DuckDB asks for a seed. To catch more would make every new thread wait for the interpreter.
    "getrandom": [[(1, "EQ", 8), (2, "EQ", 0)]],
    # Not the smaller set with which each new thread of Rust's asks, for the same reason.
    "sched_getaffinity": [[(0, "NE", 0), (1, "EQ", 128)]],
    **{name: [[_WATCHED]] for name in ("getdents64", "close", "dup")},
    "fcntl": [
        [_WATCHED, (1, "EQ", fcntl.F_DUPFD)],
        [_WATCHED, (1, "EQ", fcntl.F_DUPFD_CLOEXEC)],
        [(1, "EQ", fcntl.F_GETLK)],
    ],
}
"""For the calls that are not always caught, each set of conditions under which they are."""


def install() -> None:
    machine.remember_maps()
    traps.install({name: ONLY_IF.get(name, [[]]) for name in ANSWERS}, _answer, scratch.channel)


def _answer(name: str, args: list[int], raising: bool) -> int | None:
    if not (scratch.inline and scratch.channel.running) and name != "close":
        return None
    try:
        return ANSWERS[name](args[0], raising) if name == "close" else ANSWERS[name](*args)
    except Exception as error:
        return -native.errno_for(error)
