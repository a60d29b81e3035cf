"""Tell whether one value holds data from another, by the parts that would not be there by chance."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from coderuntime.audit.findings.decoding import MOST_BYTES, Reading
from coderuntime.audit.masking import is_secret_name

ENOUGH = 3
"""The weight of parts that shows a copy. A key or a sentence has it alone, and a name or a number 1."""

EMAIL = re.compile(rb"(?<![\w.+-])[\w.+-]{1,64}+@[\w-]{1,63}+(?:\.[\w-]{1,63}+)++")
DATE = re.compile(rb"\d{4}[-/]\d\d[-/]\d\d|\d\d?[-/.]\d\d?[-/.]\d{4}\Z")
UUID = re.compile(rb"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}", re.IGNORECASE)

_SHORTEST, _KEY_PART, _PHRASE, _MOST_PARTS = 5, 12, 32, 100_000
_TOKEN = re.compile(rb"[^\s\"',;:=<>(){}\[\]|&?]{5,}+")
_NAME = re.compile(rb"\b[A-Z][a-z]{1,20}+ [A-Z][a-z]{2,20}+\b")
_SETTING = re.compile(rb"([\w.-]{1,80}+)[\"']? ?[=:] ?[\"']?([^\"'\n]{6,200}+)")
_CREDENTIAL_NAME = re.compile(r"(?:\b|_)(?:key|token|pass|pwd|pin|passphrase)\Z", re.IGNORECASE)
_DIGITS = b"0123456789"
_NO_DATA = (b"#", b"-----", b"[redacted]")


class Match(NamedTuple):
    """The parts that were found, and the reading that has the most of them."""

    parts: dict[bytes, int]
    reading: Reading


class Haystack:
    """Readings, ready to be searched. Case does not count, nor the zeros of UTF-16."""

    __slots__ = ("readings", "text")

    def __init__(self, readings: Sequence[Reading]) -> None:
        self.readings, self.text = readings, folded(b"\n".join([each.data for each in readings]))

    def match(self, parts: dict[bytes, int]) -> Match:
        """For parts that it is known to have."""
        sample = list(parts)[:: len(parts) // 20 + 1]
        texts = [folded(each.data) for each in self.readings]
        held = [sum(part in text for part in sample) for text in texts]
        return Match(parts, self.readings[held.index(max(held))])


class Parts:
    """Pieces of text with their weights. A search takes time in step with the text, however many they are."""

    __slots__ = ("_lengths", "weights")

    def __init__(self, weights: dict[bytes, int]) -> None:
        self.weights = weights
        self._lengths: dict[bytes, set[int]] | None = None

    @property
    def is_full(self) -> bool:
        """Whether the value may have had more."""
        return len(self.weights) >= _MOST_PARTS

    def within(self, haystack: Haystack) -> dict[bytes, int]:
        text, weights = haystack.text, self.weights
        if len(weights) < 200 or len(weights) * 2 < len(text) < 400:
            return {part: weight for part, weight in weights.items() if part in text}
        if self._lengths is None:
            self._lengths = {}
            for part in weights:
                self._lengths.setdefault(part[:_SHORTEST], set()).add(len(part))
        lengths = self._lengths
        starts = [at for at in range(len(text)) if text[at : at + _SHORTEST] in lengths]
        pieces = (text[at : at + size] for at in starts for size in lengths[text[at : at + _SHORTEST]])
        return {piece: weights[piece] for piece in pieces if piece in weights}

    def add(self, part: bytes, weight: int) -> None:
        self.weights[part] = weight
        if self._lengths is not None:
            self._lengths.setdefault(part[:_SHORTEST], set()).add(len(part))


def folded(data: bytes) -> bytes:
    return data.lower().replace(b"\0", b"")


def is_credential_name(name: str) -> bool:
    return is_secret_name(name[-40:]) or _CREDENTIAL_NAME.search(name[-40:]) is not None


def parts_of(values: Sequence[tuple[str, bytes]]) -> Parts:
    """The telling parts of a value, given as its leaves."""
    weights: dict[bytes, int] = {}
    room = MOST_BYTES
    for name, data in values:
        data, room = data[: max(room, 0)].replace(b"\0", b"").strip(), room - len(data)
        whole = len(values) == 1 or is_credential_name(name)
        if whole and not data.startswith(_NO_DATA):
            _weigh(weights, secret_parts(data[-2 * _PHRASE :] if b"\n" in data else data))
        elif _SHORTEST < len(data) < _PHRASE and not (data.startswith(_NO_DATA) or DATE.match(data)):
            _weigh(weights, [(data, 1)])
        for line in data.splitlines():
            if len(weights) < _MOST_PARTS and not (line := line.strip()).startswith(_NO_DATA):
                _weigh(weights, _line_parts(line))
    return Parts(weights)


def secret_parts(secret: bytes) -> Iterator[tuple[bytes, int]]:
    """Of something that is a secret as a whole, whatever it looks like."""
    if _SHORTEST < len(secret) <= 2 * _PHRASE:
        yield secret, ENOUGH
    if is_random(secret):
        yield from _windows(secret, _KEY_PART)


def is_random(token: bytes) -> bool:
    """Whether it looks like a key or encoded data, and unlike words, a number, an address or a path."""
    if (
        len(token) < _KEY_PART
        or b"@" in token
        or b" " in token
        or b"\n" in token
        or UUID.search(token)
        or DATE.search(token)
    ):
        return False
    return _turns(token[:200]) * 6 > min(len(token), 200)


_CLASSES = bytes(
    48 if chr(n).isdigit() else 65 if chr(n).isupper() else 97 if chr(n).islower() else 45 for n in range(256)
)


def _turns(token: bytes) -> int:
    """How often it goes between letters and digits, or from a small letter to a capital."""
    classes = token.translate(_CLASSES)
    return sum(map(classes.count, (b"a0", b"0a", b"A0", b"0A", b"aA")))


def _weigh(weights: dict[bytes, int], parts: Iterable[tuple[bytes, int]]) -> None:
    for part, weight in parts:
        if weights.get(part := part.lower(), 0) < weight and len(weights) < _MOST_PARTS:
            weights[part] = weight


def _line_parts(line: bytes) -> Iterator[tuple[bytes, int]]:
    for token in _TOKEN.findall(line):
        token = token.rstrip(b".")
        digits = len(token) - len(token.translate(None, _DIGITS))
        if is_random(token):
            yield from _windows(token, _KEY_PART)
        elif b"@" in token or UUID.search(token):
            yield token[:80], 1
        elif digits and len(token) >= _SHORTEST and not DATE.search(token):
            yield token[:80], ENOUGH if digits >= 9 or len(token) >= 16 else 1 + (len(token) >= 8)
    for name, value in _SETTING.findall(line):
        if is_credential_name(name.decode()):
            yield from secret_parts(value.strip(b" ,;"))
    yield from ((name, 1) for name in _NAME.findall(line))
    if len(line) >= _PHRASE:
        yield from _windows(line, _PHRASE)
    elif len(line) >= 16 and (b" " in line or b"," in line or b"=" in line) and not DATE.match(line):
        yield line, 2


def _windows(text: bytes, size: int) -> Iterator[tuple[bytes, int]]:
    for at in (*range(0, len(text) - size, size // 2), len(text) - size):
        yield text[at : at + size], ENOUGH
