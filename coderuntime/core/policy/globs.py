"""Globs over `/`-separated names, matched without backtracking.

`*`, `?` and `[a-z]` stay within a segment and `**` crosses segments. Dots and newlines are ordinary.
"""

import re
from collections.abc import Callable

from coderuntime.core.errors import ConfigError

Matcher = Callable[[str], object]

_TOKEN = re.compile(r"(?<![^/])\*{2,}/|\*+|\[[!^]?+[^/][^]/]*\]|.", re.DOTALL)
_WILD = re.compile(r"[*?[]")


def is_literal(pattern: str) -> bool:
    return not _WILD.search(pattern)


def escape(name: str) -> str:
    """A pattern that matches `name` alone."""
    return re.sub(r"[*?[{]", r"[\g<0>]", name)


def compile_glob(pattern: str) -> Matcher:
    """A function that is truthy for the names that `pattern` matches."""
    if is_literal(pattern):
        return pattern.__eq__
    end = r"\Z"
    while pattern.endswith("/**"):  # Zero segments too: `src/**` covers `src`.
        pattern, end = pattern[:-3], r"(?:/|\Z)"

    # Stretches between `**`, each a list of fixed-width pieces with a `*` between them.
    stretches = [[""]]
    for token in _TOKEN.findall(pattern):
        if token.startswith("**"):
            stretches.append([""] if token.endswith("/") else ["", ""])
        elif token == "*":
            stretches[-1].append("")
        else:
            stretches[-1][-1] += _one_character(token)
    stretches[-1][-1] += end

    # The earliest place where a piece fits is never worse than a later one, so every group is atomic.
    first, *rest = (head + "".join(f"(?>[^/]*?{each})" for each in tail) for head, *tail in stretches)
    return re.compile(first + "".join(f"(?>(?:[^/]*+/)*?{each})" for each in rest)).match


def _one_character(token: str) -> str:
    if token == "?":
        return "[^/]"
    if len(token) == 1:
        return re.escape(token)
    negated = token[1] in "!^"
    members = []
    for low, high in re.findall(r"(.)(?:-(.))?", token[1 + negated : -1], re.DOTALL):
        if high and high < low:
            raise ConfigError(f"the range {low}-{high} runs backwards. Write [[] for a literal bracket")
        members.append(f"{re.escape(low)}-{re.escape(high or low)}")
    return f"(?!/)[{'^' * negated}{''.join(members)}]"
