"""Execute an author's file, and the modules beside it that it imports, from their source and nothing else.

Cached bytecode is stale after an edit within the same second. And the folder never goes on `sys.path`: it
may be one that snippets write to, where a later import by the host would run what they left.
"""

import hashlib
import importlib.util
import linecache
import sys
import threading
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from pathlib import Path
from types import CodeType, ModuleType

from coderuntime.core.text import read_text

_LOADING = threading.RLock()


class _FromSource(SourceFileLoader):
    def get_code(self, fullname: str) -> CodeType:
        text = read_text(self.path)
        linecache.cache[self.path] = (len(text), None, text.splitlines(keepends=True), self.path)
        return compile(text, self.path, "exec", dont_inherit=True)


class _Siblings:
    """Finds the modules in one folder, for the author's own files, where nothing installed has the name."""

    def __init__(self, script: Path) -> None:
        self.files = [script]
        self.names: list[str] = []
        self._folder = str(script.parent)
        self._thread = threading.get_ident()

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if threading.get_ident() != self._thread or name in sys.stdlib_module_names:
            return None
        if path is None:
            spec = self._top_level(name) if self._asked_by_author() else None
        else:
            spec = PathFinder.find_spec(name, path) if name.partition(".")[0] in self.names else None
        if spec is None:
            return None
        self.names.append(name)
        if spec.origin and isinstance(spec.loader, SourceFileLoader):
            spec.loader = _FromSource(name, spec.origin)
            self.files.append(Path(spec.origin).resolve())
        return spec

    def _top_level(self, name: str) -> ModuleSpec | None:
        sys.path_importer_cache.pop(self._folder, None)  # Its listing may predate a new file.
        beside = PathFinder.find_spec(name, [self._folder])
        if beside is None:
            return None
        for finder in sys.meta_path:
            if finder is not self and (usual := finder.find_spec(name, None)) is not None:
                same = usual.origin and beside.origin and Path(usual.origin).samefile(beside.origin)
                return beside if same else None
        return beside

    def _asked_by_author(self) -> bool:
        """A library that tries an optional import must not find a file that a snippet planted."""
        frame = sys._getframe(2)
        while frame.f_back and frame.f_globals.get("__name__", "").lstrip("_").startswith(_MACHINERY):
            frame = frame.f_back
        return isinstance(frame.f_globals.get("__loader__"), _FromSource)


_MACHINERY = ("importlib", "frozen_importlib")


def run_file(path: Path) -> tuple[ModuleType, list[Path]]:
    """A new module for the file, and every file that was executed for it."""
    path = path.resolve()
    name = f"_coderuntime_file_{hashlib.sha256(bytes(path)).hexdigest()[:12]}"
    loader = _FromSource(name, str(path))
    module = importlib.util.module_from_spec(ModuleSpec(name, loader, origin=str(path)))
    module.__file__ = str(path)
    siblings = _Siblings(path)
    with _LOADING:
        sys.modules[name] = module  # Dataclasses and type hints look their module up.
        sys.meta_path.insert(0, siblings)
        try:
            loader.exec_module(module)
        finally:
            sys.meta_path.remove(siblings)
            for each in siblings.names:
                sys.modules.pop(each, None)
    return module, siblings.files
