"""Spell a pattern of `re` for the `regex` module, so that it matches the same texts.

The two differ in syntax, in what case is, and in their version of Unicode. So `re` does the parsing, and is
asked which characters each part takes. What comes out needs no flag that `regex` could read in its own way.
"""

import re
from functools import cache, lru_cache
from re import _parser  # type: ignore[attr-defined]
from typing import Any

import regex

_LETTERS_END = 0x40000  # No letter, digit or space lies beyond.
_CATEGORIES = {
    "DIGIT": (r"\d", "0-9", r"\p{Nd}"),
    "SPACE": (r"\s", r"\t-\r\x20", r"\s"),
    "WORD": (r"\w", "a-zA-Z0-9_", r"\p{L}\p{N}_"),
}
"""As `re` spells it, and roughly as `regex` does for ASCII and for Unicode."""
_REPEATS = {"MAX_REPEAT": "", "MIN_REPEAT": "?", "POSSESSIVE_REPEAT": "+"}
_EDGES = {"AT_BEGINNING": "^", "AT_END": "$", "AT_BEGINNING_STRING": r"\A", "AT_END_STRING": r"\Z"}


def compile_as_re(pattern: str) -> Any:
    tree = _parser.parse(pattern)
    return regex.compile(_sequence(tree, tree.state.flags), regex.VERSION1)


def _sequence(parts: Any, flags: int) -> str:
    return "".join(_part(kind.name, given, flags) for kind, given in parts)


def _part(kind: str, given: Any, flags: int) -> str:
    match kind, given:
        case "LITERAL", code if not flags & re.IGNORECASE or chr(code).lower() == chr(code).upper():
            return _span(code, code)
        case (("LITERAL" | "NOT_LITERAL"), code):
            return _set([("NEGATE", None)] * (kind != "LITERAL") + [("LITERAL", code)], flags)
        case "IN", members:
            return _set([(each.name, value) for each, value in members], flags)
        case "ANY", _:
            return "(?s:.)" if flags & re.DOTALL else "."
        case "AT", edge if edge.name in _EDGES:
            return f"(?m:{_EDGES[edge.name]})" if flags & re.MULTILINE else _EDGES[edge.name]
        case "AT", edge if edge.name in ("AT_BOUNDARY", "AT_NON_BOUNDARY"):
            word = _set([("CATEGORY", _parser.CATEGORY_WORD)], flags & re.ASCII)
            if edge.name == "AT_BOUNDARY":
                return f"(?(?<={word})(?!{word})|(?={word}))"
            not_if_empty = "" if re.match(r"\B", "") else r"(?!\A\Z)"  # Until Python 3.14.
            return f"(?(?<={word})(?={word})|(?!{word}){not_if_empty})"
        case "BRANCH", (_, branches):
            return f"(?:{'|'.join(_sequence(each, flags) for each in branches)})"
        case "SUBPATTERN", (group, on, off, inner):
            flags = (flags & ~re.ASCII if on & re.UNICODE else flags) & ~off | on
            return f"({'' if group else '?:'}{_sequence(inner, flags)})"
        case "ATOMIC_GROUP", inner:
            return f"(?>{_sequence(inner, flags)})"
        case (("ASSERT" | "ASSERT_NOT"), (direction, inner)):
            return f"(?{'<' * (direction < 0)}{'=' if kind == 'ASSERT' else '!'}{_sequence(inner, flags)})"
        case "FAILURE", _:
            return "(?!)"
        case "GROUPREF", group:
            return rf"(?i-f:\g<{group}>)" if flags & re.IGNORECASE else rf"\g<{group}>"
        case "GROUPREF_EXISTS", (group, yes, no):
            return f"(?({group}){_sequence(yes, flags)}|{_sequence(no or (), flags)})"
        case _, (least, most, inner) if kind in _REPEATS:
            times = f"{{{least},{'' if most is _parser.MAXREPEAT else most}}}{_REPEATS[kind]}"
            return f"(?:{_sequence(inner, flags)}){times}"
    raise NotImplementedError(f"this Python's patterns have a {kind} that coderuntime can't match yet")


def _set(members: list[tuple[str, Any]], flags: int) -> str:
    exact = rough = ""
    for kind, given in members:
        if kind == "CATEGORY":
            escape, narrow, wide = _CATEGORIES[given.name.rpartition("_")[2]]
            negated = "_NOT_" in given.name
            exact += escape.upper() if negated else escape
            rough += f"[{'^' * negated}{narrow if flags & re.ASCII else wide}]"
        else:
            text = "^" if kind == "NEGATE" else _span(*given) if kind == "RANGE" else _span(given, given)
            exact, rough = exact + text, rough + text
    if exact == rough and not flags & re.IGNORECASE:
        return f"[{rough}]"
    return _corrected(f"[{rough}]", f"[{exact}]", flags & (re.IGNORECASE | re.ASCII))


@lru_cache(4096)
def _corrected(rough: str, exact: str, flags: int) -> str:
    """The set `rough`, with each character put in or taken out on which `re` disagrees."""
    sets = regex.compile(f"{rough}+", regex.VERSION1), re.compile(f"{exact}+", flags)
    ours, theirs = ({at for run in each.finditer(_characters()) for at in run.span()} for each in sets)
    if not (edges := sorted(ours ^ theirs)):
        return rough
    return f"[{rough}~~[{_tree([*zip(edges[::2], edges[1::2], strict=True)])}]]"


def _tree(spans: list[tuple[int, int]]) -> str:
    """`regex` tries the members of a set one by one. So these are nested, and split at their widest gaps."""
    if len(spans) < 3:
        return "".join(_span(first, end - 1) for first, end in spans)
    at = max(range(1, len(spans)), key=lambda at: spans[at][0] / spans[at - 1][1])
    return "".join(
        f"[{_span(half[0][0], half[-1][1] - 1)}&&[{_tree(half)}]]" for half in (spans[:at], spans[at:])
    )


def _span(first: int, last: int) -> str:
    return rf"\U{first:08x}" if first == last else rf"\U{first:08x}-\U{last:08x}"


@cache
def _characters() -> str:
    return "".join(map(chr, range(_LETTERS_END)))
