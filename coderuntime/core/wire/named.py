"""Named tuples as they arrive.

`collections.namedtuple` would compile and intern names that a worker chose, and its classes would not pickle.
"""

from collections.abc import Iterable
from functools import lru_cache
from operator import itemgetter
from typing import Any, Self

_MOST_FIELDS = 2000  # As many columns as SQLite allows, and more than PostgreSQL does.
_MOST_CHARS = 1 << 16


class NamedTuple(tuple[Any, ...]):
    __slots__ = ()
    _fields: tuple[str, ...] = ()

    def __new__(cls, *items: Any) -> Self:
        if len(items) != len(cls._fields):
            raise TypeError(f"{cls.__name__} has {len(cls._fields)} fields, and got {len(items)} values")
        return super().__new__(cls, items)

    @classmethod
    def _make(cls, items: Iterable[Any]) -> Self:
        return cls(*items)

    def _asdict(self) -> dict[str, Any]:
        return dict(zip(self._fields, self, strict=True))

    def _replace(self, /, **changes: Any) -> Self:
        changed = self._make(map(changes.pop, self._fields, self))
        if changes:
            raise TypeError(f"{type(self).__name__} has no field {next(iter(changes))!r}")
        return changed

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name not in self._fields:
            raise AttributeError(f"{type(self).__name__} has no field {name!r}, only {self._fields}")
        return self[self._fields.index(name)]

    def __reduce__(self) -> tuple[Any, ...]:
        return named, (type(self).__name__, self._fields, tuple(self))

    def __repr__(self) -> str:
        names = (name if name.isidentifier() else repr(name) for name in self._fields)
        return f"{type(self).__name__}({', '.join(map('{}={!r}'.format, names, self))})"


def are_names(name: Any, fields: Any) -> bool:
    """Whether a tuple can cross under this name and with these fields."""
    return (
        type(name) is str
        and len(name) <= 200
        and name.isidentifier()
        and type(fields) in (list, tuple)
        and len(fields) <= _MOST_FIELDS
        and all(isinstance(each, str) for each in fields)
        and sum(map(len, fields)) <= _MOST_CHARS
    )


@lru_cache(64)
def class_named(name: str, fields: tuple[str, ...]) -> type[NamedTuple]:
    # These two are a tuple's own methods, which `__getattr__` would never be asked for.
    hidden = {"count", "index"}.intersection(fields)
    members: dict[str, Any] = {each: property(itemgetter(fields.index(each))) for each in hidden}
    members.update(__slots__=(), __match_args__=fields, _fields=fields)
    return type(name, (NamedTuple,), members)


def named(name: str, fields: tuple[str, ...], items: Iterable[Any]) -> NamedTuple:
    return class_named(name, fields)._make(items)


def base_type(value: Any) -> type:
    """Its type, where a named tuple counts as a tuple."""
    return tuple if isinstance(value, NamedTuple) else type(value)


def refilled(original: Any, items: Iterable[Any]) -> Any:
    """A list or tuple of the original's type, with these items."""
    return original._make(items) if isinstance(original, NamedTuple) else type(original)(items)
