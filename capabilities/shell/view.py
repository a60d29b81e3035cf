"""Which of the host's files a program sees, and which of those are covered."""

import fcntl
import glob
import os
import stat
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from secrets import token_hex
from typing import TypeVar

import coderuntime
from coderuntime import ConfinementError, Protected

_SYSTEM = ("/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64")
# Not all of /etc: under a host that runs as root, that would show password hashes and private keys.
_ETC = (
    "alternatives", "ca-certificates", "crypto-policies", "fonts", "group", "hosts", "java-*", "ld.so.cache",
    "localtime", "mime.types", "nsswitch.conf", "os-release", "passwd", "pki/ca-trust", "pki/tls/cert.pem",
    "pki/tls/certs", "protocols", "python3*", "resolv.conf", "services", "ssl/cert.pem", "ssl/certs",
    "ssl/openssl.cnf", "terminfo",
)  # fmt: skip
_OWN = (Path("/proc"), Path("/sys"), Path("/dev"))
_MOST_COVERS, _MOST_SURVEY_BYTES, _MOST_NAMED = 10_000, 64 << 20, 20
_PLACEHOLDER = stat.S_IFDIR | 0o1500  # A mode that nobody else gives a folder.

Item = TypeVar("Item")


@dataclass(frozen=True, slots=True)
class MountPlan:
    mounts: dict[str, object]
    """`readable` maps the paths that a program sees to real ones. The lists are in mounting order."""
    repositories: frozenset[Path]
    closed: frozenset[Path]


def check_root(root: Path) -> None:
    if any(Path(path).is_relative_to(root) for path in _SYSTEM) or _under(root, _OWN):
        raise ConfinementError(
            f"{root} holds the system's own files. Give programs a project folder as root."
        )


def library_folders(root: Path) -> list[str]:
    """LD_LIBRARY_PATH, less what a program can write to: the jail loads from it while still unconfined."""
    entries = filter(os.path.isabs, os.environ.get("LD_LIBRARY_PATH", "").replace(";", ":").split(":"))
    fixed = [path.resolve() for path in _python_installation()]
    folders = (Path(os.path.realpath(entry)) for entry in entries)
    return [str(folder) for folder in folders if not folder.is_relative_to(root) or _under(folder, fixed)]


@contextmanager
def view(
    root: Path, protected: Protected, readable: Iterable[str], why_stop: Callable[[], str]
) -> Iterator[MountPlan]:
    """Survey the root for one run, unless `why_stop` gives a reason."""
    check_root(root)
    secret = {path.resolve() for path in protected.hidden}
    if _under(root, secret) or any(_is_git(part) for part in root.parts):
        raise ConfinementError(f"{root} lies inside a protected folder. Give programs another root.")
    python = _python_installation()
    system = [*_SYSTEM, *(path for name in _ETC for path in glob.glob(f"/etc/{name}"))]
    for folder in library_folders(root):
        if not _under(Path(folder), map(Path, _SYSTEM)):
            system += map(str, Path(folder).glob("*.so*"))
    wanted = {path: path.resolve() for path in (*python, *map(Path, [*system, *readable])) if path.exists()}
    wanted |= {real: real for path, real in wanted.items() if path in python}
    shown = {path: wanted[path] for path in _outermost(wanted) if not path.is_relative_to(root)}

    repositories, closed, names = _survey(root, why_stop)
    for path in repositories:
        if path.is_symlink():
            raise ConfinementError(
                f"{path} is a symbolic link, which can't be kept from a program. Replace it with the folder, "
                "or with a `gitdir:` file."
            )
    secret.update(_stores(repositories, root))
    fixed = {path.resolve() for path in (*protected.readonly, *python)}
    fixed |= {
        prefix for name in (sys.prefix, sys.base_prefix) if root in (prefix := Path(name).resolve()).parents
    }
    hidden = _outermost(path for path in (*secret, *repositories, *closed) if path.is_relative_to(root))
    readonly = [root] if _under(root, fixed) else _outermost(p for p in fixed if p.is_relative_to(root))
    readonly = [path for path in readonly if not _under(path, hidden)]
    with ExitStack() as stack:
        covers = _outermost([*hidden, *readonly])
        for path in covers:
            _reserve(path, stack)
        hidden = [path for path in hidden if path.exists()]
        covered, leading = set(covers), _leading_to({*secret, *fixed}, _while_wanted(names, why_stop), root)
        links = [link for link in leading if covered.isdisjoint((link, *link.parents))]
        pinned = {above for path in (*covers, *links) for above in path.parents if root in above.parents}
        for path, real in shown.items():
            if _under(real, secret):
                hidden.append(path)
            hidden += [path / s.relative_to(real) for s in secret if real in s.parents and s.exists()]
        lists = {"pinned": sorted(pinned), "links": links, "readonly": readonly, "hidden": _outermost(hidden)}
        mounts: dict[str, object] = {kind: [*map(str, paths)] for kind, paths in lists.items()}
        mounts["readable"] = {str(path): str(real) for path, real in shown.items()}
        yield MountPlan(mounts, frozenset(repositories), frozenset(closed))


def disarm_new_repositories(root: Path, before: MountPlan) -> list[Path]:
    """Rename each `.git` that appeared during a run: no mount can forbid a name, and git runs its hooks.

    Gives the first few new names. It can't stop early, but listing a tree is quicker than making it was.
    """
    renamed, tops = [], [str(root)]
    with suppress(OSError):
        if not os.access(root, os.R_OK | os.X_OK):
            _open_up(root)
    while tops:
        for kind, name in _walk(top := tops.pop()):
            if kind == "closed" and Path(name) not in before.closed and name != top:
                with suppress(OSError):
                    if not os.access(parent := Path(name).parent, os.X_OK):
                        _open_up(parent)
                    _open_up(Path(name))
                    tops.append(name)
            elif kind == "git" and (path := Path(name)) not in before.repositories:
                with suppress(OSError):
                    _open_up(path.parent)
                with suppress(OSError):
                    renamed.append(path.rename(path.with_name(f"git-disabled-{token_hex(4)}")))
                    del renamed[_MOST_NAMED:]
    return sorted(renamed)


def _open_up(folder: Path) -> None:
    """Through a descriptor, so that a link swapped in by another program is not followed."""
    held = os.open(folder, os.O_PATH | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        os.chmod(f"/proc/self/fd/{held}", stat.S_IMODE(os.fstat(held).st_mode) | stat.S_IRWXU)
    finally:
        os.close(held)


def _stores(repositories: Iterable[Path], root: Path) -> Iterator[Path]:
    """The folders inside the root that `.git` files point to."""
    for path in filter(Path.is_file, repositories):
        with path.open("rb") as file:
            line = os.fsdecode(file.readline(4096)).replace("\0", "").strip()
        store = (path.parent / line.removeprefix("gitdir:").strip()).resolve()
        store = store.parents[1] if store.parent.name == "worktrees" else store
        if line.startswith("gitdir:") and root in store.parents and store.exists():
            yield store


def _python_installation() -> list[Path]:
    # Part by part, since a virtual environment may share its folder with a project.
    prefixes = {sys.prefix, sys.base_prefix}
    parts = (Path(prefix, part) for prefix in prefixes for part in ("bin", "lib", "lib64", "pyvenv.cfg"))
    # An editable install of this package lies elsewhere. pytest loads it as a plugin, so it must be readable,
    # and it starts the next program while still unconfined, so it must never be writable.
    ours = (Path(coderuntime.__file__).parent, Path(__file__).parents[1])
    return [path for path in (*parts, *ours) if path.exists()]


def _leading_to(protected: set[Path], links: Iterable[str], root: Path) -> Iterator[Path]:
    """The links by which a later run might find a protected path. A forgery could take the place of one."""
    # Every virtual environment links into Python, and programs must stay free to remake those.
    python = (Path(sys.prefix), Path(sys.base_prefix), *_python_installation())
    folders = protected - {path.resolve() for path in python}
    holders = {above for path in protected for above in (path, *path.parents)} - {root, *root.parents}
    for link in links:
        with suppress(OSError):
            target = Path(os.path.realpath(link))
            if target in holders or not folders.isdisjoint(target.parents):
                yield Path(link)


def _survey(root: Path, why_stop: Callable[[], str]) -> tuple[list[Path], list[Path], list[str]]:
    """Every `.git` under the root, the folders that can't be listed and so might hold one, and the links."""
    found: dict[str, list[str]] = {"git": [], "closed": [], "link": []}
    held = 0
    for kind, name in _while_wanted(_walk(str(root)), why_stop):
        if kind in found:
            found[kind].append(name)
            held += sys.getsizeof(name)
            if held > _MOST_SURVEY_BYTES or len(found["git"]) + len(found["closed"]) > _MOST_COVERS:
                raise ConfinementError(
                    f"{root} holds too many symbolic links, repositories or unreadable folders to check. "
                    "Remove some, or give programs a smaller root."
                )
    return [*map(Path, found["git"])], [*map(Path, found["closed"])], found["link"]


def _walk(top: str) -> Iterator[tuple[str, str]]:
    """The kind and path of all that is under `top`, without entering a `.git`."""
    folders = [(top, "")]  # In two parts, so that the folders of one parent share its long path.
    while folders:
        folder = "".join(folders.pop())
        parent = f"{folder}/"
        try:
            with os.scandir(folder) as entries:
                for entry in entries:
                    if _is_git(entry.name):
                        yield "git", entry.path
                        continue
                    if entry.is_dir(follow_symlinks=False):
                        folders.append((parent, entry.name))
                    yield "link" if entry.is_symlink() else "other", entry.path
        except (FileNotFoundError, NotADirectoryError):
            continue
        except OSError:
            yield "closed", folder


def _while_wanted(items: Iterable[Item], why_stop: Callable[[], str]) -> Iterator[Item]:
    for count, item in enumerate(items, 1):
        if count % 256 == 0 and (reason := why_stop()):
            raise TimeoutError(f"The program was not run: listing the root took too long ({reason}).")
        yield item


def _reserve(path: Path, stack: ExitStack) -> None:
    """Stand an empty folder where a protected path doesn't exist yet, to have something to mount on.

    Removing it would undo that mount for other runs, so each holds a lock and the last one out removes it.
    """
    while True:
        with suppress(FileExistsError):
            path.parent.mkdir(parents=True, exist_ok=True)
            path.mkdir(_PLACEHOLDER & 0o7777)
        try:
            if path.lstat().st_mode & ~stat.S_ISGID != _PLACEHOLDER:
                return
            held = os.open(path, os.O_DIRECTORY | os.O_NOFOLLOW)
        except FileNotFoundError:
            continue
        stack.callback(os.close, held)
        fcntl.flock(held, fcntl.LOCK_SH)
        if os.fstat(held).st_nlink:
            stack.callback(_release, path, held)
            return


def _release(path: Path, held: int) -> None:
    with suppress(OSError):
        fcntl.flock(held, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if os.fstat(held).st_nlink:
            path.rmdir()


def _is_git(name: str) -> bool:
    return name.lower() == ".git"


def _under(path: Path, folders: Iterable[Path]) -> bool:
    return any(path.is_relative_to(folder) for folder in folders)


def _outermost(paths: Iterable[Path]) -> list[Path]:
    kept: list[Path] = []
    for path in sorted(set(paths), key=lambda path: path.parts):
        if not kept or not path.is_relative_to(kept[-1]):
            kept.append(path)
    return kept
