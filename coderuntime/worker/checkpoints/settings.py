"""What a session can change that is in none of its variables.

Each entry has a function that reads it, and one that puts back what was read. A reading of None means that
there is nothing to save. One that raises counts as a variable that can't be saved.
"""

import copyreg
import csv
import decimal
import logging
import os
import random
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from itertools import count
from pickle import PicklingError
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

from coderuntime.worker import duck, filetools, loop, syscalls
from coderuntime.worker.caps import Capability
from coderuntime.worker.contents import Content
from coderuntime.worker.refusals import is_own
from coderuntime.worker.routing import router
from coderuntime.worker.scratch import scratch
from coderuntime.worker.views import Importer

Changes = tuple[dict[Any, Any], list[Any]]
"""The entries of a table that are new or different, and the keys that it has lost."""

_CONTEXT = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp", "flags", "traps")
_LOGGER = ("level", "handlers", "propagate", "disabled", "filters")
_COUNTERS = ((duck, "_unnamed"), (filetools, "_numbers"), (loop, "_serials"), (syscalls, "_draws"))
_ABSENT = object()
_DUCK_CONTENTS = """
    select 1 from duckdb_tables() union all select 1 from duckdb_views() where not internal
    union all select 1 from duckdb_sequences()
    union all select 1 from duckdb_databases() where path is not null
"""


class Setting(NamedTuple):
    module: str
    """It applies only once this is imported."""
    read: Callable[[], Any]
    write: Callable[[Any], object]


def changes(table: Mapping[Any, Any], original: Mapping[Any, Any]) -> Changes | None:
    new = {key: value for key, value in table.items() if original.get(key, _ABSENT) is not value}
    gone = [*original.keys() - table.keys()]
    return (new, gone) if new or gone else None


def apply(table: Any, changed: Changes) -> None:
    table.update(changed[0])
    for key in changed[1]:
        table.pop(key, None)


def all_settings(importer: Importer) -> dict[str, Setting]:
    """Call it in the fork server, which has the original values. A key is what the model is told it lost."""
    modules, views = sys.modules, importer.views

    def table(module: str, find: Callable[[], Any]) -> Setting:
        original = dict(find()) if module in modules else {}
        return Setting(module, lambda: changes(find(), original), lambda changed: apply(find(), changed))

    def value(module: str, read: Callable[[], Any], write: Callable[[Any], object]) -> Setting:
        return Setting(module, lambda: read() if module in views else None, write)

    def attribute(module: str, name: str, owner: Callable[[], Any] | None = None) -> Setting:
        find = owner or (lambda: modules[module])
        return Setting(module, lambda: getattr(find(), name), lambda saved: setattr(find(), name, saved))

    def items(listed: list[Any]) -> Setting:
        return Setting("sys", listed.copy, lambda saved: listed.__setitem__(slice(None), saved))

    def proxies() -> Any:
        return {name: each for name, each in vars(views["caps"]).items() if type(each) is not Capability}

    def numpy() -> Any:
        return modules["numpy"]

    caps = proxies()
    return {
        "the state of random": Setting("random", random.getstate, random.setstate),
        "the decimal context": Setting("decimal", _read_context, _write_context),
        "the working folder": attribute("os", "cwd", lambda: router),
        "the files in /tmp": Setting("sys", _read_temporary, _write_temporary),
        "the imported files": table("sys", lambda: importer.own.loaded),
        "the seed of native code": attribute("os", "seed", lambda: scratch.setup),
        "the libraries' environment": Setting(
            "os", table("os", lambda: vars(os.environ)["_data"]).read, _write_environment
        ),
        "os.environ": table("os", lambda: importer.originals["os"]["environ"]),
        "sys.stdin": attribute("sys", "stdin"),
        "sys.argv": items(views["sys"].argv),
        "sys.path": items(views["sys"].path),
        "the recursion limit": Setting("sys", sys.getrecursionlimit, sys.setrecursionlimit),
        "the limit on digits": Setting("sys", sys.get_int_max_str_digits, sys.set_int_max_str_digits),
        "the numbering of tasks and files": Setting("sys", _read_counters, _write_counters),
        "the changes to caps": Setting(
            "sys", lambda: changes(proxies(), caps), lambda it: apply(vars(views["caps"]), it)
        ),
        "the changes to modules": Setting(
            "sys", lambda: _read_views(importer), lambda it: _write_views(importer, it)
        ),
        "the changes to classes": Setting("sys", lambda: [*_added_methods(importer)] or None, _add_methods),
        "the first day of the week": value(
            "calendar",
            lambda: views["calendar"].firstweekday(),
            lambda day: views["calendar"].setfirstweekday(day),
        ),
        "the csv dialects": table("csv", lambda: modules["_csv"]._dialects),
        "the csv field limit": Setting("csv", csv.field_size_limit, csv.field_size_limit),
        "the functions in copyreg": value(
            "copyreg", copyreg.dispatch_table.copy, copyreg.dispatch_table.update
        ),
        "the warning filters": value("warnings", lambda: warnings.filters[:], _write_filters),
        "the logging setup": value("logging", _read_logging, _write_logging),
        "the opener of urllib": attribute("urllib.request", "_opener"),
        "the SQLite adapters": table("_sqlite3", lambda: modules["_sqlite3"].adapters),
        "the SQLite converters": table("_sqlite3", lambda: modules["_sqlite3"].converters),
        "the state of numpy.random": Setting(
            "numpy.random", lambda: numpy().random.get_state(False), lambda it: numpy().random.set_state(it)
        ),
        "numpy's print options": Setting(
            "numpy", lambda: numpy().get_printoptions(), lambda it: numpy().set_printoptions(**it)
        ),
        "numpy's error handling": Setting("numpy", lambda: numpy().geterr(), lambda it: numpy().seterr(**it)),
        "the pandas options": table("pandas", _PandasOptions),
        "matplotlib's rcParams": table("matplotlib", _RcParams),
        "the open figures": Setting("matplotlib.pyplot", _read_figures, _write_figures),
        "scikit-learn's configuration": Setting(
            "sklearn", lambda: modules["sklearn"].get_config(), lambda it: modules["sklearn"].set_config(**it)
        ),
        "the tables of duckdb.sql": value("duckdb", _require_no_tables, lambda _: None),
    }


def _read_context() -> dict[str, Any]:
    context = decimal.getcontext()
    return {
        name: dict(each) if name in ("flags", "traps") else each
        for name in _CONTEXT
        for each in [getattr(context, name)]
    }


def _write_context(saved: dict[str, Any]) -> None:
    for name, value in saved.items():
        setattr(decimal.getcontext(), name, value)


def _read_temporary() -> dict[str, Any]:
    return vars(router.temporary)


def _write_temporary(saved: dict[str, Any]) -> None:
    vars(router.temporary).update(saved)


def reduce_content(content: Content) -> tuple[Any, ...]:
    """A block at a time, since a file in /tmp may be larger than the session's memory."""
    if content.writers:
        raise PicklingError("cannot pickle an open file")
    return Refilled, (), None, content.blocks(0, content.size)


class Refilled(Content):
    def append(self, block: bytes) -> None:
        self.write(self.size, block)


def _read_counters() -> list[int]:
    _write_counters(positions := [next(getattr(module, name)) for module, name in _COUNTERS])
    return positions


def _write_counters(positions: list[int]) -> None:
    for (module, name), position in zip(_COUNTERS, positions, strict=True):
        setattr(module, name, count(position))


@contextmanager
def counters_kept() -> Iterator[None]:
    """For work that no replay repeats."""
    positions = _read_counters()
    try:
        yield
    finally:
        _write_counters(positions)


def _write_environment(changed: Changes) -> None:
    apply(os.environb, changed)
    time.tzset()


def _read_views(importer: Importer) -> dict[str, Changes] | None:
    found = {
        name: changes(vars(importer.views[name]), original)
        for name, original in importer.originals.items()
        if name != "builtins"  # Those are variables.
    }
    return {name: changed for name, changed in found.items() if changed} or None


def _write_views(importer: Importer, saved: dict[str, Changes]) -> None:
    for name, changed in saved.items():
        apply(vars(importer.load(name)), changed)


def _added_methods(importer: Importer) -> Iterator[tuple[type, str, Any]]:
    """The session's functions that it put on libraries' classes, as in `pd.DataFrame.peek = ...`."""
    builtins, classes = vars(importer.views["builtins"]), dict[int, type]()
    for value in vars(importer.views["__main__"]).values():
        for each in vars(value).values() if type(value) is ModuleType else [value]:
            if issubclass(type(each), type) and not is_own(sys.modules.get(each.__module__)):
                classes[id(each)] = each
    for cls in classes.values():
        for name, value in vars(cls).items():
            function: Any = value.fget if type(value) is property else value
            function = function.__func__ if type(function) in (classmethod, staticmethod) else function
            if type(function) is FunctionType and getattr(function, "__builtins__", None) is builtins:
                yield cls, name, value


def _add_methods(methods: list[tuple[type, str, Any]]) -> None:
    for cls, name, value in methods:
        if vars(cls).get(name) is not value:
            setattr(cls, name, value)


def _write_filters(filters: list[Any]) -> None:
    warnings.resetwarnings()
    warnings.filters.extend(filters)  # type: ignore[attr-defined]


def _read_logging() -> Any:
    loggers = [logging.root, *(each for each in logging.root.manager.loggerDict.values())]
    return logging.root.manager.disable, [
        (each, {name: getattr(each, name) for name in _LOGGER})
        for each in loggers
        if isinstance(each, logging.Logger)
    ]


def _write_logging(saved: Any) -> None:
    for logger, attributes in saved[1]:
        vars(logger).update(attributes)
    logging.disable(saved[0])  # It also clears what the loggers have cached.


class _PandasOptions(dict[str, Any]):
    def __init__(self) -> None:
        config = sys.modules["pandas._config.config"]
        for key in config._registered_options:
            group, name = config._get_root(key)  # `get_option` would warn of deprecated ones.
            self[key] = group[name]

    def update(self, changed: Any) -> None:  # type: ignore[override]
        for key, value in changed.items():
            sys.modules["pandas"].set_option(key, value)


class _RcParams(dict[str, Any]):
    """Its own methods would check each value again, and look for a backend."""

    def __init__(self) -> None:
        super().__init__(dict.items(sys.modules["matplotlib"].rcParams))

    def update(self, changed: Any) -> None:  # type: ignore[override]
        dict.update(sys.modules["matplotlib"].rcParams, changed)


def _read_figures() -> Any:
    managers = sys.modules["matplotlib._pylab_helpers"].Gcf.get_all_fig_managers()
    return [(each.num, each.canvas.figure) for each in managers] or None


def _write_figures(figures: list[tuple[int, Any]]) -> None:
    """Loading has opened each again, but under a new number. The last is the current one."""
    open_figures = sys.modules["matplotlib._pylab_helpers"].Gcf.figs
    open_figures.clear()
    for number, figure in figures:
        manager = open_figures[number] = figure.canvas.manager
        manager.num = figure._number = number


def _require_no_tables() -> None:
    if sys.modules["duckdb"].default_connection().sql(_DUCK_CONTENTS).fetchall():
        raise PicklingError("cannot pickle DuckDB's default connection")
