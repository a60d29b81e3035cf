"""Sources of values that the tape lacks: those that some code seems to use, and those that it could."""

import dis
import re
import sys
from collections.abc import Collection
from opcode import opmap

from coderuntime.worker import allowlist, packages, sqlite_tape
from coderuntime.worker.reach import Reach

ADDRESSES = "object addresses"
BUILD_SET = opmap["BUILD_SET"]
_SETS = frozenset({"frozenset", "hash", "set"})
_IDENTITIES = frozenset({"get_ident", "get_native_id", "getpid", "getrefcount"})
_EVALUATING = frozenset({"eval", "exec"})
_NUMPY = frozenset({"array", "astype", "busday_count", "busday_offset", "datetime64", "numpy"})
_POLARS = frozenset(
    {"group_by", "join", "mode", "pivot", "sample", "shuffle", "sql", "unique", "value_counts"}
)
_ARROW = frozenset({"group_by", "join", "random"})
WORDS = _SETS | _IDENTITIES | _EVALUATING | _NUMPY | {"id", "object", "uuid1"}
FAMILIAR = sys.stdlib_module_names.union(
    allowlist.WEB,
    packages.OPTIONAL,
    packages.LAZY,
    *packages.OPTIONAL.values(),
    ("__main__", "caps", "coderuntime", "joblib"),
)
_NOW = re.compile("now|today", re.IGNORECASE)
_SQL = re.compile(
    r"\b(?:(?:random|now|today|uuid\w*|gen_random_uuid|get_current_\w+|transaction_timestamp) *\("
    r"|(?:current_(?:date|\w*time\w*)|localtime\w*|using sample|tablesample)\b)|'now'"
    r"|^(?:random|now)$",  # For a query that is put together.
    re.IGNORECASE,
)


def evident(reach: Reach, views: Collection[str]) -> str:
    """The source that the words of the code point to, if any. `views` are the modules imported so far."""
    names = reach.names
    if not _EVALUATING.isdisjoint(names):
        names.update(re.findall(r"(\w+)\(", " ".join(reach.texts)))
    if _uses_id(reach) or names & _IDENTITIES or any(" at 0x" in text for text in reach.texts):
        return ADDRESSES
    if (reach.has_own_objects or "object" in names) and uses_hashes(reach):
        return ADDRESSES
    if "hash" in names and reach.holds_none and sys.version_info < (3, 12):
        return ADDRESSES
    if "uuid1" in names:
        return "the clock of uuid1"
    if names & _NUMPY and "numpy" in views and any(map(_NOW.fullmatch, reach.texts)):
        return "numpy's clock"
    if "duckdb" in views and any(map(_SQL.search, reach.texts)):
        return "DuckDB's clock or random numbers"
    if "sqlite3" in views and not sqlite_tape.records() and any(map(_SQL.search, reach.texts)):
        return "SQLite's clock or random numbers"
    if "polars" in views and "polars" in names and names & _POLARS:
        return "the order of rows in polars"
    if "pyarrow" in views and "pyarrow" in names and names & _ARROW:
        return "pyarrow's random numbers or order of rows"
    return ""


def unrecorded(views: Collection[str]) -> set[str]:
    """The imported packages that are not known to give the same results again, whatever they are asked."""
    roots = {name.partition(".")[0] for name in views}
    untaped = {"sqlite3"} if "sqlite3" in roots and not sqlite_tape.records() else set()
    return roots - FAMILIAR | roots & allowlist.NEED_NATIVE | untaped


def uses_hashes(reach: Reach) -> bool:
    if reach.has_sets or not _SETS.isdisjoint(reach.names):
        return True
    return any(BUILD_SET in code.co_code[::2] for code in reach.codes)


def _uses_id(reach: Reach) -> bool:
    if reach.has_id or "id" not in reach.names:
        return reach.has_id
    if "builtins" in reach.names:
        return True
    if reach.names & _EVALUATING and any(re.search(r"(?<![\w.])id\(", text) for text in reach.texts):
        return True
    steps = (step for code in reach.codes if "id" in code.co_names for step in dis.get_instructions(code))
    loads = (each.argval for each in steps if each.opname in ("LOAD_GLOBAL", "LOAD_NAME"))  # Not `row.id`.
    return "id" not in reach.variables and "id" in loads
