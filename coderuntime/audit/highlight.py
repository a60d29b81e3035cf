"""Split code and diffs into classed pieces. The text comes out whole and in order, whatever it holds."""

import keyword
import re

_TOKEN = re.compile(
    r"(?P<comment>#[^\n]*+)"
    r"|(?P<string>(?P<long>\"{3}|'{3})(?:\\.|(?!(?P=long))[^\\])*+(?P=long)?"
    r"|(?P<short>['\"])(?:\\.|(?!(?P=short))[^\\\n])*+(?P=short)?)"
    r"|(?P<call>\bcaps(?:\.\w++)++)"
    rf"|(?P<keyword>\b(?:{'|'.join(keyword.kwlist)})\b)",
    re.DOTALL,
)


def code_lines(code: str) -> list[list[tuple[str, str]]]:
    """For each line, its pieces as (class, text). Plain text has the class ''."""
    lines: list[list[tuple[str, str]]] = [[]]

    def put(kind: str, text: str) -> None:
        for index, piece in enumerate(text.split("\n")):
            if index:
                lines.append([])
            if piece:
                lines[-1].append((kind, piece))

    end = 0
    for token in _TOKEN.finditer(code):
        put("", code[end : token.start()])
        put(token.lastgroup or "", token[0])
        end = token.end()
    put("", code[end:])
    return lines


def diff_lines(diff: str) -> list[tuple[str, str]]:
    """Each line as (class, text): `added`, `removed`, `hunk`, `head` or ''."""
    lines = diff.split("\n")
    # Only before the first hunk is `--- a` a heading. After it, it is the removal of `-- a`.
    first = next((index for index, line in enumerate(lines) if line.startswith("@@")), 0)
    kinds = {"+": "added", "-": "removed", "@": "hunk"}
    return [("head" if index < first else kinds.get(line[:1], ""), line) for index, line in enumerate(lines)]
