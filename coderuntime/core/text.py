"""Text at the edges: decoding what users saved, and showing what snippets wrote."""

import codecs
import os
import re
from pathlib import Path

from coderuntime.core.errors import ConfigError

# UTF-32 first: its little-endian mark starts with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32-le"),
    (codecs.BOM_UTF32_BE, "utf-32-be"),
    (codecs.BOM_UTF8, "utf-8"),
    (codecs.BOM_UTF16_LE, "utf-16-le"),
    (codecs.BOM_UTF16_BE, "utf-16-be"),
)
# Controls, bidi and zero-width marks, line separators, tag characters and lone surrogates.
_UNSEEN = re.compile(
    "[\x00-\x08\x0b-\x1f\x7f-\x9f\xad\u061c\u180e\u200b\u200e\u200f\u2028-\u202e\u2060-\u206f"
    "\ufeff\ufff9-\ufffb\ud800-\udfff\U000e0000-\U000e007f]"
)


def byte_order_mark(data: bytes) -> tuple[bytes, str] | None:
    """The mark that `data` starts with, and the encoding of what follows it."""
    return next(((mark, name) for mark, name in _MARKS if data.startswith(mark)), None)


def decode(data: bytes, source: str) -> str:
    """A snippet, policy or tool list as text with LF line ends, however an editor saved it."""
    mark, encoding = byte_order_mark(data) or (b"", "utf-8")
    try:
        text = data[len(mark) :].decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start + len(mark)) + 1
        raise ConfigError(
            f"{source}, line {line}: byte 0x{error.object[error.start]:02x} is not {encoding.upper()}. "
            "Save the file as UTF-8."
        ) from None
    if "\0" in text:
        raise ConfigError(
            f"{source} holds NUL bytes: it is binary, or UTF-16 without a byte order mark. Save it as UTF-8."
        )
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: str | os.PathLike[str]) -> str:
    """Read a user's file through `decode`."""
    try:
        return decode(Path(path).read_bytes(), os.fspath(path))
    except OSError as error:
        raise ConfigError(f"Can't read {os.fspath(path)}: {error.strerror}.") from None


def visible(text: str, *, one_line: bool = False) -> str:
    """Spell out the characters that would steer a terminal, reorder text or hide it."""
    text = _UNSEEN.sub(lambda found: ascii(found[0])[1:-1], text)
    return text.replace("\n", "\\n").replace("\t", "\\t") if one_line else text
