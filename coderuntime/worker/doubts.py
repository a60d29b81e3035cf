"""Notice when a run may have used something that the tape lacks, so that its replay could differ.

The host then takes a checkpoint. If it can't, this names the cause and the variables. It goes by the code
that ran and what that can reach, so it can raise a false alarm, and it can miss text that was put together.
"""

import dis
import gc
import re
import sys
from collections import deque
from contextlib import suppress
from functools import cache, cached_property, partial
from itertools import islice
from opcode import opmap
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from coderuntime.core.wire import frames
from coderuntime.worker import allowlist, packages, sqlite_tape
from coderuntime.worker.refusals import is_own

_BUILD_SET = opmap["BUILD_SET"]
_SETS = frozenset({"frozenset", "hash", "set"})
_IDENTITIES = frozenset({"get_ident", "get_native_id", "getpid", "getrefcount"})
_EVALUATING = frozenset({"eval", "exec"})
_NUMPY = frozenset({"array", "astype", "busday_count", "busday_offset", "datetime64", "numpy"})
_POLARS = frozenset(
    {"group_by", "join", "mode", "pivot", "sample", "shuffle", "sql", "unique", "value_counts"}
)
_ARROW = frozenset({"group_by", "join", "random"})
_WORDS = _SETS | _IDENTITIES | _EVALUATING | _NUMPY | {"id", "object", "uuid1"}
_QUERIED = ("duckdb", "polars", "sqlite3")
_FAMILIAR = sys.stdlib_module_names.union(
    allowlist.WEB,
    packages.OPTIONAL,
    packages.LAZY,
    *packages.OPTIONAL.values(),
    ("caps", "coderuntime", "joblib"),
)
_PLAIN = frozenset({type(None), bool, bytes, dict, float, int, list, str})
_UNCHANGING = (type(None), bytes, float, int, str)
_ATOMS = _PLAIN - {dict, list}
_WRAPPERS = (
    CellType,
    MethodType,
    cached_property,
    classmethod,
    partial,
    property,
    staticmethod,
    type(cache(id)),
)
_NOW = re.compile("now|today", re.IGNORECASE)
_SQL = re.compile(
    r"\b(?:(?:random|now|today|uuid\w*|gen_random_uuid|get_current_\w+|transaction_timestamp) *\("
    r"|(?:current_(?:date|\w*time\w*)|localtime\w*|using sample|tablesample)\b)|'now'"
    r"|^(?:random|now)$",  # For a query that is put together.
    re.IGNORECASE,
)
_TEXT_CHARS = 20_000
_MOST_NAMED = _NAME_CHARS = 100
_MOST_PARTS, _MOST_IN_ALL = 10, 30  # Of data, which unlike code is only sampled.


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
        self._only_plain = True
        """Whether all code so far was plain. Then no list or dict can hold any that is not."""

    def settle(self, *, loaded: bool = False) -> None:
        """A checkpoint has the variables."""
        self._cause, self._doubted = "", set()
        self._only_plain &= not loaded

    def ever_touched(self, name: str) -> bool:
        """A name that is no variable's is a setting's, which any run may touch."""
        return name in self._ever or (self._had_any and not name.isidentifier())

    def report(self, done: frames.Done) -> None:
        """Look at the run that has ended."""
        code, self.code = self.code, None
        if code is None:
            return self._tell(done)
        done.risk = "low" if len(self._variables) > self._empty else ""
        if (
            self._cause
            or not self._is_plain(code)
            or (self._ever and not self._ever.isdisjoint(code.co_names))
        ):
            self._examine(code, done)

    def _is_plain(self, code: CodeType) -> bool:
        """A quick look, which is all that a trivial run pays for."""
        if _BUILD_SET in code.co_code[::2]:
            return False
        for each in code.co_consts:
            if type(each) not in _PLAIN and not (self._only_plain and self._is_plain_constant(each)):
                return False
        return not (names := code.co_names) or (
            _WORDS.isdisjoint(names)
            and self._views.keys().isdisjoint(_QUERIED)
            and _PLAIN.issuperset(map(type, map(self._variables.get, names)))
        )

    def _is_plain_constant(self, constant: Any) -> bool:
        if type(constant) is CodeType:
            return self._is_plain(constant)
        return type(constant) is tuple and _PLAIN.issuperset(map(type, constant))

    def _examine(self, code: CodeType, done: frames.Done) -> None:
        self._only_plain = False
        reach = _Reach(self._variables, code)
        cause = self._cause_in(reach)
        if cause or not self._doubted.isdisjoint(reach.names):
            self._cause, self._had_any = cause or self._cause, True
            self._doubted |= {name for name in self._with_aliases(reach.names) if self._holds_data(name)}
            self._ever |= self._doubted
        self._tell(done)
        threaded = not self._views.keys().isdisjoint(allowlist.NEED_NATIVE)  # Threads order their rows.
        if reach.has_sets or threaded or not _FAMILIAR.issuperset(self._views.keys() & reach.libraries):
            done.risk = "some"

    def _tell(self, done: frames.Done) -> None:
        if self._cause:
            done.doubt, done.doubted = self._cause, sorted(self._doubted)[:_MOST_NAMED]

    def _with_aliases(self, names: set[str]) -> set[str]:
        values = (self._variables[name] for name in names & self._variables.keys())
        shared = {id(each) for each in values if not issubclass(type(each), _UNCHANGING)}
        return names | {name for name, each in self._variables.items() if id(each) in shared}

    def _holds_data(self, name: str) -> bool:
        is_plain = (
            type(name) is str and name in self._variables and name[:2] != "__" and len(name) <= _NAME_CHARS
        )
        return is_plain and not issubclass(type(self._variables[name]), (ModuleType, FunctionType, type))

    def _cause_in(self, reach: "_Reach") -> str:
        names, views = reach.names, self._views
        if reach.has_id or names & _IDENTITIES or any(" at 0x" in text for text in reach.texts):
            return "object addresses"
        if reach.has_sets and (reach.has_own_objects or "object" in names):
            return "object addresses"
        if "hash" in names and reach.holds_none and sys.version_info < (3, 12):
            return "object addresses"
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


class _Reach:
    """The names and texts in a snippet, and in all of the session's code and some of its data that it names.

    A library's function, class or module adds its own name, so an alias hides nothing.
    """

    def __init__(self, variables: dict[str, Any], code: CodeType) -> None:
        self.names: set[str] = set()
        self.libraries: set[str] = set()
        self.texts: list[str] = []
        self.has_id = self.has_sets = self.has_own_objects = self.holds_none = False
        self._builtins, self._scopes, self._room = variables["__builtins__"], [variables], _MOST_IN_ALL
        self._waiting, seen = deque[Any]([code]), set[int]()
        lenient = suppress(Exception)  # A snippet's class can have anything for a name.
        while self._waiting:
            value = self._waiting.popleft()
            if type(value) is str:
                self.texts.append(value[:_TEXT_CHARS])
            elif type(value) not in _ATOMS and id(value) not in seen:
                seen.add(id(value))
                with lenient:
                    self._visit(value)
        if self.names & _EVALUATING:
            self.names.update(re.findall(r"(\w+)\(", calls := " ".join(self.texts)))
            self.has_id |= bool(re.search(r"(?<![\w.])id\(", calls))
        self.has_id |= {"builtins", "id"} <= self.names  # Before the libraries join them.
        self.has_sets |= not _SETS.isdisjoint(self.names)
        self.names |= self.libraries

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if kind is CodeType:
            self._code(value)
        elif kind is FunctionType and value.__builtins__ is self._builtins:
            self._enter(value.__globals__)
            self._waiting += (
                value.__code__,
                value.__defaults__,
                value.__kwdefaults__,
                *(value.__closure__ or ()),
            )
        elif kind is FunctionType or kind is BuiltinFunctionType:
            self.has_id |= value is id
            self._library(value.__module__, value.__name__)
            self._waiting += (
                value.__closure__ or () if "__wrapped__" in getattr(value, "__dict__", ()) else ()
            )
        elif issubclass(kind, ModuleType):
            self._enter(vars(value)) if is_own(value) else self._library(value.__name__, value.__name__)
        elif kind is dict or kind is list or kind is tuple or kind is set or kind is frozenset:
            self.has_sets |= kind is set or kind is frozenset
            self._sample(value.values() if kind is dict else value)
        elif issubclass(kind, _WRAPPERS):
            self._waiting += gc.get_referents(value)[-_MOST_PARTS:]  # A cache's entries come first.
        elif is_own(sys.modules.get((cls := value if issubclass(kind, type) else kind).__module__)):
            self.has_own_objects |= cls.__hash__ is object.__hash__
            self._waiting += (*vars(cls).values(), *cls.__bases__) if cls is value else [cls]
            self._sample(() if cls is value else gc.get_referents(value))
        elif cls.__module__ != "builtins":
            self._library(cls.__module__, cls.__name__)

    def _code(self, code: CodeType) -> None:
        new = set(code.co_names) - self.names
        self.names |= new
        self.has_sets |= _BUILD_SET in code.co_code[::2]
        self._waiting += code.co_consts
        self._waiting += (scope[name] for scope in self._scopes for name in new if name in scope)
        self._waiting += filter(is_own, filter(None, map(sys.modules.get, new)))  # Imported in a function.
        if "id" in code.co_names and "id" not in self._scopes[0]:  # `row.id` is no use of `id`.
            loads = (
                each for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")
            )
            self.has_id |= any(each.argval == "id" for each in loads)

    def _enter(self, scope: dict[str, Any]) -> None:
        if not any(scope is each for each in self._scopes):
            self._scopes.append(scope)
            self._waiting += (scope[name] for name in self.names if name in scope)

    def _library(self, module: str | None, name: str) -> None:
        self.names.add(name)
        self.libraries.update([module.partition(".")[0]] if module else ())

    def _sample(self, parts: Any) -> None:
        some = [*islice(parts, min(_MOST_PARTS, self._room))]
        self._room -= len(some)
        self.holds_none |= any(each is None for each in some)
        self._waiting += some
