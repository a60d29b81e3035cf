"""Take secrets out of text, bytes and values, wherever they turn up again."""

import base64
import html
import json
import re
import threading
from collections.abc import Iterator, Mapping
from datetime import date
from decimal import Decimal
from itertools import islice
from typing import Any, AnyStr
from urllib.parse import quote, quote_plus

from coderuntime.core.text import to_text
from coderuntime.core.wire.values import dump_json, load_json

REDACTED = "[redacted]"
_DEEPEST = 20
_LONGEST_ECHOED = 4096
# A snippet chooses how many secrets there are. Past these bounds a value is withheld whole, not searched.
_MOST_SPELLINGS, _MOST_CHARS, _MOST_WORK, _FEW = 100_000, 16 << 20, 1 << 30, 64
_CUT = re.compile(r"""['"]?\.\.\.""")
_SHORTEST_CUT, _LONGEST_CUT = 8, 300
_BASE64_TAGS = (b'"$type":"bytes"', b'"$type":"str"')


class Scrubber:
    """Finds copies of a secret, also as JSON, HTML, URLs and base64 spell it, but nothing derived from one.

    A secret under `shortest` characters is ignored: it would match all over, and give itself away by where.
    """

    def __init__(self, *secrets: Any, shortest: int = 4) -> None:
        self.active = False
        """Whether it knows any secret."""
        self._shortest = shortest
        self._adding = threading.Lock()  # Searching needs no lock, since the lists only grow.
        self._known: set[str] = set()
        self._spellings: list[tuple[bytes, str]] = []
        self._by_start: dict[bytes, list[tuple[bytes, str]]] = {}
        self._chars = 0
        if secrets:
            self.add(secrets)

    def __bool__(self) -> bool:
        return self.active

    def add(self, value: Any) -> None:
        """Add every text, number and date in `value`. The keys of a dict are taken for field names."""
        with self._adding:
            for secret in _texts(value, 0):
                if self._is_full():
                    return
                if len(secret) >= self._shortest:
                    for spelling in _spellings(secret.encode(errors="replace").decode()):
                        self._remember(spelling)

    def scrub(self, data: AnyStr) -> AnyStr:
        """Text or bytes with `[redacted]` in place of each secret."""
        if not self._spellings:
            return data
        if isinstance(data, bytes):
            return self._scrub_bytes(data)
        found = self._find_in_text(data)
        return REDACTED if found is None else _replace(data, found, REDACTED)

    def _scrub_bytes(self, data: bytes) -> bytes:
        found = self._find_in_text(to_text(data, errors="replace"))
        if found:
            data = _replace(data, [each.encode() for each in found], REDACTED.encode())
            found = self._find_in_text(to_text(data, errors="replace").replace(REDACTED, "\n"))
        # In any other encoding we can see a secret, but not cut it out and leave sound text.
        narrow = data.replace(b"\0", b"").replace(REDACTED.encode(), b"\n").decode("latin-1")
        return data if found == [] and self._find_in_text(narrow) == [] else REDACTED.encode()

    def _is_full(self) -> bool:
        return len(self._spellings) > _MOST_SPELLINGS or self._chars > _MOST_CHARS

    def _remember(self, text: str) -> None:
        if text not in self._known:
            entry = dump_json(text)[1:-1], text
            self._by_start.setdefault(entry[0][: self._shortest], []).append(entry)
            self._spellings.append(entry)
            self._chars += len(text)
            self._known.add(text)
            self.active = True

    def _find_in_text(self, text: str) -> list[str] | None:
        return self._find(dump_json(text.encode(errors="replace").decode()))

    def _find(self, encoded: bytes) -> list[str] | None:
        """The secrets in a piece of JSON, longest first, or None if there is too much to search."""
        suspects = self._spellings
        if len(encoded) < len(suspects):
            starts = {encoded[at : at + self._shortest] for at in range(len(encoded))}
            suspects = [entry for start in starts for entry in self._by_start.get(start, ())]
        if self._is_full() or len(encoded) * (len(suspects) - _FEW) > _MOST_WORK:
            return None
        found = sorted((text for form, text in suspects if form in encoded), key=len, reverse=True)
        return found if len(encoded) * (len(found) - _FEW) < _MOST_WORK // 16 else None


def scrub_value(scrubber: Scrubber, encoded: bytes) -> bytes:
    """An encoded value without the secrets. Each part is searched as it was before it was encoded."""
    found = scrubber._find(encoded) if scrubber else []
    if found is None:
        return dump_json(REDACTED)
    if not (found or (scrubber and any(tag in encoded for tag in _BASE64_TAGS))):
        return encoded
    tree = load_json(encoded)
    clean = _scrub_tree(tree, found, scrubber)
    return encoded if clean == tree else dump_json(clean)


def scrub_message(scrubber: Scrubber, text: str) -> str:
    """An error's text without the secrets, nor the start of one that it cut short with dots."""
    text, by_start = scrubber.scrub(text), scrubber._by_start
    for cut in [*islice(_CUT.finditer(text), _FEW)][::-1] if scrubber else ():
        for at in range(max(cut.start() - _LONGEST_CUT, 0), cut.start() - _SHORTEST_CUT + 1):
            kept = dump_json(text[at : cut.start()])[1:-1]
            if any(form.startswith(kept) for form, _ in by_start.get(kept[: scrubber._shortest], ())):
                text = text[:at] + REDACTED + text[cut.start() :]
                break
    return text


def _scrub_tree(tree: Any, found: list[str], scrubber: Scrubber) -> Any:
    if type(tree) is str:
        return _replace(tree, found, REDACTED)
    if type(tree) in (int, float):
        return REDACTED if found and str(tree) in found else tree
    if type(tree) is list:
        return [_scrub_tree(each, found, scrubber) for each in tree]
    if type(tree) is not dict:
        return tree
    if "$type" not in tree:
        return {_replace(key, found, REDACTED): _scrub_tree(v, found, scrubber) for key, v in tree.items()}
    if tree["$type"] in ("bytes", "str"):
        return {**tree, "value": base64.b64encode(scrubber.scrub(base64.b64decode(tree["value"]))).decode()}
    inner = _scrub_tree(tree["value"], found, scrubber)
    if inner == tree["value"]:
        return tree
    # Half a date or a table would no longer decode, so those go whole.
    return {**tree, "value": inner} if tree["$type"] in ("tuple", "set", "dict") else REDACTED


def _replace(data: AnyStr, secrets: list[AnyStr], marker: AnyStr) -> AnyStr:
    pieces = [data]  # Split rather than replaced, so that no secret is looked for inside our own marker.
    for secret in secrets:
        if secret in data:
            pieces = [part for piece in pieces for part in piece.split(secret)]
    return marker.join(pieces)


def _texts(value: Any, depth: int) -> Iterator[str]:
    if isinstance(value, str):
        yield from {value, value.strip(), *value.splitlines()[:_MOST_SPELLINGS]}
    elif isinstance(value, bytes):
        yield from _texts(value.decode(errors="replace"), depth)
        yield from (base64.b64encode(value).decode(), repr(value)[2:-1])
        yield value.replace(b"\0", b"").decode("latin-1")
    elif isinstance(value, (float, Decimal)) or (type(value) is int and value.bit_length() < 1000):
        yield str(value)
    elif isinstance(value, date):
        yield from (str(value), value.isoformat(), repr(value))
    elif depth < _DEEPEST and isinstance(value, (Mapping, list, tuple, set, frozenset)):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(each, depth + 1)


def _spellings(secret: str) -> Iterator[str]:
    """The secret, and the forms in which errors and servers echo one."""
    yield from (secret, repr(secret)[1:-1])
    if len(secret) <= _LONGEST_ECHOED:
        escaped = json.dumps(secret)[1:-1]
        yield from (escaped, escaped.replace("/", "\\/"), html.escape(secret))
        yield from (quote(secret), quote(secret, safe=""), quote_plus(secret))
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            yield encode(secret.encode()).decode().rstrip("=")
