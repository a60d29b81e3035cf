"""The builtins of a snippet: CPython's own, but for those that take a name or code as a string."""

import ast
import builtins
import sys
from inspect import CO_OPTIMIZED
from types import CodeType
from typing import Any, NoReturn

from coderuntime.worker import awaiting
from coderuntime.worker.channel import Halted
from coderuntime.worker.compiler import EXEC
from coderuntime.worker.refusals import WATCHED, Restricted, check_attribute
from coderuntime.worker.syntax import AIO, AWAITABLE, GETATTR, HALTED, LanguagePolicy

_LEFT_OUT = frozenset({"__loader__", "__spec__", "copyright", "credits", "license", "help"})
_MISSING: Any = object()


def fill_builtins(names: dict[str, Any]) -> None:
    """Fill `names` with the builtins, all but `__import__`."""

    def run(function: Any, mode: str, source: Any, scope: Any, local: Any, **options: Any) -> Any:
        if scope is None:
            caller = sys._getframe(2)
            scope, code = caller.f_globals, caller.f_code
            # A snippet with a top-level `return` runs as a function whose variables are the globals.
            if local is None and not (code.co_name == "<module>" and code.co_flags & CO_OPTIMIZED):
                local = caller.f_locals
                if type(local).__name__ == "FrameLocalsProxy":  # From 3.13 it writes through; exec does not.
                    local = dict(local)
        if isinstance(scope, dict):
            scope.setdefault("__builtins__", names)
        if isinstance(source, (str, bytes, bytearray)):
            if mode == "eval":
                source = source.lstrip(" \t") if isinstance(source, str) else source.lstrip(b" \t")
            source = _compile(source, "<string>", mode)
        elif not isinstance(source, CodeType):
            raise TypeError(f"{mode}() arg 1 must be a string, bytes or code object")
        return function(source, scope, local, **options)

    def _eval(source: Any, /, globals: Any = None, locals: Any = None) -> Any:
        return run(eval, "eval", source, globals, locals)

    def _exec(source: Any, /, globals: Any = None, locals: Any = None, **options: Any) -> None:
        run(exec, "exec", source, globals, locals, **options)

    names.update({name: value for name, value in vars(builtins).items() if name not in _LEFT_OUT})
    for guard in (_breakpoint, _compile, _delattr, _eval, _exec, _exit, _getattr, _input, _setattr):
        name = guard.__name__ = guard.__qualname__ = guard.__name__.lstrip("_")
        names[name] = guard
    names["quit"] = _exit
    names.update({AIO: awaiting.aio, AWAITABLE: awaiting.awaitable, GETATTR: _getattr, EXEC: _exec})
    names[HALTED] = Halted


def _getattr(owner: Any, name: str, default: Any = _MISSING, /) -> Any:
    if name in WATCHED:
        check_attribute(owner, name)
    return getattr(owner, name) if default is _MISSING else getattr(owner, name, default)


def _setattr(owner: Any, name: str, value: Any, /) -> None:
    if name in WATCHED:
        check_attribute(owner, name)
    setattr(owner, name, value)


def _delattr(owner: Any, name: str, /) -> None:
    if name in WATCHED:
        check_attribute(owner, name)
    delattr(owner, name)


def _compile(
    source: Any, filename: str, mode: str, flags: int = 0, dont_inherit: bool = False, optimize: int = -1
) -> Any:
    tree = compile(source, filename, mode, flags | ast.PyCF_ONLY_AST, True, optimize)
    if flags & ast.PyCF_ONLY_AST:
        return tree
    return compile(LanguagePolicy().visit(tree), filename, mode, flags, True, optimize)


def _input(prompt: object = "", /) -> str:
    sys.stdout.write(str(prompt))
    line: str = sys.stdin.readline()
    if not line:
        raise EOFError("there is no keyboard to read from. Put the value in the code, or get it from caps")
    return line.removesuffix("\n")


def _exit(code: object = None) -> NoReturn:
    raise SystemExit(code)


def _breakpoint(*args: Any, **kwargs: Any) -> NoReturn:
    raise Restricted("there is no debugger here. Use print().")
