"""The session's own modules: skills, and files of the workspace. Each runs as a snippet does."""

import posixpath
import sys
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from importlib.util import decode_source
from types import ModuleType
from typing import Any, NamedTuple

from coderuntime.core.errors import InvalidCall, PermissionDenied
from coderuntime.worker import levels, menu, tracebacks
from coderuntime.worker.caps import Calls
from coderuntime.worker.compiler import compile_module
from coderuntime.worker.refusals import Restricted
from coderuntime.worker.routing import WORKSPACE, router

_SKILLS = "<skills>"


class Source(NamedTuple):
    """`folder` is a package's. One without an `__init__.py` has no `path`."""

    path: str
    text: str
    folder: str = ""


@dataclass(slots=True)
class Loaded:
    module: ModuleType
    made_from: dict[str, Source] = field(default_factory=dict)
    """By name, its own source and that of each module that it imported as it ran, however deep."""


class NotFound(Exception):
    """Its argument, if it has one, is the gate's refusal to let us look."""


class OwnModules:
    """A run's first import of a module reads it again. It runs again only if it, or what it imports, changed.

    `taken` are the names that packages may import, which these modules must not stand in for.
    """

    def __init__(
        self, calls: Calls, builtins: dict[str, Any], taken: Iterable[str], path: Callable[[], list[Any]]
    ) -> None:
        self.loaded: dict[str, Loaded] = {}
        self._calls, self._builtins, self._taken, self._path = calls, builtins, frozenset(taken), path
        self._read: dict[str, Source] = {}
        self._current: set[str] = set()
        self._running: list[Loaded] = []

    def begin_run(self) -> None:
        self._read, self._current = {}, set()

    def has(self, name: str) -> bool:
        """Whether this run has imported it."""
        return name in self._current

    def may_supply(self, root: str) -> bool:
        if not levels.has("own modules") or root in sys.stdlib_module_names or not root.isidentifier():
            return False
        return "fs" in self._calls.offered() or menu.is_skill(self._calls.menu, root)

    def load(self, name: str) -> ModuleType:
        """Raises NotFound."""
        package, _, last = name.rpartition(".")
        parent = self.load(package) if package else None
        if name not in self._current and self._is_stale(name):
            try:
                self._execute(name, self._source(name))
            except BaseException:
                self._read.pop(name, None)  # The run may mend the file, and try again.
                raise
        self._current.add(name)
        loaded = self.loaded[name]
        if parent is not None:
            vars(parent).setdefault(last, loaded.module)
        if self._running:
            self._running[-1].made_from |= loaded.made_from
        return loaded.module

    def load_members(self, package: str, items: Sequence[str]) -> None:
        """For `from package import items`, those that are modules."""
        names = vars(self.loaded[package].module)
        for item in names.get("__all__", ()) if "*" in items else items:
            if "__path__" in names and (item not in names or f"{package}.{item}" in self.loaded):
                with suppress(NotFound):
                    self.load(f"{package}.{item}")

    def reload(self, module: ModuleType) -> ModuleType:
        """`importlib.reload`. Any other module's files can't have changed."""
        if not levels.has("own modules"):
            raise Restricted("importlib.reload is not available.")
        if (name := module.__name__) not in self.loaded:
            return module
        self._read, self._current = {}, {each.module.__name__ for each in self._running}
        self.loaded[name].made_from.clear()
        try:
            return self.load(name)
        except NotFound as missing:
            raise ModuleNotFoundError(f"{name} can't be read again. {missing}".strip(), name=name) from None

    def _is_stale(self, name: str) -> bool:
        if name not in self.loaded or not (made_from := self.loaded[name].made_from):
            return True
        try:
            return any(self._source(each) != source for each, source in made_from.items())
        except NotFound:
            return True

    def _execute(self, name: str, source: Source) -> None:
        """In the module that it had before, so that variables which hold that one see the new code."""
        filename = tracebacks.module_filename(path := source.path.removeprefix(f"{WORKSPACE}/"))
        tracebacks.remember(filename, source.text)
        try:
            code = compile_module(source.text, filename)
        except Restricted as error:
            raise Restricted(f"{path}, line {error.line}: {error}") from None
        loaded = self.loaded.setdefault(name, Loaded(ModuleType(name)))
        names = vars(loaded.module)
        names.clear()
        names.update(vars(ModuleType(name)), __builtins__=self._builtins, __file__=source.path or None)
        names["__package__"] = name if source.folder else name.rpartition(".")[0]
        if source.folder:
            names["__path__"] = [source.folder]
        root = name.partition(".")[0]
        # dataclasses, typing and pickle find a class's variables through sys.modules.
        if root not in self._taken and sys.modules.get(root) in (None, self.loaded[root].module):
            sys.modules[name] = loaded.module
        loaded.made_from = {name: source}
        self._current.add(name)
        self._running.append(loaded)
        try:
            exec(code, names)
        except BaseException:
            loaded.made_from = {}
            self._current.discard(name)
            raise
        finally:
            self._running.pop()
        for other, each in self.loaded.items():
            if other.rpartition(".")[0] == name and each.made_from:
                names.setdefault(other.rpartition(".")[2], each.module)

    def _source(self, name: str) -> Source:
        if name not in self._read:
            package, _, last = name.rpartition(".")
            if not last.isidentifier():
                raise NotFound
            folders = list(filter(None, [self._source(package).folder])) if package else self._roots(name)
            self._read[name] = self._find(f"{folder}/{last}" for folder in folders)
        return self._read[name]

    def _roots(self, name: str) -> list[str]:
        if menu.is_skill(self._calls.menu, name):
            return [_SKILLS]
        listed = (str(each) for each in (*self._path(), ".", WORKSPACE))
        folders = dict.fromkeys(posixpath.normpath(posixpath.join(router.cwd, each)) for each in listed)
        return [each for each in folders if f"{each}/".startswith(f"{WORKSPACE}/")]

    def _find(self, places: Iterable[str]) -> Source:
        """In Python's order: a package, then a file, and only if there is neither anywhere a bare folder."""
        bare, refusals = None, list[Exception]()
        for place in places:
            is_folder = self._try(self._is_folder, place, refusals)
            for path, folder in [(f"{place}/__init__.py", place)] * bool(is_folder) + [(f"{place}.py", "")]:
                if (text := self._try(self._text, path, refusals)) is not None:
                    return Source(path, text, folder)
                if folder and refusals:  # It may have an __init__.py, and would be wrong without it.
                    raise NotFound(refusals[-1])
            bare = bare or (Source("", "", place) if is_folder else None)
        if bare is None:
            raise NotFound(*refusals[-1:])
        return bare

    def _try(self, look: Callable[[str], Any], path: str, refusals: list[Exception]) -> Any:
        try:
            return look(path)
        except (PermissionDenied, InvalidCall) as refusal:
            refusals.append(refusal)
        except (FileNotFoundError, IsADirectoryError, NotADirectoryError):
            pass
        return None

    def _is_folder(self, path: str) -> bool:
        if (inside := path.removeprefix(f"{_SKILLS}/")) != path:
            return any(each.startswith(f"{inside}/") for each in menu.skills(self._calls.menu))
        return bool(self._ask("stat", path)["type"] == "dir")

    def _text(self, path: str) -> str | None:
        if (inside := path.removeprefix(f"{_SKILLS}/")) != path:
            return menu.skills(self._calls.menu).get(inside)
        try:
            return str(self._ask("read", path))
        except ValueError:  # Not UTF-8, but its first lines may name its encoding.
            return decode_source(self._ask("read_bytes", path))

    def _ask(self, action: str, path: str) -> Any:
        return self._calls.action(f"fs.{action}", f"import {path}")(path.removeprefix(f"{WORKSPACE}/"))
