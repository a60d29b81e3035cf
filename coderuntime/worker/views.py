"""Imports. A snippet gets a view of each module: a copy without private names or the modules it imported."""

import os
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from importlib import import_module
from importlib.util import resolve_name
from types import ModuleType
from typing import Any

from coderuntime.worker import allowlist, fallback, levels
from coderuntime.worker.files import for_files
from coderuntime.worker.own_modules import NotFound, OwnModules
from coderuntime.worker.refusals import RefusedImport, RestrictedAttribute
from coderuntime.worker.scratch import scratch

_KEPT_DUNDERS = frozenset({"__all__", "__doc__", "__version__"})
_LAZY = getattr(types, "LazyImportType", None)  # What `lazy import` binds, from Python 3.15.
_STREAMS = ("stdin", "stdout", "stderr", "__stdin__", "__stdout__", "__stderr__")


class _SysView(ModuleType):
    """The streams are the real module's, so that assigning or redirecting one reaches `print`."""

    def __getattribute__(self, name: str) -> Any:
        return getattr(sys, name.strip("_")) if name in _STREAMS else super().__getattribute__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("stdin", "stdout", "stderr", "argv"):
            setattr(sys, name, value)
        super().__setattr__(name, value)


class Importer:
    """Makes views, and keeps them for the session."""

    def __init__(
        self,
        named: frozenset[str],
        companions: frozenset[str],
        replacements: Callable[[str], Mapping[str, Any]],
        own: OwnModules,
    ) -> None:
        self.own, self._installed = own, frozenset(_installed_names())
        self.views: dict[str, Any] = {}
        self.originals: dict[str, dict[str, Any]] = {}
        """What each view held when it was made."""
        self._named, self._companions = named, companions
        self._replacements = replacements

    @property
    def _extra(self) -> frozenset[str]:
        return self._named | self._companions if levels.has("libraries") else self._named

    def builtin(
        self,
        name: str,
        globals: Any = None,
        locals: Any = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> Any:
        """The `__import__` of snippets."""
        if fromlist is None and name in self.views and "." not in name:
            return self.views[name]
        if level:
            if (package := (globals or {}).get("__package__")) not in self.own.loaded:
                raise ImportError("attempted relative import with no known parent package")
            name = resolve_name("." * level + name, package)
        if fromlist == [] and globals is not None and globals is locals:
            # C code, such as datetime.strptime, imports through the running frame's builtins in just this
            # way. It ignores the answer and takes the module from sys.modules.
            import_module(name)
            return self.views.get(name.partition(".")[0])
        view = self.load(name)
        if not fromlist:
            return self.load(name.partition(".")[0])
        if name not in self.views:
            self.own.load_members(name, fromlist)
        elif isinstance(view, ModuleType):
            for item in vars(view).get("__all__", ()) if "*" in fromlist else fromlist:
                if item not in vars(view):
                    self._load_member(name, item)
        return view

    def load(self, name: str) -> Any:
        """The view of a module, by its full name."""
        if name in self.views:
            return self.views[name]
        if not allowlist.is_allowed(name, self._extra):
            if self._may_be_own(name):
                return self._load_own(name)
            raise self._refusal(name)
        if name in allowlist.NEED_NATIVE and fallback.applies():
            instead = "Use pandas or the standard library, on CSV, JSON or Excel files."
            raise RefusedImport(fallback.message(name, instead), name=name)
        package, _, last = name.rpartition(".")
        parent = self.load(package) if package else None
        module = sys.modules.get(name) or import_module(name)
        view = self.views[name] = self.load("posixpath") if name == "os.path" else self._view(name, module)
        self.originals[name] = dict(vars(view))
        # A package may keep a function under its submodule's name, as unittest does with `main`.
        if parent is not None and last not in vars(parent):
            setattr(parent, last, view)
        return view

    def foresee_refusal(self, name: str, members: Sequence[str] = ()) -> ImportError | None:
        """What an import is certain to raise, as far as that can be told with nothing loaded."""
        if name not in self.views:
            may_work = allowlist.is_allowed(name, self._extra) or self._may_be_own(name)
            return None if may_work else self._refusal(name)
        try:
            for member in members if name in ("os", "sys") else ():
                self._load_member(name, member)
        except RefusedImport as refusal:
            return refusal
        return None

    def _may_be_own(self, name: str) -> bool:
        root = name.partition(".")[0]
        return (
            root not in self.views
            and not allowlist.is_allowed(root, self._extra)
            and self.own.may_supply(root)
        )

    def _load_own(self, name: str) -> ModuleType:
        try:
            return self.own.load(name)
        except NotFound as missing:
            root, refusal = name.partition(".")[0], next(iter(missing.args), None)
        if refusal is None and self.own.has(root):
            raise ModuleNotFoundError(f"No module named {name!r}", name=name)
        own = (
            f"If it is a file of the workspace: {refusal}" if refusal else f"The workspace has no {root}.py."
        )
        error = RefusedImport(f"{self._refusal(name)} {own}", name=name)
        raise error from (None if root in self._installed else refusal)

    def _load_member(self, package: str, item: str) -> None:
        """Settle `from package import item`, which would otherwise fall back on the real sys.modules."""
        name, module = f"{package}.{item}", sys.modules.get(package)
        if hasattr(self.views[package], item):
            return
        if hasattr(module, "__path__") or name in sys.modules:
            try:
                self.load(name)
                return
            except ModuleNotFoundError as error:
                if isinstance(error, RefusedImport) or error.name != name:
                    raise
        if hasattr(module, item):
            raise self._refusal(name)

    def _is_package(self, name: str) -> bool:
        return name.partition(".")[0] in self._extra | allowlist.WEB

    def _refusal(self, name: str) -> ImportError:
        return RefusedImport(f"{name} is not available. {self._advice(name)}", name=name)

    def _advice(self, name: str) -> str:
        return allowlist.advice(
            name, self._extra - allowlist.NEED_NATIVE if fallback.applies() else self._extra
        )

    def _view(self, name: str, module: ModuleType) -> ModuleType:
        view = _SysView(name) if name == "sys" else ModuleType(name)
        only, hidden = allowlist.ONLY.get(name), allowlist.HIDDEN.get(name, ())
        names, replaced = vars(view), self._replacements(name)
        for key, value in list(vars(module).items()):
            if type(value) is _LAZY:  # It may stand for a module, and loading them all would be slow.
                if key in replaced or key not in vars(module).get("__all__", ()):
                    continue
                value = getattr(module, key)
            if key[:1] == "_":
                if key in _KEPT_DUNDERS or (name == "operator" and key.strip("_") in module.__all__):
                    names[key] = value
            elif (only is None or key in only) and key not in hidden and not isinstance(value, ModuleType):
                names[key] = value
        names.update({key: replaced[key] for key in replaced if f"{name}.{key}" not in allowlist.LATER})
        if only or hidden:
            names["__all__"] = [key for key in names if key[0] != "_"]
        # CPython speeds up `math.sqrt` only on a plain module without __getattr__, so most get none.
        is_extra = self._is_package(name)
        has_submodules = ("__path__" in vars(module) and name != "re") or is_extra
        if only or hidden or has_submodules or "__getattr__" in vars(module):
            names["__getattr__"] = lambda key: self._missing(name, module, key, replaced)
        return view

    def _missing(self, name: str, module: ModuleType, key: str, replaced: Mapping[str, Any]) -> Any:
        if key[:2] == "__" and key not in _KEPT_DUNDERS:
            raise AttributeError(f"module {name!r} has no attribute {key!r}")
        value, full = getattr(module, key), f"{name}.{key}"
        if isinstance(value, ModuleType):
            home = full if full in sys.modules else value.__name__
            own = home == full or self._is_package(home)
            if own and allowlist.is_allowed(home, self._extra):
                value = vars(self.views[name])[key] = self.load(home)
                return value
        elif full in allowlist.LATER and levels.has(allowlist.LATER[full]):
            return replaced.get(key, value)
        elif name == "os" and key in allowlist.WITH_DESCRIPTORS:
            if scratch.inline:
                return for_files(value) if key in allowlist.ON_DESCRIPTORS else value
            if fallback.applies():
                raise RestrictedAttribute(fallback.message(full, "Use open() or pathlib."))
        elif key[0] != "_" and name not in allowlist.ONLY and key not in allowlist.HIDDEN.get(name, ()):
            return value
        raise RestrictedAttribute(f"{full} is not available. {self._advice(key)}")


def _installed_names() -> Iterator[str]:
    """To refuse one of these is to refuse a package, even if we may not look for a file of that name."""
    for folder in sys.path:
        with suppress(OSError):
            yield from (name.partition(".")[0] for name in os.listdir(folder))
