"""Whether a value holds some text, in any of the spellings that the text gets on its way into a log."""

import base64
import html
import re
import struct
import unicodedata
from collections.abc import Iterable, Iterator
from contextlib import suppress
from io import BytesIO
from typing import IO, Any
from urllib.parse import unquote_to_bytes

from coderuntime.core.errors import ConfigError
from coderuntime.core.journal.reader import NOT_JSON
from coderuntime.core.wire.values import load_json

_SHORTEST, _LONGEST = 3, 500
_BLOCK, _OVERLAP = 1 << 20, 1 << 15
_NESTING = 3  # Such as a URL, in JSON, in a web page.
_LAYERS = 2  # Of base64 or hex, such as an attachment in a mail that is itself encoded.
_UNSEEN = re.compile("[\u00ad\u200b-\u200f\u2060\ufeff]")
_ESCAPE = re.compile(
    r"\\++(?:u([\da-fA-F]{4})|U(000[\da-fA-F]{5})|(x[\da-fA-F]{2}(?:\\++x[\da-fA-F]{2})*+)|([nrt]))?"
)
# Normalising sorts a run of combining marks in quadratic time, and no name has 30 in a row.
_PILED_MARKS = re.compile(r"((?:[^\x00-\x7f\w\s]|[\uff9e\uff9f]){30})(?:[^\x00-\x7f\w\s]|[\uff9e\uff9f])++")
_PERCENT = re.compile(r"(?:%[\da-fA-F]{2})++")
_BASE64 = re.compile(r"[A-Za-z\d+/_-]{4,}+(?:\r?\n[A-Za-z\d+/_-]++)*+=?", re.ASCII)
_HEX = re.compile(r"[\da-fA-F]{24,}+", re.ASCII)
_URL_SAFE = str.maketrans("-_", "+/", "\r\n=")
_READABLE = re.compile(r"[^\x00-\x08\x0e-\x1f\ufffd]{12,}+")
_WIDE = ("utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be")
_NUMBERS = {"i2": "h", "u2": "H", "i4": "i", "u4": "I", "i8": "q", "u8": "Q", "f4": "f", "f8": "d"}


class Needles:
    """Case, Unicode form and the kind of white space don't count. Any one of the texts is a match."""

    def __init__(self, texts: Iterable[str]) -> None:
        folded = [_folded(text) for text in texts]
        if not folded or not all(len(each.encode(errors="replace")) >= _SHORTEST for each in folded):
            raise ConfigError(
                f"Give a text of at least {_SHORTEST} letters. Less would match nearly every value."
            )
        if max(map(len, folded)) > _LONGEST:
            raise ConfigError(
                f"The text is over {_LONGEST} characters long. Give a name, an address or an id."
            )
        self._texts = {*folded, *(each.replace(" ", "+") for each in folded)}  # As a form sends a space.
        openings = {opening for each in folded for opening in _openings(each)}
        self._wide = {name: [each.encode(name, "replace") for each in openings] for name in _WIDE}
        self._numeric = any(re.fullmatch(r"[-\d.]+", each) for each in folded)

    def in_text(self, text: str, layers: int = _LAYERS) -> bool:
        for _ in range(_NESTING + 1):
            folded = _folded(text)
            if any(each in folded for each in self._texts):
                return True
            if layers and (inner := "\0".join(_decoded(text))) and self.in_text(inner, layers - 1):
                return True
            if text == (text := _unescaped(text)):
                break
        return False

    def in_bytes(self, data: bytes) -> bool:
        return self.in_file(BytesIO(data))

    def in_file(self, file: IO[bytes]) -> bool:
        tail = b""
        while block := file.read(_BLOCK):
            if any(map(self.in_text, self._readings(tail + block))):
                return True
            tail = block[-_OVERLAP:]
        return False

    def in_json(self, data: bytes) -> bool:
        """For a value in the log's encoding."""
        try:
            return self.in_tree(load_json(data))
        except NOT_JSON:
            return self.in_bytes(data)

    def in_tree(self, tree: Any) -> bool:
        """What the value says counts, and not its tags, or base64 that spells a name by chance."""
        texts, pending = list[str](), [tree]
        while pending:
            if type(item := pending.pop()) is list:
                pending += item
            elif type(item) is not dict:
                texts.append(str(item) if item is not None and type(item) is not bool else "")
            elif (data := _bytes_in(item)) is not None:
                if self.in_bytes(data):
                    return True
            elif item.get("$type") == "int":
                with suppress(ValueError):
                    texts.append(str(int(str(item.get("value")), 16)))
            elif "$type" in item:
                pending += [each for name, each in item.items() if name != "$type"]
            else:
                pending += [*item, *item.values(), *(_numbers_in(item) if self._numeric else ())]
        return self.in_text("\0".join(texts))

    def _readings(self, data: bytes) -> Iterator[str]:
        yield (text := data.decode(errors="replace"))
        if "\ufffd" in text:
            yield data.decode("cp1252", "replace")
        for encoding, openings in self._wide.items():
            # Reading all binary data in all twelve ways would take several times as long.
            if data.startswith("\ufeff".encode(encoding)) or any(each in data for each in openings):
                for start in range(4 if "32" in encoding else 2):  # In a checkpoint it can begin at any byte.
                    yield data[start:].decode(encoding, "ignore")


def _folded(text: str) -> str:
    if not text.isascii():
        text = _PILED_MARKS.sub(r"\1", _UNSEEN.sub("", text))
        text = unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())
    return " ".join(text.lower().split())


def _unescaped(text: str) -> str:
    """Undo one layer each of backslashes, percent signs and HTML's entities."""
    if "\\" in text:
        halves = _ESCAPE.sub(_character, text)  # JSON spells some characters as two.
        text = halves.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    text = _PERCENT.sub(lambda found: _as_text(unquote_to_bytes(found[0])), text)
    with suppress(ValueError):  # An entity with thousands of digits.
        text = html.unescape(text)
    return text


def _decoded(text: str) -> Iterator[str]:
    """The readable text that base64 and hex in it stand for. Noise would spell a short name by chance."""
    runs = []
    for found in _BASE64.findall(text):
        if len(run := found.translate(_URL_SAFE)) >= 16:
            runs.append(run)
        if 7 < len(found) < 40 and not run[1:].islower():  # A name alone counts if all of it is text.
            with suppress(ValueError):
                yield base64.b64decode(run + "==").decode()
    digits = _HEX.findall(text)
    for shift in range(4):  # Other text may be joined to a run's start.
        whole = (run[shift:] + "A" * (-(len(run) - shift) % 4) for run in runs)
        yield from _READABLE.findall(base64.b64decode("AAAA".join(whole)).decode(errors="replace"))
    for shift in range(2):
        even = (run[shift : len(run) - (len(run) - shift) % 2] for run in digits)
        yield from _READABLE.findall(bytes.fromhex("00".join(even)).decode(errors="replace"))


def _character(escape: re.Match[str]) -> str:
    if escape[3]:
        return _as_text(bytes.fromhex(re.sub(r"[\\x]", "", escape[3])))
    return chr(int(code, 16)) if (code := escape[1] or escape[2]) else " " * bool(escape[4])


def _as_text(data: bytes) -> str:
    try:
        return data.decode()
    except UnicodeDecodeError:
        return data.decode("cp1252", "replace")


def _openings(text: str) -> Iterator[str]:
    """Its first two characters, in each case and Unicode form."""
    for form in ("NFC", "NFD"):
        for cased in (text, text.upper(), text.title()):
            yield unicodedata.normalize(form, cased)[:2]


def _bytes_in(tagged: dict[str, Any]) -> bytes | None:
    with suppress(KeyError, TypeError, ValueError):
        if tagged.get("$type") in ("bytes", "str"):
            return base64.b64decode(tagged["value"])
    return None


def _numbers_in(parts: dict[str, Any]) -> list[str]:
    """Those of an array or a table's column, where a customer's number is not text."""
    dtype, tagged = str(parts.get("dtype")), parts.get("bytes")
    if dtype[1:] in _NUMBERS and type(tagged) is dict:
        with suppress(struct.error):
            numbers = struct.iter_unpack(dtype[0] + _NUMBERS[dtype[1:]], _bytes_in(tagged) or b"")
            return ["\0".join(str(each) for (each,) in numbers)]
    return []
