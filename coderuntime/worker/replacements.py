"""The names that differ between a module and its view."""

import operator
import sys
from collections.abc import Callable, Mapping
from concurrent import futures
from importlib import import_module
from types import SimpleNamespace
from typing import Any

from coderuntime.worker import awaiting, commands, duck, fallback, files, levels, threads, timezones
from coderuntime.worker.refusals import WATCHED, Restricted, internal
from coderuntime.worker.scratch import scratch
from coderuntime.worker.sqlite_tape import with_taped_random


def replacements(name: str, load: Callable[[str], Any]) -> Mapping[str, Any]:
    """What the view of module `name` has in place of the real thing. `load` gives other views."""
    match name:
        case "asyncio":
            return awaiting.REPLACEMENTS
        case "concurrent.futures":
            pools = {name: futures.ThreadPoolExecutor for name in futures.__all__ if "PoolExecutor" in name}
            return {**pools, "as_completed": threads.as_completed}
        case "duckdb":
            return duck.replacements()
        case "importlib":
            return {"import_module": lambda name, package=None: load(name), "invalidate_caches": lambda: None}
        case "io":
            return {"FileIO": lambda file, mode="r": files.routed_open(file, mode.replace("b", "") + "b")}
        case "operator":
            return {"attrgetter": attrgetter, "methodcaller": methodcaller}
        case "os":
            environ = commands.environ
            return {
                "path": load("posixpath"),
                "DirEntry": files.DirEntry,
                "environ": environ,
                "getenv": lambda key, default=None: environ.get(key, default),
                "popen": commands.popen,
                "system": commands.system,
            }
        case "sqlite3" | "sqlite3.dbapi2":
            return {"connect": connect}
        case "subprocess" if levels.has("commands"):
            return commands.SUBPROCESS
        case "sys":
            sys.argv = ["snippet"]
            return {"argv": sys.argv, "path": [], "executable": "python"}
        case "tempfile":
            return {"mkstemp": mkstemp}
        case "threading":
            # This one keys on current_thread(), which inline threads set.
            return {"local": import_module("_threading_local").local}
        case "time":
            return {"tzset": lambda: timezones.tzset(load)}
        case "unittest.mock":
            # patch("random.random") must change what the snippet sees.
            vars(sys.modules[name])["pkgutil"] = SimpleNamespace(resolve_name=lambda to: _resolve(to, load))
    return {}


def attrgetter(attr: str, /, *attrs: str) -> Any:
    getter = operator.attrgetter(attr, *attrs)
    _refuse_watched(*".".join((attr, *attrs)).split("."))
    return getter


def methodcaller(name: str, /, *args: Any, **kwargs: Any) -> Any:
    _refuse_watched(name)
    return operator.methodcaller(name, *args, **kwargs)


def connect(database: Any, *args: Any, **kwargs: Any) -> Any:
    if database not in (":memory:", ""):
        if scratch.inline:
            return with_taped_random(import_module("sqlite3").connect(database, *args, **kwargs))
        instead = (
            "Use caps.db for a database file, or load a copy with "
            'connection.deserialize(open(path, "rb").read()).'
        )
        if fallback.applies():
            raise Restricted(fallback.message('A database other than ":memory:"', instead))
        raise Restricted(f'sqlite3 opens only ":memory:" here. {instead}')
    connection = import_module("sqlite3").connect(":memory:", *args, **kwargs)
    connection.execute("pragma temp_store = memory")  # A large sort would otherwise want a file.
    return with_taped_random(connection)


def mkstemp(*args: Any, **kwargs: Any) -> Any:
    if scratch.inline:
        return import_module("tempfile").mkstemp(*args, **kwargs)
    instead = "Use tempfile.NamedTemporaryFile(delete=False)."
    if fallback.applies():
        raise Restricted(fallback.message("mkstemp", instead))
    raise Restricted(f"there are no file descriptors here. {instead}")


def _refuse_watched(*names: str) -> None:
    for name in names:
        if name in WATCHED:
            raise Restricted(internal(name))


def _resolve(target: str, load: Callable[[str], Any]) -> Any:
    root, _, rest = target.partition(".")
    return attrgetter(rest)(load(root)) if rest else load(root)
