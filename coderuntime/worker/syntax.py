"""The language policy: which syntax is admitted, which names are refused, and how `await` meets `caps`.

Names are checked while compiling and no guard is emitted on a hot path, so code runs at CPython's speed.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar

from RestrictedPython.transformer import RestrictingNodeTransformer

from coderuntime.worker.refusals import CONDITIONAL, INTERNALS, WATCHED, Restricted, internal

# Builtins that rewritten code calls. No snippet can spell these names, so none can shadow them.
AIO = "<aio>"
AWAITABLE = "<awaitable>"
GETATTR = "<getattr>"
HALTED = "<halted>"

_ADMITTED = """
    Module Interactive Expression FunctionDef AsyncFunctionDef ClassDef Return Delete Assign TypeAlias
    AugAssign AnnAssign For AsyncFor While If With AsyncWith Match Raise Try TryStar Assert Import ImportFrom
    Global Nonlocal Expr Pass Break Continue BoolOp NamedExpr BinOp UnaryOp Lambda IfExp Dict Set ListComp
    SetComp DictComp GeneratorExp Await Yield YieldFrom Compare Call FormattedValue JoinedStr Constant
    Attribute Subscript Starred Name List Tuple Slice comprehension ExceptHandler arguments arg keyword alias
    withitem match_case MatchValue MatchSingleton MatchSequence MatchMapping MatchClass MatchStar MatchAs
    MatchOr TypeVar ParamSpec TypeVarTuple TemplateStr Interpolation
"""
_LEAF_FIELDS = frozenset({"ctx", "op", "ops", "type_comment", "type_ignores"})
_CHILDREN: dict[type, tuple[str, ...]] = {
    kind: tuple(field for field in kind._fields if field not in _LEAF_FIELDS)
    for name in _ADMITTED.split()
    if (kind := getattr(ast, name, None))
}
_LEAVES = frozenset({ast.Constant, bool, int, str, type(None)})
_SCHEDULERS = frozenset(
    {"gather", "create_task", "wait_for", "ensure_future", "shield", "as_completed", "wait"}
)
_CODE_FACTS = frozenset(
    {"co_argcount", "co_filename", "co_firstlineno", "co_kwonlyargcount", "co_name", "co_varnames"}
)
_FORMAT_FIELD = re.compile(r"(?<!\{)\{[^{}!:]*?\.(" + "|".join(sorted(WATCHED)) + r")\b")

Node = TypeVar("Node", bound=ast.AST)


def located(node: Node, origin: Any) -> Node:
    """Give a new node the position of the one that it stands for."""
    new: Any = node
    new.lineno, new.end_lineno = origin.lineno, origin.end_lineno
    new.col_offset, new.end_col_offset = origin.col_offset, origin.end_col_offset
    return node


def call_builtin(name: str, origin: ast.AST, *args: ast.expr) -> ast.Call:
    return located(ast.Call(located(ast.Name(name, ast.Load()), origin), list(args), []), origin)


class LanguagePolicy(RestrictingNodeTransformer):
    """Admits syntax by name. The stock rewrites are all replaced: they cost up to four times the run."""

    def __init__(self) -> None:  # What the base class sets up serves only its rewrites.
        self.returns = False
        """Whether there is a `return` outside every function."""
        self._depth = 0
        # Calls of what the snippet defined with `async def` need no help, which costs more than they do.
        self._coroutines: set[str] = set()

    def error(self, node: ast.AST, info: str) -> NoReturn:
        raise Restricted(info, getattr(node, "lineno", None))

    def visit(self, node: Any) -> Any:
        return _RULES[type(node)](self, node)

    def generic_visit(self, node: ast.AST) -> NoReturn:
        self.error(node, f"{type(node).__name__} syntax is not supported. Write it as in Python 3.15.")

    def node_contents_visit(self, node: Any) -> Any:
        """`visit` is written out here, since this is a third of what a short snippet costs the worker."""
        for field in _CHILDREN[type(node)]:
            child = getattr(node, field, None)
            if type(child) is list:
                for index, item in enumerate(child):
                    if type(item) not in _LEAVES:
                        child[index] = _RULES[type(item)](self, item)
            elif type(child) not in _LEAVES and (new := _RULES[type(child)](self, child)) is not child:
                setattr(node, field, new)
        return node

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        return node

    def visit_Name(self, node: ast.Name) -> ast.AST:
        if node.id == "__builtins__":
            self.error(node, internal(node.id))
        return node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        name, owner = node.attr, node.value
        if name in _CODE_FACTS and isinstance(owner, ast.Attribute) and owner.attr == "__code__":
            owner.value = self.visit(owner.value)
            return node
        if name in INTERNALS:
            self.error(node, internal(name))
        if (
            name in ("format", "format_map")
            and isinstance(owner, ast.Constant)
            and (field := _FORMAT_FIELD.search(str(owner.value)))
        ):
            self.error(node, internal(field[1]))
        node.value = self.visit(owner)
        if name not in CONDITIONAL or not isinstance(node.ctx, ast.Load):
            return node
        if name == "__subclasses__" and not _may_be_own_class(owner):
            self.error(node, internal(name))
        return call_builtin(GETATTR, node, node.value, located(ast.Constant(name), node))

    def visit_MatchClass(self, node: ast.MatchClass) -> Any:
        for name in node.kwd_attrs:
            if name in WATCHED:
                self.error(node, internal(name))
        return self.node_contents_visit(node)

    def visit_FunctionDef(self, node: ast.FunctionDef | ast.AsyncFunctionDef | ast.ClassDef) -> ast.AST:
        if isinstance(node, ast.AsyncFunctionDef) and not node.decorator_list:
            is_method = [each.arg for each in node.args.args[:1]] == ["self"]
            if is_method or not self._depth:
                self._coroutines.add(f".{node.name}" if is_method else node.name)
        self._depth += 1
        self.node_contents_visit(node)
        self._depth -= 1
        return node

    visit_AsyncFunctionDef = visit_ClassDef = visit_FunctionDef

    def visit_Try(self, node: ast.Try) -> Any:
        self.node_contents_visit(node)
        if any(each.type is None or "'BaseException'" in ast.dump(each.type) for each in node.handlers):
            first = node.handlers[0]
            halted, again = located(ast.Name(HALTED, ast.Load()), first), located(ast.Raise(), first)
            node.handlers.insert(0, located(ast.ExceptHandler(halted, None, [again]), first))
        return node

    def visit_Return(self, node: ast.Return) -> Any:
        self.returns |= not self._depth
        return self.node_contents_visit(node)

    def visit_Await(self, node: ast.Await) -> ast.AST:
        self.node_contents_visit(node)
        if not self._calls_coroutine(node.value):
            self._defer(node.value, None)
            node.value = call_builtin(AWAITABLE, node.value, node.value)
        return node

    def visit_Call(self, node: ast.Call) -> ast.AST:
        self.node_contents_visit(node)
        callee = node.func
        if (getattr(callee, "attr", None) or getattr(callee, "id", None)) in _SCHEDULERS:
            awaited = [word.value for word in node.keywords if word.arg in ("coro", "fut", "fs")]
            for argument in [*node.args, *awaited]:
                self._defer(argument, callee if _is_dotted(callee) else None)
        return node

    def _calls_coroutine(self, node: ast.expr) -> bool:
        match node:
            case ast.Call(func=ast.Name(id=name)):
                return name in self._coroutines
            case ast.Call(func=ast.Attribute(value=ast.Name(id="self"), attr=name)):
                return f".{name}" in self._coroutines
        return False

    def _defer(self, node: ast.expr, scheduler: ast.expr | None) -> None:
        """Make the calls whose results `node` hands on use `.aio`, if they turn out to be `caps` calls.

        That is settled at run time, so aliases work, and so does a `create_task` that is not asyncio's.
        """
        parts: list[ast.expr] = []
        match node:
            case ast.Call(func=ast.Name(id="list" | "tuple"), args=[only]):
                parts = [only]
            case ast.Call() if not self._calls_coroutine(node):
                node.func = call_builtin(AIO, node.func, node.func, *filter(None, [scheduler]))
            case ast.Starred():
                parts = [node.value]
            case ast.List() | ast.Tuple() | ast.Set():
                parts = node.elts
            case ast.ListComp() | ast.SetComp() | ast.GeneratorExp():
                parts = [node.elt]
            case ast.IfExp():
                parts = [node.body, node.orelse]
        for part in parts:
            self._defer(part, scheduler)


def _is_dotted(node: ast.expr) -> bool:
    return isinstance(node, ast.Name) or (isinstance(node, ast.Attribute) and _is_dotted(node.value))


def _may_be_own_class(node: ast.expr) -> bool:
    if isinstance(node, ast.Attribute):
        return _is_dotted(node) and node.attr != "__base__"
    return isinstance(node, ast.Name) and node.id not in ("object", "type")


_RULES: dict[type, Callable[[Any, Any], Any]] = defaultdict(
    lambda: LanguagePolicy.generic_visit,
    {
        kind: vars(LanguagePolicy).get(f"visit_{kind.__name__}", LanguagePolicy.node_contents_visit)
        for kind in _CHILDREN
    },
)
