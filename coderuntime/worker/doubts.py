"""Notice when a run may have used something that the tape lacks, so that its replay could differ.

The host then takes a checkpoint. If it can't, this names the cause and the variables. It goes by the words in
the code that ran, so it can raise a false alarm, and it misses text that the code put together as it went.
"""

import dis
import re
import sys
from opcode import opmap
from types import CodeType, FunctionType, ModuleType
from typing import Any

from coderuntime.core.wire import frames
from coderuntime.worker import sqlite_tape
from coderuntime.worker.refusals import is_own

_BUILD_SET = opmap["BUILD_SET"]
_SETS = frozenset({"frozenset", "hash", "set"})
_IDENTITIES = frozenset({"get_ident", "getpid", "getrefcount"})
_NUMPY = frozenset({"array", "astype", "busday_count", "busday_offset", "datetime64"})
_POLARS = frozenset({"group_by", "join", "sample", "shuffle", "unique", "value_counts"})
_WORDS = _SETS | _IDENTITIES | _NUMPY | {"id"}
_QUERIED = ("duckdb", "polars", "sqlite3")
_PLAIN = frozenset({type(None), bool, bytes, dict, float, int, list, str})
_NOW = re.compile("now|today", re.IGNORECASE)
_SQL = re.compile(
    r"\b(?:(?:random|now|today|uuid\w*|gen_random_uuid|get_current_\w+|transaction_timestamp) *\("
    r"|(?:current_(?:date|\w*time\w*)|localtime\w*|using sample|tablesample)\b)|'now'",
    re.IGNORECASE,
)
_TEXT_CHARS = 20_000
_MOST_NAMED = _NAME_CHARS = 100


class Doubts:
    def __init__(self, variables: dict[str, Any], views: dict[str, Any]) -> None:
        self._variables, self._views, self._empty = variables, views, len(variables)
        self.code: CodeType | None = None
        """That of the run under way."""
        self._cause = ""
        self._doubted: set[str] = set()
        """The variables that such runs have touched since the last checkpoint."""
        self._ever: set[str] = set()
        self._had_any = False

    def settle(self) -> None:
        """A checkpoint has the variables."""
        self._cause, self._doubted = "", set()

    def ever_touched(self, name: str) -> bool:
        """A name that is no variable's is a setting's, which any run may touch."""
        return name in self._ever or (self._had_any and not name.isidentifier())

    def report(self, done: frames.Done) -> None:
        """Look at the run that has ended."""
        code, self.code = self.code, None
        if code is None:
            return
        done.risk = "low" if len(self._variables) > self._empty else ""
        if self._cause or not self._is_plain(code):
            self._examine(code, done)

    def _is_plain(self, code: CodeType) -> bool:
        """A quick look, which is all that a trivial run pays for."""
        kinds = map(type, (*code.co_consts, *map(self._variables.get, code.co_names)))
        has_words = not _WORDS.isdisjoint(code.co_names) or not self._views.keys().isdisjoint(_QUERIED)
        return _PLAIN.issuperset(kinds) and not has_words and _BUILD_SET not in code.co_code[::2]

    def _examine(self, code: CodeType, done: frames.Done) -> None:
        reach = _Reach(self._variables, code)
        cause = self._cause_in(reach)
        if cause or not self._doubted.isdisjoint(reach.names):
            self._cause, self._had_any = cause or self._cause, True
            self._doubted |= {name for name in reach.names if self._holds_data(name)}
            self._ever |= self._doubted
        if self._cause:
            done.doubt, done.doubted = self._cause, sorted(self._doubted)[:_MOST_NAMED]
        if reach.has_sets or "duckdb" in self._views or "polars" in self._views:  # Their threads order rows.
            done.risk = "some"

    def _holds_data(self, name: str) -> bool:
        is_plain = name in self._variables and not name.startswith("__") and len(name) <= _NAME_CHARS
        return is_plain and not issubclass(type(self._variables[name]), (ModuleType, FunctionType, type))

    def _cause_in(self, reach: "_Reach") -> str:
        names, views = reach.names, self._views
        if "id" in reach.globals - self._variables.keys() or names & _IDENTITIES:
            return "object addresses"
        if reach.has_sets and (reach.has_own_objects or "object" in names):
            return "object addresses"
        if names & _NUMPY and "numpy" in views and any(map(_NOW.fullmatch, reach.texts)):
            return "numpy's clock"
        if "duckdb" in views and any(map(_SQL.search, reach.texts)):
            return "DuckDB's clock or random numbers"
        if "sqlite3" in views and not sqlite_tape.records() and any(map(_SQL.search, reach.texts)):
            return "SQLite's clock or random numbers"
        if "polars" in views and names & _POLARS:
            return "the order of rows in polars"
        return ""


class _Reach:
    """The names and texts in a snippet, and in the session's functions, classes and strings that it names."""

    def __init__(self, variables: dict[str, Any], code: CodeType) -> None:
        self.names: set[str] = set()
        self.globals: set[str] = set()
        """Only those that matter here, since `row.id` is no call of `id`."""
        self.texts: list[str] = []
        self.has_sets = self.has_own_objects = False
        self._builtins, self._seen = variables["__builtins__"], set[int]()
        self._waiting: list[Any] = [code]
        while self._waiting:
            value = self._waiting.pop()
            if type(value) is str:
                self.texts.append(value[:_TEXT_CHARS])
            elif id(value) not in self._seen:
                self._seen.add(id(value))
                self._visit(value, variables)
        self.has_sets |= not _SETS.isdisjoint(self.names)

    def _visit(self, value: Any, variables: dict[str, Any]) -> None:
        kind = type(value)
        if kind is CodeType:
            new = set(value.co_names) - self.names
            self.names |= new
            self.has_sets |= _BUILD_SET in value.co_code[::2]
            self._waiting += (*value.co_consts, *(variables[name] for name in new if name in variables))
            if "id" in value.co_names:
                self.globals |= _globals_of(value)
        elif kind is FunctionType:
            if value.__builtins__ is self._builtins:
                self._waiting.append(value.__code__)
        elif kind in (set, frozenset):
            self.has_sets = True
            self._waiting += [each for each, _ in zip(value, range(1), strict=False)]
        elif kind is tuple:
            self._waiting += value[:20]
        elif kind is ModuleType:
            self._waiting += vars(value).values() if is_own(value) else ()
        elif is_own(sys.modules.get((cls := value if issubclass(kind, type) else kind).__module__)):
            self.has_own_objects |= cls.__hash__ is object.__hash__
            self._waiting += (*vars(cls).values(), *cls.__bases__)


def _globals_of(code: CodeType) -> set[str]:
    return {each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
