"""What a call's arguments say once the common encodings are undone."""

import base64
import binascii
import hashlib
import html
import re
import string
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote_to_bytes

MOST_BYTES = 2 << 20
"""How much of one value is examined, and how far compressed data is unpacked."""
LARGE = 1 << 16

_DEEPEST, _MOST_NESTING, _MOST_ARCHIVES = 3, 60, 16
_LETTERS = (string.ascii_lowercase + string.ascii_uppercase).encode()
_ROT13 = bytes.maketrans(_LETTERS, _LETTERS[13:26] + _LETTERS[:13] + _LETTERS[39:] + _LETTERS[26:39])
_URL_SAFE = bytes.maketrans(b"-_", b"+/")
_TEXT, _LONG_TEXT = re.compile(rb"[ -~]{8}"), re.compile(rb"[ -~]{24}")  # Much noise has a little by chance.
_BASE64 = re.compile(rb"[\w+/-]{10,}+(?:\r?\n[\w+/-]++)*+|[\w+/-]{8,9}+(?==)")
_BASE32 = re.compile(rb"[A-Z2-7]{16,4096}+|[a-z2-7]{24,4096}+")
_HEX = re.compile(rb"[0-9a-fA-F]{12,}+|(?:[0-9a-fA-F]{2}[ :]){5,}+[0-9a-fA-F]{2}")
_PERCENT = re.compile(rb"%[0-9a-fA-F]{2}|=\w++\+\w")
_ESCAPE = re.compile(rb'\\(?:u([0-9a-fA-F]{4})|x([0-9a-fA-F]{2})|(["\'\\/nrt]))')
_ENTITY = re.compile(rb"&(?:#\w{1,6}|amp|lt|gt|quot);")
_ARCHIVE = re.compile(rb"\x1f\x8b\x08|\x78[\x01\x5e\x9c\xda]|PK\x03\x04")
_CONTROLS = {b"n": b"\n", b"r": b"\r", b"t": b"\t"}


class Reading(NamedTuple):
    """`steps` are the encodings that were undone to get `data`, the outermost first."""

    steps: tuple[str, ...]
    data: bytes

    @property
    def how(self) -> str:
        return "encoded as " + " then ".join(reversed(self.steps)) if self.steps else "as it is"


def leaves(tree: Any, name: str = "", *, keys: bool = False, depth: int = 0) -> Iterator[tuple[str, bytes]]:
    """Each text, number and run of bytes in a logged value, with the dotted name that it stands under."""
    kind = type(tree)
    if kind is str:
        yield name, tree.encode(errors="replace")
    elif kind is int or kind is float:
        yield name, b"%r" % tree
    elif depth > _MOST_NESTING:
        return
    elif kind is list:
        for each in tree:
            yield from leaves(each, name, keys=keys, depth=depth + 1)
    elif kind is dict and "$type" in tree:
        if tree["$type"] in ("bytes", "str"):
            with suppress(TypeError, ValueError):
                yield name, binascii.a2b_base64(tree.get("value"))
        elif tree["$type"] not in ("digest", "unreadable"):
            yield from leaves(tree.get("value"), name, keys=keys, depth=depth + 1)
    elif kind is dict and "$sha256" not in tree:
        for key, each in tree.items():
            if keys and name:
                yield name, key.encode(errors="replace")
            if type(each) is str:
                yield f"{name}.{key}" if name else key, each.encode(errors="replace")
            else:
                yield from leaves(each, f"{name}.{key}" if name else key, keys=keys, depth=depth + 1)


def readings(data: bytes) -> list[Reading]:
    """The data itself, then all that it might stand for. Most of those are noise, and match nothing."""
    data = data[:MOST_BYTES]
    found, room, seen = [Reading((), data)], 8 * MOST_BYTES, {data}
    found += _turned(found[0])
    for at, reading in enumerate(found):  # It grows as it goes, so the plainest readings come first.
        if at == 1 and len(found) == 3 and b"%" not in data:
            break  # Turning text round makes no encoding of what had none.
        is_text = at < 3 or (_TEXT if len(reading.data) < 4096 else _LONG_TEXT).search(reading.data)
        if at >= 3 and is_text and not {"reversed text", "rot13"}.intersection(reading.steps):
            found += _turned(reading)
        if len(reading.steps) >= _DEEPEST:
            continue
        for step, inner in (_undone if is_text else _unpacked)(reading.data):
            if inner not in seen and (room := room - len(inner) - 2048) > 0:
                seen.add(inner)
                found.append(Reading((*reading.steps, step), inner))
    return found


def has_digest(data: bytes, sha256: str) -> bool:
    """Whether it names the large file of that digest, or is that file: as it is, in base64 or in hex."""
    forms = [data] * (len(data) > LARGE)
    for decode in (base64.urlsafe_b64decode, binascii.a2b_hex) if forms else ():
        with suppress(ValueError):
            forms.append(decode(data))
    return data == sha256.encode() or any(hashlib.sha256(form).hexdigest() == sha256 for form in forms)


def _turned(reading: Reading) -> tuple[Reading, Reading]:
    steps, data = reading
    backwards = data[::-1]
    if not data.isascii():
        with suppress(UnicodeDecodeError):
            backwards = data.decode()[::-1].encode()
    return Reading((*steps, "reversed text"), backwards), Reading((*steps, "rot13"), data.translate(_ROT13))


def _undone(data: bytes) -> Iterator[tuple[str, bytes]]:
    if runs := [run for run in _BASE64.findall(data) if _is_mixed(run)]:
        runs = [run.translate(_URL_SAFE, b"\r\n") for run in runs]
        for offset in range(4):  # Other text may be joined to its start, and shift it.
            padded = (run[offset:] + b"A" * (-(len(run) - offset) % 4) for run in runs)
            yield "base64", binascii.a2b_base64(b"CgoK".join(padded))  # Line ends keep the runs apart.
    if runs := [run.translate(None, b" :") for run in _HEX.findall(data)]:
        for offset in range(2):
            even = (run[offset : len(run) - (len(run) - offset) % 2] for run in runs)
            yield "hex", binascii.a2b_hex(b"0a".join(even))
    if len(data) < LARGE and (runs := _BASE32.findall(data)):
        yield "base32", b"\n".join(base64.b32decode(run + b"A" * (-len(run) % 8), True) for run in runs)
    if _PERCENT.search(data):
        yield "percent-encoding", unquote_to_bytes(data)
        if b"+" in data:
            yield "percent-encoding", unquote_to_bytes(data.replace(b"+", b" "))
    if b"\\" in data:
        yield "JSON", _ESCAPE.sub(_unescaped, data)
    if _ENTITY.search(data):
        yield "HTML", html.unescape(data.decode(errors="replace")).encode(errors="replace")
    yield from _unpacked(data)


def _is_mixed(run: bytes) -> bool:
    """Base64 has letters of both cases all through it, as words and ids do not."""
    return not ((rest := run[1:]).islower() or rest.isdigit()) and (len(run) < 16 or not rest.isupper())


def _unescaped(found: re.Match[bytes]) -> bytes:
    if found[1]:
        return chr(int(found[1], 16)).encode(errors="replace")
    return bytes([int(found[2], 16)]) if found[2] else _CONTROLS.get(found[3], found[3])


def _unpacked(data: bytes) -> Iterator[tuple[str, bytes]]:
    for _, found in zip(range(_MOST_ARCHIVES), _ARCHIVE.finditer(data), strict=False):
        at, name, window = found.start(), "gzip" if found[0][0] == 0x1F else "zlib", 47
        if found[0].startswith(b"PK"):  # A member's name and extra field come before its data.
            at += 30 + sum(int.from_bytes(data[at + n : at + n + 2], "little") for n in (26, 28))
            name, window = "zip", -15
        with suppress(zlib.error):
            if inner := zlib.decompressobj(window).decompress(memoryview(data)[at:], MOST_BYTES):
                yield name, inner
