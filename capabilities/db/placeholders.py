"""Number the placeholders of a statement as PostgreSQL wants them. The values never become SQL."""

import re
from collections.abc import Iterator
from typing import Any

from coderuntime.capabilities.db.engine import Params

_TOKEN = re.compile(
    r"""
    (?P<dollar>\$\d+) | (?P<question>\?) | (?P<percent>%s\b) | %\((?P<keyed>\w+)\)s | :(?P<colon>[^\W\d]\w*)
    # The rest is matched only to be passed over.
    | :: | %% | --[^\r\n]* | (?P<comment>/\*) | [eE]'(?:[^'\\]|\\.|'')*+'? | '[^']*+'? | "[^"]*+"?
    | (?P<tag>\$(?:[^\W\d]\w*+)?\$).*?(?:(?P=tag)|\Z) | [^\W\d][\w$]*
    """,
    re.VERBOSE | re.DOTALL,
)
_COMMENT_EDGE = re.compile(r"/\*|\*/")


def numbered(sql: str, params: Params) -> tuple[str, list[Any]]:
    """A statement has one style, the first of these that it uses, so `?` can be an operator beside `$1`."""
    if not params:
        return sql, []
    styles = ("keyed", "colon") if isinstance(params, dict) else ("dollar", "percent", "question")
    used = {token.lastgroup for token in _tokens(sql)}
    style = next((each for each in styles if each in used), None)
    numbers: dict[str | int, int] = {}

    def number(token: re.Match[str]) -> str:
        if style in (None, "dollar") or token.lastgroup != style:
            return token[0].replace("%%", "%") if style in ("percent", "keyed") else token[0]
        key = token[style] if isinstance(params, dict) else len(numbers)
        if isinstance(params, dict) and key not in params:
            return token[0]  # As in the slice items[1:n].
        return f" ${numbers.setdefault(key, len(numbers) + 1)} "

    parts, at = list[str](), 0
    for token in _tokens(sql):
        parts += (sql[at : token.start()], number(token))
        at = token.end()
    sql = "".join(parts) + sql[at:]
    if isinstance(params, dict):
        return sql, [params[str(key)] for key in numbers]
    if style != "dollar" and len(numbers) != len(params):
        raise ValueError(f"params has {len(params)} values, and the statement has places for {len(numbers)}.")
    return sql, params


def _tokens(sql: str) -> Iterator[re.Match[str]]:
    """Those outside block comments, which PostgreSQL lets nest."""
    at = depth = 0
    while token := (_COMMENT_EDGE if depth else _TOKEN).search(sql, at):
        at = token.end()
        if depth or token.lastgroup == "comment":
            depth += 1 if token[0] == "/*" else -1
        else:
            yield token
