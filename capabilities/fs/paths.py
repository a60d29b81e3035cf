"""From the path that a model wrote to the name that rules match, and what no rule can grant.

A *name* is relative to the root and free of links, `.` and `..`. The root's own name is ".".
"""

import os
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path

from coderuntime import Capability, ConfigError, PermissionDenied, Protected

# Unfinished writes can hold the content of a denied file, so these names are out of reach too.
SCRATCH_PREFIX = ".coderuntime-tmp-"
_LONGEST_PATH = 4096
_DEEPEST = 200
_FOLDER_FLAGS = getattr(os, "O_PATH", os.O_RDONLY) | os.O_DIRECTORY | os.O_NOFOLLOW


def failure(code: int, name: str) -> OSError:
    """The usual error for `code`, such as FileNotFoundError, about a name rather than a host path."""
    return OSError(code, os.strerror(code), name)


@contextmanager
def errors_about(name: str) -> Iterator[None]:
    """Keep the host's paths out of error texts."""
    try:
        yield
    except OSError as error:
        if error.errno is None:
            raise
        raise failure(error.errno, name) from None


def join(folder: str, leaf: str) -> str:
    return leaf if folder == "." else f"{folder}/{leaf}"


def split(name: str) -> tuple[str, str]:
    folder, _, leaf = name.rpartition("/")
    return folder or ".", leaf


def ancestors(name: str) -> list[str]:
    """The folders above `name`, outermost first, without the root."""
    parts = name.split("/")
    return ["/".join(parts[:end]) for end in range(1, len(parts))]


def within(name: str, folder: str) -> bool:
    return folder in (".", name) or name.startswith(folder + "/")


def scratch_name() -> str:
    return SCRATCH_PREFIX + os.urandom(8).hex()


class Root:
    """A folder that names can't lead out of."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        self.path = Path(os.path.realpath(folder))
        if not self.path.is_dir():
            raise ConfigError(f"The root {os.fspath(folder)} is not a folder. Create it, or name another.")
        self._prefix = os.path.join(self.path, "")
        self.git_dir = _git_dir(self.path)
        self.layout = [f"layout of {self.path}"]
        """A claim (see `turns.holding`) that keeps git's reading apart from changes that would mislead it."""

    def claims(self, names: Iterable[str]) -> list[str]:
        return [self._prefix + name for name in names]

    def resolve(self, path: str, *, follow: bool = True) -> str:
        """The name that `path` leads to now. With `follow` false, a final link stands for itself."""
        steps = [step for step in _checked(path).split("/") if step not in ("", ".")]
        parts: list[str] = []
        for position, step in enumerate(steps, 1):
            if step == "..":
                if not parts:
                    raise PermissionDenied(f"{path} leads outside the root. Use a path inside it.")
                parts.pop()
                continue
            step, is_link = _as_stored(self._prefix + "/".join(parts), step)
            parts.append(step)
            if is_link and (follow or position < len(steps)):
                target = self.name_of(self.real("/".join(parts)))
                if target is None:
                    raise PermissionDenied(f"{path} is or passes a link that leads outside the root.")
                parts = self._stored_parts(target)
        if len(parts) > _DEEPEST:
            raise ValueError(f"A path can be at most {_DEEPEST} folders deep.")
        return "/".join(parts) or "."

    def real(self, name: str) -> str:
        """The host path that `name` leads to, links followed. Never for a snippet's eyes."""
        with errors_about(name):  # A link can go away while it is being read.
            return os.path.realpath(self._prefix + name)

    def name_of(self, real: str | Path) -> str | None:
        """The name of a real host path, or None if it is outside the root."""
        inside = os.path.join(real, "")
        return (inside[len(self._prefix) : -1] or ".") if inside.startswith(self._prefix) else None

    def _stored_parts(self, name: str) -> list[str]:
        parts: list[str] = []
        for step in name.split("/") if name != "." else ():
            parts.append(_as_stored(self._prefix + "/".join(parts), step)[0])
        return parts

    @contextmanager
    def folder(self, name: str, *, about: str | None = None, create: bool = False) -> Iterator[int]:
        """A descriptor for a folder, reached without following a link. Errors inside are `about` a name.

        A name had no links when the policy saw it, so a link met here was swapped in since.
        """
        with errors_about(about or name):
            descriptor = os.open(self.path, _FOLDER_FLAGS)
            try:
                for step in name.split("/") if name != "." else ():
                    outer, descriptor = descriptor, _enter(descriptor, step, create, about or name)
                    os.close(outer)
                yield descriptor
            finally:
                os.close(descriptor)

    @contextmanager
    def parent(self, name: str, *, create: bool = False) -> Iterator[tuple[int, str]]:
        folder, leaf = split(name)
        with self.folder(folder, about=name, create=create) as descriptor:
            yield descriptor, leaf

    def reachable(self, name: str, protected: Protected, *, writing: bool = False) -> bool:
        lowered = "/" + name.lower() + "/"
        if "/.git/" in lowered or "/" + SCRATCH_PREFIX in lowered:
            return False
        return not f"{self._prefix}{name}/".startswith(_fences(protected, self.git_dir, writing))

    def require_reachable(self, name: str, protected: Protected, *, writing: bool = False) -> None:
        if not self.reachable(name, protected, writing=writing):
            verb = "changed" if writing else "read"
            raise PermissionDenied(f"{name} is protected and can't be {verb}, whatever the policy says.")

    def require_removable(self, name: str, protected: Protected) -> None:
        """Refuse what is, holds or links to a protected path: a forgery could then take its place."""
        self.require_reachable(name, protected, writing=True)
        if name == ".":
            raise PermissionDenied("The root itself can't be moved, replaced or deleted.")
        real = os.path.join(self.real(name), "")
        fences = _fences(protected, self.git_dir, True)
        if real.startswith(fences) or any(fence.startswith(real) for fence in fences):
            raise PermissionDenied(f"{name} holds or leads to protected files, whatever the policy says.")


class LinkSwapped(PermissionDenied):
    """A name that had no links when it was resolved has one now."""


def link_refused(name: str) -> LinkSwapped:
    return LinkSwapped(f"{name} passes a link that loops, or that changed after the path was checked.")


def refuse_staged(capability: str, place: Path, others: Sequence[Capability]) -> None:
    """For capabilities that work on the disk itself, and so would not see staged writes."""
    for other in others:
        root = other.root
        if other.stage is None or root is None:
            continue
        if place.is_relative_to(root) or root.is_relative_to(place):
            raise ConfigError(
                f"{capability} works on {place}, but {other.name} stages its writes to {root}, and "
                f"{capability} would not see them. Leave {capability} out, or use staged=False."
            )


def _checked(path: str) -> str:
    if len(path) > _LONGEST_PATH:
        raise ValueError(f"A path can be at most {_LONGEST_PATH} characters long.")
    if "\0" in path:
        raise ValueError("A path can't hold a NUL character.")
    if path.startswith("/"):
        raise PermissionDenied("Absolute paths are refused. Give a path relative to the root, like src/a.py.")
    try:
        # Escaped bytes can spell a character a second way, which a deny rule would not match.
        return os.fsdecode(os.fsencode(path))
    except UnicodeError:
        raise ValueError(f"The path {path!a} can't be a file name here.") from None


def _as_stored(folder: str, step: str) -> tuple[str, bool]:
    """How the folder spells `step`, and whether it is a link. Some disks find `.env` under `.ENV`."""
    try:
        found = os.lstat(f"{folder}/{step}")
    except OSError:
        return step, False
    with suppress(OSError):
        folds = not step.isascii() or (
            step != step.swapcase() and os.path.samestat(found, os.lstat(f"{folder}/{step.swapcase()}"))
        )
        if folds and step not in (names := os.listdir(folder)):
            step = next((n for n in names if os.path.samestat(found, os.lstat(f"{folder}/{n}"))), step)
    return step, stat.S_ISLNK(found.st_mode)


def _enter(folder: int, step: str, create: bool, about: str) -> int:
    try:
        return os.open(step, _FOLDER_FLAGS, dir_fd=folder)
    except FileNotFoundError:
        if not create:
            raise
        with suppress(FileExistsError):
            os.mkdir(step, dir_fd=folder)
        return _enter(folder, step, False, about)
    except OSError:
        if stat.S_ISLNK(os.lstat(step, dir_fd=folder).st_mode):
            raise link_refused(about) from None
        raise


def _git_dir(root: Path) -> Path | None:
    """Where the root's `.git` really is: it may be a link, or a file that names another folder."""
    entry = root / ".git"
    with suppress(OSError):
        if entry.is_file():
            entry = root / os.fsdecode(entry.read_bytes()).removeprefix("gitdir:").strip()
        if entry.is_dir():
            return entry.resolve()
    return None


@lru_cache(maxsize=64)
def _fences(protected: Protected, git_dir: Path | None, writing: bool) -> tuple[str, ...]:
    paths = (*protected.hidden, *(protected.readonly if writing else ()), *([git_dir] if git_dir else ()))
    return tuple(os.path.join(path, "") for path in paths)
