"""DuckDB's defaults. No variable sets them, and it can't be used before the fork."""

import os
import sys
from collections.abc import Mapping
from hashlib import blake2b
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary

from coderuntime.worker import machine
from coderuntime.worker.scratch import scratch

_unnamed = count()
_connections = WeakKeyDictionary[Any, str]()


def replacements() -> Mapping[str, Any]:
    """For a session's first `import duckdb`."""
    if not scratch.inline:
        return {}
    sys.modules["duckdb"].set_default_connection(connect())
    return {"connect": connect}


def connect(database: Any = ":memory:", read_only: bool = False, config: Any = None, **options: Any) -> Any:
    """By itself it spills beside the database, which would put each block through the gate and in the log."""
    connect = sys.modules["duckdb"].connect
    if (name := str(database)) == ":default:":
        return connect(database, read_only, config or {}, **options)
    # Connections to one database must agree on their settings, and two databases can't share a folder.
    key = str(next(_unnamed)) if name in ("", ":memory:") else os.path.abspath(name)
    defaults = {
        "temp_directory": f"/tmp/duckdb-{blake2b(os.fsencode(key), digest_size=6).hexdigest()}",
        "autoinstall_known_extensions": False,
        "home_directory": "/tmp",
    }
    if not sys.modules["duckdb"].__version__.startswith(("0.", "1.")):
        defaults["async_threads"] = machine.cores()  # It would start four times as many for each database.
    connection = connect(database, read_only, defaults | dict(config or {}), **options)
    _connections[connection] = key
    return connection


def close(path: str) -> None:
    """Every connection to the file with this absolute path."""
    for connection, key in list(_connections.items()):
        if key == path:
            connection.close()
