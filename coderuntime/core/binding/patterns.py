"""A schema's regular expressions, for the `regex` module: of the engines at hand, only it can be stopped.

JSON Schema's dialect is ECMA-262. Annotations and policies use Python's, and so do many tools.
"""

import re
from functools import lru_cache
from typing import Any

_ESCAPE = r"\\(?:[NpPu]\{[^{}]*\}|u[dD][89abAB]\w\w\\u[dD][c-fC-F]\w\w|k<[^<>]*>|c[a-zA-Z]|[1-9](?!\d)|.)"
_GROUP = r"\(\?<(?![=!])[^<>]*>|\(\?(?:[-+]?\d|[R&]|P[>&])"
_TOKEN = rf"(?s){_ESCAPE}|\[(?:\\.|[^]\\])*\]|{_GROUP}|\{{\d*,?\d*\}}|."
# `\w` and `\b` take every script, unlike ECMA-262's. Tools written in Python count on that.
_ESCAPES = {r"\d": r"\p{posix_digit}", r"\D": r"\P{posix_digit}"}
_ANYWHERE = {"[]": "(?!)", "[^]": "(?s:.)", "{": r"\{"}
_WITHOUT_FLAGS = {"$": r"\Z", ".": r"[^\n\r\u2028\u2029]"}


def pattern_problem(pattern: str) -> str | None:
    """Why it is a regular expression in neither dialect, if so."""
    try:
        if not _is_python(pattern):
            compiled(pattern, True)
    except ValueError as error:
        return str(error)
    return None


@lru_cache(4096)
def compiled(pattern: str, ecma: bool) -> Any:
    """`ecma` says how to read a pattern that both dialects have. Raises ValueError if neither has it."""
    import regex

    from coderuntime.core.binding.re_dialect import compile_as_re

    if ecma or not _is_python(pattern):
        try:
            return regex.compile(_from_ecma(pattern), regex.VERSION0)
        except Exception as error:  # Besides its own error, `regex` raises several built-in ones.
            if not _is_python(pattern):
                raise ValueError(getattr(error, "msg", str(error))) from None
    return compile_as_re(pattern)


def _is_python(pattern: str) -> bool:
    try:
        re.compile(pattern)
    except (re.error, OverflowError, RecursionError, ValueError, Warning):
        return False
    return True


def _from_ecma(pattern: str) -> str:
    tokens = re.findall(_TOKEN, pattern)
    if "]" in tokens and ("[]" in tokens or "[^]" in tokens):  # Python's `[^]]`
        raise ValueError("a ] has no [")
    fixed = _ANYWHERE if re.search(r"\(\?[a-z-]+[:)]", pattern) else _ANYWHERE | _WITHOUT_FLAGS
    return "".join(fixed.get(token) or _token(token) for token in tokens)


def _token(token: str) -> str:
    if token.startswith("(?<"):
        return token.replace("$", "_S_")
    if token.startswith("(?"):
        raise ValueError("a group can't call a group")
    if token.startswith("[") and token != "[":
        inner = re.sub(rf"(?s){_ESCAPE}|\[", lambda found: _character(found[0]), token[1:])
        return f"[{inner}"
    if reference := re.fullmatch(r"\\(?:k<(.+)>|([1-9]))", token):
        group = (reference[1] or reference[2]).replace("$", "_S_")
        return rf"(?({group})\g<{group}>)"  # A group that took no part matches the empty string.
    return _character(token)


def _character(token: str) -> str:
    if token.startswith(r"\u{"):
        return rf"\U{int(token[3:-1], 16):08x}"
    if token.startswith(r"\u") and len(token) == 12:
        return bytes.fromhex(token.replace(r"\u", "")).decode("utf-16-be")
    if token.startswith(r"\c") and len(token) == 3:
        return rf"\x{ord(token[2]) % 32:02x}"
    return r"\[" if token == "[" else _ESCAPES.get(token, token)
