"""Sources of values that the tape lacks: those that some code seems to use, and those that it could."""

import dis
import re
import sys
from collections.abc import Collection, Iterator
from itertools import pairwise
from opcode import opmap

from coderuntime.worker import allowlist, packages, sqlite_tape
from coderuntime.worker.reach import Reach

ADDRESSES = "object addresses"
BUILD_SET = opmap["BUILD_SET"]
_SETS = frozenset({"frozenset", "set"})
_IDENTITIES = frozenset({"get_ident", "get_native_id", "getpid", "getrefcount"})
_EVALUATING = frozenset({"eval", "exec"})
_NUMPY = frozenset({"array", "astype", "busday_count", "busday_offset", "datetime64", "numpy"})
_POLARS = frozenset(
    {"group_by", "join", "mode", "pivot", "sample", "shuffle", "sql", "unique", "value_counts"}
)
_ARROW = frozenset({"group_by", "join", "random"})
WORDS = _SETS | _IDENTITIES | _EVALUATING | _NUMPY | {"hash", "id", "object", "uuid1"}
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
    if uses(reach, "id") or names & _IDENTITIES or any(" at 0x" in text for text in reach.texts):
        return ADDRESSES
    if (reach.has_own_objects or _makes_objects(reach)) and uses_hashes(reach):
        return ADDRESSES
    if reach.holds_none and sys.version_info < (3, 12) and uses(reach, "hash"):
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
    if reach.has_sets or not _SETS.isdisjoint(reach.names) or uses(reach, "hash"):
        return True
    return any(BUILD_SET in code.co_code[::2] for code in reach.codes)


def uses(reach: Reach, name: str) -> bool:
    """Whether it is the built-in function that is meant, not `row.id` or a variable named `hash`."""
    if name not in reach.names:
        return False
    if name in reach.held or _is_looked_up(reach, name):
        return True
    if name not in reach.variables:
        return bool([*_loads(reach, name)])
    return not callable(reach.variables[name]) and any(_loads(reach, name))  # As in `id = id(row)`.


def _makes_objects(reach: Reach) -> bool:
    """`object` is far more often a base class or a dtype."""
    return "object" in reach.names and (_is_looked_up(reach, "object") or any(_loads(reach, "object")))


def _is_looked_up(reach: Reach, name: str) -> bool:
    texts = reach.texts if reach.names & _EVALUATING else ()
    return "builtins" in reach.names or any(re.search(rf"(?<![\w.]){name}\(", text) for text in texts)


def _loads(reach: Reach, name: str) -> Iterator[bool]:
    """For each place that reads the global, whether that calls it. A call pushes a NULL beside it."""
    for code in (each for each in reach.codes if name in each.co_names):
        steps = [each for each in dis.get_instructions(code) if each.opname != "EXTENDED_ARG"]
        for beside, step in pairwise(steps if sys.version_info < (3, 13) else reversed(steps)):
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval == name:
                yield beside.opname == "PUSH_NULL" or "NULL" in step.argrepr
