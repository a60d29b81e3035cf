"""A file's bytes as text and back. Where the encoding is in doubt, the caller is asked for it."""

import codecs
from json import detect_encoding
from typing import NamedTuple

from coderuntime.text import bad_byte, marked_encoding, to_text

# Not file encodings; punycode also takes quadratic time.
_REFUSED = {"punycode", "idna", "unicode-escape", "raw-unicode-escape", "undefined"}
# The encodings in which a byte may be a later part of a character, as the A of Shift-JIS's 0x83 0x41 is.
_MULTIBYTE = ("cp932", "gb18030", "big5hkscs", "cp949", "johab", "euc_jp", "utf-8")
_ASK = "Pass the file's encoding, such as encoding='cp1252' or encoding='shift_jis'"


class Form(NamedTuple):
    """How a file spells its text: `codec` is for what follows `mark`."""

    mark: bytes
    codec: str


def codec_named(encoding: str) -> str:
    try:
        "".encode(encoding)  # Refuses codecs that are not for text, such as zlib.
        name = codecs.lookup(encoding).name
    except (LookupError, ValueError):
        name = None
    if name is None or name in _REFUSED:
        raise ValueError(f"{encoding[:40]!r} is not a file encoding. Try 'utf-8', 'cp1252' or 'utf-16'.")
    return name


def _wide(data: bytes) -> str | None:
    """The encoding that the NUL bytes of an unmarked file point to, or None if it is not Latin text in it."""
    head = data[:4096]
    codec = detect_encoding(head[head.find(0) & ~1 :])
    text = to_text(head, codec, "replace")
    latin = len(text.encode("latin-1", "ignore")) > 0.6 * len(text)
    return codec if b"\0" in head and latin and "".join(text.split()).isprintable() else None


def form_of(data: bytes, name: str, encoding: str | None) -> Form:
    """The form that the file's mark and the caller's `encoding` agree on."""
    marked = marked_encoding(data)
    codec = (marked or "utf-8" if encoding is None else codec_named(encoding)).removesuffix("-sig")
    if marked is None:
        return Form(b"", _wide(data) or f"{codec}-le" if codec in ("utf-16", "utf-32") else codec)
    # What is written must have the byte order that the file has.
    actual = "utf-8" if marked == "utf-8-sig" else marked + ("-le" if data[0] == 0xFF else "-be")
    if not actual.startswith(codec):
        raise ValueError(f"{name} starts with the byte order mark of {actual}, so it is not {encoding}.")
    return Form("\ufeff".encode(actual), actual)


def searchable(head: bytes, encoding: str | None) -> str | None:
    """The codec to search a file in, or None if it is binary. Its own mark outranks `encoding`."""
    if marked := marked_encoding(head):
        return marked
    codec = form_of(head, "", encoding).codec
    return _wide(head) if "\0" in to_text(head, codec, "replace") else codec


def _require_text(data: bytes, name: str) -> None:
    if b"\0" not in data or marked_encoding(data):
        return
    if codec := _wide(data):
        raise ValueError(
            f"{name} looks like {codec[:6].upper()} without a byte order mark. Pass encoding={codec!r}."
        )
    raise ValueError(f"{name} holds NUL bytes, so it is not text. Use read_bytes, or pass encoding=.")


def decode(data: bytes, name: str, encoding: str | None = None) -> tuple[str, Form]:
    form = form_of(data, name, encoding)
    if encoding is None:
        _require_text(data, name)
    try:
        return to_text(data, form.codec), form
    except UnicodeDecodeError as error:
        raise ValueError(f"{name}, {bad_byte(error, form.codec)}. {_ASK}, or use read_bytes.") from None


def _encode(text: str, codec: str, name: str) -> bytes:
    try:
        return text.encode(codec)
    except UnicodeEncodeError as error:
        raise ValueError(f"{text[error.start]!a} can't be written to {name} in {codec}.") from None


def encode(text: str, name: str, encoding: str | None) -> bytes:
    return _encode(text, codec_named(encoding or "utf-8"), name)


def continuation(head: bytes, is_utf8: bool, text: str, name: str, encoding: str | None) -> bytes:
    """`text` in the encoding of the file that starts with `head`."""
    if not head:
        return encode(text, name, encoding)
    mark, codec = form_of(head, name, encoding)
    if encoding is None and not mark and (not text.isascii() or _wide(head)):
        _require_text(head, name)
        if not is_utf8:
            raise ValueError(f"{name} is not UTF-8, so the text would not fit in with it. {_ASK}.")
    return _encode(text, codec, name)


def edited(data: bytes, old: str, new: str, name: str, encoding: str | None) -> bytes:
    """`data` with its one `old` replaced. Every byte outside the match stays as it was."""
    if not old:
        raise ValueError("old is empty. Give the text to replace, or use write.")
    mark, codec = form_of(data, name, encoding)
    if encoding is None and not mark:
        return _edited_undeclared(data, old, new, name)
    # The work is done in UTF-8, where a match can't start or end inside a character.
    body = _encode(decode(data, name, encoding)[0], "utf-8", name)

    def restored(changed: bytes) -> bytes:
        return mark + (changed if codec == "utf-8" else _encode(changed.decode(), codec, name))

    if restored(body) != data:
        raise ValueError(f"Editing {name} as {codec} would change other parts of it. Use write.")
    start, end, put = _match(body, _encode(old, "utf-8", name), _encode(new, "utf-8", name), name)
    return restored(body[:start] + put + body[end:])


def _edited_undeclared(data: bytes, old: str, new: str, name: str) -> bytes:
    """A file that declares no encoding is edited as bytes, where that is safe whatever its encoding is."""
    _require_text(data, name)
    legacy = to_text(data, errors="ignore").encode() != data
    if legacy and old.isascii() and not new.isascii():
        decode(data, name)  # Raises: nothing shows how `new` should be spelled.
    try:
        # Other text than ASCII is looked for as `search` shows it.
        spelled = [_encode(part, "cp1252" if legacy else "utf-8", name) for part in (old, new)]
        start, end, put = _match(data, spelled[0], spelled[1], name)
    except ValueError as error:
        raise ValueError(f"{error} The file is not UTF-8. {_ASK}." if legacy else str(error)) from None
    # ISO-2022 passes for ASCII, but shifts into pairs of letters with this escape.
    rivals = _MULTIBYTE * legacy + ("iso2022_jp_2",) * (b"\x1b$" in data)
    if any(_splits(data, at, rival) for rival in rivals for at in (start, end)):
        raise ValueError(f"{name} is not UTF-8, and the match could be part of another character. {_ASK}.")
    return data[:start] + put + data[end:]


def _splits(data: bytes, at: int, codec: str) -> bool:
    """Whether offset `at` would lie inside a character, if `data` were in `codec`."""
    left, right = data[data.rfind(b"\n", 0, at) + 1 : at], data[at : at + 3] + b"   "
    apart = left.decode(codec, "ignore") + right.decode(codec, "ignore")
    return apart != (left + right).decode(codec, "ignore")


def _match(data: bytes, old: bytes, new: bytes, name: str) -> tuple[int, int, bytes]:
    """Where `old` is, however its line ends are spelled, and `new` with the line ends that are used there."""
    only_cr = b"\r" in data and b"\n" not in data
    plain, old, new = (part.replace(b"\r\n", b"\n") for part in (data, old, new))
    if only_cr:
        old, new = old.replace(b"\n", b"\r"), new.replace(b"\n", b"\r")
    start = plain.find(old)
    if start < 0:
        raise ValueError(f"old does not occur in {name}. Read the file, and copy the text exactly.")
    if plain.find(old, start + 1) >= 0:
        times = max(plain.count(old), 2)
        raise ValueError(f"old occurs {times} times in {name}. Include more of the text around it.")
    start, end = _position(data, start), _position(data, start + len(old))
    nearest = data.find(b"\n", start)
    nearest = nearest if nearest >= 0 else data.rfind(b"\n")
    return start, end, new.replace(b"\n", b"\r\n") if data.endswith(b"\r\n", 0, nearest + 1) else new


def _position(data: bytes, at: int) -> int:
    """Where an offset that counts each CRLF as one byte lies in `data`."""
    counted = 0
    while counted < at:
        counted, at = at, at + data.count(b"\r\n", counted, at + 1)
    return at
