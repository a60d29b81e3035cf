"""Reading the arguments of a tool call as models really write them.

Only the spelling is forgiven. Nothing here closes a string or a bracket, because text that was cut off
would then run as if it were whole.
"""

import json
import re
from typing import Any

_DEEPEST = 100
_ENCODINGS = 3
_TOKEN = re.compile(
    r"""(?P<string>"(?:[^"\\]|\\.)*+"|'(?:[^'\\]|\\.)*+')|(?P<unclosed>["'])"""
    r"""|(?P<word>\b(?:True|False|None)\b)|(?P<trailing>,(?=\s*+[}\]]))""",
    re.DOTALL,
)
_IN_STRING = re.compile(r"""\\(?:["\\/bfnrt]|u[0-9a-fA-F]{4})|\\'|\\|\"""")
_WORDS = {"True": "true", "False": "false", "None": "null"}


class Unreadable(ValueError):
    """The text is not a whole JSON object. The message is written for the model."""


def read_arguments(text: str) -> dict[str, Any]:
    """The object in `text`, allowing raw newlines, single quotes, trailing commas and double encoding."""
    if not text.strip():
        return {}
    value: Any = text
    for _ in range(_ENCODINGS):
        if isinstance(value, str):
            value = _load(value)
    if value is None:
        return {}
    if not isinstance(value, dict):
        raise Unreadable(f"they must be a JSON object, not {type(value).__name__}")
    _check_depth(value)
    return value


def argument_text(value: Any) -> str:
    """Arguments as text, from a server or model that may have sent an object."""
    return value if isinstance(value, str) else "" if value is None else json.dumps(value, ensure_ascii=False)


def replayable(text: str) -> str:
    """Arguments that a server accepts in the history: some reject a request that holds invalid ones."""
    try:
        arguments = read_arguments(text)
        strict = json.dumps(arguments, ensure_ascii=False, allow_nan=False)
    except ValueError:
        return "{}"
    try:
        return text if json.loads(text) == arguments else strict
    except ValueError:
        return strict


def _load(text: str) -> Any:
    try:
        try:
            return json.loads(text, strict=False)
        except json.JSONDecodeError:
            return json.loads(_TOKEN.sub(_respell, text), strict=False)
    except RecursionError:
        raise Unreadable("they are nested too deep") from None
    except Unreadable:
        raise
    except ValueError as error:
        raise Unreadable(f"they are not valid JSON ({error})") from None


def _respell(token: re.Match[str]) -> str:
    if token["unclosed"]:
        raise Unreadable("a string in them is never closed")
    if token["word"]:
        return _WORDS[token["word"]]
    if token["trailing"]:
        return ""
    quote, body = token[0][0], token[0][1:-1]
    # An unknown escape keeps its backslash, as in Python: "\d" is nearly always part of a regex.
    escapes = {"\\": "\\\\", '"': '\\"', "\\'": "'" if quote == "'" else "\\\\'"}
    return '"' + _IN_STRING.sub(lambda found: escapes.get(found[0], found[0]), body) + '"'


def _check_depth(value: Any) -> None:
    level = [value]
    for _ in range(_DEEPEST):
        level = [
            child
            for item in level
            for child in (item.values() if isinstance(item, dict) else item)
            if isinstance(child, dict | list)
        ]
        if not level:
            return
    raise Unreadable("they are nested too deep")
