"""`open` and the file functions of `os`, routed. pathlib, glob, shutil and pandas are all built on these."""

import builtins
import errno
import io
import operator
import os
import posixpath
import stat as modes
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import blake2b
from typing import Any, Self

from coderuntime.core.errors import PermissionDenied
from coderuntime.core.isolation.confinement import CHANNEL_FD
from coderuntime.worker import attempts, levels, machine
from coderuntime.worker.contents import Content
from coderuntime.worker.native import native
from coderuntime.worker.routing import WORKSPACE, router
from coderuntime.worker.scratch import scratch
from coderuntime.worker.stores import Facts, PrivateFiles, Store, Workspace, os_error

_real_open = io.open
USUAL_MODE = 0o644
_FIRST_PARAMETERS = {"makedirs": "name", "rename": "src", "replace": "src", "realpath": "filename"}


class _NotInTmp(PermissionDenied, FileNotFoundError):
    """Code that expects a missing file catches it too."""


_NotInTmp.__name__ = _NotInTmp.__qualname__ = "FileNotFoundError"


def install() -> None:
    """Replace the real functions, before the libraries that keep references to them are loaded."""
    vars(builtins)["open"] = vars(io)["open"] = _Builtin(routed_open, _real_open)
    for function in (listdir, scandir, stat):
        _replace(os, function.__name__, function, reading=True)
    for change in (mkdir, makedirs, remove, rmdir, rename, chdir, chmod, chown, utime):
        _replace(os, change.__name__, change)
    _replace(os, "lstat", stat, reading=True)
    _replace(os, "access", access, reading=True)
    _replace(os, "unlink", remove)
    _replace(os, "replace", rename)
    _replace(os, "statvfs", _statvfs(os.statvfs))
    for name in ("open", "readlink", "truncate"):
        _replace(os, name, _unsupported(name), reading=name in ("open", "readlink"))
    # caps.fs follows links itself, so there are none to see here.
    _replace(posixpath, "islink", lambda *where: False, reading=True)
    _replace(posixpath, "realpath", realpath, reading=True)
    getcwd = os.getcwd
    vars(os)["getcwd"] = _Builtin(lambda: router.cwd if router.gate else getcwd(), getcwd)


class _Builtin:
    """Stands for a built-in function. Like one, it is not bound when a class keeps it as an attribute."""

    def __init__(self, function: Callable[..., Any], real: Callable[..., Any]) -> None:
        self._function = function
        self.__name__ = self.__qualname__ = real.__name__
        self.__doc__ = real.__doc__

    def __call__(self, *args: Any, **options: Any) -> Any:
        return self._function(*args, **options)

    def __repr__(self) -> str:
        return f"<built-in function {self.__name__}>"


def _replace(module: object, name: str, routed: Callable[..., Any], *, reading: bool = False) -> None:
    real = getattr(module, name)
    keyword = _FIRST_PARAMETERS.get(name, "path")

    def dispatch(*args: Any, **options: Any) -> Any:
        if not args and keyword in options:
            args = (options.pop(keyword),)
        if name in ("listdir", "scandir") and args in ((), (None,)):
            args = (".",)
        place = router.locate(args[0], reading=reading) if args and options.get("dir_fd") is None else None
        if place is None or (name == "open" and scratch.inline):  # That one is answered as native code is.
            return real(*args, **options)
        # Formatting a traceback looks for the sources of compiled modules, by relative paths.
        if sys._getframe(2).f_globals.get("__name__") == "linecache":
            raise os_error(errno.ENOENT, args[0])
        router.open_files.sync(*place)
        return routed(*place, *args, **options)

    setattr(module, name, _Builtin(dispatch, real))


def routed_open(
    file: Any,
    mode: str = "r",
    buffering: int = -1,
    encoding: str | None = None,
    errors: str | None = None,
    newline: str | None = None,
    closefd: bool = True,
    opener: Any = None,
) -> Any:
    if isinstance(file, int) and router.running:
        require_file(file)
    place = router.locate(file, reading=set(mode) <= set("rbt"))
    if place is None or (opener is not None and scratch.inline):
        return _real_open(file, mode, buffering, encoding, errors, newline, closefd, opener)
    store, path = place
    if os.fsdecode(file).endswith("/") and not set(mode) <= set("rbt"):
        raise os_error(errno.EISDIR, os.fspath(file))
    probing = path.startswith(("/proc/", "/sys/")) and _called_by_package()
    if probing or path == os.devnull:  # Sizing up the machine is no attempt by the snippet to be logged.
        if (data := machine.read(path) if levels.has("machine") or not probing else None) is None:
            raise os_error(errno.ENOENT, path)
        (store := PrivateFiles()).write(path, Content(data))
    elif router.gate and store is router.temporary and posixpath.dirname(path) not in router.temporary:
        _refuse_hosts_folder(router.gate, path, set(mode) <= set("rbt"))
    elif router.gate and store is router.gate:
        router.gate.require(path)
        if router.is_outside(store, path) and not set(mode) <= set("rbt"):
            store.write(path, Content(), exclusive=True)  # Certain to be refused, so let that happen here.
    text = {"encoding": encoding, "errors": errors, "newline": newline}
    return router.open_files.open(store, path, os.fspath(file), mode, buffering, **text)


def _refuse_hosts_folder(gate: Workspace, path: str, reading: bool) -> None:
    """A folder under /tmp that the session did not make may be the host's, so the attempt is logged."""
    if levels.has("tmp"):
        with suppress(PermissionDenied):
            gate.read(path) if reading else gate.write(path, Content(), exclusive=True)
        message = "No such folder. /tmp is private to this session, and has only what the session made there"
        raise _NotInTmp(errno.ENOENT, message, path)


def require_file(descriptor: int) -> None:
    if descriptor <= CHANNEL_FD or not scratch.inline:
        raise OSError(errno.EBADF, "files can't be opened by descriptor. Use a path, or sys.stdout")


def for_files(function: Callable[..., Any]) -> Callable[..., Any]:
    """The function, kept from the channel and the standard streams."""

    def checked(fd: Any, *args: Any, **options: Any) -> Any:
        require_file(fd if isinstance(fd, int) else fd.fileno())
        return function(fd, *args, **options)

    return checked


def inode_of(path: str) -> int:
    return int.from_bytes(blake2b(os.fsencode(path), digest_size=7).digest())


def stat(store: Store, path: str, given: Any, **options: Any) -> os.stat_result:
    if router.is_outside(store, path):  # Libraries probe /etc and the like. Nothing is there.
        raise os_error(errno.ENOENT, os.fspath(given))
    if scratch.inline and attempts.current().in_package:  # It sees what its own native code does.
        with scratch.channel.lock:
            found = native.stat(store, path)
    else:
        found = store.stat(path)
    is_folder, size, modified, bits = Facts(False, found.size) if isinstance(found, Content) else found
    kind, usual = (modes.S_IFDIR, 0o755) if is_folder else (modes.S_IFREG, USUAL_MODE)
    mode = kind | (usual if bits is None else bits)
    times: dict[str, float] = {}
    for name in ("st_atime", "st_mtime", "st_ctime"):
        times |= {name: modified, f"{name}_ns": round(modified * 1e6) * 1000}
    return os.stat_result((mode, inode_of(path), 0, 1, 0, 0, size, *[int(modified)] * 3), times)


def access(store: Store, path: str, given: Any, mode: int, **options: Any) -> bool:
    try:
        return not mode & 0o7 & ~(stat(store, path, given).st_mode >> 6)
    except OSError:
        return False


def _statvfs(real: Callable[..., Any]) -> Callable[..., Any]:
    def statvfs(store: Store, path: str, given: Any) -> Any:
        """The only room that a session can know of is its limit."""
        if not levels.has("tmp"):
            return real(given)
        if path != "/":
            stat(store, path, given)
        blocks = scratch.setup.disk_mb * 256
        free = max(blocks - router.temporary.total // 4096, 0)
        return os.statvfs_result((4096, 4096, blocks, free, free, 0, 0, 0, 0, 255))

    return statvfs


def realpath(store: Store, path: str, given: Any, *, strict: object = False) -> Any:
    if strict and isinstance(strict, int):  # Not os.path.ALLOW_MISSING, which tarfile passes.
        stat(store, path, given)
    return posixpath.abspath(given)


def listdir(store: Store, path: str, given: Any) -> list[Any]:
    names = store.names(path)
    return [*map(os.fsencode, names)] if isinstance(os.fspath(given), bytes) else names


class DirEntry:
    def __init__(self, folder: Any, name: Any, folders: Callable[[], set[str]]) -> None:
        self.name, self.path, self._folders = name, posixpath.join(folder, name), folders

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.fsdecode(self.name) in self._folders()

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return not self.is_dir()

    def is_symlink(self) -> bool:
        return False

    is_junction = is_symlink

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path)

    def inode(self) -> int:
        return self.stat().st_ino

    def __fspath__(self) -> Any:
        return self.path

    def __repr__(self) -> str:
        return f"<DirEntry {self.name!r}>"


class scandir:
    def __init__(self, store: Store, path: str, given: Any) -> None:
        folders = cache(lambda: store.folders(path))
        self._entries = iter([DirEntry(given, name, folders) for name in listdir(store, path, given)])

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> DirEntry:
        return next(self._entries)

    __enter__ = __iter__

    def close(self, *error: object) -> None:
        self._entries = iter(())

    __exit__ = close


def mkdir(store: Store, path: str, given: Any, mode: int = 0o777) -> None:
    makedirs(store, path, given)


def makedirs(store: Store, path: str, given: Any, mode: int = 0o777, exist_ok: bool = False) -> None:
    if not exist_ok and _peek(store, path):
        raise os_error(errno.EEXIST, os.fspath(given))
    if path != ".":
        store.mkdir(path)


def remove(store: Store, path: str, given: Any, dir_fd: None = None) -> None:
    if (facts := _peek(store, path)) and facts.is_folder:
        raise os_error(errno.EISDIR, os.fspath(given))
    store.delete(path)
    router.moved(store, path, None)


def rmdir(store: Store, path: str, given: Any, dir_fd: None = None) -> None:
    if (facts := _peek(store, path)) and not facts.is_folder:
        raise os_error(errno.ENOTDIR, os.fspath(given))
    store.delete(path)


def rename(store: Store, path: str, given: Any, dst: Any) -> None:
    if (place := router.locate(dst)) is None:
        raise os_error(errno.EXDEV, dst)
    other, target = place
    if os.fsdecode(dst).endswith("/") and (facts := _peek(store, path)) and not facts.is_folder:
        raise os_error(errno.ENOTDIR, os.fspath(dst))
    router.open_files.sync(other, target)
    if other is store:
        store.move(path, target)
    elif store is router.temporary and not store.stat(path).is_folder:
        other.write(target, router.temporary.read(path))
        if (mode := store.stat(path).mode) not in (None, USUAL_MODE):
            other.chmod(target, mode or 0)
        store.delete(path)
    else:
        raise os_error(errno.EXDEV, os.fspath(given))
    router.moved(store, path, place)


def chmod(store: Store, path: str, given: Any, mode: int, **options: Any) -> None:
    if not levels.has("modes"):
        raise _not_available("chmod", path)
    store.chmod(path, operator.index(mode))


def utime(store: Store, path: str, given: Any, times: Any = None, *, ns: Any = None, **options: Any) -> None:
    if not levels.has("modes"):
        raise _not_available("utime", path)
    if times is not None and ns is not None:
        raise ValueError("utime: you may specify either 'times' or 'ns' but not both")
    if (pair := times if ns is None else ns) is None:
        return store.utime(path, None, None)
    if not isinstance(pair, tuple) or len(pair) != 2:
        raise TypeError("utime: the times must be a tuple of two numbers, (accessed, modified)")
    accessed, modified = (float(each / (1 if ns is None else 10**9)) for each in pair)
    store.utime(path, modified, accessed)


def chown(store: Store, path: str, given: Any, uid: int, gid: int, **options: Any) -> None:
    """If tarfile can't leave the owner as it is, it does not go on to the mode and time."""
    if (uid, gid) != (-1, -1) or not levels.has("modes"):
        raise _not_available("chown", path)


def chdir(store: Store, path: str, given: Any) -> None:
    if not modes.S_ISDIR(stat(store, path, given).st_mode):
        raise os_error(errno.ENOTDIR, os.fspath(given))
    router.cwd = posixpath.normpath(posixpath.join(WORKSPACE, path))


def _called_by_package() -> bool:
    """Whether the caller of `open` is a library asking on its own account."""
    home = str(sys._getframe(3).f_globals.get("__name__"))
    return home.partition(".")[0] not in {"__main__", *sys.stdlib_module_names} and home != "pandas.io.common"


def _peek(store: Store, path: str) -> Facts | None:
    """What is at `path`, if anything is and the policy lets us know."""
    if not router.is_outside(store, path):
        with suppress(OSError):
            return store.stat(path)
    return None


def _unsupported(name: str) -> Callable[..., Any]:
    def refuse(store: Store, path: str, *args: Any, **options: Any) -> None:
        raise _not_available(name, path)

    return refuse


def _not_available(name: str, path: str) -> OSError:
    have = "no owners or links" if levels.has("modes") else "only names and contents"
    return OSError(errno.ENOTSUP, f"{name} is not available: files here have {have}", path)
