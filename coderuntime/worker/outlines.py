"""Stubs for a module's functions and classes, from its source alone, for `help` and the MCP server."""

import ast
import inspect
import textwrap
from collections.abc import Iterator, Mapping


def outline(name: str, source: str) -> str:
    """A module's docstring and its public functions and classes, without running it."""
    about = ast.get_docstring(ast.parse(source)) or ""
    return "\n".join(
        [f"import {name}", *filter(None, [about]), *(each for _, each in _definitions(name, source))]
    )


def skill_stubs(sources: Mapping[str, str]) -> dict[str, str]:
    """Those of the public functions and classes in these files, which are given by their paths."""
    return dict(each for path, text in sources.items() for each in _definitions(module_name(path), text))


def _definitions(owner: str, source: str | ast.ClassDef) -> Iterator[tuple[str, str]]:
    for node in (ast.parse(source) if isinstance(source, str) else source).body:
        name = getattr(node, "name", "_")
        if not isinstance(name, str) or (name[0] == "_" and name != "__init__"):
            continue
        full = f"{owner}.{name}"
        if isinstance(node, (ast.FunctionDef, ast.AsyncFunctionDef)):
            kind = "async " * isinstance(node, ast.AsyncFunctionDef)
            returns = f" -> {ast.unparse(node.returns)}" if node.returns else ""
            yield full, stub(f"{kind}{full}({ast.unparse(node.args)}){returns}", ast.get_docstring(node))
        elif isinstance(node, ast.ClassDef):
            fields = [ast.unparse(each) for each in node.body if isinstance(each, ast.AnnAssign)]
            yield full, stub(f"class {full}", "\n".join([ast.get_docstring(node) or "", *fields]))
            yield from _definitions(full, node)


def stub(signature: str, doc: str | None) -> str:
    return f"{signature}\n{textwrap.indent(inspect.cleandoc(doc or ''), '    ')}".rstrip()


def module_name(path: str) -> str:
    return path.removesuffix(".py").removesuffix("/__init__").replace("/", ".")
