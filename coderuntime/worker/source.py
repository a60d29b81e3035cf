"""A snippet as models send it: perhaps fenced, perhaps indented. Line numbers never change."""

import ast
import re

_OPENING = re.compile(r"\s*(`{3,}|~{3,})[ \t]*[\w+.-]*[ \t]*(?=\n)")
_INLINE = re.compile(r"(\s*)```(?:(?:python3?|py)[ \t]+)?([^\n]*?)```\s*")
_FIRST_CODE = re.compile(r"^([ \t]*)[^\s#]", re.MULTILINE)


def unwrap(source: str) -> str:
    """The source without a byte order mark, carriage returns, a Markdown fence or a uniform indent."""
    source = source.removeprefix("\ufeff")
    if "\r" in source:
        source = source.replace("\r\n", "\n").replace("\r", "\n")
    if source[:1] not in " \t\n`~#":
        return source
    return _dedent(_unfence(source))


def parse(source: str, filename: str) -> ast.Module:
    """Parse what `unwrap` returned."""
    try:
        return compile(source, filename, "exec", ast.PyCF_ONLY_AST)  # type: ignore[return-value]
    except IndentationError as error:
        # Indented code round a string that starts its lines at the margin, which no dedent may touch.
        if not _indent(source):
            raise
        try:
            block, *rest = ast.increment_lineno(ast.parse("if 1:\n" + source, filename), -1).body
        except SyntaxError:
            raise error from None
        if rest or not isinstance(block, ast.If) or block.orelse:
            raise
        return ast.Module(block.body, [])


def _unfence(source: str) -> str:
    if opening := _OPENING.match(source):
        body = source[opening.end() :].rstrip()
        if body.endswith(opening[1]):
            body = body.rstrip(opening[1][0])
        return "\n" * opening[0].count("\n") + body
    if inline := _INLINE.fullmatch(source):
        return inline[1] + inline[2]
    return source


def _indent(source: str) -> str:
    first = _FIRST_CODE.search(source)
    return first[1] if first else ""


def _dedent(source: str) -> str:
    if not (indent := _indent(source)):
        return source
    lines = source.split("\n")
    if all(line.startswith(indent) or line.lstrip()[:1] in ("", "#") for line in lines):
        return "\n".join(line.removeprefix(indent) for line in lines)
    return source
