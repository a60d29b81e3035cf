"""The parts of shutil, pathlib and tempfile that use descriptors or metadata, redone on routed files."""

import os
import pathlib
import shutil
import stat
import sys
import tempfile
from contextlib import suppress
from itertools import count
from typing import Any, Self

from coderuntime.worker import levels
from coderuntime.worker.files import USUAL_MODE
from coderuntime.worker.routing import WORKSPACE, router

_numbers = count(1)


def install() -> None:
    """Call this once libraries are loaded: some need real temporary files to start."""
    vars(shutil).update(copyfile=_copyfile, copymode=_copymode, copystat=_copystat, _use_fd_functions=False)
    vars(shutil).update(copy=_copy, copy2=_copy2)
    if sys.version_info >= (3, 13):
        vars(shutil)["_rmtree_impl"] = vars(shutil)["_rmtree_unsafe"]
    if sys.version_info[:2] == (3, 13):  # Only there does pathlib keep its own references to these.
        globber = vars(sys.modules["glob"])["_StringGlobber"]
        globber.scandir, globber.lstat = os.scandir, os.lstat
    for module, name in (("bz2", "_builtin_open"), ("tarfile", "bltn_open")):
        if module in sys.modules:
            setattr(sys.modules[module], name, open)
    if sys.version_info >= (3, 14):
        vars(pathlib)["_copy_info" if "_copy_info" in vars(pathlib) else "copy_info"] = _copy_info
        vars(sys.modules["pathlib._os"]).update(_ficlone=None, _copy_file_range=None, _sendfile=None)
    pathlib.Path.touch = _touch  # type: ignore[method-assign,assignment]
    vars(tempfile).update(NamedTemporaryFile=TemporaryFile, TemporaryFile=TemporaryFile, mkdtemp=_mkdtemp)
    vars(tempfile)["_gettempdir"] = lambda: router.temporary_folder
    for loaded in list(sys.modules.values()):
        if getattr(loaded, "__name__", "").startswith("openpyxl.") and "NamedTemporaryFile" in vars(loaded):
            vars(loaded)["NamedTemporaryFile"] = TemporaryFile


class TemporaryFile:
    """A file in the worker's private folder, whatever `dir` says."""

    def __init__(
        self,
        mode: str = "w+b",
        buffering: int = -1,
        encoding: str | None = None,
        newline: str | None = None,
        suffix: str | None = None,
        prefix: str | None = None,
        dir: object = None,
        delete: bool = True,
        *,
        errors: str | None = None,
        delete_on_close: bool = True,
    ) -> None:
        self.name = _new_name(suffix, prefix)
        self._delete, self._delete_on_close = delete, delete_on_close
        open(self.name, "xb").close()
        self.file = open(self.name, mode, buffering, encoding, errors, newline)  # noqa: SIM115

    def __getattr__(self, name: str) -> Any:
        return getattr(self.file, name)

    def __iter__(self) -> Any:
        return iter(self.file)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self._delete_on_close = True
        self.close()

    def close(self) -> None:
        self.file.close()
        if self._delete and self._delete_on_close:
            with suppress(FileNotFoundError):
                os.remove(self.name)


def _new_name(suffix: str | None, prefix: str | None) -> str:
    return f"{router.temporary_folder}/{'tmp' if prefix is None else prefix}{next(_numbers):08}{suffix or ''}"


def _mkdtemp(suffix: str | None = None, prefix: str | None = None, dir: object = None) -> str:
    os.mkdir(name := _new_name(suffix, prefix))
    return name


def _copyfile(src: Any, dst: Any, *, follow_symlinks: bool = True) -> Any:
    """One read and one write. The standard one also makes four `stat` calls."""
    if os.path.abspath(src) == os.path.abspath(dst):
        raise shutil.SameFileError(f"{src!r} and {dst!r} are the same file")
    with open(src, "rb") as source, open(dst, "wb") as target:
        shutil.copyfileobj(source, target, 1 << 20)
    return dst


def _copy(src: Any, dst: Any, *, follow_symlinks: bool = True) -> Any:
    _copymode(src, dst := _copy_content(src, dst))
    return dst


def _copy2(src: Any, dst: Any, *, follow_symlinks: bool = True) -> Any:
    _copystat(src, dst := _copy_content(src, dst))
    return dst


def _copy_content(src: Any, dst: Any) -> Any:
    """Where the policy allows only writing, `isdir` says no, and only the write shows a folder."""
    if not os.fsdecode(dst).endswith("/") and not os.path.isdir(dst):
        try:
            return _copyfile(src, dst)
        except IsADirectoryError as error:
            router.failures.handled(error)
    return _copyfile(src, os.path.join(dst, os.path.basename(src)))


def _touch(path: pathlib.Path, mode: int = 0o666, exist_ok: bool = True) -> None:
    missing = not exist_ok
    if exist_ok and levels.has("modes"):
        try:
            os.stat(path)
        except FileNotFoundError:
            missing = True
        except PermissionError:  # The policy allows only writing, so there is no telling.
            open(path, "ab").close()
        if not missing:
            return os.utime(path)
    open(path, "ab" if exist_ok else "xb").close()
    if levels.has("modes") and mode & ~0o022 != USUAL_MODE:
        os.chmod(path, mode & ~0o022)


def _copymode(src: Any, dst: Any, *, follow_symlinks: bool = True) -> None:
    if levels.has("modes"):
        _give_mode(dst, os.stat(src))


def _copystat(src: Any, dst: Any, *, follow_symlinks: bool = True) -> None:
    if levels.has("modes") and os.path.abspath(dst) != WORKSPACE:
        if (found := os.stat(src)).st_mtime:  # An empty temporary file has no time.
            os.utime(dst, (found.st_atime, found.st_mtime))
        _give_mode(dst, found)


def _copy_info(info: Any, target: Any, follow_symlinks: bool = True) -> None:
    _copystat(info._path, target)


def _give_mode(path: Any, like: os.stat_result) -> None:
    """Only if it differs: each change counts against the policy, and may need an approval."""
    try:
        present = stat.S_IMODE(os.stat(path).st_mode)
    except PermissionError:
        present = USUAL_MODE
    if present != stat.S_IMODE(like.st_mode):
        os.chmod(path, stat.S_IMODE(like.st_mode))
