"""The message for a name that is not among those known."""

from collections.abc import Iterable

_MOST_LISTED = 12


def unknown(kind: str, name: object, known: Iterable[str]) -> str:
    """`unknown key 'cals'. Did you mean 'calls'?`, or the choices where none is close."""
    from difflib import get_close_matches

    choices = sorted(known)
    opening = f"unknown {kind} {name!r}."
    folded = {choice.lower(): choice for choice in choices}
    if close := get_close_matches(str(name).lower()[:200], folded, n=1):
        return f"{opening} Did you mean {folded[close[0]]!r}?"
    if not choices:
        return f"{opening} There are none."
    more = ", ..." if len(choices) > _MOST_LISTED else "."
    return f"{opening} Choose from {', '.join(choices[:_MOST_LISTED])}{more}"


def sentence(text: object) -> str:
    """`text` with a full stop, unless it has an ending already."""
    return str(text) if str(text).endswith((".", "?", "!")) else f"{text}."
