"""Take secrets out of text, bytes and values, wherever they turn up again."""

import base64
import html
import json
import re
import threading
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import date, time, timedelta
from decimal import Decimal
from fractions import Fraction
from itertools import islice
from typing import Any, AnyStr
from urllib.parse import quote, quote_plus

from coderuntime.core.wire.values import Unsupported, dump_json, load_json, to_json

REDACTED = "[redacted]"
_DEEPEST = 20
_LONGEST_ECHOED = 4096
# A snippet chooses how many secrets there are. Past these bounds a value is withheld whole, not searched.
_MOST_SECRETS, _MOST_CHARS, _MOST_WORK = 50_000, 32 << 20, 1 << 30
_STEP, _FEW = 200, 128  # A step of Python costs as much as reading 200 characters. A few passes are free.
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
        self.seen: list[str] = []
        """The secrets that a snippet may hold, of which a resumed session must know too."""
        self.was_given_any = False
        """Whether a snippet may hold a secret, even one that is too short to look for, or is no text."""
        self._shortest = shortest
        self._adding = threading.Lock()  # Searching needs no lock, since the lists only grow.
        self._known: dict[str, str] = {}  # The secret behind each spelling.
        self._seen: set[str] = set()
        self._spellings: list[str] = []
        self._by_start: dict[str, list[str]] = {}
        self._secrets = self._chars = 0
        if secrets:
            self.add(secrets)

    def __bool__(self) -> bool:
        return self.active

    def add(self, value: Any, *, seen: bool = True) -> None:
        """Add every text, number and date in `value`. The keys of a dict are taken for field names.

        The host's own credentials are not `seen` until one turns up in a value.
        """
        for each in value if type(value) in (list, tuple, set) else [value]:
            would_show = not seen and isinstance(each, str) and len(each) >= self._shortest
            self.was_given_any |= each is not None and not would_show
        with self._adding:
            for secret in _texts(value, 0):
                if self._is_full():
                    return
                if seen and len(secret) >= self._shortest and secret not in self._seen:
                    self._seen.add(secret)
                    self.seen.append(secret)
                if len(secret) >= self._shortest and secret not in self._known:
                    self._secrets += 1
                    for spelling in _spellings(secret.encode(errors="replace").decode()):
                        if spelling in self._known:
                            continue
                        self._known[spelling] = secret
                        self._by_start.setdefault(spelling[: self._shortest], []).append(spelling)
                        self._spellings.append(spelling)
                        self._chars += len(spelling)
                    self.active = True

    def scrub(self, data: AnyStr) -> AnyStr:
        """Text or bytes with `[redacted]` in place of each secret."""
        try:
            return _Search(self, len(data)).scrub(data) if self.active else data
        except _TooMuch:
            return REDACTED if isinstance(data, str) else REDACTED.encode()

    def _is_full(self) -> bool:
        return self._secrets > _MOST_SECRETS or self._chars > _MOST_CHARS


def scrub_value(scrubber: Scrubber, encoded: bytes) -> bytes:
    """An encoded value without the secrets. Each part is searched as it was before it was encoded."""
    if not scrubber:
        return encoded
    search = _Search(scrubber, len(encoded))
    try:
        in_text = bool(search.find(encoded.decode("latin-1")))
        if not (in_text or any(tag in encoded for tag in _BASE64_TAGS)):
            return encoded
        clean = search.scrub_tree(load_json(encoded), in_text)
        return dump_json(clean) if search.changes else encoded
    except _TooMuch:
        scrubber.was_given_any = True
        return dump_json(REDACTED)
    finally:
        scrubber.add({scrubber._known[each] for each in search.found} - scrubber._seen)


def scrub_message(scrubber: Scrubber, text: str) -> str:
    """An error's text without the secrets, nor the start of one that it cut short with dots."""
    text, by_start = scrubber.scrub(text), scrubber._by_start
    for cut in [*islice(_CUT.finditer(text), _SHORTEST_CUT)][::-1] if scrubber else ():
        for at in range(max(cut.start() - _LONGEST_CUT, 0), cut.start() - _SHORTEST_CUT + 1):
            kept = text[at : cut.start()]
            if any(each.startswith(kept) for each in by_start.get(kept[: scrubber._shortest], ())):
                text = text[:at] + REDACTED + text[cut.start() :]
                break
    return text


class _TooMuch(Exception):
    """Searching would cost too much."""


class _Search:
    """One pass over a value, with one allowance of work for all of its parts."""

    def __init__(self, scrubber: Scrubber, size: int) -> None:
        self.changes = 0
        self.found: set[str] = set()
        self._scrubber, self._left = scrubber, _MOST_WORK + _FEW * size

    def find(self, text: str) -> list[str]:
        """The spellings that occur in it, the longest first."""
        scrubber, suspects = self._scrubber, self._scrubber._spellings
        if len(text) < len(suspects):
            self._spend(len(text) * _STEP)
            starts = {text[at : at + scrubber._shortest] for at in range(len(text))}
            suspects = [each for start in starts for each in scrubber._by_start.get(start, ())]
        else:  # Most spellings have one of these, and so are ruled out in a single pass.
            for mark in (mark for mark in "\0%&\\" if mark not in text):
                suspects = [each for each in suspects if mark not in each]
        self._spend((len(text) + _STEP) * len(suspects))
        return sorted((each for each in suspects if each in text), key=len, reverse=True)

    def scrub(self, data: AnyStr) -> AnyStr:
        """Bytes are searched as the text that has a character for each."""
        pieces = [data if isinstance(data, str) else data.decode("latin-1")]
        found = self.find(pieces[0])
        for secret in found:  # Split rather than replaced, so that no secret is looked for in our own marker.
            self._spend(sum((piece.count(secret) + 1) * _STEP + len(piece) for piece in pieces))
            pieces = [part for piece in pieces for part in piece.split(secret)]
        if not found:
            return data
        self.changes += 1
        self.found.update(found)
        return REDACTED.join(pieces) if isinstance(data, str) else REDACTED.join(pieces).encode("latin-1")

    def scrub_tree(self, tree: Any, in_text: bool) -> Any:
        """Without `in_text`, only what base64 hides is left to search."""
        if type(tree) is list:
            return [self.scrub_tree(each, in_text) for each in tree]
        if type(tree) is not dict:
            if in_text and type(tree) in (int, float) and str(tree) in self._scrubber._known:
                return self.scrub(str(tree))
            return self.scrub(tree) if in_text and type(tree) is str else tree
        if "$type" not in tree:
            return {self.scrub_tree(key, in_text): self.scrub_tree(tree[key], in_text) for key in tree}
        before, kind = self.changes, tree["$type"]
        if kind in ("bytes", "str"):
            raw = self.scrub(base64.b64decode(tree["value"]))
            return tree if self.changes == before else {**tree, "value": base64.b64encode(raw).decode()}
        inner = self.scrub_tree(tree["value"], in_text)
        if "name" in tree:  # A tuple can do without names that hold a secret.
            names = [tree["name"], tree.get("fields")]
            tree = tree if self.scrub_tree(names, in_text) == names else {"$type": kind}
        if self.changes == before or kind in ("tuple", "set", "dict"):
            return {**tree, "value": inner}
        return REDACTED  # Half a date or a table would no longer decode, so those go whole.

    def _spend(self, work: int) -> None:
        self._left -= work
        if self._left < 0 or self._scrubber._is_full():
            raise _TooMuch


def _texts(value: Any, depth: int) -> Iterator[str]:
    if isinstance(value, str):
        yield from {value, value.strip(), *value.splitlines()[:_MOST_SECRETS]}
    elif isinstance(value, bytes):
        yield from _texts(value.decode(errors="replace"), depth)
        yield from (value.decode("latin-1"), base64.b64encode(value).decode(), repr(value)[2:-1])
    elif isinstance(value, (float, Decimal)) or (type(value) is int and value.bit_length() < 1000):
        yield str(value)
    elif isinstance(value, (date, time)):
        yield from (str(value), value.isoformat(), repr(value))
    elif isinstance(value, (timedelta, complex, Fraction)):
        with suppress(Unsupported):  # It is too long to cross, or to print.
            yield from (to_json(value)["value"], str(value), repr(value))
    elif depth < _DEEPEST and isinstance(value, (Mapping, list, tuple, set, frozenset)):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _texts(each, depth + 1)


def _spellings(secret: str) -> set[str]:
    """The secret, the forms in which errors and servers echo one, and the bytes of each in a file or log."""
    texts, raw = {secret, repr(secret)[1:-1]}, []
    if len(secret) <= _LONGEST_ECHOED:
        escaped = json.dumps(secret)[1:-1]
        texts |= {escaped, escaped.replace("/", "\\/"), html.escape(secret)}
        texts |= {quote(secret), quote(secret, safe=""), quote_plus(secret)}
        for encode in (base64.b64encode, base64.urlsafe_b64encode):
            texts.add(encode(secret.encode()).decode().rstrip("="))
        raw = [secret.encode(wide) for wide in ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")]
    raw += [form for text in texts for form in (text.encode(), dump_json(text)[1:-1])]
    return texts | {form.decode("latin-1") for form in raw}
