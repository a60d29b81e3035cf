"""Objects that snippets often leave in variables, and which pickle refuses or would change.

Each function gives what `__reduce__` would, or raises. None may give back something that acts differently.
"""

import _csv
import csv
import functools
import gc
import io
import re
import struct
import sys
import threading
import typing
import weakref
from collections import OrderedDict
from collections.abc import Callable
from importlib import import_module
from itertools import chain, islice, repeat
from operator import methodcaller
from pickle import PicklingError
from types import GeneratorType, GetSetDescriptorType, MappingProxyType
from typing import Any

from coderuntime.worker.checkpoints.definitions import Call, Reduced, then
from coderuntime.worker.refusals import is_own

_DIALECT = ("delimiter", "doublequote", "escapechar", "lineterminator", "quotechar", "quoting")
_DICT_VIEWS = [
    type(getattr(kind(), name)()) for kind in (dict, OrderedDict) for name in ("keys", "values", "items")
]
_TYPE_OPTIONS = ("bound", "contravariant", "covariant", "default", "infer_variance", "type_params")
_SEARCHES = ("search", "match", "fullmatch")


def _refuse(value: Any, what: str = "") -> Reduced:
    raise PicklingError(f"cannot pickle {what or type(value).__name__}")


def file(value: Any) -> Reduced:
    """What `with open(...) as f` leaves behind."""
    if not value.closed:
        return _refuse(value, "an open file")
    names = {name: getattr(value, name) for name in ("name", "mode") if hasattr(value, name)}
    return _closed_file, (getattr(value, "encoding", None), names)


def _closed_file(encoding: str | None, names: dict[str, Any]) -> Any:
    vars(closed := io.BytesIO()).update(names)
    if encoding is not None:
        vars(closed := io.TextIOWrapper(closed, encoding)).update(names)  # type: ignore[assignment]
    closed.close()
    return closed


def _buffer(value: Any) -> Any:
    return file(value) if value.closed else NotImplemented


def _response(value: Any) -> Reduced:
    """It counts as a file, but its status and headers outlast its body."""
    return type(value).__new__, (type(value),), vars(value)


def _https_handler(handler: Any) -> Reduced:
    """On newer Pythons it holds a TLS context, which no checkpoint can hold and no request uses."""
    return type(handler), (), {name: value for name, value in vars(handler).items() if name != "_context"}


def _csv_writer(writer: Any) -> Reduced:
    write = next(each for each in gc.get_referents(writer) if getattr(each, "__name__", "") == "write")
    return functools.partial(csv.writer, **_dialect(writer.dialect)), (write.__self__,)


def _csv_reader(reader: Any) -> Reduced:
    lines = next(each for each in gc.get_referents(reader) if isinstance(each, typing.Iterator))
    return _reader_at, (getattr(lines, "rest", lines), reader.line_num, _dialect(reader.dialect))


class _Lines(chain[str]):
    rest: Any


def _reader_at(rest: Any, line: int, dialect: dict[str, Any]) -> Any:
    (lines := _Lines(repeat("", line), rest)).rest = rest
    next(islice(reader := csv.reader(lines, **dialect), line, line), None)
    return reader


def _dialect(dialect: Any) -> dict[str, Any]:
    return {name: getattr(dialect, name) for name in (*_DIALECT, "skipinitialspace", "strict")}


def _match(match: re.Match[Any]) -> Reduced:
    for start in (match.pos, match.start()):  # `finditer` gives each match the position of the first.
        for search in (getattr(match.re, name) for name in _SEARCHES):
            again = search(match.string, start, match.endpos)
            if again and again.regs == match.regs:
                return search, (match.string, start, match.endpos)
    return _refuse(match)


def _generator(generator: Any) -> Reduced:
    return _refuse(generator, "a generator") if generator.gi_frame else (_finished_generator, ())


def _finished_generator() -> Any:
    (generator := (each for each in range(0))).close()
    return generator


def _lock(lock: Any) -> Reduced:
    is_held = repr(lock).startswith("<locked")
    return _refuse(lock, "a lock that is held") if is_held else (_new_lock, (hasattr(lock, "_is_owned"),))


def _new_lock(reentrant: bool) -> Any:
    return threading.RLock() if reentrant else threading.Lock()


def _cached(wrapper: Any) -> Any:
    """What is cached must come back: to compute it again could repeat calls that the log has only once."""
    if not is_own(sys.modules.get(wrapper.__module__)):
        return NotImplemented
    settings, parts = wrapper.cache_parameters(), gc.get_referents(wrapper)
    cache = next(each for each in reversed(parts) if type(each) is dict and each is not vars(wrapper))
    if settings["maxsize"] is not None:  # Each entry shows as its key, its result and its type, oldest first.
        cache = dict(zip(parts[1 : 3 * len(cache) : 3], parts[2 : 3 * len(cache) + 1 : 3], strict=True))
    calls = [(*_arguments(key, settings["typed"]), result) for key, result in cache.items()]
    return then(_empty_cache, (settings,), _fill_cache, (vars(wrapper), calls))


def _arguments(key: Any, typed: bool) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """A key is the arguments, a marker, the keywords with their values, and if `typed`, all their types."""
    if type(key) is not tuple:
        return (key,), {}
    at = next((at for at, each in enumerate(key) if each is _keywords_marker()), None)
    if at is None:
        return key[: len(key) // (1 + typed)], {}
    rest = key[at + 1 :]
    rest = rest[: (len(rest) - at) * 2 // 3] if typed else rest
    return key[:at], dict(zip(rest[::2], rest[1::2], strict=True))


@functools.cache
def _keywords_marker() -> Any:
    return next(each for each in gc.get_referents(_keywords_marker) if type(each) is object)


def _empty_cache(settings: dict[str, Any]) -> Any:
    wrapper = functools.lru_cache(**settings)(target := functools.partial(int))
    vars(wrapper).update(__wrapped__=target, cache_parameters=settings.copy)
    return wrapper


def _fill_cache(wrapper: Any, state: tuple[dict[str, Any], list[Any]]) -> None:
    target, (attributes, calls) = wrapper.__wrapped__, state
    results = (result for _, _, result in calls)
    target.__setstate__((lambda *_, **__: next(results), (), {}, None))
    for args, keywords, _ in calls:
        wrapper(*args, **keywords)
    target.__setstate__((attributes["__wrapped__"], (), {}, None))
    vars(wrapper).update(attributes)


def _dict_view(view: Any) -> Reduced:
    return methodcaller(type(view).__name__.partition("_")[2]), (gc.get_referents(view)[-1],)


def _descriptor(owner: type, name: str) -> Any:
    """From Python 3.15, those of `__dict__` and `__weakref__` claim to be `object`'s, which lacks them."""
    return vars(owner if name in vars(owner) else Call)[name]


def _weak_reference(reference: Any) -> Reduced:
    if reference.__callback__ or reference() is None:
        return _refuse(reference)
    return weakref.ref, (reference(),)


def _named(value: Any) -> Any:
    """These pickle as their name, which in `__main__` is not there yet when they are loaded."""
    kind: Callable[..., Any] = type(value)
    name, module = value.__name__, sys.modules.get(value.__module__)
    if getattr(module, name, None) is value and not is_own(module):
        return NotImplemented
    if "__name__" in getattr(value, "__dict__", ()):  # It is written in Python.
        return object.__new__, (kind,), vars(value)
    options = {each: found for each in _TYPE_OPTIONS if (found := getattr(value, f"__{each}__", None))}
    args = [value.__value__] if hasattr(value, "__value__") else getattr(value, "__constraints__", ())
    return functools.partial(kind, **options), (name, *args)


def _sqlite_connection(connection: Any) -> Reduced:
    try:
        connection.total_changes  # noqa: B018
    except sys.modules["sqlite3"].ProgrammingError:
        return _closed_sqlite, (False,)
    return _refuse(connection, "an open SQLite connection")


def _sqlite_cursor(cursor: Any) -> Reduced:
    _sqlite_connection(cursor.connection)
    return _closed_sqlite, (True,)


def _closed_sqlite(as_cursor: bool) -> Any:
    cursor = (connection := import_module("sqlite3").connect(":memory:")).cursor()
    connection.close()
    return cursor if as_cursor else connection


def _sqlite_row(row: Any) -> Reduced:
    return _row, (row.keys(), tuple(row))


def _row(names: list[str], values: tuple[Any, ...]) -> Any:
    sqlite, columns = (
        import_module("sqlite3"),
        ('0 as "{}"'.format(name.replace('"', '""')) for name in names),
    )
    row = sqlite.Row(
        (connection := sqlite.connect(":memory:")).execute(f"select {', '.join(columns)}"), values
    )
    connection.close()
    return row


def array(value: Any) -> Any:
    """A view of another array stays one, so that writing to either still changes both."""
    base = value.base
    is_view = type(base) is type(value) and (base.flags.c_contiguous or base.flags.f_contiguous)
    if not is_view or value.dtype.hasobject or base.dtype.hasobject or not value.size:
        return NotImplemented
    offset = value.__array_interface__["data"][0] - base.__array_interface__["data"][0]
    return _view, (base, value.shape, value.dtype, offset, value.strides, value.flags.writeable)


def _view(base: Any, shape: Any, dtype: Any, offset: int, strides: Any, writeable: bool) -> Any:
    view = type(base)(shape, dtype, base, offset, strides)
    view.flags.writeable &= writeable
    return view


def frame(value: Any, seen: dict[int, Any], end: Call) -> Reduced:
    """A DataFrame or a Series. Once it has been saved, so is `end`."""
    return then(object.__new__, (type(value),), _fill_frame, (value.__getstate__(), seen, end))


def _fill_frame(value: Any, state: tuple[Any, dict[int, Any], Any]) -> None:
    """pandas shares columns until one is written to, but pickle drops the records that tell it so."""
    value.__setstate__(state[0])
    for block in value._mgr.blocks:
        if id(block.values) in state[1]:
            block.values = block.values.copy()
        state[1][id(block.values)] = block.values


REDUCERS: dict[Any, Callable[[Any], Any]] = {
    **dict.fromkeys((io.BytesIO, io.StringIO), _buffer),
    **dict.fromkeys((type(threading.Lock()), type(threading.RLock())), _lock),
    **dict.fromkeys(_DICT_VIEWS, _dict_view),
    **dict.fromkeys((typing.NewType, typing.ParamSpec, typing.TypeVar, typing.TypeVarTuple), _named),
    **dict.fromkeys(
        (weakref.WeakKeyDictionary, weakref.WeakValueDictionary), lambda d: (type(d), (dict(d),))
    ),
    getattr(typing, "TypeAliasType", None): _named,
    _csv.Dialect: lambda dialect: (functools.partial(_csv.Dialect, **_dialect(dialect)), ()),
    _csv.Reader: _csv_reader,
    _csv.Writer: _csv_writer,
    GeneratorType: _generator,
    GetSetDescriptorType: lambda slot: (_descriptor, (slot.__objclass__, slot.__name__)),
    MappingProxyType: lambda proxy: (MappingProxyType, (gc.get_referents(proxy)[0],)),
    memoryview: _refuse,
    re.Match: _match,
    struct.Struct: lambda layout: (struct.Struct, (layout.format,)),
    type(_keywords_marker): _cached,
    weakref.ref: _weak_reference,
}
BY_NAME: dict[str, Callable[[Any], Any]] = {
    "http.client.HTTPResponse": _response,
    "urllib.request.HTTPSHandler": _https_handler,
    "urllib3.response.HTTPResponse": _response,
    "sqlite3.Connection": _sqlite_connection,
    "sqlite3.Cursor": _sqlite_cursor,
    "sqlite3.Row": _sqlite_row,
}
"""For types whose modules need not be loaded."""
