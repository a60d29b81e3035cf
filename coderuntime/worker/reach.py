"""The words in some code, and in all of the session's code that it could lead to."""

import ast
import gc
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

from coderuntime.worker.refusals import is_own

_DATA_ITEMS = 1000  # A larger container holds data, not a table of functions.
_MOST_OBJECTS = 100_000
_PATCH_TARGETS = ("builtins", "__main__.")  # As `mock.patch` names them.
_PLAIN = frozenset({type(None), bool, int, float, str, bytes})


def words_in_reach(nodes: Iterable[ast.AST], namespace: dict[str, Any]) -> set[str]:
    """Names and attributes. A variable that reachable code declares global is there as `global NAME`."""
    words = {word for node in _each_once(nodes) for word in _words(node)}
    builtins, seen = namespace.get("__builtins__"), set[int]()
    queue = [namespace[word] for word in sorted(words) if word in namespace]

    for value in queue:  # It grows.
        if type(value) in _PLAIN or id(value) in seen or len(seen) > _MOST_OBJECTS:
            continue
        seen.add(id(value))
        kind = type(value)
        if value is namespace or value is builtins:
            words.add("globals")
        elif kind is FunctionType and value.__builtins__ is builtins:
            used = set(_used_by(value.__code__))
            words |= used
            queue += [value.__globals__[word] for word in sorted(used) if word in value.__globals__]
            queue += [value.__closure__, value.__defaults__, value.__kwdefaults__, vars(value)]
        elif issubclass(kind, ModuleType):
            words.add(vars(value).get("__name__", "").partition(".")[0])
            if is_own(value):
                queue += [each for name, each in vars(value).items() if name != "__builtins__"]
        elif issubclass(kind, type) and is_own(sys.modules.get(value.__module__)):
            queue += gc.get_referents(value)
        elif issubclass(kind, (type, FunctionType, type(len))):
            words.add(value.__name__)
            if (home := str(value.__module__).partition(".")[0]) not in ("builtins", "__main__"):
                words.add(home)
            queue.append(vars(value).get("__wrapped__") if kind is FunctionType else None)
        elif str(kind.__module__).startswith("coderuntime."):
            continue  # `caps` and open files lead to the whole worker.
        elif kind not in (dict, list, set, tuple) or len(value) <= _DATA_ITEMS:
            queue += gc.get_referents(value)[: 2 * _DATA_ITEMS]
    return words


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


def _used_by(code: CodeType) -> Iterator[str]:
    import dis

    yield from code.co_names
    yield from (
        f"global {each.argval}" for each in dis.get_instructions(code) if each.opname == "STORE_GLOBAL"
    )
    for constant in code.co_consts:
        if type(constant) is CodeType:
            yield from _used_by(constant)
        elif type(constant) is str and constant.startswith(_PATCH_TARGETS):
            yield "builtins"
