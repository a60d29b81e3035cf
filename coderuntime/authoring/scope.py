"""Evaluate postponed annotations, including those that name types defined inside a function."""

import functools
import inspect
import sys
import typing
from collections.abc import Callable
from typing import Any

from coderuntime.authoring.context import Context
from coderuntime.core.errors import ConfigError


class Scope:
    """The names visible where a function was written. Use it only while that function is being registered."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = source = underlying(function)
        self._globals: dict[str, Any] = getattr(source, "__globals__", {})
        self._owner = getattr(function, "__self__", None)

    def resolve(self, hint: Any) -> Any:
        for _ in range(3):  # A quoted annotation under `from __future__ import annotations` is quoted twice.
            if isinstance(hint, typing.ForwardRef):
                hint = hint.__forward_arg__
            if not isinstance(hint, str):
                break
            try:
                hint = eval(hint, self._globals, self._locals)
            except Exception as error:
                raise _unreadable(repr(hint), error) from None
        return hint

    def hints_of(self, kind: type) -> dict[str, Any]:
        nearby = self._locals if "<locals>" in kind.__qualname__ else {}
        try:
            return typing.get_type_hints(kind, None, {**nearby, kind.__name__: kind}, include_extras=True)
        except Exception as error:
            raise _unreadable(f"in {kind.__name__}", error) from None

    @functools.cached_property
    def _locals(self) -> dict[str, Any]:
        # Context is often imported under TYPE_CHECKING alone.
        names: dict[str, Any] = {} if "Context" in self._globals else {"Context": Context}
        if self._owner is not None:
            names |= {key: each for key, each in vars(type(self._owner)).items() if isinstance(each, type)}
        # Annotations make no closure, so the enclosing functions' variables are found on the stack.
        qualname = getattr(self.function, "__qualname__", "")
        frames = []
        frame: Any = sys._getframe() if "<locals>" in qualname else None
        while frame is not None:
            if frame.f_globals is self._globals and qualname.startswith(frame.f_code.co_qualname + "."):
                frames.append(frame)
            frame = frame.f_back
        for frame in reversed(frames):
            names.update(frame.f_locals)
        return names


def underlying(function: Any) -> Any:
    """The function that was written, behind partials, decorators, binding and `__call__`."""
    while isinstance(function := inspect.unwrap(function), functools.partial):
        function = function.func
    if not (inspect.isroutine(function) or inspect.isclass(function)):
        function = inspect.unwrap(type(function).__call__)
    return getattr(function, "__func__", function)


def _unreadable(where: str, error: Exception) -> ConfigError:
    return ConfigError(
        f"the annotation {where} can't be evaluated ({type(error).__name__}: {error}). "
        "Define or import the type before the action, outside `if TYPE_CHECKING`."
    )
