"""What every worker has already. A checkpoint names these things, and so keeps them one and the same."""

import decimal
import random
import sys
from types import ModuleType
from typing import Any

from coderuntime.worker.views import Importer

Name = tuple[str, str]
"""A table, and a key in it. The tables are the modules that snippets see, and `_OURS`."""

_OURS, _MODULE, _GLOBALS = "", "<module>", "<globals>"
# Pickle gets these right by itself, and their identity may be an accident.
_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes, tuple, frozenset, type(...)})


class Known:
    """Made in the fork server, when no snippet has changed anything yet."""

    def __init__(self, importer: Importer, ours: dict[str, Any]) -> None:
        self._importer, self._ours = importer, {**ours, "random": random._inst}
        self._names: dict[int, Name] = {}
        self._indexed: set[str] = set()
        for name in (*importer.originals, "builtins"):
            importer.originals[name] = dict(vars(importer.views[name]))
        self.names()

    def names(self) -> dict[int, Name]:
        """By `id`."""
        names, views = self._names, self._importer.views
        for module, original in self._importer.originals.items():
            if module not in self._indexed:
                self._indexed.add(module)
                for key, value in original.items():
                    if type(value) not in _PLAIN:
                        names.setdefault(id(value), (module, key))
                names[id(views[module])], names[id(vars(views[module]))] = (
                    (module, _MODULE),
                    (module, _GLOBALS),
                )
        names.pop(id(self._ours.get("decimal")), None)  # A snippet can put another context in its place.
        self._ours.update(_current())
        names.update({id(value): (_OURS, key) for key, value in self._ours.items()})
        return names

    def own_modules(self) -> list[ModuleType]:
        return [each.module for each in self._importer.own.loaded.values()]

    def find(self, name: Name) -> Any:
        table, key = name
        if table == _OURS:
            return {**self._ours, **_current()}[key]
        view = self._importer.load(table)
        return (
            view
            if key == _MODULE
            else vars(view)
            if key == _GLOBALS
            else self._importer.originals[table][key]
        )


def _current() -> dict[str, Any]:
    found: dict[str, Any] = {"decimal": decimal.getcontext()}
    if numpy := sys.modules.get("numpy.random"):
        found["numpy"] = numpy.mtrand._rand
    return found
