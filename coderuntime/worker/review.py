"""Name the variables that a replay may have made differently. No live run pays for this.

No search can show that a query or a package leaves the clock alone. So a replayed run is taken to differ
whenever it can reach something that is not known to repeat itself, whatever it asks of that.
"""

import gc
import sys
from collections.abc import Collection, Iterable
from types import CodeType, FunctionType, ModuleType
from typing import Any

from coderuntime.worker import sources
from coderuntime.worker.reach import ATOMS, Reach
from coderuntime.worker.refusals import is_own

_ANY_VARIABLE = frozenset({"__main__", "eval", "exec", "globals", "locals", "vars"})
_ANY_MODULE = frozenset({"__import__", "eval", "exec", "import_module", "modules"})
_CODE = (FunctionType, ModuleType, classmethod, property, staticmethod, type, type(len))
_MOST_PARTS = 200_000
_CAUSE_CHARS = 100


class Review:
    def __init__(self, variables: dict[str, Any], views: dict[str, Any]) -> None:
        self._variables, self._views = variables, views
        self.cause = ""
        self.names: set[str] = set()
        self.before: dict[str, int] | None = None
        """During a replayed run, the `id` that each variable had. A reference would keep the value alive."""
        self._earlier: str | None = ""
        """A source that earlier code may have put anywhere. None until a loaded checkpoint is searched."""

    def begin(self) -> None:
        self.before = {name: id(value) for name, value in self._variables.items()}

    def keep_only(self, names: Iterable[str], *, loaded: bool) -> None:
        self._earlier = self._earlier or (None if loaded else self._earlier)
        self.names.intersection_update(names)
        self.cause = self.cause if self.names else ""

    def end(self, code: CodeType | None) -> None:
        before, self.before = self.before or {}, None
        if code is None:
            return
        reach = Reach(self._variables, code)
        if not reach.is_whole:
            if self._earlier is None:
                everything = [name for name in self._variables if _is_variable(name)]
                self._earlier = self._cause_in(Reach(self._variables, names=everything, thorough=True))
            if self._earlier:
                reach = Reach(self._variables, code, thorough=True)
        self._earlier = (cause := self._cause_in(reach)) or self._earlier
        named = reach.names if _ANY_VARIABLE.isdisjoint(reach.names) else {*self._variables}
        if cause := cause or ("" if self.names.isdisjoint(named) else self.cause):
            self.cause = cause
            touched = {name for name in named if _has_state(name, self._variables.get(name, sys))}
            self.names |= touched | self._sharing(touched, {before[name] for name in named & before.keys()})

    def _cause_in(self, reach: Reach) -> str:
        if cause := sources.evident(reach, self._views) or sources.ADDRESSES * sources.uses(reach, "hash"):
            return cause
        packages = sources.unrecorded(self._views)
        # What a package makes may be of a class from another, such as its native half.
        if _ANY_MODULE.isdisjoint(reach.names) and sources.FAMILIAR | packages >= reach.libraries:
            packages &= reach.names
        if packages:
            return f"what {', '.join(sorted(packages & reach.names or packages))} did"[:_CAUSE_CHARS]
        is_blind = not (reach.is_whole and _ANY_VARIABLE.isdisjoint(reach.names))
        return (is_blind and self._earlier) or ""

    def _sharing(self, touched: set[str], former: set[int]) -> set[str]:
        """The other variables that have a part in common with these, or with their `former` values."""
        others = {
            name: value
            for name, value in self._variables.items()
            if name not in touched and name not in self.names and _has_state(name, value)
        }
        if not (others := {name: value for name, value in others.items() if type(value) not in ATOMS}):
            return set()
        if (changed := _changeable_parts([self._variables[name] for name in touched])) is None:
            return {*others}
        changed |= former
        found = ((name, _changeable_parts([value])) for name, value in others.items())
        return {name for name, parts in found if parts is None or not changed.isdisjoint(parts)}


def _is_variable(name: Any) -> bool:
    return type(name) is str and name[:2] != "__" and name != "caps"


def _has_state(name: Any, value: Any) -> bool:
    """Whether it is a variable whose value a run could make or change."""
    if not _is_variable(name):
        return False
    if type(value) is FunctionType:
        has_parts = value.__closure__ or value.__defaults__ or value.__kwdefaults__ or vars(value)
        return bool(has_parts) and _is_own(value)
    if issubclass(type(value), (ModuleType, type)):
        return not all(issubclass(type(each), _CODE) for each in _parts(value))
    return type(value) is not type(len)


def _is_own(value: Any) -> bool:
    if issubclass(type(value), ModuleType):
        return is_own(value)
    return type(home := value.__module__) is str and is_own(sys.modules.get(home))


def _changeable_parts(values: Collection[Any]) -> set[int] | None:
    """By `id`. None if there are too many to tell."""
    seen: dict[int, Any] = {}
    waiting = [*values]
    while waiting:
        if type(value := waiting.pop()) not in ATOMS and id(value) not in seen:
            seen[id(value)] = value
            if len(seen) > _MOST_PARTS:
                return None
            waiting += _parts(value)
    roots = {*map(id, values)}
    return {at for at, value in seen.items() if _can_change(value, at in roots)}


def _parts(value: Any) -> list[Any]:
    kind, numpy = type(value), sys.modules.get("numpy")
    if kind is FunctionType:
        return [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)] * _is_own(value)
    if issubclass(kind, (ModuleType, type)):
        return [each for name, each in vars(value).items() if name[:2] != "__"] if _is_own(value) else []
    if numpy and kind is numpy.ndarray:  # The collector can't see into it.
        return [value.base, *(value.flat if value.dtype == object else ())]
    if str(kind.__module__).startswith("coderuntime."):
        return []
    return [each for each in gc.get_referents(value) if not issubclass(type(each), (ModuleType, type))]


def _can_change(value: Any, is_variable: bool) -> bool:
    """What is hashed by its value, such as a date, can't. Code counts only where a variable holds it."""
    kind: Any = type(value)
    if issubclass(kind, _CODE):
        return is_variable
    return kind.__hash__ is None or kind.__hash__ is object.__hash__ or _is_own(kind)
