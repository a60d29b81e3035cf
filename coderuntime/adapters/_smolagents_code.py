"""Two habits of smolagents' own executor that its prompts and models rely on, and CPython lacks."""

import ast
import symtable
from collections.abc import Collection

# Code that does not parse is left for the worker to explain.
_UNREADABLE = (SyntaxError, ValueError, RecursionError, MemoryError)
_LONGEST = 100_000  # The host parses it, outside the worker's limits.


def erased(code: str, tools: Collection[str]) -> str | None:
    """A tool that the code would replace with a variable, and so lose for all later steps."""
    if len(code) > _LONGEST:
        return None
    try:
        symbols = symtable.symtable(code, "<step>", "exec").get_symbols()
    except _UNREADABLE:
        return None
    assigned = (each.get_name() for each in symbols if each.is_assigned() and not each.is_namespace())
    return next((name for name in assigned if name in tools), None)


def uncatchable(code: str) -> str:
    """The code with `except:` as `except Exception:`, so that it can't swallow its own `final_answer`."""
    if "final_answer" not in code or len(code) > _LONGEST:
        return code
    try:
        tree, lines = ast.parse(code), code.encode().splitlines(keepends=True)
    except _UNREADABLE:
        return code
    for node in ast.walk(tree):
        if isinstance(node, ast.ExceptHandler):
            if node.type is None:
                line, old, new = node.lineno, b"except", b"except Exception"
            elif isinstance(node.type, ast.Name) and node.type.id == "BaseException":
                line, old, new = node.type.lineno, b"BaseException", b"Exception"
            else:
                continue
            lines[line - 1] = lines[line - 1].replace(old, new, 1)
    return b"".join(lines).decode()
