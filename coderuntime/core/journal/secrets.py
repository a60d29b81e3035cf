"""The values that must stay out of a session's log, wherever they turn up again."""

import base64
from collections.abc import Mapping
from datetime import date
from decimal import Decimal
from typing import Any

from coderuntime.core.wire.values import dump_json, load_json

REDACTED = "[redacted]"
_WHOLLY = dump_json(REDACTED)
_SHORTEST = 4  # Anything shorter would match all over the log, and give itself away by where it matched.
_DEEPEST = 20
# A snippet chooses how many secrets there are. Past these bounds a value is withheld whole, not searched.
_MOST_SECRETS, _MOST_CHARS, _MOST_WORK = 50_000, 8 << 20, 1 << 30


class Secrets:
    """Finds verbatim copies only. What a snippet derives from a secret is beyond it.

    One thread at a time may add. Any may search meanwhile, since the lists only grow.
    """

    def __init__(self) -> None:
        self.texts: set[str] = set()
        self._all: list[tuple[bytes, str]] = []
        self._by_start: dict[bytes, list[tuple[bytes, str]]] = {}
        self._chars = 0

    def add(self, value: Any, depth: int = 0) -> None:
        """Add every text, number and date in `value`. The keys of a dict are taken for field names."""
        if self._is_full() or isinstance(value, bool):
            return
        if isinstance(value, str):
            for form in {value, value.strip(), repr(value)[1:-1], *value.splitlines()[:_MOST_SECRETS]}:
                self._add_text(form.encode(errors="replace").decode())
        elif isinstance(value, bytes):
            for form in (base64.b64encode(value).decode(), value.decode(errors="replace"), repr(value)[2:-1]):
                self.add(form)
        elif isinstance(value, (float, Decimal)) or (isinstance(value, int) and value.bit_length() < 1000):
            self._add_text(str(value))
        elif isinstance(value, date):
            self.add([str(value), value.isoformat(), repr(value)])
        elif depth < _DEEPEST and isinstance(value, (Mapping, list, tuple, set, frozenset)):
            for each in value.values() if isinstance(value, Mapping) else value:
                self.add(each, depth + 1)

    def scrub_text(self, text: str) -> str:
        if not self.texts:
            return text
        found = self._find(dump_json(text.encode(errors="replace").decode()))
        return REDACTED if found is None else _replace(text, found)

    def scrub(self, encoded: bytes) -> bytes:
        """An encoded value without the secrets."""
        found = self._find(encoded) if self.texts else []
        if found is None:
            return _WHOLLY
        return dump_json(_scrub_tree(load_json(encoded), found)) if found else encoded

    def _is_full(self) -> bool:
        return len(self._all) > _MOST_SECRETS or self._chars > _MOST_CHARS

    def _add_text(self, text: str) -> None:
        if len(text) >= _SHORTEST and text not in self.texts:
            entry = dump_json(text)[1:-1], text
            self._by_start.setdefault(entry[0][:_SHORTEST], []).append(entry)
            self._all.append(entry)
            self._chars += len(text)
            self.texts.add(text)

    def _find(self, encoded: bytes) -> list[str] | None:
        """The secrets in it, longest first, or None if there is too much to search."""
        suspects = self._all
        if len(encoded) < len(suspects):
            starts = {encoded[at : at + _SHORTEST] for at in range(len(encoded))}
            suspects = [entry for start in starts for entry in self._by_start.get(start, ())]
        if self._is_full() or len(encoded) * len(suspects) > _MOST_WORK:
            return None
        found = sorted((text for form, text in suspects if form in encoded), key=len, reverse=True)
        return found if len(encoded) * len(found) < _MOST_WORK // 16 else None


def _replace(text: str, secrets: list[str]) -> str:
    if not secrets or len(text) < len(secrets[-1]):
        return text
    pieces = [text]  # Split rather than replaced, so that no secret is looked for inside our own marker.
    for secret in secrets:
        if secret in text:
            pieces = [part for piece in pieces for part in piece.split(secret)]
    return REDACTED.join(pieces)


def _scrub_tree(tree: Any, secrets: list[str]) -> Any:
    if type(tree) is str:
        return _replace(tree, secrets)
    if type(tree) in (int, float):
        return REDACTED if str(tree) in secrets else tree
    if type(tree) is list:
        return [_scrub_tree(each, secrets) for each in tree]
    if type(tree) is not dict:
        return tree
    if "$type" not in tree:
        return {_replace(key, secrets): _scrub_tree(each, secrets) for key, each in tree.items()}
    inner = _scrub_tree(tree["value"], secrets)
    if inner == tree["value"]:
        return tree
    # Half a date or a table would no longer decode, so those go whole.
    return {**tree, "value": inner} if tree["$type"] in ("tuple", "set", "dict") else REDACTED
