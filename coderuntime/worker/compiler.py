"""From a snippet's text to a code object that yields the snippet's value."""

import ast
import sys
from inspect import CO_ASYNC_GENERATOR, CO_GENERATOR
from types import CodeType
from typing import Any

from coderuntime.worker import levels, magics
from coderuntime.worker.source import parse
from coderuntime.worker.syntax import LanguagePolicy, call_builtin, located

VALUE = "<value>"
"""The variable that the last expression is assigned to."""
EXEC = "<exec>"
# CPython compiles a sum of thousands of terms from text, but checks a tree against the recursion limit.
_DEEP = 6000


Snippet = tuple[CodeType, list[ast.stmt]]
"""Its code, and its statements."""


def compile_module(source: str, filename: str) -> CodeType:
    """Under the same policy, but with none of a snippet's additions."""
    return compile(LanguagePolicy().visit(ast.parse(source, filename)), filename, "exec", dont_inherit=True)


def compile_snippet(source: str, filename: str) -> Snippet:
    """Apply the policy and compile. Raises SyntaxError or Restricted.

    A snippet with a top-level `return` becomes the body of a function whose variables are all global.
    """
    try:
        return _compile(source, filename)
    except ValueError as error:  # NUL bytes and lone surrogates.
        raise SyntaxError(f"the code is not valid text: {error}") from None
    except (RecursionError, MemoryError):
        limit = sys.getrecursionlimit()
    sys.setrecursionlimit(limit + _DEEP)
    try:
        return _compile(source, filename)
    except (RecursionError, MemoryError):  # The parser reports its own depth limit as a MemoryError.
        raise SyntaxError("the code is nested too deeply. Split it into several statements") from None
    finally:
        sys.setrecursionlimit(limit)


def _compile(source: str, filename: str) -> Snippet:
    try:
        parsed = parse(source, filename)
    except SyntaxError:
        if not levels.has("magics") or (translated := magics.translate(source)) == source:
            raise
        parsed = parse(translated, filename)
    policy = LanguagePolicy()
    tree = policy.node_contents_visit(parsed)
    body = tree.body
    last = body[-1] if body else None
    if policy.returns:
        if isinstance(last, ast.Expr):
            body[-1] = located(ast.Return(last.value), last)
        return _as_function(body, filename), body
    mode = "exec"
    if isinstance(last, ast.Expr):
        if len(body) == 1:
            tree, mode = ast.Expression(last.value), "eval"
        else:
            body[-1] = located(ast.Assign([located(ast.Name(VALUE, ast.Store()), last)], last.value), last)
    return compile(tree, filename, mode, ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, True), body


class _ModuleBody(ast.NodeTransformer):
    """Rewrites the few things that differ between a module and a function."""

    def __init__(self) -> None:
        self.futures: list[ast.stmt] = []

    def visit_FunctionDef(self, node: ast.AST) -> ast.AST:
        return node

    visit_AsyncFunctionDef = visit_ClassDef = visit_Lambda = visit_FunctionDef
    visit_ListComp = visit_SetComp = visit_DictComp = visit_GeneratorExp = visit_FunctionDef

    def visit_Call(self, node: ast.Call) -> ast.AST:
        name = getattr(node.func, "id", None)
        if name not in ("dir", "locals", "vars") or node.args or node.keywords:
            return self.generic_visit(node)
        variables = call_builtin("globals", node)
        return call_builtin("sorted", node, variables) if name == "dir" else variables

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        node.simple = 0
        return node

    def visit_ImportFrom(self, node: ast.ImportFrom) -> ast.AST:
        if node.module == "__future__":
            self.futures.append(node)
            return located(ast.Pass(), node)
        if node.names[0].name != "*":
            return node
        text = located(ast.Constant(ast.unparse(node)), node)
        return located(ast.Expr(call_builtin(EXEC, node, text, call_builtin("globals", node))), node)


def _as_function(body: list[ast.stmt], filename: str) -> CodeType:
    """A real `return`, unlike an exception, passes `except:` and looks like success to `with`."""
    rewriter = _ModuleBody()
    body = [rewriter.visit(statement) for statement in body]

    def build(header: str, statements: list[ast.stmt]) -> CodeType:
        function: Any = ast.parse(header).body[0]
        function.name, function.body = "<module>", statements
        module = compile(ast.Module([*rewriter.futures, function], []), filename, "exec", dont_inherit=True)
        return next(each for each in module.co_consts if isinstance(each, CodeType))

    header = "def f(): pass"
    try:
        code = build(header, body)
    except SyntaxError:  # It awaits, or else the same error comes again.
        header = "async def f(): pass"
        code = build(header, body)
    if code.co_flags & (CO_GENERATOR | CO_ASYNC_GENERATOR):
        raise SyntaxError("'yield' outside function")
    names = [*code.co_varnames, *code.co_cellvars]
    return build(header, [located(ast.Global(names), body[0]), *body]) if names else code
