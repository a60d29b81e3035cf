"""What the language refuses, and the words that it uses."""

import re
import sys
from types import ModuleType
from typing import Any


class Restricted(Exception):
    """The snippet uses something that the language leaves out. The message says what to use instead."""

    def __init__(self, message: str = "", line: int | None = None) -> None:
        super().__init__(message)
        self.line = line


class RestrictedAttribute(Restricted, AttributeError):
    """A name left out of a module. An AttributeError, so that `hasattr` probes work."""


class RefusedCall(Restricted, PermissionError):
    """What the kernel would refuse. A package that can do without catches it as an OSError."""


class RefusedImport(ModuleNotFoundError):
    """Caught by both `except ImportError` and `except ModuleNotFoundError`."""


RestrictedAttribute.__name__ = RestrictedAttribute.__qualname__ = "Restricted"
RefusedCall.__name__ = RefusedCall.__qualname__ = "Restricted"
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
# What native code makes of a refusal, and what to add to that.
_NOTES = (
    (
        r"INSTALL \w+|[Ii]nstall (the )?extension|download extension|requires the extension",
        "DuckDB can't install extensions: the sandbox has no network, on purpose. It has only those that are "
        "built in. Fetch files with caps, and read other formats with another package.",
    ),
    (
        r"error sending request|NETWORK_CONNECTION|curlCode|CA certificates|[Oo]bject.store error",
        "The sandbox refuses sockets on purpose. Fetch the file with caps, such as caps.http, and read that.",
    ),
    (
        r"Operation not permitted",
        "The sandbox refused that on purpose: packages get no sockets, processes, signals or devices. "
        "Use caps for anything outside it.",
    ),
)


def internal(name: str) -> str:
    """The message that refuses one of the watched names."""
    return f"{name} reaches into the interpreter and is not available. {(INTERNALS | CONDITIONAL)[name]}."


def is_own(module: object) -> bool:
    """Whether a module is the session's code: its snippets, a skill or a file of the workspace."""
    return getattr(module, "__dict__", {}).get("__builtins__") is vars(sys.modules["__main__"]).get(
        "__builtins__"
    )


def check_attribute(owner: Any, name: str) -> None:
    """Raise unless `owner` may be asked for this watched name."""
    if name == "__subclasses__":
        allowed = isinstance(owner, type) and is_own(sys.modules.get(owner.__module__))
    else:
        allowed = name == "__self__" and not isinstance(getattr(owner, name, None), ModuleType)
    if not allowed:
        raise Restricted(internal(name))


def note_for(message: str) -> list[str]:
    """What to say under a package's error, if it comes of the kernel's refusing something."""
    return [note for pattern, note in _NOTES if re.search(pattern, message)][:1]
