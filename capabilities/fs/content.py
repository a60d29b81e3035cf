"""Text to bytes and back, without a silent guess."""

import codecs
from typing import NamedTuple

from coderuntime.core.text import byte_order_mark

# Not file encodings; punycode also takes quadratic time.
_REFUSED = {"punycode", "idna", "unicode-escape", "raw-unicode-escape", "undefined"}
_MARKED = {"utf-8-sig": "utf-8", "utf-16": "utf-16-le", "utf-32": "utf-32-le"}


class Form(NamedTuple):
    """How a file spells its text."""

    mark: bytes
    codec: str


def _codec(encoding: str) -> str:
    try:
        "".encode(encoding)  # Refuses codecs that are not for text, such as zlib.
        name = codecs.lookup(encoding).name
    except (LookupError, ValueError):
        name = None
    if name is None or name in _REFUSED:
        raise ValueError(f"{encoding[:40]!r} is not a file encoding. Try 'utf-8', 'cp1252' or 'utf-16'.")
    return name


def unmarked_utf16(head: bytes) -> str | None:
    """The codec, if this looks like mostly Latin text in UTF-16 that lacks its byte order mark."""
    head = head[: min(len(head), 4096) & ~1]
    even, odd, pairs = head[::2].count(0), head[1::2].count(0), len(head) // 2
    if max(even, odd) <= pairs * 0.6 or min(even, odd) > pairs * 0.05:
        return None
    codec = "utf-16-le" if odd > even else "utf-16-be"
    return codec if "".join(head.decode(codec, "replace").split()).isprintable() else None


def form_of(data: bytes, name: str, encoding: str | None) -> Form:
    """The form that the file's mark and the caller's `encoding` agree on."""
    marked = byte_order_mark(data)
    if encoding is None:
        return Form(*marked) if marked else Form(b"", "utf-8")
    codec = _codec(encoding)
    if marked is None:
        return Form(b"", (codec == "utf-16" and unmarked_utf16(data)) or _MARKED.get(codec, codec))
    if not marked[1].startswith(codec.removesuffix("-sig")):
        raise ValueError(f"{name} starts with the byte order mark of {marked[1]}, so it is not {encoding}.")
    return Form(*marked)


def decode(data: bytes, name: str, encoding: str | None = None) -> tuple[str, Form]:
    form = form_of(data, name, encoding)
    if encoding is None and not form.mark and b"\0" in data:
        if codec := unmarked_utf16(data):
            raise ValueError(f"{name} looks like UTF-16 without a byte order mark. Pass encoding={codec!r}.")
        raise ValueError(f"{name} holds NUL bytes, so it is not text. Use read_bytes, or pass encoding=.")
    body = data[len(form.mark) :]
    try:
        return body.decode(form.codec), form
    except UnicodeDecodeError as error:
        line = body[: error.start].decode(form.codec, "replace").count("\n") + 1
        raise ValueError(
            f"{name}, line {line}: byte 0x{body[error.start]:02x} is not valid {form.codec}. "
            "Pass the file's encoding, such as encoding='cp1252', or use read_bytes."
        ) from None


def _encode(text: str, codec: str, name: str) -> bytes:
    try:
        return text.encode(codec)
    except UnicodeEncodeError as error:
        raise ValueError(f"{text[error.start]!a} can't be written to {name} in {codec}.") from None


def encode(text: str, name: str, encoding: str | None) -> bytes:
    return _encode(text, _codec(encoding or "utf-8"), name)


def appended(data: bytes, text: str, name: str, encoding: str | None) -> bytes:
    """`data` with `text` added in the encoding that it already has."""
    if not data:
        return encode(text, name, encoding)
    if encoding is None and (not text.isascii() or unmarked_utf16(data)):
        decode(data, name)  # Raises if UTF-8 would be the wrong thing to add.
    return data + _encode(text, form_of(data, name, encoding).codec, name)


def edited(data: bytes, old: str, new: str, name: str, encoding: str | None) -> bytes:
    """`data` with its one `old` replaced. Every byte outside the match stays as it was."""
    try:
        text, form = decode(data, name, encoding)
    except ValueError:
        if encoding is not None or byte_order_mark(data) or b"\0" in data:
            raise
        # ASCII is the same in the legacy encodings, and finding other text as cp1252 confirms that guess.
        if old.isascii() and not new.isascii():
            raise
        text, form = data.decode("cp1252", "surrogateescape"), Form(b"", "cp1252")
        _encode(new, form.codec, name)
        return _replaced(text, old, new, name).encode(form.codec, "surrogateescape")
    if form.mark + _encode(text, form.codec, name) != data:
        raise ValueError(f"Editing {name} as {form.codec} would change other parts of it. Use write.")
    return form.mark + _encode(_replaced(text, old, new, name), form.codec, name)


def _replaced(text: str, old: str, new: str, name: str) -> str:
    """Line ends match whichever way they are spelled, and new ones are spelled like those at the match."""
    if not old:
        raise ValueError("old is empty. Give the text to replace, or use write.")
    if "\r" in text and "\n" not in text:
        text, old, new = (part.replace("\r\n", "\n").replace("\r", "\n") for part in (text, old, new))
        return _replaced(text, old, new, name).replace("\n", "\r")
    plain, old, new = (part.replace("\r\n", "\n") for part in (text, old, new))
    start = plain.find(old)
    if start < 0:
        raise ValueError(f"old does not occur in {name}. Read the file, and copy the text exactly.")
    if plain.find(old, start + 1) >= 0:
        times = max(plain.count(old), 2)
        raise ValueError(f"old occurs {times} times in {name}. Include more of the text around it.")
    start, end = (_position(text, plain, at) for at in (start, start + len(old)))
    nearest = text.find("\n", start)
    nearest = nearest if nearest >= 0 else text.rfind("\n")
    if nearest > 0 and text[nearest - 1] == "\r":
        new = new.replace("\n", "\r\n")
    return text[:start] + new + text[end:]


def _position(text: str, plain: str, at: int) -> int:
    """Where offset `at` of `plain`, which is `text` with LF for CRLF, lies in `text`."""
    if len(text) == len(plain):
        return at
    line_start = 0
    for _ in range(plain.count("\n", 0, at)):
        line_start = text.index("\n", line_start) + 1
    return line_start + at - (plain.rfind("\n", 0, at) + 1)
