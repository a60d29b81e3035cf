"""Find sensitive arguments that are written out in a snippet, before the snippet is logged."""

import ast
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from coderuntime.core.binding.action import Action

_QUOTED = re.compile(r""""([^"\n]*)"|'([^'\n]*)'""")


def sensitive_values(code: str, inputs: Mapping[str, Any], actions: Sequence[Action]) -> Iterator[Any]:
    """The literals and inputs that flow into a sensitive parameter, directly or through variables."""
    by_name = {action.name.partition(".")[2]: action for action in actions}
    if not any(name in code for name in by_name):
        return
    nodes = _parse(code)
    if nodes is None:  # It will not run, but it is logged. Without a tree, every string is suspect.
        yield from (double or single for double, single in _QUOTED.findall(code))
        return
    sources: dict[str, list[ast.AST]] = {}
    for node in nodes:
        for target, value in _bindings(node):
            for name in (each.id for each in ast.walk(target) if isinstance(each, ast.Name)):
                sources.setdefault(name, []).append(value)
    calls = [node for node in nodes if isinstance(node, ast.Call)]
    functions = {n.name: n.args for n in nodes if isinstance(n, (ast.FunctionDef, ast.AsyncFunctionDef))}
    for call in calls:
        if signature := functions.get(_path(call.func)[-1]):
            for name, value in _passed(call, signature):
                sources.setdefault(name, []).append(value)
    todo = [each for call in calls for action in actions for each in _arguments(call, action)]
    seen: set[object] = set()
    while todo:
        if (node := todo.pop()) in seen:  # Many names may share one long value.
            continue
        seen.add(node)
        if isinstance(node, ast.Constant):
            yield node.value
        elif isinstance(node, ast.Name):
            if node.id not in seen:
                seen.add(node.id)
                yield inputs.get(node.id)
                todo += sources.get(node.id, ())
        elif isinstance(node, ast.Dict):
            todo += node.values
        elif isinstance(node, ast.Subscript):
            todo.append(node.value)
        elif not (isinstance(node, ast.Call) and "caps" in _path(node.func)):  # A result is no literal.
            todo += ast.iter_child_nodes(node)


def _parse(code: str) -> list[ast.AST] | None:
    bare = re.sub(r"(?m)^[ \t]*```.*$", "", code)
    for text in (bare, f"if True:\n{bare}"):
        try:
            with warnings.catch_warnings(action="ignore"):
                return list(ast.walk(ast.parse(text)))
        except (SyntaxError, ValueError, RecursionError, MemoryError):
            continue
    return None


def _bindings(node: ast.AST) -> list[tuple[ast.AST, ast.AST]]:
    if isinstance(node, ast.Assign):
        return [(target, node.value) for target in node.targets]
    if isinstance(node, (ast.AnnAssign, ast.AugAssign, ast.NamedExpr)) and node.value is not None:
        return [(node.target, node.value)]
    if isinstance(node, (ast.For, ast.comprehension)):
        return [(node.target, node.iter)]
    if isinstance(node, ast.arguments):
        named = [*zip(node.args[::-1], node.defaults[::-1], strict=False)]
        named += [(arg, value) for arg, value in zip(node.kwonlyargs, node.kw_defaults, strict=True) if value]
        return [(ast.Name(arg.arg), value) for arg, value in named]
    return []


def _passed(call: ast.Call, signature: ast.arguments) -> list[tuple[str, ast.AST]]:
    """What a call of one of the snippet's own functions gives each parameter."""
    names = [each.arg for each in [*signature.posonlyargs, *signature.args][: len(call.args) + 1]]
    positional = zip(names[names[:1] == ["self"] :], call.args, strict=False)
    return [*positional, *((word.arg, word.value) for word in call.keywords if word.arg)]


def _path(node: ast.AST) -> list[str]:
    names = []
    while isinstance(node, ast.Attribute):
        names.append(node.attr)
        node = node.value
    return [getattr(node, "id", ""), *reversed(names)]


def _arguments(call: ast.Call, action: Action) -> list[ast.AST]:
    path, name = _path(call.func), action.name.partition(".")[2]
    if path[-2:] == [name, "map"]:
        return [*call.args]
    if path[-1] != name and path[-2:] != [name, "aio"]:
        return []
    secret, known = action.sensitive_args, action.parameters
    spread = any(isinstance(each, ast.Starred) for each in call.args)
    found: list[ast.AST] = [
        each for at, each in enumerate(call.args) if spread or at >= len(known) or known[at] in secret
    ]
    return found + [each.value for each in call.keywords if each.arg in secret or each.arg not in known]
