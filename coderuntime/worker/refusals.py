"""What the language refuses, and the words that it uses."""

from types import ModuleType
from typing import Any


class Restricted(Exception):
    """The snippet uses something that the language leaves out. The message says what to use instead."""

    def __init__(self, message: str = "", line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


class RestrictedAttribute(Restricted, AttributeError):
    """A name left out of a module. An AttributeError, so that `hasattr` probes work."""


class RefusedImport(ModuleNotFoundError):
    """Caught by both `except ImportError` and `except ModuleNotFoundError`."""


RestrictedAttribute.__name__ = RestrictedAttribute.__qualname__ = "Restricted"
RefusedImport.__name__ = RefusedImport.__qualname__ = "ImportError"

_FRAMES = "Use traceback.format_exc() or traceback.extract_tb() to see where an error came from"
_CODE = "Use inspect.signature() or __name__ to describe a function"
_IMPORTS = "Use an import statement"
INTERNALS = {
    "__builtins__": "Use built-in names directly, or `import builtins`",
    "__closure__": "Return the value, or keep it in an attribute",
    "__code__": _CODE,
    "__globals__": "Use globals() for the session's variables",
    "__loader__": _IMPORTS,
    "__spec__": _IMPORTS,
    **dict.fromkeys(("ag_code", "cr_code", "gi_code"), _CODE),
    **dict.fromkeys(("ag_frame", "cr_frame", "gi_frame", "tb_frame"), _FRAMES),
    **dict.fromkeys(("f_back", "f_builtins", "f_globals", "f_locals"), _FRAMES),
}
# Ordinary on the snippet's own classes and methods, and a way out on the interpreter's.
CONDITIONAL = {
    "__self__": "It works on methods, not on built-in functions",
    "__subclasses__": "It works on classes that the snippet defines, as in Base.__subclasses__()",
}
WATCHED = frozenset(INTERNALS) | frozenset(CONDITIONAL)


def internal(name: str) -> str:
    """The message that refuses one of the watched names."""
    return f"{name} reaches into the interpreter and is not available. {(INTERNALS | CONDITIONAL)[name]}."


def check_attribute(owner: Any, name: str) -> None:
    """Raise unless `owner` may be asked for this watched name."""
    if name == "__subclasses__":
        allowed = isinstance(owner, type) and owner.__module__ == "__main__"
    else:
        allowed = name == "__self__" and not isinstance(getattr(owner, name, None), ModuleType)
    if not allowed:
        raise Restricted(internal(name))
