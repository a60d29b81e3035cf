"""What some code could lead to: the session's other code and data, and the libraries that those use."""

import ast
import dis
import gc
import sys
from collections import deque
from collections.abc import Collection, Iterable
from contextlib import suppress
from functools import cache, cached_property, partial
from itertools import islice
from types import BuiltinFunctionType, CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

from coderuntime.worker.refusals import is_own

ATOMS = frozenset({type(None), bool, bytes, float, int, str})
_CONTAINERS = frozenset({dict, frozenset, list, set, tuple})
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
_GLANCE, _SEARCH = (10, 30), (2000, 100_000)
"""How many parts of one value are looked at, and how many in all. Unlike data, code is never cut short."""
_TEXT_CHARS = 20_000
_PATCH_TARGETS = ("builtins", "__main__.")  # As `mock.patch` names them.


class Reach:
    """Begins at `code` and at the variables in `names`. Unless it is `thorough`, it only glances at data.

    A library's function, class or module adds its own name, so an alias hides nothing.
    """

    def __init__(
        self,
        variables: dict[str, Any],
        code: CodeType | None = None,
        names: Collection[str] = (),
        *,
        thorough: bool = False,
    ) -> None:
        self.names = set(names)
        self.libraries: set[str] = set()
        self.texts: list[str] = []
        self.codes: list[CodeType] = []
        self.held: set[str] = set()
        """`id` and `hash`, if it came upon them as values."""
        self.has_sets = self.has_own_objects = self.holds_none = False
        self.is_whole = True
        """False if it passed over some data."""
        self.variables, self._builtins = variables, variables.get("__builtins__")
        self._thorough, self._scopes = thorough, [variables]
        self._most, self._room = _SEARCH if thorough else _GLANCE
        self._waiting = deque[Any]([code, *(variables[name] for name in sorted(names) if name in variables)])
        seen, lenient = set[int](), suppress(Exception)  # A snippet's class can have anything for a name.
        while self._waiting:
            value = self._waiting.popleft()
            if type(value) is str:
                self.texts.append(value[:_TEXT_CHARS])
            elif type(value) not in ATOMS and id(value) not in seen:
                seen.add(id(value))
                with lenient:
                    self._visit(value)
        self.names |= self.libraries

    def _visit(self, value: Any) -> None:
        kind = type(value)
        if kind is CodeType:
            self._code(value)
        elif value is self.variables or value is self._builtins:
            self.names.add("globals")
        elif kind is FunctionType and value.__builtins__ is self._builtins:
            self._enter(value.__globals__)
            self._waiting += (value.__code__, value.__defaults__, value.__kwdefaults__)
            self._waiting += (*(value.__closure__ or ()), *vars(value).values())
        elif kind is FunctionType or kind is BuiltinFunctionType:
            if value is id or value is hash:
                self.held.add(value.__name__)
            self._library(value.__module__, value.__name__)
            if kind is FunctionType and "__wrapped__" in vars(value):
                self._waiting += (vars(value)["__wrapped__"], *(value.__closure__ or ()))
        elif issubclass(kind, ModuleType):
            self._module(value)
        elif kind in _CONTAINERS:
            self.has_sets |= kind is set or kind is frozenset
            self._sample(value.values() if kind is dict else value)
            if kind is dict and self._thorough:
                self._sample(value)
        elif issubclass(kind, _WRAPPERS):
            parts = gc.get_referents(value)
            self._waiting += parts[-self._most :]  # A cache's entries come first.
            self.is_whole &= len(parts) <= self._most
        else:
            self._object(value, value if issubclass(kind, type) else kind)

    def _code(self, code: CodeType) -> None:
        self.codes.append(code)
        new = set(code.co_names) - self.names
        self.names |= new
        self._waiting += code.co_consts
        self._waiting += (scope[name] for scope in self._scopes for name in new if name in scope)
        self._waiting += filter(is_own, filter(None, map(sys.modules.get, new)))  # Imported in a function.

    def _module(self, module: ModuleType) -> None:
        name = vars(module)["__name__"]
        self.names.add(root := name.partition(".")[0])
        if not is_own(module):
            return self._library(root, name)
        self._enter(vars(module))
        if self._thorough:
            self._waiting += (each for key, each in vars(module).items() if key != "__builtins__")
        return None

    def _object(self, value: Any, cls: Any) -> None:
        if is_own(sys.modules.get(cls.__module__)):
            self.has_own_objects |= cls.__hash__ is object.__hash__
            self._waiting += (*vars(cls).values(), *cls.__bases__) if cls is value else [cls]
            self._sample(() if cls is value else gc.get_referents(value))
            return
        self.has_own_objects |= type(value) is object
        if cls is value or cls.__module__ != "builtins":
            self._library(cls.__module__, cls.__name__)
        # `caps` and open files lead to the whole worker.
        if cls is not value and not cls.__module__.startswith("coderuntime."):
            self.is_whole &= self._thorough
            if self._thorough:
                self._sample(gc.get_referents(value))

    def _enter(self, scope: dict[str, Any]) -> None:
        if not any(scope is each for each in self._scopes):
            self._scopes.append(scope)
            self._waiting += (scope[name] for name in self.names if name in scope)

    def _library(self, module: str | None, name: str) -> None:
        self.names.add(name)
        if module and module not in ("builtins", "__main__"):
            self.libraries.add(module.partition(".")[0])

    def _sample(self, parts: Collection[Any]) -> None:
        some = [*islice(parts, min(self._most, self._room))]
        self._room -= len(some)
        self.is_whole &= len(some) == len(parts)
        self.holds_none |= any(each is None for each in some)
        self._waiting += some


def words_in_reach(nodes: Iterable[ast.AST], namespace: dict[str, Any]) -> set[str]:
    """Names and attributes. A variable that reachable code declares global is there as `global NAME`."""
    reach = Reach(
        namespace, names={word for node in _each_once(nodes) for word in _words(node)}, thorough=True
    )
    steps = (step for code in reach.codes for step in dis.get_instructions(code))
    words = reach.names | {f"global {each.argval}" for each in steps if each.opname == "STORE_GLOBAL"}
    return words | {"builtins"} if any(text.startswith(_PATCH_TARGETS) for text in reach.texts) else words


def _each_once(roots: Iterable[ast.AST]) -> set[ast.AST]:
    seen, stack = set(), list(roots)
    while stack:
        if (node := stack.pop()) not in seen:
            seen.add(node)
            stack += ast.iter_child_nodes(node)
    return seen


def _words(node: ast.AST) -> list[str]:
    match node:
        case ast.Name(word) | ast.Attribute(attr=word):
            return [word]
        case ast.alias(dotted) | ast.ImportFrom(str(dotted)):
            return dotted.split(".")
        case ast.Constant(str(text)) if text.startswith(_PATCH_TARGETS):
            return ["builtins"]
    return []
