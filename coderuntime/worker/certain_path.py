"""The part of a snippet that is sure to be evaluated if nothing fails first, from where it is now."""

import ast
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from coderuntime.worker.syntax import AIO, AWAITABLE

Function = ast.FunctionDef | ast.AsyncFunctionDef
Place = tuple[int, int]
"""Of a frame: the first line of its code, and the line that it is executing."""

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SCOPES = (*_FUNCTIONS, ast.ClassDef, ast.Lambda, *_COMPREHENSIONS)
_WITH_BODY = (ast.If, ast.With)
# For each kind of node, the children that are always evaluated, in that order. Any other may not be.
_ALWAYS: dict[type, tuple[str, ...]] = {
    ast.Assert: ("test",),
    ast.Assign: ("value", "targets"),
    ast.AsyncFor: ("iter",),
    ast.AugAssign: ("target", "value"),
    ast.BinOp: ("left", "right"),
    ast.Dict: ("keys", "values"),
    ast.Expr: ("value",),
    ast.For: ("iter",),
    ast.FormattedValue: ("value", "format_spec"),
    ast.If: ("test",),
    ast.IfExp: ("test",),
    ast.JoinedStr: ("values",),
    ast.List: ("elts",),
    ast.Match: ("subject",),
    ast.NamedExpr: ("value",),
    ast.Raise: ("exc",),
    ast.Return: ("value",),
    ast.Set: ("elts",),
    ast.Slice: ("lower", "upper", "step"),
    ast.Starred: ("value",),
    ast.Subscript: ("value", "slice"),
    ast.Tuple: ("elts",),
    ast.UnaryOp: ("operand",),
    ast.While: ("test",),
    ast.keyword: ("value",),
}


class Scope(NamedTuple):
    """The module, or a function that it is sure to call."""

    name: str = "<module>"
    variables: frozenset[str] = frozenset()
    """Those that are local to it."""
    callers: tuple[tuple[int, str], ...] = ()
    """The line and the scope's name of each call that leads here."""
    below: Sequence[Place] = ()
    """The frames that it has called and that are running now."""


class CertainPath:
    """Yields each name that is read, each call and each import, with its scope.

    `places` are the snippet's frames, from the module's on. At each yield, `passed` has the code that may
    have run on the way there. Questions about that code are slow, and most snippets raise none.
    """

    def __init__(self, body: list[ast.stmt], places: Sequence[Place]) -> None:
        self.passed: list[ast.AST] = []
        self._body, self._below = body, places[1:]
        self._ahead = _from_line(body, places[0][1])
        self._entered: set[str] = set()
        self._finished: list[tuple[ast.AST, Scope]] = []
        self._bound: set[str] = set()
        self._unsearched: list[ast.AST] = []  # Finished at the top level, but not yet searched for `_bound`.

    def __iter__(self) -> Iterator[tuple[Any, Scope]]:
        return self._block(self._ahead, Scope(below=self._below))

    def may_define(self, name: str) -> bool:
        """Whether the snippet may have assigned this variable by the time that it gets here."""
        while name not in self._bound and self._unsearched:
            self._bound.update(bound_by(own_nodes([self._unsearched.pop()])))
        return name in self._bound or name in self.doubtful

    def may_have_ended(self) -> bool:
        """Whether a `raise`, or a `return` from the snippet, comes before this place."""
        return any(
            (type(node) is ast.Raise and node.exc) or (type(node) is ast.Return and not scope.callers)
            for finished, scope in self._finished
            for node in own_nodes([finished])
        )

    def may_change(self, variable: str, attributes: list[str]) -> bool:
        """Whether a dotted name may stand for something else when it is reached than it does now."""
        dotted = [variable, *(f".{each}" for each in attributes)]
        return variable in bound_by(own_nodes(self._ahead)) or not self.doubtful.isdisjoint(dotted)

    def _block(self, statements: list[ast.stmt], scope: Scope) -> Iterator[tuple[Any, Scope]]:
        for statement in statements:
            if type(statement) in _WITH_BODY and (inner := _unconditional_body(statement)):
                for item in getattr(statement, "items", ()):
                    yield from self._visit(item.context_expr, scope)
                    self._finish(item, scope)
                yield from self._block(inner, scope)
            else:
                yield from self._visit(statement, scope)
            self._finish(statement, scope)
            if scope.callers and ast.Return in map(type, own_nodes([statement])):
                return

    def _finish(self, node: ast.AST, scope: Scope) -> None:
        self.passed.append(node)
        self._finished.append((node, scope))
        if not scope.callers:
            self._unsearched.append(node)

    def _visit(self, node: Any, scope: Scope) -> Iterator[tuple[Any, Scope]]:
        kind = type(node)
        while kind is ast.Attribute:  # To name `sys.exit` is not to call it, so these are never passed.
            kind = type(node := node.value)
        if kind is ast.Name:
            if type(node.ctx) is ast.Load and node.id not in scope.variables:
                yield node, scope
            return
        if kind in (ast.Import, ast.ImportFrom):
            if not getattr(node, "is_lazy", False):
                yield node, scope
            return
        if kind is ast.AugAssign and type(node.target) is ast.Name and not scope.callers:
            yield node.target, scope
        if kind is ast.Await and (call := _awaited(node)):
            yield from self._call(call, scope, awaited=True)
        elif kind is ast.Call:
            yield from self._call(node, scope, awaited=False)
        elif kind is not ast.Constant:
            for child in _always(node):
                yield from self._visit(child, scope)
            if kind is ast.Assign and type(node.targets[0]) is ast.Name and not scope.callers:
                self._bound.add(node.targets[0].id)
            if isinstance(node, ast.expr):
                self.passed.append(node)

    def _call(self, call: ast.Call, scope: Scope, *, awaited: bool) -> Iterator[tuple[Any, Scope]]:
        yield from self._visit(call.func, scope)
        if getattr(call.func, "attr", None) == "run" and (inner := _run_by_asyncio(call)):
            yield from self._call(inner, scope, awaited=True)
        else:
            for child in (*call.args, *call.keywords):
                yield from self._visit(child, scope)
            yield call, scope
            if function := self._callee(call, scope, awaited):
                yield from self._enter(function, call, scope)
        self.passed.append(call)

    def _callee(self, call: ast.Call, scope: Scope, awaited: bool) -> Function | None:
        """The snippet's own function whose body this call runs, if there is no doubt of that."""
        name = getattr(call.func, "id", None)
        if name is None or name in scope.variables or name in self._entered:
            return None
        function = self._functions.get(name)
        first_call = scope.callers[0][0] if scope.callers else call.lineno
        if function is None or (function.end_lineno or 0) >= first_call:
            return None
        return function if awaited or isinstance(function, ast.FunctionDef) else None

    def _enter(self, function: Function, call: ast.Call, caller: Scope) -> Iterator[tuple[Any, Scope]]:
        self._entered.add(function.name)
        nodes = list(own_nodes([function.args, *function.body]))
        if any(isinstance(node, (ast.Yield, ast.YieldFrom)) for node in nodes):
            return
        generics = [each.name for each in getattr(function, "type_params", ())]
        body, below = function.body, caller.below
        if below and below[0][0] == function.lineno:
            body, below = _from_line(body, below[0][1]), below[1:]
        else:
            below = ()
        variables, callers = (
            frozenset([*bound_by(nodes), *generics]),
            (*caller.callers, (call.lineno, caller.name)),
        )
        yield from self._block(body, Scope(function.name, variables, callers, below))

    @cached_property
    def _functions(self) -> dict[str, Function]:
        plain = [each for each in self._body if isinstance(each, _FUNCTIONS) and not each.decorator_list]
        if not plain:
            return {}
        times = Counter(bound_by(own_nodes(self._body)))
        return {each.name: each for each in plain if times[each.name] == 1 and each.name not in self.doubtful}

    @cached_property
    def doubtful(self) -> frozenset[str]:
        """The variables and attributes that the snippet may set or delete other than in a plain order."""
        found = []
        for node in (node for statement in self._body for node in ast.walk(statement)):
            match node:
                case ast.Global(names):
                    found += names
                case ast.NamedExpr(ast.Name(name)) | ast.Name(name, ast.Del()):
                    found.append(name)
                case ast.ExceptHandler(name=str(name)) | ast.Attribute(attr=name, ctx=ast.Store()):
                    found.append(name if isinstance(node, ast.ExceptHandler) else f".{name}")
        return frozenset(found)


def own_nodes(roots: Iterable[ast.AST]) -> Iterator[ast.AST]:
    """These and all below them, but not what is inside a scope of its own."""
    stack = list(roots)
    while stack:
        yield (node := stack.pop())
        if not isinstance(node, _SCOPES):
            stack += ast.iter_child_nodes(node)


def bound_by(nodes: Iterable[Any]) -> Iterator[str]:
    for node in nodes:
        kind = type(node)
        if kind is ast.Name:
            if type(node.ctx) is not ast.Load:
                yield node.id
        elif kind is ast.alias:
            yield node.asname or node.name.partition(".")[0]
        elif kind is ast.arg:
            yield node.arg
        elif type(name := getattr(node, "name", None) or getattr(node, "rest", None)) is str:
            yield name  # A definition, a handler or a pattern.


def _from_line(statements: list[ast.stmt], line: int) -> list[ast.stmt]:
    return [each for each in statements if (each.end_lineno or 0) >= line]


def _always(node: Any) -> list[Any]:
    kind = type(node)
    if kind in _ALWAYS:
        children = []
        for field in _ALWAYS[kind]:
            child = getattr(node, field)
            children += child if type(child) is list else [child]
        return [child for child in children if child is not None]
    if kind is ast.BoolOp:
        return [node.values[0]]
    if kind is ast.Compare:
        return [node.left, node.comparators[0]]
    if kind is ast.AnnAssign:
        return [node.value] if node.value else []
    if kind in (ast.With, ast.AsyncWith):
        return [node.items[0].context_expr]
    if kind is ast.ClassDef and not getattr(node, "type_params", None):
        return [*node.decorator_list, *node.bases]
    if kind in _FUNCTIONS:
        return [*node.decorator_list, *node.args.defaults]
    return [node.generators[0].iter] if kind in _COMPREHENSIONS else []


def _unconditional_body(statement: ast.stmt) -> list[ast.stmt]:
    """That of the main guard, or of a `with` on files. Another context manager might swallow an error."""
    match statement:
        case ast.If(ast.Compare(ast.Name("__name__"), [ast.Eq()], [ast.Constant("__main__")]), body):
            return body
        case ast.With(items, body):
            opened = (getattr(getattr(item.context_expr, "func", None), "id", None) for item in items)
            return body if all(name == "open" for name in opened) else []
    return []


def _run_by_asyncio(call: ast.Call) -> ast.Call | None:
    match call:
        case ast.Call(func=ast.Attribute(ast.Name("asyncio"), "run"), args=[ast.Call() as inner]):
            return inner
    return None


def _awaited(node: ast.Await) -> ast.Call | None:
    """The call under an `await`, as it was before the language's rewrites."""
    match node.value:
        case ast.Call(ast.Name(outer), [ast.Call(ast.Call(ast.Name(inner), [callee])) as call]):
            if (outer, inner) == (AWAITABLE, AIO):
                return ast.copy_location(ast.Call(callee, call.args, call.keywords), call)
    return node.value if isinstance(node.value, ast.Call) else None
