"""Hide credentials in common formats from views and exports. The log itself is never changed.

Every pattern takes a single token, never a span of lines, so code can't be hidden by dressing it as a key.
"""

import base64
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from coderuntime.core.journal.scrubber import REDACTED

MASK = "[masked]"
_DEEPEST = 100

_NAME = (
    r"(?:api[_-]?key|access[_-]?key|secret(?:[_-]?key)?|private[_-]?key|passw(?:or)?d"
    r"|(?:access|auth|api|refresh|session|bearer|bot|github)[_-]?token)"
)
_SECRET_NAME = re.compile(rf"(?:{_NAME}|^token|authorization|cookie)\Z", re.IGNORECASE)
# In each pattern the first group stays, to say what was there, and the rest goes.
_START = r"(?:(?<![A-Za-z0-9_-])|(?<=\\[nt])|(?<=^-)|(?<=\n-))"
_PATTERNS = [
    re.compile(pattern)
    for pattern in (
        _START + r"(sk-|[sr]k_(?:live|test)_|whsec_|gh[pousr]_|github_pat_|glpat-|xox[abeprs]-|xapp-|hf_|npm_"
        r"|pypi-|gsk_|xai-|AIza|ya29\.|dop_v1_|shpat_)[A-Za-z0-9_-]{16,}+",
        r"\b(AKIA|ASIA)[A-Z0-9]{16}\b",
        _START + r"(eyJ)[A-Za-z0-9_-]{8,}+\.[A-Za-z0-9_-]{8,}+\.[A-Za-z0-9_-]*+",
        r"\b((?i:Bearer|Basic) )(?![a-z]++\b)[A-Za-z0-9._~+/-]{12,}+=*+",
        r"(://[^\s/:@?#\\'\"]{0,200}+:)[^\s/@?#\\'\";()]{1,200}+(?=@)",
        r"(hooks\.slack\.com/services/)[A-Za-z0-9/]{16,}+",
        r"([?&](?i:key|token|sig|signature|x-amz-signature)=)[A-Za-z0-9%._~+/=-]{8,}+",
        rf"((?i:{_NAME})\\?['\"]?[ ]?[=:][ ]?\\?['\"])[\w!$%&*+/=@^~.-]{{6,}}+(?=\\?['\"])",
        rf"((?i:{_NAME})(?:=|: ))(?=[A-Za-z_/+-]{{0,80}}+\d)[A-Za-z0-9_/+-]{{8,}}+=*+(?![.(\[])",
    )
]
_PEM = re.compile(r"PRIVATE KEY(?: BLOCK)?-----(?:(?:\r?\n|\\n)[ \t-]{0,16}+[A-Za-z0-9+/=]{4,}+(?![.(\[]))++")
_PEM_LINE = re.compile(r"(\n|\\n)([ \t+-]*+)[A-Za-z0-9+/=]++")
_JSON_PAIR = re.compile(r'("([^"\\]{1,200}+)":")((?:[^"\\]|\\.)++)')
# Most text has none of these, and looking for them is several times faster than trying the patterns.
_HINT = re.compile(
    r"sk-|k_|whsec_|gh[pousr]_|_pat_|pat[-_]|xox|xapp-|hf_|npm_|pypi-|xai-|aiza|ya29|dop_v1|akia|asia|eyj"
    r"|bearer |basic |://|key|token|secret|passw|sig|hooks\."
)


def mask(text: str) -> str:
    """The text with every credential that we recognise replaced. Lines keep their numbers."""
    return _mask_short(text) if len(text) < 80 else _mask(text)


def mask_json(tree: Any, depth: int = 0) -> Any:
    """A JSON tree with its strings masked, and the values under names such as `password`."""
    kind = type(tree)
    if kind is str:
        return mask(tree)
    if kind is not dict and kind is not list:
        return tree
    if depth > _DEEPEST:
        return "[nested too deep to show]"
    if kind is list:
        return [mask_json(each, depth + 1) for each in tree]
    if tree.get("$type") in ("bytes", "str") and type(tree.get("value")) is str and _hides_key(tree["value"]):
        return {"$type": "masked", "value": MASK}
    if tree.keys() == {"start", "size"} and type(tree["start"]) is str:  # JSON text that was cut short.
        tree = {**tree, "start": _JSON_PAIR.sub(_mask_pair, tree["start"])}
    masked: dict[str, Any] = {}
    for key, each in tree.items():
        shown = mask(key)
        while shown in masked:  # Two keys that mask alike must both be seen.
            shown += f"#{len(masked)}"
        hidden = type(each) is str and each not in ("", REDACTED) and is_secret_name(key[-40:])
        masked[shown] = MASK if hidden else mask_json(each, depth + 1)
    return masked


def credentials_in(text: str) -> Iterator[str]:
    """What `mask` would hide, each without the part that says what it is."""
    if _HINT.search(text.lower()):
        for block in _PEM.finditer(text):
            yield from (line[0][line.end(2) - line.start() :] for line in _PEM_LINE.finditer(block[0]))
        for pattern in _PATTERNS:
            yield from (found[0][len(found[1]) :] for found in pattern.finditer(text))


def _mask(text: str) -> str:
    if not _HINT.search(text.lower()):
        return text
    text = _PEM.sub(lambda found: _PEM_LINE.sub(rf"\1\2{MASK}", found[0]), text)
    for pattern in _PATTERNS:
        text = pattern.sub(rf"\1{MASK}", text)
    return text


def _mask_pair(pair: re.Match[str]) -> str:
    secret = is_secret_name(pair[2][-40:]) or _hides_key(pair[3][: len(pair[3]) // 4 * 4])
    return pair[1] + MASK if secret else pair[0]


def _hides_key(encoded: str) -> bool:
    """Whether base64, which any reader of an export can undo, holds a credential."""
    try:
        text = base64.b64decode(encoded, validate=True).decode("latin-1")
    except ValueError:
        return False
    return _mask(text) != text


_mask_short = lru_cache(maxsize=4096)(_mask)


@lru_cache(maxsize=1024)
def is_secret_name(name: str) -> bool:
    return _SECRET_NAME.search(name) is not None
